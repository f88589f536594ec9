"""`perplexity` and `bench --tokens --check` against transformers' own loss."""

import json
import math
import random

import pytest
import torch
from transformers import AutoTokenizer

from raysharded.stage.model_runner import ModelRunner
from tests import support

TEXT = "the café, then the other.\n\nA second paragraph; “quoted”.\n" * 8
EXACT = ["--dtype", "float32", "--json"]


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return path


@torch.no_grad()
def expected_perplexity(model, windows):
    losses = [model(ids := torch.tensor([window]), labels=ids).loss.item() for window in windows]
    return math.exp(sum(losses) / len(losses))


def windows_of(folder, text, size):
    tokens = AutoTokenizer.from_pretrained(folder).encode(text)
    return [tokens[n * size : (n + 1) * size] for n in range(len(tokens) // size)]


@pytest.mark.parametrize("adapted", [False, True])
def test_windows_are_disjoint_and_the_tail_is_dropped(run, tiny, oracle, text, tmp_path, adapted):
    model = support.save_adapter(tiny, tmp_path / "a") if adapted else oracle
    flags = [
        "--context",
        50,
        "--stages",
        3,
        "--step-tokens",
        20,
        *["--adapter", tmp_path / "a"] * adapted,
    ]
    code, out, err = run("perplexity", "--model", tiny, "--text", text, *flags, *EXACT)
    windows, result = windows_of(tiny, TEXT, 50), json.loads(out)
    assert code == 0 and "unquantized" in err and result["tokens"] == 50 * len(windows) > 200
    assert result["perplexity"] == pytest.approx(expected_perplexity(model, windows), rel=1e-4)


def test_smollm(run, smollm, tmp_path):
    from pydoc_data.topics import topics

    (path := tmp_path / "text.txt").write_text(
        words := topics["assignment"][:2500], encoding="utf-8"
    )
    out = run("perplexity", "--model", smollm, "--text", path, "--context", 256, *EXACT)[1]
    expected = expected_perplexity(support.load_oracle(smollm), windows_of(smollm, words, 256))
    assert json.loads(out)["perplexity"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_text_reads_the_same_however_it_was_saved(run, tiny, text, encoding):
    clean = run("perplexity", "--model", tiny, "--text", text, *EXACT)[:2]
    text.write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert run("perplexity", "--model", tiny, "--text", text, *EXACT)[:2] == clean
    assert clean[0] == 0


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"the", [], "fewer than one window of 256. Give a longer text or --context 2"),
        (b"\0\1\2", [], "not a text file"),
        ("café".encode("cp1252"), [], "as in --encoding cp1252"),
        (b"a" * (2**25 + 1), [], "larger than 32.00 MiB"),
        (b"the", ["--context", 257], "--context must be from 2 to"),
        (b"the", ["--context", 1], "--context must be from 2 to"),
        (b"the", ["--text", "/no/such"], "Cannot read /no/such"),
    ],
    ids=range(7),
)
def test_mistakes(run, tiny, text, content, flags, message):
    text.write_bytes(content)
    code, out, err = run("perplexity", "--model", tiny, "--text", text, *flags)
    assert (code, out, err.count("\n")) == (2, "", 1) and message in err


def test_the_token_by_token_benchmark(run, tiny, oracle, text):
    text.write_text(TEXT * 8, encoding="utf-8")
    flags = ["--tokens", 60, "--check", "--text", text, "--seed", 3, "--stages", 2]
    report = json.loads(run("bench", "--model", tiny, *flags, *EXACT)[1])
    tokens = AutoTokenizer.from_pretrained(tiny).encode(TEXT * 8)
    start = random.Random(3).randint(0, len(tokens) - 2049)
    expected = expected_perplexity(oracle, [tokens[start : start + 60]])
    assert report["stepwise"]["perplexity"] == pytest.approx(expected, rel=1e-4)
    assert report["stepwise"]["median_seconds"] > 0 and len(report["stages"]) == 2


def test_the_benchmark_needs_no_text_and_fills_the_plan(run, tiny, monkeypatch):
    steps, forward = [], ModelRunner.forward
    monkeypatch.setattr(
        ModelRunner, "forward", lambda s, b: steps.append(b.input.spans) or forward(s, b)
    )
    flags = ["--tokens", 40, "--check", "--memory", "--max-batch", 5, "--step-tokens", 30]
    code, out, _ = run("bench", "--model", tiny, *flags)
    assert code == 0 and all(word in out for word in ("Median: ", "Perplexity: ", "planned peak"))
    assert max(spans.shape[1] for spans in steps) == 5
    assert max(spans[1].sum() for spans in steps) == 30
    assert max((spans[0] + spans[1]).max() for spans in steps) == 39
