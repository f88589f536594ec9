"""Datasets as people save them."""

import csv
import io
import json
import sys
import types

import pytest

from raysharded import InputError
from raysharded.config import FinetuneOptions
from raysharded.training import files
from raysharded.training.files import read_dataset
from raysharded.training.rows import Chat, Instruction, Pair, Text, Tokens, check_rows

ROWS = [
    {"instruction": 'Say "hi", twice; now.', "input": "", "output": "hi,\n\nhi"},
    {"instruction": "翻译", "input": "café\u2028😀", "output": "42"},
    {"instruction": "x" * 200_000, "input": "", "output": " y"},
]
EXPECTED = [Instruction(**row) for row in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("instruction", "input", "output"), between="", **settings):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", **settings)
    for cells in (header, *(row.values() for row in ROWS)):
        text.write(between)
        writer.writerow(cells)
    return text.getvalue() + between


def read_records(name, **settings):
    return read_dataset(FinetuneOptions(dataset=name, **settings))


def read(tmp_path, name, content, **settings):
    (path := tmp_path / name).write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return [row.sample for row in check_rows(read_records(str(path), **settings))]


def changed(**changes):
    return [ROWS[0] | changes, *ROWS[1:]]


FORMS = {
    "array.json": json.dumps(ROWS),
    "indented.JSON": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"data": ROWS}, indent=1),
    "trailing-comma.json": f"[{LINES.replace('}' + chr(10), '},' + chr(10))}]",
    "lines.jsonl": LINES,
    "lines.json": LINES.rstrip("\n"),
    "lines.txt": LINES,
    "no-suffix": LINES,
    "gaps.jsonl": "\n \n" + LINES.replace("}\n", "}\n\n\t\n,\n\ufeff"),
    "null-input.json": json.dumps(changed(input=None)),
    "nan-input.json": json.dumps(changed(input=float("nan"))),
    "no-input.json": json.dumps(
        [{"Instruction": ROWS[0]["instruction"], "OUTPUT": ROWS[0]["output"]}, *ROWS[1:]]
    ),
    "extra-fields.json": json.dumps(changed(text="the whole prompt", id=7)),
    "number.jsonl": LINES.replace('"42"', "42"),
    "splits.json": json.dumps({"train": ROWS, "test": ROWS[:1]}),
    "joined.csv": table().replace("翻译", "\ufeffinstruction,input,output\n翻译"),
    "commas.csv": table(),
    "semicolons.csv": table(";", between=";;\n\n"),
    "excel.csv": "sep=;\n" + table(";"),
    "tabs.tsv": table("\t", between="\t\t\n"),
    "tabs.txt": table("\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL, between='"","",""\n'),
    "title.csv": "Examples, as of March,,\n,,\n" + table(),
    "title.tsv": '# "Ours\n# Source: prompt\n' + table("\t"),
    "title.txt": "Examples\t\t\n" + table("\t"),
    "title-like-a-field.csv": "Text;;\n" + table(";"),
    "joined-quoted.csv": table(quoting=csv.QUOTE_ALL) + '\ufeff"instruction","input","output"\n',
    "fenced.csv": f"```csv\n{table()}```\n",
    "fenced.jsonl": f"```jsonl\n{LINES}```",
    "wrapped-late.json": json.dumps({"version": 1, "data": ROWS}),
    "header.csv": table(header=(" Instruction", "INPUT ", "Output", "")),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_way_of_saving_reads_the_same(tmp_path, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"):
        for ending in ("\n", "\r\n"):
            assert (
                read(tmp_path, name, FORMS[name].replace("\n", ending).encode(encoding)) == EXPECTED
            )


TURNS = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
SHAPES = {
    "alpaca": ({"instruction": "a", "output": "b"}, Instruction("a", "", "b")),
    "dolly": ({"instruction": "a", "context": "c", "response": "b"}, Instruction("a", "c", "b")),
    "messages": ({"messages": TURNS, "prompt": "a"}, Chat(TURNS, [1], None)),
    "sharegpt": (
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
        Chat(TURNS, [1], None),
    ),
    "pair": ({"prompt": "a", "completion": "b"}, Pair("a", "b")),
    "pair of turns": (
        {"prompt": TURNS + TURNS[:1], "completion": TURNS[1:]},
        Chat(TURNS * 2, [3], None),
    ),
    "question": ({"question": "a", "answer": "b"}, Instruction("a", "", "b")),
    "input and output": ({"input": "a", "output": "b"}, Instruction("a", "", "b")),
    "text": ({"text": "a"}, Text("a")),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_is_recognised_and_a_bad_row_named(tmp_path, shape):
    """Field case 20."""
    row, sample = SHAPES[shape]
    rows = [row, row, {"riddle": "?"}]
    assert read(tmp_path, "a.json", json.dumps(rows[:2])) == [sample] * 2
    for name, text, line in (
        ("a.jsonl", "\n".join(map(json.dumps, rows)), 3),
        ("a.json", "[\n" + ",\n\n".join(map(json.dumps, rows)) + "]", 6),
    ):
        with pytest.raises(
            InputError, match=f"{name}, line {line}: .*'riddle'.*instruction.*messages"
        ):
            read(tmp_path, name, text)


@pytest.mark.parametrize(
    ("name", "content", "samples"),
    [
        (
            "a.txt",
            "Images, text, and so on\na, b, c",
            [Text("Images, text, and so on"), Text("a, b, c")],
        ),
        ("a.csv", 'text\na, b\n"c,\nd"', [Text("a, b"), Text("c,\nd")]),
        ("a.tsv", 'prompt\tcompletion\n"Hi," she said.\t"b', [Pair('"Hi," she said.', '"b')]),
        ("a.json", '{"data": [1], "text": "a"}', [Text("a")]),
        (
            "a.json",
            '{"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1]}',
            [Tokens([5, 6], [True] * 2)],
        ),
        ("a.txt", "input, output, and so on", [Text("input, output, and so on")]),
        ("a.md", "I/O\n|input|output|", [Text("I/O"), Text("|input|output|")]),
        ("a.txt", "A book\nMessages", [Text("A book"), Text("Messages")]),
        ("a.tsv", 'prompt\tcompletion\n"a"\t5" b', [Pair('"a"', '5" b')]),
        ("a.tsv", 'prompt\tcompletion\na\t"if b:\n\tc"', [Pair("a", "if b:\n\tc")]),
        ("a.tsv", '"prompt"\t"completion"\na\t"b\nc\td"', [Pair("a", "b\nc\td")]),
        ("a.csv", "prompt,completion,\na,b,a note", [Pair("a", "b")]),
        ("a.csv", 'prompt,completion\n",",;', [Pair(",", ";")]),
    ],
    ids=range(13),
)
def test_what_only_looks_like_something_else(tmp_path, name, content, samples):
    assert read(tmp_path, name, content) == samples


def test_a_table_may_hold_conversations(tmp_path):
    cell = json.dumps(TURNS).replace('"', '""')
    assert read(tmp_path, "a.csv", f'id, messages\n1, "{cell}"\n') == [Chat(TURNS, [1], None)]


@pytest.mark.parametrize(
    ("sample_by", "texts"),
    [
        ("line", ["text", " b", "c"]),
        ("paragraph", ["text\n b", "c"]),
        ("document", ["text\n b\n \n\nc"]),
    ],
)
def test_plain_text(tmp_path, sample_by, texts):
    content = "\ufeff\r\ntext\r\n b\r\n \r\n\r\nc\r\n"
    assert read(tmp_path, "a.txt", content, sample_by=sample_by) == list(map(Text, texts))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n{"text": "c"}', "line 3: not valid JSON"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}\n', "line 3: the file ends before"),
        ("a.json", '{"a":' * 100_000, "line 1: not valid JSON"),
        ("a.json", '[{"text": "a"},\n"b"]', "line 2: the row is 'b'"),
        ("a.json", '[{"instruction": "a", "output": null, "text": "a"}]', "has no output"),
        ("a.json", '[{"instruction": "a", "output": {"b": 1}}]', "output in the row must be text"),
        ("a.json", '[{"text": "\\ud800"}]', "not valid Unicode"),
        (
            "a.json",
            '[{"messages": [{"role": "cat", "content": "a"}]}]',
            "message 1 has the role 'cat'",
        ),
        ("a.json", '[{"messages": [{"role": "user"}]}]', "message 1 has no content"),
        ("a.json", '[{"messages": "hello"}]', "messages must be a list"),
        ("a.json", '[{"input_ids": [1, 2], "labels": [2, 3]}]', "labels must repeat"),
        ("a.json", json.dumps([{"prompt": "a" * 2**21, "completion": "b"}]), "over 1048576"),
        ("a.csv", 'prompt,completion\n"a\nb",c\n\nd,e,f\n', "line 5: 3 cells under 2"),
        ("a.csv", 'prompt,completion\na,b\n"c,d\ne,f\n', "line 3: not valid CSV"),
        ("a.csv", "prompt,completion\na\n", "line 2: the row has no completion"),
        ("a.csv", "\nriddle,solution\na,b\n", "line 2: the header must name"),
        ("a.csv", "prompt,completion\n", "no rows"),
        ("a.csv", "sentence,kind\na,text\nb,c\n", "line 1: the header must name"),
        ("a.csv", "prompt,completion,\na, b,c,\n", "line 2: 4 cells under 3"),
        ("a.csv", "prompt,completion,Prompt\na,b,c\n", "two columns are called prompt"),
        ("a.csv", "prompt,chosen,rejected\na,b,c\n", "line 2: .* preference data"),
        ("a.tsv", 'prompt\tcompletion\na\t"b\nc\td\ne\t5"\n', "line 2: a quote .* line 4"),
        ("a.tsv", 'prompt\tcompletion\tid\n"a\t5"\t1\n', "line 2: a quote .* line 2"),
        ("a.tsv", '"prompt"\t"completion"\na\t"b \\"c\\""\n', "line 2: not valid CSV"),
        ("a.csv", 'text\n"a\nb\n5"\nsay "c"\n', "line 2: a quote .* line 4"),
        ("a.json", "", "no rows"),
        ("a.json", '{"text": "a", "output": "b"}', "no prompt for its answer"),
        ("a.txt", "Grüße\ncaf".encode() + b"\xe9", "line 2: not text in utf-8"),
        ("a.xlsx", b"PK\x03\x04\x14\x00\x00\xff", "not text in utf-8"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_is_wrong_is_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


def test_a_stray_quote_leaves_the_other_cells_as_they_are(tmp_path):
    content = 'prompt\tcompletion\na\t"b\nc\t"say ""d"""\ne\t"f\ng"\n'
    expected = [Pair("a", '"b'), Pair("c", 'say "d"'), Pair("e", "f\ng")]
    assert read(tmp_path, "a.tsv", content) == expected


@pytest.mark.parametrize(("encoding", "word"), [("gbk", "你好"), ("cp1251", "Привет")])
def test_a_legacy_encoding_must_be_named(tmp_path, encoding, word):
    content = f"prompt,completion\na,{word}\n".encode(encoding)
    with pytest.raises(InputError, match=r"line 2: .*--encoding"):
        read(tmp_path, "a.csv", content)
    assert read(tmp_path, "a.csv", content, encoding=encoding) == [Pair("a", word)]


COLUMNS = "instruction=Customer mail, output=reply"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Mails\nid;Customer Mail;Reply\n1;a;b\n"),
        ("a.txt", "customer mail\treply\na\tb\n"),
        ("a.jsonl", '{"Customer mail": "a", "reply": "b", "messages": 3, "response": "c"}'),
        ("a.json", '{"data": [{"Customer mail": "a", "reply": "b", "output": "c"}]}'),
    ],
)
def test_columns_name_the_fields(tmp_path, name, content):
    assert read(tmp_path, name, content, columns=COLUMNS) == [Instruction("a", "", "b")]


@pytest.mark.parametrize(
    ("columns", "row", "sample"),
    [
        (COLUMNS, {"customer mail": "a", "reply": "b"}, Instruction("a", "", "b")),
        ("prompt=completion,completion=prompt", {"prompt": "a", "completion": "b"}, Pair("b", "a")),
        ({"text": "output"}, {"instruction": "a", "input": "c", "output": "b"}, Text("b")),
        ("context=", {"prompt": "a", "completion": "b", "context": "c"}, Pair("a", "b")),
    ],
)
def test_columns_apply_to_given_rows(columns, row, sample):
    records = read_dataset(FinetuneOptions(columns=columns), [row])
    # A server gets the records as JSON, and no columns.
    sent = json.loads(json.dumps([record.fields for record in records]))
    assert [row.sample for row in check_rows(files.numbered(sent))] == [sample]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("title=prompt", "'title' is not a field"),
        ("prompt=title,completion=bdy", "names 'bdy', .* It has 'title', 'body'"),
        ("prompt=a,completion=b", "line 1: .* those of --columns: a, b"),
    ],
)
def test_wrong_columns_are_named(tmp_path, columns, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, "a.csv", "title,body\nx,y\n", columns=columns)


