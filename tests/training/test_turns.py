"""A conversation is learned as serving prompts it, and as serving reads the model's answer."""
# ruff: noqa: RUF001

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from raysharded import InputError
from raysharded.chat.events import fold
from raysharded.chat.program_format import read_request
from raysharded.chat.prompt import read_chat
from raysharded.config import TrainOptions
from raysharded.evaluation.cases import CaseReader
from raysharded.training.examples import Encoder
from raysharded.training.files import numbered
from raysharded.training.pairs import PairEncoder
from raysharded.training.preferences import check_preferences
from raysharded.training.prompt_rows import PromptEncoder, check_prompts
from raysharded.training.rows import check_rows
from tests.chat.test_rendering import TEMPLATES, own_reader, public_reader

each_template = pytest.mark.parametrize("name", TEMPLATES)
THINK_IF_ASKED = ("gemma-4", "deepseek-v3.1")
ENDS = {
    "gpt-oss": ("<|return|>", "<|call|>"),
    "gemma": ("<turn|>", "<|tool_response>"),
    "glm": ("<|user|>", "<|observation|>"),
    "deepseek": ("<｜end▁of▁sentence｜>",) * 2,
    "qwen": ("<|im_end|>",) * 2,
}
"""After an answer and after a call."""
LEVEL = {"type": "integer", "enum": [1, 2], "default": 1}
SCHEMA = {"type": "object", "properties": {"at": {"type": "string"}, "level": LEVEL}}
FUNCTIONS = [{"name": n, "description": "Finds.", "parameters": SCHEMA} for n in ("look", "ask")]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def answer(content, reasoning=""):
    return says("assistant", content, reasoning=reasoning)


def calls(place, count=1, content="", reasoning=""):
    """The assistant's message and the results."""
    made = [
        {"id": f"{place}{n}", "type": "function", "function": {"name": name, "arguments": given}}
        for n, name in enumerate(("look", "ask")[:count])
        for given in [json.dumps({"at": f"{place} é", "level": n + 1}, ensure_ascii=False)]
    ]
    results = [says("tool", f"Saw {call['id']}.", tool_call_id=call["id"]) for call in made]
    return [answer(content, reasoning) | {"tool_calls": made}, *results]


SYSTEM, ASK, AGAIN = says("system", "Be brief."), says("user", "Where?"), says("user", "Sure?")
HERE, REASONED = answer("Here."), answer("There.", "Let me see.\nYes.")
CONVERSATIONS = {
    "plain": [ASK, HERE],
    "turns": [SYSTEM, ASK, HERE, AGAIN, answer("Yes.")],
    "late system": [ASK, HERE, SYSTEM, AGAIN, answer("Yes.")],
    "reasoning": [ASK, REASONED],
    "some reasoning": [SYSTEM, ASK, REASONED, AGAIN, HERE, AGAIN, REASONED],
    "calls": [SYSTEM, ASK, *calls("a"), *calls("b"), HERE, AGAIN, *calls("c")[:1]],
    "parallel calls": [ASK, *calls("a", 2), HERE],
    "text and calls": [ASK, *calls("a", 1, "Wait."), *calls("b", 1, "Again."), HERE],
    "reasoning and calls": [
        *(ASK, *calls("a", 2, reasoning="Both."), *calls("b"), *calls("c", reasoning="More.")),
        *(REASONED, AGAIN, *calls("d"), HERE),
    ],
    "everything": [SYSTEM, ASK, *calls("a", 1, "Wait.", "Hm."), *calls("b", 2, "So.", "Ah."), HERE],
}
each_conversation = pytest.mark.parametrize("messages", CONVERSATIONS.values(), ids=CONVERSATIONS)


@cache
def reader_of(name):
    reader = public_reader(name)
    return replace(reader, format=replace(reader.format, instructions="chat"))


def row_of(messages, **variables):
    tools = TOOLS if any("tool_calls" in message for message in messages) else []
    return {"messages": messages, "tools": tools, "chat_template_kwargs": variables}


def learned(reader, row):
    """The prompt and the tokens of each run that counts."""
    return runs(Encoder(reader, TrainOptions()).encode(check_rows(numbered([row]))).examples)


def runs(examples):
    return [
        (tokens[:start].tolist(), tokens[start:stop].tolist())
        for tokens, counted in examples
        for start, stop in np.flatnonzero(np.diff(counted, prepend=0, append=0)).reshape(-1, 2)
    ]


def served(reader, row, messages, **options):
    given = {name: value for name, value in row.items() if name != "messages"}
    return read_chat(reader, read_request(messages, given | options))


