"""`evaluate` against training's validation, and against transformers with peft."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.config import LoadOptions
from raysharded.tokenization.alpaca import alpaca
from tests import scripted, support
from tests.training.reference import batch_loss, random_rows, read_log, with_adapter, write_rows

WORDS = ["one", "two", "three", "four", "five", "six"]
INSTRUCTIONS = [{"instruction": f"Say {word}.", "output": word} for word in WORDS]
PAIRS = [{"prompt": f"{w}:", "chosen": f" {w}", "rejected": f" {w[::-1]}"} for w in WORDS]
LOSS_ONLY = ["--max-new-tokens", 0]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def adapted(model, tmp_path_factory):
    """An adapter's folder, and the model as peft runs it with that."""
    folder = tmp_path_factory.mktemp("adapters") / "mine"
    return folder, support.save_adapter(model, folder)


@pytest.fixture
def evaluate(run, model, tmp_path):
    def evaluate(rows, *flags, model=model, as_json=True):
        dataset = ["--dataset", write_rows(tmp_path / "rows.jsonl", rows).name] if rows else []
        code, out, evaluate.err = run("evaluate", model, *dataset, *flags, *["--json"] * as_json)
        assert code == 0, evaluate.err
        return json.loads(out) if as_json else out

    return evaluate


@pytest.fixture
def finetune(run, model, tmp_path):
    """Returns the validation losses, from that of step 0."""

    def finetune(rows, *flags, output="out", model=model):
        dataset = ["--dataset", write_rows(tmp_path / "train.jsonl", rows)]
        usual = ["--output", output, "--steps", 2, "--lr", 0.01, "--warmup-steps", 0, "--json"]
        code, out, err = run("finetune", model, *dataset, *usual, *flags)
        assert code == 0, err
        return [figures["loss"] for figures in json.loads(out)["validations"].values()]

    return finetune


@pytest.fixture
def script(model, monkeypatch):
    return scripted.Script(monkeypatch, Checkpoint(LoadOptions(model=model)).tokenizer)


def answer_with(script, replies):
    """Each prompt gets the reply of the last key that it holds."""

    def reply(prompt):
        return replies[max(replies, key=prompt.rfind)]

    script.say(*[reply] * 100)


def column(result, name):
    return [own[name] for own in result["results"]]


def chat(*texts, **last):
    messages = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    return {"messages": [*messages[:-1], messages[-1] | last]}


@torch.no_grad()
def test_loss_is_that_of_transformers_and_peft(evaluate, model, adapted, monkeypatch):
    monkeypatch.setattr("raysharded.evaluation.measure._REQUESTS_AT_ONCE", 4)
    rows = random_rows(12)
    flags = ["--adapter", adapted[0], "--stages", 2, "--step-tokens", 20, "--limit", 9]
    result = evaluate(rows, *flags)
    oracles = support.load_oracle(model), adapted[1]
    expected = [batch_loss(oracle, rows[:9]).item() for oracle in oracles]
    assert column(result, "loss") == pytest.approx(expected, rel=1e-5)
    assert (column(result, "adapter"), result["rows"]) == ([None, "mine"], 9)
    assert (column(result, "exact"), result["samples"]) == ([None, None], [])


def test_answers_are_those_of_transformers_and_peft(evaluate, model, adapted, tmp_path):
    base, tokenizer = support.load_oracle(model), AutoTokenizer.from_pretrained(model)
    base.lm_head.weight[: support.VOCABULARY["a"]] = 0  # It would write bytes that are not text.
    base.lm_head.weight[len(support.VOCABULARY) :] = 0
    for part in (base, tokenizer):
        part.save_pretrained(tmp_path / "letters")
    rows = [{"prompt": f"{word} and" * n, "completion": " x"} for n, word in enumerate(WORDS, 1)]
    flags = ["--adapter", adapted[0], "--max-new-tokens", 6, "--samples", 4]
    result = evaluate(rows, *flags, model="letters")
    oracles = base, with_adapter(tmp_path / "letters", adapted[0])
    for row, sample in zip(rows[:4], result["samples"], strict=True):
        said = [support.oracle_greedy(own, tokenizer.encode(row["prompt"]), 6) for own in oracles]
        assert [own["text"] for own in sample["answers"]] == [
            text.strip() for text in tokenizer.batch_decode(said)
        ]
    assert any(own["answers"][0] != own["answers"][1] for own in result["samples"])


