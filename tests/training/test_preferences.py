"""Which tokens a preference row becomes, however it is spelled."""

import csv
import json
import logging

import pytest

from raysharded import InputError
from raysharded.config import FinetuneOptions, TrainOptions
from raysharded.training import examples, parallel
from raysharded.training.files import numbered, read_dataset
from raysharded.training.pairs import PairEncoder
from raysharded.training.preferences import check_preferences
from raysharded.training.rows import check_rows
from tests.training.test_examples import TURNS, Reader


def turns(*texts, roles=("user", "assistant")):
    return [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]


def answer(text):
    return [{"role": "assistant", "content": text}]


ASKED = [{"role": "system", "content": "Be brief."}, *turns("Hi", "Hello.", "Sky?")]
GOOD, BAD = answer("Blue."), answer("Green, I think.")
TEXTS = {"chosen": "Blue.", "rejected": "Green, I think."}
LISTS = {"chosen": GOOD, "rejected": BAD}
WHOLE = {"chosen": ASKED + GOOD, "rejected": ASKED + BAD}
ALPACA = {"instruction": "Sky?", "input": "", "system": "Be brief.", "history": [["Hi", "Hello."]]}
SHAREGPT = [
    {"from": who, "value": message["content"]}
    for who, message in zip(("system", "human", "gpt", "human"), ASKED, strict=True)
]
SPELLINGS = {
    "explicit": {"prompt": ASKED} | LISTS,
    "implicit": WHOLE,
    "repeated": {"prompt": ASKED} | WHOLE,
    "ultrafeedback": {"prompt": "Sky?", "messages": ASKED + GOOD, "score_chosen": 8} | WHOLE,
    "text answers": {"prompt": ASKED} | TEXTS,
    "alpaca": ALPACA | TEXTS,
    "alpaca with messages": ALPACA | LISTS,
    "sharegpt": {"conversations": SHAREGPT}
    | {side: {"from": "gpt", "value": text} for side, text in TEXTS.items()},
    "openai": {
        "input": {"messages": ASKED, "tools": [], "parallel_tool_calls": True},
        "preferred_output": GOOD,
        "non_preferred_output": BAD,
    },
    "beside a supervised row": {"messages": ASKED + GOOD, "rejected_response": "Green, I think."},
}


@pytest.fixture(scope="module")
def reader(tiny):
    return Reader(tiny, TURNS)


def encoder(reader, cutoff=2048, **options):
    return PairEncoder(reader.prompts(cutoff, "chat"), TrainOptions(objective="dpo", **options))


def encode(reader, *rows, **options):
    return encoder(reader, **options).encode(check_preferences(numbered(rows)))


def texts(reader, row, **options):
    """For each example: what does not count, and what does."""
    [pair] = encode(reader, row, **options).pairs()
    return [
        (reader.inner.decode(each.tokens[~each.counted]), reader.counted(each))
        for each in pair.examples
    ]


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_pair_also_from_a_table(reader, tmp_path, name):
    row = SPELLINGS[name]
    with (tmp_path / "rows.csv").open("w") as file:
        cells = (value if isinstance(value, str) else json.dumps(value) for value in row.values())
        csv.writer(file).writerows([row, cells])
    [record] = read_dataset(FinetuneOptions(dataset=tmp_path / "rows.csv"))
    ids = reader.inner.apply_chat_template(ASKED, add_generation_prompt=True, return_dict=False)
    prompt = reader.inner.decode(ids)
    expected = [(prompt, "Blue.</s>"), (prompt, "Green, I think.</s>")]
    assert texts(reader, row) == texts(reader, record.fields) == expected