def generations(name, messages):
    """Each history that the server is sent, with the message that answers it."""
    for place, message in enumerate(messages):
        made, earlier = message.get("tool_calls", []), messages[:place]
        if name == "gpt-oss" and len(made) == 2:  # A call ends its turn.
            yield earlier, (first := message | {"tool_calls": made[:1]})
            yield [*earlier, first, messages[place + 1]], answer("") | {"tool_calls": made[1:]}
        elif message["role"] == "assistant":
            yield earlier, message


def check_round_trip(name, row, **options):
    reader, tokenizer = reader_of(name), reader_of(name).tokenizer
    ends = next(ends for family, ends in ENDS.items() if name.startswith(family))
    turns = zip(learned(reader, row), generations(name, row["messages"]), strict=True)
    for (prompt, (*written, end)), (earlier, message) in turns:
        expected = served(reader, row, earlier, **options)
        assert tokenizer.decode(prompt) == tokenizer.decode(expected.tokens)
        assert prompt == expected.tokens
        form = expected.answer_format
        parser = form.convention.parser(tokenizer, tokenizer.decode, prompt, form.tools)
        read = fold([*(e for token in written for e in parser.feed(token)), *parser.finish(False)])
        assert (read.reasoning, read.text) == (message["reasoning"], message["content"])
        made = [call["function"] for call in message.get("tool_calls", [])]
        assert [(call.name, json.loads(call.arguments)) for call in read.tool_calls] == [
            (call["name"], json.loads(call["arguments"])) for call in made
        ]
        assert reader.end_tokens.isdisjoint(written)
        assert tokenizer.piece(end) == ends[bool(made)]


def reasons(messages):
    return any(message.get("reasoning") for message in messages)


@each_template
@each_conversation
def test_serving_gives_the_prompt_and_reads_the_answer_back(name, messages):
    asks = name in THINK_IF_ASKED and reasons(messages)
    check_round_trip(name, row_of(messages), enable_thinking=asks or None)


@each_template
@pytest.mark.parametrize("on", [False, True])
def test_so_it_does_where_the_row_sets_thinking(name, on):
    for conversation in ("turns", "text and calls", "reasoning and calls")[: 2 + on]:
        check_round_trip(name, row_of(CONVERSATIONS[conversation], enable_thinking=on))


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "qwen3-coder"])
@pytest.mark.parametrize("form", ["<think>\n{}\n</think>\n\n", "<think>{}</think>", "{}</think>"])
def test_reasoning_in_tags_is_the_same_as_in_its_field(name, form):
    messages = [*CONVERSATIONS["everything"], AGAIN, REASONED]
    tagged = [
        m | {"content": form.format(m["reasoning"]) + m["content"], "reasoning": ""}
        if m["role"] == "assistant"
        else m
        for m in messages
    ]
    assert learned(reader_of(name), row_of(tagged)) == learned(reader_of(name), row_of(messages))


@pytest.mark.parametrize(
    ("name", "written"),
    [
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>Hm.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>So.<|return|>",
        ),
        ("gemma-4", "<|channel>thought\nHm.\n<channel|>So.<turn|>"),
        ("deepseek-v3.1", "Hm.</think>So.<｜end▁of▁sentence｜>"),
        ("glm-4.5", "\n<think>Hm.</think>\nSo.<|user|>"),
        ("glm-4.7", "Hm.</think>So.<|user|>"),
        ("qwen3", "<think>\nHm.\n</think>\n\nSo.<|im_end|>"),
        ("qwen3.8", "Hm.\n</think>\n\nSo.<|im_end|>"),
    ],
)
def test_an_instruction_s_reasoning_is_in_the_model_s_own_markup(name, written):
    reader = reader_of(name)
    [(_, tokens)] = learned(reader, {"instruction": "Why?", "output": "<think>Hm.</think>So."})
    assert tokens == reader.tokenizer.encode(written, False)


@each_template
def test_calls_need_no_ids_and_tools_no_wrapper(name):
    ask, call, first, second, end = messages = CONVERSATIONS["parallel calls"]
    bare = call | {"tool_calls": [{"function": each["function"]} for each in call["tool_calls"]]}
    results = [says("tool", result["content"]) for result in (first, second)]
    row = {"messages": [ask, bare, *results, end], "tools": [FUNCTIONS[0], json.dumps(TOOLS[1])]}
    assert learned(reader_of(name), row) == learned(reader_of(name), row_of(messages))


@each_template
@pytest.mark.parametrize("rejected", [HERE, calls("a")[0]], ids=["text", "call"])
def test_both_sides_of_a_pair_get_one_prompt(name, rejected):
    reader = reader_of(name)
    rows = [
        {"prompt": [ASK], "chosen": [REASONED], "rejected": [rejected], "tools": TOOLS},
        {"instruction": "Where?", "chosen": "Here.", "rejected": "<think>Hm.</think>There."},
    ]
    encoded = PairEncoder(reader, TrainOptions()).encode(check_preferences(numbered(rows)))
    for pair, tools in zip(encoded.pairs(), (TOOLS, []), strict=True):
        expected = served(reader, {"tools": tools}, [ASK], enable_thinking=True).tokens
        assert [prompt for prompt, _ in runs(pair.examples)] == [expected] * 2


