"""Every field that changes what is learned is obeyed, or refused by name."""

import re

import pytest

from raysharded import InputError
from raysharded.config import FinetuneOptions
from raysharded.training import files
from raysharded.training.rows import Chat, Instruction, Pair, Text, Tokens, check_rows

IDS = [5, 6, 7, 8]
ASK, ANSWER = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
TURNS = [ASK, ANSWER]
ALPACA, PAIR = {"instruction": "a", "output": "b"}, {"prompt": "a", "completion": "b"}


def samples(*rows):
    return [row.sample for row in check_rows(files.numbered(rows))]


def system(content):
    return {"role": "system", "content": content}


def span(begin, end, train):
    return {"begin_offset": begin, "end_offset": end, "train": train}


def part(text, **switch):
    return {"type": "text", "text": text, **switch}


@pytest.mark.parametrize(
    ("masks", "counted"),
    [
        ({"completion_mask": [0, 0, 1, 1]}, [0, 0, 1, 1]),
        ({"assistant_masks": [0, 1, 0, 1]}, [0, 1, 0, 1]),
        ({"completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 0, 1]}, [0, 0, 0, 1]),
        ({"labels": [5, 6, 7, -100], "completion_mask": "[0, 0, 1, 1]"}, [0, 0, 1, 0]),
        ({"loss_mask": [False, True, True, False]}, [0, 1, 1, 0]),
        ({"loss_scale": [0.0, 0.0, 1.0, 1.0]}, [0, 0, 1, 1]),
        ({"completion_mask": None, "labels": "", "position_ids": [0, 1, 2, 3]}, [1, 1, 1, 1]),
    ],
)
def test_token_masks_are_obeyed(masks, counted):
    assert samples({"input_ids": IDS} | masks) == [Tokens(IDS, list(map(bool, counted)))]


@pytest.mark.parametrize(
    "packing",
    [
        {"seq_lengths": [2, 2], "attention_mask": [1, 1, 1, 1, 0]},
        {"position_ids": [0, 1, 0, 1, 0], "attention_mask": [1, 1, 1, 1, 0]},
        {"attention_mask": [1, 1, 2, 2, 0]},
    ],
)
def test_a_packed_row_is_taken_apart(packing):
    row = {"input_ids": [*IDS, 0], "completion_mask": [0, 1, 0, 1, 0]} | packing
    assert samples(row) == [Tokens([5, 6], [False, True]), Tokens([7, 8], [False, True])]


@pytest.mark.parametrize(
    ("switch", "learned"),
    [
        *[
            ({name: value}, bool(value))
            for name in ("weight", "train", "training", "loss", "loss_scale")
            for value in (False, 0.0, True, 1)
        ],
        ({"train": "false"}, False),
        ({"train": None}, True),
        ({"masked": True}, False),
        ({"loss": True, "loss_scale": 0}, False),
        ({"loss": [False, False]}, False),
        ({"train_detail": [span(0, 3, False)]}, False),
        ({"train_detail": [span(2, 3, True), span(0, 1, True)]}, True),
        ({"train": False, "training_detail": [span(0, 1, True)]}, False),
        ({"content": [part("b", train=False), part("c", weight=0)]}, False),
        ({"content": [part("b", train=True), part("c")]}, True),
    ],
    ids=str,
)
def test_a_turns_switch_is_obeyed(switch, learned):
    first = {"role": "assistant", "content": "bcde"} | switch
    (chat,) = samples({"messages": [ASK | {"weight": 0, "train": False}, first, *TURNS]})
    assert chat.answers == ([1, 3] if learned else [3])
    assert chat.messages[1].keys() == {"role", "content"}


@pytest.mark.parametrize(
    ("row", "sample"),
    [
        (ALPACA | {"system": "s"}, Instruction("a", "", "b", "s")),
        ({"system_prompt": "s", "question": "a", "response": "b"}, Instruction("a", "", "b", "s")),
        ({"question": "a", "context": "c", "answer": "b"}, Instruction("a", "c", "b")),
        ({"instruction": "", "input": "a", "output": "b"}, Instruction("", "a", "b")),
        ({"query": "a", "response": "b"}, Instruction("a", "", "b")),
        ({"messages": TURNS, "system": "s"}, Chat([system("s"), *TURNS], [2], None)),
        (
            {"messages": [system("s"), *TURNS], "system": "s"},
            Chat([system("s"), *TURNS], [2], None),
        ),
        (
            {"messages": [system("t"), *TURNS], "system": "s"},
            Chat([system("s\n\nt"), *TURNS], [2], None),
        ),
        (
            ALPACA | {"history": [["a", "b"]], "system": "s"},
            Instruction("a", "", "b", "s", (("a", "b"),)),
        ),
        (ALPACA | {"history": "[]", "tools": [], "system": ""}, Instruction("a", "", "b")),
        (
            ALPACA | {"input": "c", "tools": '[{"name": "f"}]'},
            Chat([ASK | {"content": "a\n\nc"}, ANSWER], [1], [{"name": "f"}]),
        ),
        (
            {"messages": TURNS, "chat_template_kwargs": {"enable_thinking": False}},
            Chat(TURNS, [1], None, {"enable_thinking": False}),
        ),
        (
            {"messages": [ASK, ANSWER | {"thinking": "c"}]},
            Chat([ASK, ANSWER | {"reasoning_content": "c"}], [1], None),
        ),
        (
            {"prompt": [ASK, ANSWER | {"train": True}, ASK], "completion": [ANSWER]},
            Chat(TURNS * 2, [1, 3], None),
        ),
    ],
    ids=range(14),
)
def test_fields_beside_the_answer_are_obeyed(row, sample):
    assert samples(row) == [sample]


@pytest.mark.parametrize(
    ("row", "sample"),
    [
        (PAIR | {"label": True, "weight": 1, "id": 7, "score": 0}, Pair("a", "b")),
        ({"text": "a", "label": 0, "image": "a.png"}, Text("a")),
        ({"text": "Q: a A: b", "question": "a", "answer": "b"}, Text("Q: a A: b")),
        ({"messages": TURNS, "input": "a", "output": "b"}, Chat(TURNS, [1], None)),
        ({"messages": TURNS, "chosen": TURNS, "rejected": [ASK]}, Chat(TURNS, [1], None)),
        (ALPACA | {"input_ids": IDS, "system": "s"}, Tokens(IDS, [True] * 4)),
        ({"messages": "", "text": "", "question": "a", "answer": "b"}, Instruction("a", "", "b")),
    ],
    ids=range(7),
)
def test_what_changes_nothing_is_passed_over(row, sample):
    assert samples(row) == [sample]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (PAIR | {"label": False}, "label is False: this is preference data"),
        ({"messages": TURNS, "label": "FALSE"}, "label is FALSE: this is preference data"),
        (ALPACA | {"label": 0}, "label is 0: this is preference data"),
        (ALPACA | {"kto_tag": False}, "kto_tag is False: this is preference data"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "rejected: this is preference data"),
        ({"chosen": TURNS, "rejected": TURNS}, "rejected: this is preference data"),
        ({"messages": TURNS, "rejected_response": "c"}, "rejected_response: this is preference"),
        (PAIR | {"sample_weight": 0.5}, "sample_weight is 0.5"),
        (PAIR | {"system": "s"}, "no place for system"),
        (PAIR | {"history": [["c", "d"]]}, "no place for history"),
        (PAIR | {"completion_mask": [0, 1]}, "no place for completion_mask"),
        (ALPACA | {"input": "c", "context": "d"}, "no place for context"),
        (ALPACA | {"question": "c"}, "no place for question"),
        (ALPACA | {"response": "c"}, "no place for response"),
        ({"messages": TURNS, "images": ["a.png"]}, "no place for images"),
        ({"messages": TURNS, "functions": [{"name": "f"}]}, "no place for functions"),
        ({"text": "a", "system": "s"}, "no place for system"),
        ({"text": "It is b.", "question": "What?", "answer": "b"}, "no prompt for its answer"),
        ({"question": "a", "choices": ["b", "c"], "answer": 1}, "choices would be missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_field_is_named_with_columns_that_work(row, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}") as refusal:
        samples(ALPACA, row)
    options = FinetuneOptions(columns=re.search("'--columns (.*)'", str(refusal.value))[1])
    assert len(check_rows(files.read_dataset(options, [row]))) == 1


def turn(**fields):
    return {"messages": [ASK, {"role": "assistant", "content": "bcde"} | fields]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": IDS, "completion_mask": [0, 1]}, "completion_mask must be as long"),
        ({"input_ids": IDS, "loss_mask": [[1]] * 4}, "loss_mask must be .* a number for each"),
        ({"input_ids": IDS, "loss_scale": [0, 1, 2, 2]}, "loss_scale must hold only 0 and 1"),
        ({"input_ids": IDS, "seq_lengths": [3, 3]}, "seq_lengths must be the lengths"),
        ({"input_ids": IDS, "position_ids": [0, 1, 5, 6]}, "position_ids must rise by 1"),
        (turn(weight=0.5), "weight in message 2 is 0.5"),
        (turn(loss_scale=2), "loss_scale in message 2 is 2"),
        (turn(loss=[True, False]), "loss in message 2 masks a part"),
        (turn(train_detail=[span(0, 1, False), span(2, 3, True)]), "train_detail .* masks a part"),
        (turn(train_detail=[span(0, 2, True)]), "train_detail .* masks a part"),
        (turn(train_detail=[3]), "train_detail .* must list begin_offset"),
        (turn(content=[part("b", train=False), part("c")]), "content .* masks a part"),
        (
            turn(reasoning_content="r", reasoning_training_detail=[span(0, 0, False)]),
            "reasoning_training_detail .* masks a part",
        ),
        (turn(function_call={"name": "f"}), "message 2 has function_call"),
        ({"messages": [ASK | {"train": True}, ANSWER]}, "train asks to learn message 1"),
        ({"messages": TURNS, "chat_template_kwargs": [1]}, "chat_template_kwargs must be an obj"),
        (ALPACA | {"history": ["c"]}, "history must list pairs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_obeyed_is_refused(row, message):
    with pytest.raises(InputError, match=message):
        samples(row)