def test_what_is_no_dataset(tmp_path):
    with (tmp_path / "large.json").open("wb") as file:
        file.truncate(files.MAX_DATASET_BYTES + 1)
    for name, message in (
        ("large.json", "larger than"),
        ("absent.json", "No such file"),
    ):
        with pytest.raises(InputError, match=message):
            read_records(str(tmp_path / name))


def test_a_hub_dataset_goes_through_the_extra(monkeypatch):
    class Loaded(list):
        data = types.SimpleNamespace(nbytes=1)

    def load_dataset(repository, name, split):
        return Loaded([{"text": f"{repository} {name} {split}"}])

    monkeypatch.setitem(sys.modules, "datasets", types.SimpleNamespace(load_dataset=load_dataset))
    assert read_records("a/b:c", split="test") == [("a/b:c, row 1", {"text": "a/b c test"})]
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"a/b is not a file.*raysharded\[datasets\]"):
        read_records("a/b")


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return datasets


def test_so_do_parquet_and_a_datasets_folder(tmp_path, datasets):
    datasets.Dataset.from_list(ROWS).to_parquet(file := tmp_path / "data/train.parquet")
    for name in (file, file.parent):
        assert [row.sample for row in check_rows(read_records(str(name)))] == EXPECTED
    with pytest.raises(InputError, match="cannot load it"):
        read_records(str(file.parent), split="test")
    renamed = read_records(str(file), columns="text=output")
    assert [row.sample for row in check_rows(renamed)] == [Text(row["output"]) for row in ROWS]