def test_a_text_prompt_is_raw_beside_texts_and_a_message_beside_messages(reader):
    assert texts(reader, {"prompt": "Sky?"} | TEXTS)[0] == ("<s> Sky?", "Blue.</s>")
    assert texts(reader, {"prompt": "Sky?"} | LISTS) == texts(reader, {"question": "Sky?"} | TEXTS)


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [("It is blue", "It is black", "It is"), ("a b c", "a b", "a"), ("天是蓝", "天是绿", "天是")],
)
def test_whole_texts_part_before_a_word(reader, chosen, rejected, prompt):
    found = texts(reader, {"chosen": chosen, "rejected": rejected})
    assert [asked for asked, _ in found] == [f"<s> {prompt}"] * 2
    [pair] = encode(reader, {"chosen": chosen, "rejected": rejected}).pairs()
    assert pair.chosen[0].tokens.tolist()[:-1] == reader.inner(chosen).input_ids


def test_tools_and_variables_reach_the_template(tiny):
    reader = Reader(tiny, "{{ tools[0].function.name }} {{ mood }}" + TURNS)
    tools, variables = [{"type": "function", "function": {"name": "look"}}], {"mood": "calm"}
    beside = {"tools": json.dumps(tools), "chat_template_kwargs": variables}
    inside = SPELLINGS["openai"] | {"input": {"messages": ASKED, "tools": tools}}
    rows = [SPELLINGS[name] | beside for name in ("explicit", "alpaca", "alpaca with messages")]
    first, *others = (
        texts(reader, row) for row in (*rows, inside | {"chat_template_kwargs": variables})
    )
    assert [(asked[:9], said[:4]) for asked, said in first] == [
        ("look calm", "Blue"),
        ("look calm", "Gree"),
    ]
    assert others == [first] * 3


def test_a_side_may_have_several_turns(reader, tiny):
    row = {"chosen": turns("Hi", "Who?", "Me", "Oh."), "rejected": turns("Hi", "No.")}
    assert [said for _, said in texts(reader, row)] == ["Who?</s>Oh.</s>", "No.</s>"]
    forgetful = Reader(tiny, TURNS.replace("m.content", "m.content if loop.last else '-'"))
    row["chosen"][0] = row["rejected"][0] = {"role": "user", "content": "-"}
    [pair] = encode(forgetful, row).pairs()
    assert [*map(reader.counted, pair.chosen)] == ["Who?</s>", "Oh.</s>"]
    assert [*map(reader.counted, pair.rejected)] == ["No.</s>"]


def test_an_answer_in_json_stays_text(reader):
    row = {"prompt": "a", "chosen": '{"value": 3}', "rejected": '[{"role": "cook"}]'}
    assert [said for _, said in texts(reader, row)] == [
        '{"value": 3}</s>',
        '[{"role": "cook"}]</s>',
    ]


