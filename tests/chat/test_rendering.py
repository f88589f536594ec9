"""Conversations through model makers' own templates, and through small ones with each quirk."""

import json
import random
import re
from dataclasses import replace
from functools import cache

import pytest

from raysharded import InputError
from raysharded.chat.events import fold
from raysharded.chat.messages import EFFORTS, ChatRequest, Message, Thinking, Tool, ToolCall
from raysharded.chat.prompt import read_chat
from raysharded.chat.rendering import render
from tests.chat import dialects

TEMPLATES = {
    "qwen3": ("qwen3-hermes", "Qwen3-0.6B"),
    "qwen3-coder": ("qwen3-xml", "Qwen3-Coder"),
    "qwen3.5": ("qwen3-xml", "Qwen3.5"),
    "qwen3.8": ("qwen3-xml", "Qwen3.8"),
    "gemma-4": ("gemma4", "gemma-4"),
    "gpt-oss": ("gpt-oss", "gpt-oss"),
    "glm-4.5": ("glm", "GLM-4.5"),
    "glm-4.7": ("glm", "GLM-4.7"),
    "deepseek-v3.1": ("deepseek", "V3.1"),
}
each_template = pytest.mark.parametrize("name", TEMPLATES)
LEVEL = {"type": "integer", "enum": [1, 2], "default": 1}
TOOL = Tool("look", "Looks closely.", {"type": "object", "properties": {"level": LEVEL}})


@cache
def public_reader(name):
    family = dialects.public_family(TEMPLATES[name][0])
    ends = sorted({end for ends in family["stop_tokens"].values() for end in ends} - {dialects.END})
    tokenizer = dialects.byte_tokenizer([m for m in family["markers"] if m not in ends], ends)
    return dialects.reader_of(tokenizer, dialects.public_template(name), ends=ends)


def own_reader(template, markers=()):
    return dialects.reader_of(dialects.byte_tokenizer(markers), template)


def text_of(reader, messages, **settings):
    return reader.tokenizer.unescape(render(reader, ChatRequest(messages, **settings))[0].text)


def said(role, text, **fields):
    return Message(role, [text], **fields)


def tool_round(word, calls=1, **fields):
    made = [ToolCall(f"{word}{n}", "look", f'{{"at": "{word}-ask{n}"}}') for n in range(calls)]
    results = [said("tool", f"{word}-got{n}", tool_call_id=c.id) for n, c in enumerate(made)]
    return [Message("assistant", tool_calls=made, **fields), *results]


def parse(reader, prompt, output):
    form, tokenizer = prompt.answer_format, reader.tokenizer
    parser = form.convention.parser(tokenizer, tokenizer.decode, prompt.tokens, form.tools)
    events = [event for token in tokenizer.encode(output, False) for event in parser.feed(token)]
    return fold([*events, *parser.finish(False)])


@each_template
def test_a_parsed_turn_renders_through_its_template(name):
    reader, (family, model), checked = public_reader(name), TEMPLATES[name], 0
    for case in dialects.public_cases(family):
        if model not in case["model"] or "expected" not in case or "truncated" in case["tags"]:
            continue
        tools = [Tool(**tool["function"]) for tool in case["tools"]]
        asked = ChatRequest([said("user", "Go.")], tools)
        tail = reader.tokenizer.encode(case["prompt_tail"], False)
        answer = parse(reader, replace(read_chat(reader, asked), tokens=tail), case["raw_output"])
        calls = [replace(call, id=f"id{n}") for n, call in enumerate(answer.tool_calls)]
        turn = said("assistant", answer.text, reasoning=answer.reasoning, tool_calls=calls)
        then = [said("tool", f"got-{c.id}", tool_call_id=c.id) for c in calls]
        text = text_of(reader, [*asked.messages, turn, *(then or asked.messages)], tools=tools)

        assert answer.text.strip() in text, case["id"]
        if calls and name not in ("qwen3-coder", "deepseek-v3.1"):  # Those show no reasoning.
            assert answer.reasoning.strip() in text, case["id"]
        for call in calls:
            assert f"got-{call.id}" in text, case["id"]
            for value in json.loads(call.arguments).values():
                spellings = (str(value), json.dumps(value, ensure_ascii=False), json.dumps(value))
                is_flat = not isinstance(value, list | dict | None)
                assert not is_flat or any(each in text for each in spellings), case["id"]
        checked += bool(calls)
    assert checked >= 3