def test_a_folders_encoding_must_be_named_too(tmp_path, datasets):
    (folder := tmp_path / "data").mkdir()
    (folder / "train.csv").write_bytes("prompt,completion\na,你好\n".encode("gbk"))
    with pytest.raises(InputError, match="--encoding"):
        read_records(str(folder))
    assert check_rows(read_records(str(folder), encoding="gbk"))[0].sample == Pair("a", "你好")


def calling(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    schema = {"properties": {name: {"type": "string"} for name in arguments}}
    return {
        "messages": [TURNS[0], {"role": "assistant", "content": "", "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
    }


def chats(rows):
    return [Chat(row["messages"], [1], row["tools"]) for row in rows]


def test_arrow_adds_no_null_keys(tmp_path, datasets):
    rows = [calling(city="Oslo"), calling(day="Monday", where={"x": [{"y": 1}, {"z": 2}]})]
    dataset = datasets.Dataset.from_list(rows)
    assert dataset[0] != rows[0]
    dataset.to_parquet(file := tmp_path / "a.parquet")
    for records in (
        read_records(str(file)),
        read_dataset(FinetuneOptions(), dataset),
        read_dataset(FinetuneOptions(), dataset.to_iterable_dataset()),
    ):
        assert [row.sample for row in check_rows(records)] == chats(rows)


def test_a_null_written_in_json_stays(tmp_path, datasets):
    rows = [calling(city=None, day="Monday"), calling(hours=[1, None])]
    assert read(tmp_path, "a.json", json.dumps(rows)) == chats(rows)
    assert [row.sample for row in check_rows(read_dataset(FinetuneOptions(), rows))] == chats(rows)
    as_text = [{name: json.dumps(value) for name, value in row.items()} for row in rows]
    stored = [datasets.Dataset.from_list(as_text)]
    if hasattr(datasets, "Json"):
        features = datasets.Features(dict.fromkeys(rows[0], datasets.List(datasets.Json())))
        stored.append(datasets.Dataset.from_list(rows, features))
    for dataset in stored:
        records = read_dataset(FinetuneOptions(), dataset)
        assert [row.sample for row in check_rows(records)] == chats(rows)