@pytest.mark.parametrize(
    "reading",
    [[], ["--train-on-prompt", "--cutoff-len", 24, "--truncate", "left", "--use-eos-token", 0]],
)
def test_loss_is_the_val_loss_of_each_checkpoint(evaluate, finetune, reading):
    rows = [*INSTRUCTIONS, chat("a", "b", "c", "d"), {"text": "the end " * 30}, chat("e", "")]
    reading = [*reading, "--val-set-size", 0.5, "--seed", 7]
    val_losses = finetune(rows, *reading, "--quantize", "int4", "--save-steps", 1)
    result = evaluate(rows, *reading, *LOSS_ONLY, "--adapter=out/checkpoint-1", "--adapter=out")
    assert column(result, "loss") == pytest.approx(val_losses, rel=1e-5)
    assert column(result, "adapter") == [None, "checkpoint-1", "out"]
    assert "int4" in result["weights"] and column(result, "trained_on") == [None] * 3


def test_a_config_file_gives_the_rows_that_its_run_validates_on(evaluate, tmp_path):
    write_rows(tmp_path / "train.jsonl", INSTRUCTIONS)
    write_rows(tmp_path / "held.jsonl", INSTRUCTIONS[:1])

    def count(settings, rows=None):
        (tmp_path / "c.yaml").write_text(f"dataset: train.jsonl\nlr: 1\n{settings}")
        return evaluate(rows, "--config", "c.yaml", *LOSS_ONLY)["rows"]

    assert count("val_set_size: 2") == 2 and count("eval_dataset: held.jsonl") == 1
    assert count("val_set_size: 2", INSTRUCTIONS[:3]) == 3 and "trains on" not in evaluate.err
    assert count("") == 6 and "the rows that it trains on" in evaluate.err


def test_each_is_asked_in_its_own_format_on_the_first_adapters_weights(evaluate, finetune, script):
    finetune(INSTRUCTIONS, "--template", "alpaca-lora", "--quantize", "int8", output="a")
    finetune(INSTRUCTIONS, "--quantize", "none", output="b")
    answer_with(script, {"": "one"})
    flags = ["--adapter", "a", "--adapter", "b"]
    out = evaluate(INSTRUCTIONS[:1], *flags, as_json=False)
    own = "<|im_start|>user\nSay one.<|im_end|>\n<|im_start|>assistant\n"
    assert [prompt.replace("> ", ">") for prompt in script.prompts] == [
        own,
        "<s>" + alpaca("Say one.", "", False, "", ()),
        own,
    ]
    assert [line.split()[-1] for line in out.splitlines()[3:6]] == ["chat", "alpaca-lora", "chat"]
    assert "The prompts differ" in out and "b was trained on other weights (unquantized)" in out
    assert "The prompts differ" not in evaluate(
        INSTRUCTIONS, *flags, "--template=chat", as_json=False
    )


def test_a_base_without_a_chat_template_borrows_the_adapters(evaluate, finetune, tmp_path):
    bare = scripted.save_model(tmp_path / "bare")
    (bare / "chat_template.jinja").rename("t.jinja")
    rows = [chat(word, word) for word in WORDS]
    val_losses = finetune(rows, "--chat-template", "t.jinja", "--val-set-size", 2, model=bare)
    result = evaluate(rows, "--adapter", "out", "--val-set-size", 2, *LOSS_ONLY, model=bare)
    assert column(result, "loss") == pytest.approx(val_losses, rel=1e-5)
    assert column(result, "formats") == [["chat of out"]] * 2


