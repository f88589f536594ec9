"""Random rows, written by `csv` and `json` in random ways, are read back as they were."""

import csv
import io
import json
import random
from itertools import pairwise

import pytest

from raysharded import InputError
from raysharded.config import FinetuneOptions
from raysharded.training.files import read_dataset
from raysharded.training.rows import Instruction, Text, check_rows

PIECES = ["word", "é", "翻译", "😀", "\u2028", "\x85", "NA", "007", *' ,;|""\'\\#[]{}', "\t", "\n"]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]
TITLES = ["", "", "Our examples\n\n", "sep={0}\n", "Report{0}{0}\n{0}{0}\n", "# a, b; c\n# text\n"]
FILES = 150


def cell(rng, pieces=PIECES):
    chosen = [*rng.choices(pieces, k=rng.randrange(6)), "word"]
    rng.shuffle(chosen)
    return "".join(chosen)


def random_rows(rng, pieces=PIECES):
    """The rows, with their columns in any order, and what they mean."""
    if rng.random() < 0.2:
        texts = [cell(rng, pieces) for _ in range(rng.randint(1, 5))]
        return [{"text": text} for text in texts], list(map(Text, texts))
    ask, answer = rng.choice(
        [("instruction", "output"), ("Question", "Answer"), ("input", "output")]
    )
    names = [ask, answer, *rng.sample(["context", "system", "id", ""], rng.randrange(4))]
    rng.shuffle(names)
    rows = [{name: cell(rng, pieces) for name in names} for _ in range(rng.randint(1, 5))]
    return rows, [
        Instruction(row[ask], row.get("context", ""), row[answer], row.get("system", ""))
        for row in rows
    ]


def read_back(rng, path, text):
    text = text.removesuffix("\n") if rng.random() < 0.3 else text + "\n" * rng.randrange(3)
    text = text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    path.write_bytes(text.encode(rng.choice(ENCODINGS)))
    return check_rows(read_dataset(FinetuneOptions(dataset=path)))


@pytest.mark.parametrize("separator", ",;|\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
def test_tables(tmp_path, separator, quoting):
    rng, refused = random.Random(f"{separator}{quoting}"), 0
    for _ in range(FILES):
        (rows, expected), text = random_rows(rng), io.StringIO()
        text.write(rng.choice(TITLES).format(separator))
        writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator="\n")
        writer.writerow(rows[0])
        lines = []
        for row in rows:
            text.write(rng.choice(["", "", "", "\n", f"{separator * 2}\n"]))
            lines.append(text.getvalue().count("\n") + 1)
            writer.writerow(row.values())
        path = tmp_path / ("a.tsv" if separator == "\t" else "a.csv")
        try:
            found = read_back(rng, path, text.getvalue())
        except InputError as error:
            assert (separator, quoting) == ("\t", csv.QUOTE_MINIMAL), text.getvalue()
            assert "may enclose one cell" in str(error)
            values = "".join(value for row in rows for value in row.values())
            assert "\t" in values, text.getvalue()
            refused += 1
            continue
        places = [f"{path}, line {line}" for line in lines]
        assert found == list(zip(places, expected, strict=True)), text.getvalue()
    assert refused < FILES / 50


def test_tabs_without_quoting_keep_a_stray_quote(tmp_path):
    rng, refused = random.Random(0), 0
    for _ in range(FILES * 2):
        width = rng.randint(2, 4)
        forms = ["{}"] * 6 + ['"{}', '{}"', '"{}," she said', 'say "{}" twice']
        plain = [piece for piece in PIECES if piece not in '"\t\n']
        rows = [
            [rng.choice(forms).format(cell(rng, plain)) for _ in range(width)] for _ in range(4)
        ]
        header = ["instruction", "output", "input", "system"][:width]
        text = "".join("\t".join(row) + "\n" for row in (header, *rows))
        try:
            found = read_back(rng, tmp_path / "a.tsv", text)
        except InputError as error:
            assert "may enclose one cell" in str(error), text
            quotes = [value for row in rows for value in row if '"' in value]
            assert any(a[0] == b[-1] == '"' for a, b in pairwise(quotes)), text
            refused += 1
            continue
        fields = [{"input": ""} | dict(zip(header, row, strict=True)) for row in rows]
        assert [row.sample for row in found] == [Instruction(**row) for row in fields], text
    assert refused < FILES / 10


@pytest.mark.parametrize("form", ["lines", "array", "wrapped"])
def test_json(tmp_path, form):
    rng = random.Random(form)
    for _ in range(FILES):
        rows, expected = random_rows(rng)
        style = {"ensure_ascii": rng.random() < 0.5, "indent": rng.choice([None, None, 0, 2, "\t"])}
        if form == "lines":
            text = "".join(json.dumps(row, **style) + rng.choice(["\n", "\n \n"]) for row in rows)
        else:
            text = json.dumps(rows if form == "array" else {"data": rows}, **style) + "\n"
        path = tmp_path / rng.choice(["a.json", "a.JSONL", "a.txt"])
        assert [row.sample for row in read_back(rng, path, text)] == expected, text