@pytest.mark.parametrize("truncate", ["left", "right"])
def test_both_sides_keep_the_same_prompt_at_any_cutoff(reader, truncate):
    row = {"prompt": "0 1 2 3 4 5 6 7 8 9", "chosen": "x", "rejected": "y z y z y z y z y z"}
    [whole] = encode(reader, row).pairs()
    prompt, longest = whole.chosen[0].counted.argmax(), len(whole.rejected[0].tokens)
    for cutoff in range(2, longest + 1):
        encoded = encode(reader, row, cutoff=cutoff, truncate=truncate)
        if truncate == "right" and cutoff <= prompt:
            assert (len(encoded.skipped), encoded.pairs()) == (1, [])
            continue
        [[good, bad]] = (pair.examples for pair in encoded.pairs())
        kept = good.tokens[~good.counted].tolist()
        assert kept == bad.tokens[~bad.counted].tolist()
        assert kept[0] == whole.chosen[0].tokens[0] and len(kept) >= min(cutoff // 2, prompt)
        assert kept[1:] == whole.chosen[0].tokens[prompt - len(kept) + 1 : prompt].tolist()
        assert (len(bad.tokens), len(encoded.cut)) == (cutoff, cutoff < longest)


def test_pairs_that_teach_nothing_are_skipped_and_named(reader, caplog):
    rows = [
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {"prompt": "a", "chosen": "b", "rejected": " "},
        {"chosen": turns("a", "b"), "rejected": turns("a", "b")},
        {"prompt": "a", "chosen": "b " * 99 + "c", "rejected": "b " * 99 + "d"},
        {"instruction": "a", "history": [["b", "c"]], "chosen": "", "rejected": "d"},
        {"chosen": turns("a"), "rejected": turns("a", "b")},
    ]
    with caplog.at_level(logging.INFO):
        examples.report(encoded := encode(reader, *rows, cutoff=80), 80)
    assert (len(encoded.pairs()), len(encoded.skipped), encoded.rows) == (1, 5, 6)
    _, empty, alike = caplog.messages
    assert empty.startswith("3 row(s) were skipped for a side with no answer") and "row 2" in empty
    assert alike.startswith("2 row(s) were skipped for the same chosen") and "row 3" in alike
    with pytest.raises(InputError, match="every row has the same chosen and rejected"):
        examples.report(encode(reader, rows[2]), 80)


def test_columns_name_the_sides(reader):
    options = FinetuneOptions(columns="question=Title,chosen=a,rejected=chosen")
    row = {"Title": "Sky?", "a": "Blue.", "chosen": "Green, I think.", "preferred_output": "x"}
    [record] = read_dataset(options, [row])
    assert texts(reader, record.fields) == texts(reader, {"question": "Sky?"} | TEXTS)


def test_workers_give_the_same_pairs(reader, monkeypatch):
    monkeypatch.setattr(parallel, "_LEAST_ROWS", 1)
    monkeypatch.setattr(parallel, "_PART_ROWS", 4)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    rows = [*SPELLINGS.values(), {"chosen": "a b", "rejected": "a b"}]
    checked = check_preferences(numbered(rows))
    assert parallel.encode_rows(encoder(reader), checked) == encode(reader, *rows)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": "b"}, "no rejected; .* go with --objective sft"),
        ({"prompt": "a", "rejected": "b"}, "no chosen; .*--columns chosen="),
        ({"messages": turns("a"), "rejected": "b"}, "no chosen"),
        ({"title": "a"} | TEXTS, "no prompt.*--columns instruction="),
        ({"text": "a"} | TEXTS, "--columns instruction=text"),
        (LISTS, "no prompt"),
        ({"chosen": turns("a", "b"), "rejected": turns("c", "b")}, "no prompt"),
        (WHOLE | {"rejected": ASKED[:1] + turns("a", "b")}, "with a message of the user"),
        (WHOLE | {"prompt": "Sea?"}, "does not hold prompt"),
        (WHOLE | {"prompt": turns("Sea?")}, "another prompt than prompt"),
        (WHOLE | {"images": ["a.png"]}, "no place for images"),
        (WHOLE | {"weight": 0.5}, "cannot be weighted"),
        (WHOLE | {"input_ids": [1, 2]}, "not as input_ids"),
        ({"prompt": "a", "system": "b"} | TEXTS, "--columns instruction=prompt"),
        ({"prompt": "a", "output": "Red."} | TEXTS, "output is a third answer"),
        ({"prompt": "a", "chosen": True, "rejected": "b"}, "chosen in the row must be text"),
        ({"prompt": "a", "chosen": ["b"], "rejected": ["c"]}, "not an object with fields"),
        (SPELLINGS["openai"] | {"input": {"tools": []}}, "input has no messages"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        check_preferences(numbered([WHOLE, row]))


def test_supervised_tuning_names_the_objective_for_other_rows():
    for row in SPELLINGS.values():
        if row is not SPELLINGS["ultrafeedback"]:
            with pytest.raises(InputError, match="--objective dpo"):
                check_rows(numbered([row]))
    with pytest.raises(InputError, match="--objective grpo"):
        check_rows(numbered([{"prompt": "a"}]))