@pytest.mark.parametrize("flags", [[], ["--train-on-prompt"]])
def test_what_matches(evaluate, script, flags):
    tools = {"tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}]}
    calls = [{"function": {"name": "f", "arguments": {"a": 1, "b": "x"}}}]
    cases = [
        (chat("Q0", "yes"), " yes\n", True),
        (chat("Q1", "yes"), "Yes", False),
        (chat("Q2", "a b"), "a  b", False),
        (chat("Q3", "yes", reasoning="hm"), "<think>\nother\n</think>\n\nyes", True),
        (chat("Q4", "<think>hm</think>yes"), "yes", True),
        (chat("first", "early", "Q5", "late"), "late", True),
        (chat("Q6", "early", "last", "masked", weight=0), "early", True),
        (chat("Q7", "", tool_calls=calls) | tools, scripted.call("f", '{"b":"x","a":1}'), True),
        (chat("Q8", "", tool_calls=calls) | tools, scripted.call("f", '{"b":"x","a":2}'), False),
        ({"prompt": "Q9", "completion": " 4"}, "4 ", True),
        ({"prompt": "QA", "completion": " 4"}, "4" + " " * 80 + "2", False),
        ({"question": "QB", "answer": "4"}, "4|more", True),
    ]
    answer_with(script, {f"Q{at:X}": reply for at, (_, reply, _) in enumerate(cases)})
    rows = [{"text": "No answer."}, *(row for row, _, _ in cases)]
    result = evaluate(rows, *flags, "--samples", 99, "--max-new-tokens", 60, "--stop", "|")
    [scores] = result["results"]
    assert (result["rows"], scores["answers"], scores["unfinished"]) == (13, 12, 1)
    assert scores["exact"] == sum(matches for *_, matches in cases)
    assert [own["matches"] for own in result["samples"]] == [[case[2]] for case in cases]
    assert [own["prompt"] for own in result["samples"]] == [f"Q{at:X}" for at in range(12)]
    assert result["samples"][3]["answers"][0]["reasoning"] == "other"


def test_an_answer_has_room_for_the_rows_own(evaluate, script, monkeypatch):
    monkeypatch.setattr("raysharded.evaluation.measure.SPARE_TOKENS", 1)
    answer_with(script, {"": (long := "x" * 20)})
    assert column(evaluate([chat("Q", long)]), "exact") == [1]


def test_long_rows_count_only_in_the_loss(evaluate, script):
    rows = [{"prompt": "a", "completion": "b" * count} for count in (3, 50)]
    answer_with(script, {"": "bbb"})
    result = evaluate([*rows, {"prompt": "a" * 50, "completion": "b"}], "--cutoff-len", 20)
    assert (result["rows"], column(result, "answers"), column(result, "exact")) == (2, [1], [1])
    assert "count only in the loss. The first: rows.jsonl, line 2" in evaluate.err
    assert "1 row(s) were skipped" in evaluate.err


def test_text_stays_text_at_a_terminal(evaluate, script):
    answer_with(script, {"": "[/red] :smile:\n\x1b[2J"})
    out = evaluate([chat("[bold]Q\x07", "日本")], as_json=False)
    assert out.splitlines()[-5:] == [
        "rows.jsonl, line 1",
        "  prompt     [bold]Q\\x07",
        "  expected   日本",
        "  (base)   x [/red] :smile:",
        "             \\x1b[2J",
    ]


@torch.no_grad()
def test_preferences(evaluate, model, adapted):
    result = evaluate(PAIRS, "--adapter", adapted[0], *LOSS_ONLY)
    tokenizer = AutoTokenizer.from_pretrained(model)

    def logprob(oracle, row, side):
        start = len(tokenizer.encode(row["prompt"]))
        ids = [*tokenizer.encode(row["prompt"] + row[side]), tokenizer.eos_token_id]
        loss = batch_loss(oracle, [{"input_ids": ids, "labels": [-100] * start + ids[start:]}])
        return -loss.item() * (len(ids) - start)

    sums = torch.tensor(
        [
            [[logprob(oracle, row, side) for side in ("chosen", "rejected")] for row in PAIRS]
            for oracle in (support.load_oracle(model), adapted[1])
        ]
    )
    margins, [tokens, _] = sums[..., 0] - sums[..., 1], column(result, "tokens")
    losses = (-sums[..., 0].sum(1) / tokens).tolist()
    assert column(result, "loss") == pytest.approx(losses, rel=1e-5)
    assert column(result, "preferred") == (margins > 0).sum(1).tolist()
    assert column(result, "improved") == [None, (margins[1] > margins[0]).sum().item()]


def test_improved_is_the_reward_accuracy_of_dpo(evaluate, finetune, tmp_path):
    finetune(PAIRS, "--objective", "dpo", "--val-set-size", 4)
    result = evaluate(PAIRS, "--adapter", "out", "--val-set-size", 4, *LOSS_ONLY)
    assert (
        column(result, "improved")[1] == 4 * read_log(tmp_path / "out")[-1]["val_reward_accuracy"]
    )


def test_rewards(evaluate, script, adapted, tmp_path):
    (tmp_path / "r.py").write_text(
        "def right(completions, answer, **_):\n"
        "    return [a and c[0]['content'] == a for c, a in zip(completions, answer)]\n"
        "def tokens(completion_ids, answer):\n"
        "    print('This is no part of the result.')\n"
        "    return [a and len(ids) for ids, a in zip(completion_ids, answer)]\n"
    )
    rows = [{"prompt": chat(f"Q{a}")["messages"], "answer": a} for a in ("1", "2", None)]
    answer_with(script, {"Q1": "1", "Q2": "no", "QNone": "unscored"})
    flags = ["--reward=r.py:right", "--reward=r.py:tokens", "--reward-weights", 1, 10]
    result = evaluate(rows, *flags, "--adapter", adapted[0])
    assert column(result, "reward") == [(1 + 10 * 2 + 10 * 3) / 2] * 2
    assert column(result, "loss") == column(result, "exact") == [None, None]
    assert (result["samples"][1]["prompt"], result["samples"][1]["matches"]) == ("Q2", None)
    assert evaluate(rows, *flags, as_json=False).splitlines()[3].split() == ["(base)", "25.5000"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--dataset"),
        ("--dataset bad.jsonl", "bad.jsonl, line 1: the row has no output"),
        ("--dataset rows.jsonl --cutoff-len 4", "Nothing is left to evaluate"),
        ("--dataset rows.jsonl --cutoff-len 99 --max-context 50", "the context's 50, not 99"),
        ("--dataset rows.jsonl --limit 0", "not a positive whole number"),
        ("--dataset rows.jsonl --adapter ./absent", "absent"),
        ("--dataset rows.jsonl --reward r.py:f", "There is no file r.py"),
        ("--dataset rows.jsonl --reward r.py:f --objective sft", "does not go with"),
        ("--dataset rows.jsonl --objective grpo --max-new-tokens 0", "nothing to measure"),
    ],
)
def test_mistakes_are_found_before_loading(run, model, tmp_path, flags, message):
    write_rows(tmp_path / "rows.jsonl", INSTRUCTIONS)
    write_rows(tmp_path / "bad.jsonl", [{"instruction": "a"}])
    code, out, err = run("evaluate", model, *flags.split())
    assert (code, out, err.count("\n")) == (2, "", 1) and message in err


def test_prompts_that_nothing_scores_get_a_note_and_no_empty_table(evaluate):
    flags = ["--objective", "grpo", "--max-new-tokens", 1, "--samples", 0]
    text = evaluate([{"prompt": "one"}], *flags, as_json=False)
    assert "no --reward scored" in text and "(base)" not in text.splitlines()