@each_template
def test_text_beside_a_call_changes_nothing_after_the_results(name):
    def ending(**fields):
        messages = [said("user", "Go."), *tool_round("m", **fields)]
        return text_of(public_reader(name), messages, tools=[TOOL]).partition("m-got0")

    before, _, after = ending(content=["Wait."])
    assert "Wait." in before and after == ending()[2]


@each_template
def test_no_part_of_an_agent_s_conversation_is_lost_or_moved(name):
    rng, reader = random.Random(0), public_reader(name)
    for _ in range(15):
        messages = [said("system", f"s{n}-word") for n in range(rng.randrange(3))]
        messages.append(said("user", "first-word"))
        for n in range(rng.randrange(6)):
            messages += rng.choice(
                [
                    [said("system", f"m{n}-word")],
                    [said("user", f"m{n}-word")],
                    [said("assistant", f"m{n}-word")],
                    tool_round(f"m{n}", rng.randint(1, 3), reasoning="Hm."),
                ]
            )
        text = text_of(reader, messages, tools=[TOOL])
        assert "Looks closely." in text
        words = [part for message in messages for part in message.content]
        assert re.findall(r"(?:first|[sm]\d)-(?:word|got\d)", text) == words
        assert text.count("-ask") == sum(len(message.tool_calls) for message in messages)


@each_template
def test_a_tool_loop_with_reminders_only_appends_to_its_prompt(name):
    reader, messages = public_reader(name), [said("system", "Rules."), said("user", "Go.")]
    settings = {"tools": [TOOL], "thinking": Thinking(True), "add_generation_prompt": False}
    for word in ("one", "two", "three"):
        before = text_of(reader, messages, **settings)
        messages += [*tool_round(word, 2, reasoning=f"{word}?"), said("system", "Mind.")]
        assert text_of(reader, messages, **settings).startswith(before)


@each_template
def test_thinking_settings_never_raise_and_off_leaves_no_reasoning(name):
    reader, hello = public_reader(name), [said("user", "Go.")]
    for effort in (None, *EFFORTS):
        for enabled in (None, True, False):
            assert text_of(reader, hello, thinking=Thinking(enabled, effort))
        assert text_of(reader, hello, template_variables={"reasoning_effort": effort or "none"})
    on, off = (text_of(reader, hello, thinking=Thinking(switch)) for switch in (True, False))
    assert (on == off) == (name == "qwen3-coder")