@each_template
def test_a_prompt_for_rewards_is_serving_s(name):
    reader = reader_of(name)
    row = row_of([ASK, HERE, SYSTEM, AGAIN, *calls("a", 2, "Wait.", "Hm.")], enable_thinking=True)
    [example] = (
        PromptEncoder(reader, TrainOptions()).encode(check_prompts(numbered([row]))).examples
    )
    assert example.tokens.tolist() == served(reader, row, row["messages"]).tokens


@each_template
def test_evaluate_expects_the_row_s_own_answer(name):
    row = row_of([ASK, calls("a", 1, "Wait.", "Hm.")[0]]) | {"tools": list(map(json.dumps, TOOLS))}
    [checked] = check_rows(numbered([row]))
    reply = CaseReader(reader_of(name), TrainOptions()).read(checked).question.expected
    assert (reply.reasoning, reply.text) == ("Hm.", "Wait.")
    assert reply.tool_calls == [{"name": "look", "arguments": {"at": "a é", "level": 1}}]


def test_a_hosted_tool_is_left_out_and_listed_parameters_are_shown():
    tools = [{"type": "code_interpreter"}, {"name": "look", "parameters": [{"name": "at"}]}]
    reader = reader_of("qwen3")
    rows = check_rows(numbered([{"messages": [ASK, HERE], "tools": tools}]))
    [example] = Encoder(reader, TrainOptions()).encode(rows).examples
    text = reader.tokenizer.decode(example.tokens.tolist())
    assert '"parameters": [{"name": "at"}]' in text and "code_interpreter" not in text


def calling(**function):
    return {"messages": [ASK, says("assistant", "", tool_calls=[{"function": function}])]}


@pytest.mark.parametrize(
    ("name", "row", "problem"),
    [
        ("qwen3", row_of([ASK, REASONED], enable_thinking=False), "turns thinking off"),
        ("gemma-4", row_of([ASK, REASONED], enable_thinking=False), "turns thinking off"),
        ("deepseek-v3.1", row_of([ASK, REASONED], thinking=False), "turns thinking off"),
        ("gpt-oss", row_of([ASK, REASONED], reasoning_effort="none"), "turns thinking off"),
        ("gpt-oss", row_of([ASK, calls("a", 2)[0]]), "2 tool calls, .* one at a time"),
        ("gpt-oss", row_of([ASK, answer("<think>A</think>B", "C")]), "another in a field"),
        ("qwen3", calling(arguments={}), "has no name"),
        ("qwen3", calling(name="look", arguments="[1]"), "of look are not a JSON object"),
        ("qwen3", {"messages": [ASK, HERE], "tools": ["look"]}, "not a function with a name"),
        (
            "qwen3",
            {"messages": [ASK, HERE], "tools": [{"name": "look", "parameters": 1}]},
            "not a JSON schema",
        ),
    ],
)
def test_what_the_model_cannot_write_is_refused(name, row, problem):
    with pytest.raises(InputError, match=f"row 1: .*{problem}"):
        learned(reader_of(name), row)


PLAIN = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<eos>{% endfor %}"
    "{{ 'assistant: ' * add_generation_prompt }}"
)


@pytest.mark.parametrize("weight", [0, 1])
def test_calls_that_a_template_leaves_out_are_refused_even_if_it_lists_the_tools(weight):
    reader, (call, result) = own_reader("{{ tools | tojson }}" + PLAIN), calls("a")
    with pytest.raises(InputError, match=r"row 1: .*leaves this row's tool calls out"):
        learned(reader, row_of([ASK, call | {"weight": weight}, result, HERE]))


def test_a_system_message_that_a_template_drops_joins_the_question():
    reader = own_reader(PLAIN.replace("in messages", "in messages if m.role != 'system'"))
    [(prompt, _)] = learned(reader, row_of([SYSTEM, ASK, HERE]))
    assert reader.tokenizer.decode(prompt).startswith("user: Be brief.\n\nWhere?")


def test_tags_stay_as_they_are_written_for_a_model_without_reasoning():
    reader, tagged = own_reader(PLAIN), answer("<think> A </think> B")
    *_, (prompt, tokens) = learned(reader, row_of([ASK, tagged, AGAIN, tagged]))
    assert reader.tokenizer.decode(prompt + tokens).count(tagged["content"]) == 2