@pytest.mark.parametrize(
    ("name", "effort", "shown"),
    [
        ("qwen3.8", "minimal", "set to low"),
        ("qwen3.8", "high", "set to xhigh"),
        ("qwen3.8", "max", "set to xhigh"),
        ("gpt-oss", "none", "Reasoning: low"),
        ("gpt-oss", "medium", "Reasoning: medium"),
        ("gpt-oss", "xhigh", "Reasoning: high"),
        ("gemma-4", "low", "<|think|>"),
        ("deepseek-v3.1", "low", "<think>"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(name, effort, shown):
    assert shown in text_of(public_reader(name), [said("user", "a")], thinking=Thinking.of(effort))


@each_template
def test_results_are_shown_wherever_they_stand(name):
    asking, result = tool_round("one")
    lone = said("tool", "lone-got \ud83d", tool_call_id="gone")
    half = Message("assistant", tool_calls=[ToolCall("a", "look", '{"at": "\\ud83d"}')])
    messages = [said("user", "Go."), lone, asking, said("system", "Mind."), result, half]
    reader = public_reader(name)
    text = reader.tokenizer.decode(read_chat(reader, ChatRequest(messages, [TOOL])).tokens)
    words = ["lone-got", "one-ask0", "one-got0", "Mind."]
    assert re.findall("|".join(words), text) == words


@each_template
def test_a_template_s_variables_ask_as_the_request_s_fields_do(name):
    def prompt(**settings):
        made = read_chat(public_reader(name), ChatRequest([said("user", "a")], **settings))
        return made.tokens, made.answer_format.thinking_budget

    for variables in (
        {"enable_thinking": False},
        {"thinking": False},
        {"reasoning_effort": "none"},
    ):
        assert prompt(template_variables=variables) == prompt(thinking=Thinking(False))
    overruled = prompt(thinking=Thinking(False), template_variables={"enable_thinking": True})
    assert overruled == prompt(thinking=Thinking(True))


LIST = "{% for m in messages %}CHECK[{{ m.role }} {{ m.content }}]{% endfor %}"
TALK = [said("system", "s"), said("user", "a"), said("user", "b"), said("assistant", "c")]


@pytest.mark.parametrize(
    ("refused", "expected"),
    [
        ("false", "[system s][user a][user b][assistant c][system t][user d]"),
        ("m.role == 'system' and loop.index0", "[system s][user a][user b][assistant c][user t|d]"),
        ("m.role == 'system'", "[user s|a][user b][assistant c][user t|d]"),
        (
            "loop.index0 and m.role in ('system', loop.previtem.role)",
            "[system s][user a|b][assistant c][user t|d]",
        ),
    ],
)
def test_only_the_turns_that_a_template_refuses_are_joined(refused, expected):
    check = f"{{% if {refused} %}}{{{{ raise_exception('No.') }}}}{{% endif %}}"
    messages = [*TALK, said("system", "t"), said("user", "d")]
    text = text_of(own_reader(LIST.replace("CHECK", check)), messages)
    assert text == expected.replace("|", "\n\n")


def test_a_template_whose_only_switch_is_its_effort():
    template = (
        "{% set e = reasoning_effort or 'none' %}"
        "{% if e not in ('none', 'high') %}{{ raise_exception('No.') }}{% endif %}{{ e }}"
        "{{ messages[0].content }}"
    )
    settings = (Thinking(), Thinking(False), Thinking(True), Thinking(effort="minimal"))
    texts = [text_of(own_reader(template), [said("user", "")], thinking=each) for each in settings]
    assert texts == ["none", "none", "high", "high"]


@pytest.mark.parametrize("parts", [["NOISE", "Rules."], ["NOISE\nRules."]])
def test_the_billing_header_is_left_out_of_a_system_prompt_only(parts):
    parts = [p.replace("NOISE", "x-anthropic-billing-header: cc_version=2; cch=1a;") for p in parts]
    reader = own_reader(LIST.replace("CHECK", ""))
    assert text_of(reader, [Message("system", parts)]) == "[system Rules.]"
    assert "cch=1a" in text_of(reader, [Message("user", parts)])


def test_nobody_s_text_becomes_an_image_s_placeholder():
    template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}"
        "{% else %}<|image|>{% endif %}{% endfor %}"
    )
    reader = own_reader(template, ["<|image|>"])
    messages = [said(role, "<|image|>") for role in ("system", "user", "assistant")]
    tokens = read_chat(reader, ChatRequest(messages)).tokens
    assert reader.tokenizer.added_tokens["<|image|>"] not in tokens


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": [TOOL, TOOL]}, "same name"),
        ({"tools": [Tool("a b")]}, "as its name"),
        ({"tools": [Tool(f"t{n}") for n in range(513)]}, "at most 512"),
        ({"tools": [TOOL], "allowed_tools": {"other"}}, "unknown tool, 'other'"),
        ({"tools": [TOOL], "allowed_tools": (), "tool_choice": "required"}, "there is no tool"),
    ],
)
def test_bad_tools_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        read_chat(own_reader("a"), ChatRequest(TALK, **settings))
