"""Reasoning and tool calls in `/v1/chat/completions`, as OpenAI's client sees them."""

import json
import logging
from itertools import count
from types import SimpleNamespace

import pytest

from tests import scripted, support
from tests.scripted import call
from tests.serving import servers

jsonschema = pytest.importorskip("jsonschema")

PATH = "/v1/chat/completions"
PARAMETERS = {
    "weather": {
        "type": "object",
        "$defs": {"city": {"enum": ["北京", "Oslo"]}},
        "properties": {"city": {"$ref": "#/$defs/city"}},
        "required": ["city"],
    },
    "time": {"type": "object", "properties": {}},
}
TOOLS = [
    {"type": "function", "function": {"name": n, "parameters": p, "strict": False}}
    for n, p in PARAMETERS.items()
]
HELLO = {"model": "tiny", "messages": [{"role": "user", "content": "a"}]}
ASK = HELLO | {"tools": TOOLS}
THOUGHT = "<think>\nHm.\n</think>\n\n"


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def complete(request, thinker):
    def run(**body):
        completions = thinker.openai.chat.completions
        if not request.param:
            return completions.create(**body)
        with completions.stream(**body, stream_options={"include_usage": True}) as stream:
            stream.until_done()
            return stream.current_completion_snapshot

    return run


def calls_of(choice):
    calls = choice.message.tool_calls or ()
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def choice_of(server, **body):
    response = server.call(PATH, body)
    assert response.status == 200, response.text
    return response.json["choices"][0]


def test_a_tool_loop(complete, replies):
    turn = THOUGHT + call("weather", '{"city": "北京"}') + call("time", "{}")
    replies.say(turn, "Dry at noon.")
    first = complete(**ASK)
    [choice] = first.choices
    assert calls_of(choice) == [("weather", {"city": "北京"}), ("time", {})]
    assert choice.finish_reason == "tool_calls" and not choice.message.content
    assert choice.message.reasoning_content == choice.message.reasoning == "Hm."
    assert first.usage.completion_tokens_details.reasoning_tokens == len("\nHm.\n") + 1

    ids = [call.id for call in choice.message.tool_calls]
    results = [
        {"role": "tool", "tool_call_id": ids[1], "content": "noon"},
        {"role": "tool", "tool_call_id": ids[0], "content": "dry"},
    ]
    second = complete(
        **ASK | {"messages": [*ASK["messages"], choice.message.model_dump(), *results]}
    )
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == (
        "Dry at noon.",
        "stop",
    )
    expected = f"{turn}<|im_end|><|im_start|>tool dry<|im_end|><|im_start|>tool noon"
    assert "".join(expected.split()) in "".join(replies.prompts[1].split())
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 16


def test_a_call_s_first_delta_has_its_id_and_name(thinker, replies):
    replies.say(call("weather", '{"city": "Oslo"}'))
    deltas = [event["choices"][0]["delta"] for event in thinker.events(PATH, ASK)]
    first, *rest = (delta["tool_calls"][0] for delta in deltas if "tool_calls" in delta)
    assert first["id"].startswith("call_") and first["index"] == 0
    assert first["function"] == {"name": "weather", "arguments": ""}
    assert json.loads("".join(each["function"]["arguments"] for each in rest)) == {"city": "Oslo"}


def test_a_call_that_was_only_thought_of_is_none(complete, replies):
    replies.say(f"<think>{call('time', '{}')} No.</think>Noon.")
    [choice] = complete(**ASK).choices
    assert (choice.message.content, calls_of(choice), choice.finish_reason) == ("Noon.", [], "stop")


def test_a_call_that_is_cut_off_cannot_be_run_but_can_be_sent_back(thinker, replies):
    text = call("weather", '{"city": "Oslo"}')
    body = ASK | {"max_tokens": len(replies.tokens(text[: text.index("}") + 1]))}
    replies.say(text, text, "Sorry.")
    whole = choice_of(thinker, **body)
    assert whole["finish_reason"] == "length" and "tool_calls" not in whole["message"]
    deltas = [event["choices"][0]["delta"] for event in thinker.events(PATH, body)]
    sent = "".join(c["function"]["arguments"] for d in deltas for c in d.get("tool_calls", ()))
    with pytest.raises(json.JSONDecodeError):
        json.loads(sent)
    broken = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": sent}}]}
    choice_of(thinker, **ASK | {"messages": [*ASK["messages"], broken]})
    assert "invalid_json" in replies.prompts[-1]


def test_without_parallel_calls_only_the_first_counts(complete, replies):
    replies.say(call("time", "{}") * 2)
    [choice] = complete(**ASK, parallel_tool_calls=False).choices
    assert (calls_of(choice), choice.finish_reason) == ([("time", {})], "tool_calls")


def test_stop_strings_apply_to_the_answer_only(complete, replies):
    replies.say(f"<think>x Oslo y</think>Os{call('weather', json.dumps({'city': 'Oslo'}))}a Oslo b")
    [choice] = complete(**ASK, stop="Oslo").choices
    assert (
        choice.message.reasoning == "x Oslo y"
        and choice.message.content.replace("\n", "") == "Osa "
    )
    assert calls_of(choice) == [("weather", {"city": "Oslo"})]


@pytest.mark.parametrize(
    "settings",
    [
        {"thinking_token_budget": 5},
        {"reasoning": {"max_tokens": 5}},
        {"thinking": {"type": "enabled", "budget_tokens": 5}},
    ],
)
def test_a_budget_closes_the_reasoning(thinker, replies, settings):
    replies.say("<think>" + "a" * 30)
    message = choice_of(thinker, **HELLO, **settings)["message"]
    assert message["reasoning"] == "aaaaa" and set(message["content"]) == {"a"}


@pytest.mark.parametrize(
    ("settings", "thinks"),
    [
        ({}, True),
        ({"reasoning_effort": "max"}, True),
        ({"reasoning_effort": "none"}, False),
        ({"enable_thinking": False}, False),
        ({"reasoning": {"enabled": False}}, False),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, False),
        ({"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low"}, False),
    ],
)
def test_each_spelling_of_the_switch_reaches_the_template(thinker, replies, settings, thinks):
    replies.say("Yes.")
    assert choice_of(thinker, **HELLO, **settings)["message"]["content"] == "Yes."
    assert ("</think>" in replies.prompts[0]) != thinks


@pytest.mark.parametrize(
    ("parameters", "strict", "status"),
    [
        ({"properties": {"a": {"type": "float"}}}, False, 200),
        ({"properties": {"a": {"type": "float"}}}, True, 400),
        ({"properties": {}, "required": ["a"]}, True, 200),
        ({"properties": {}, "allOf": [{"properties": {"a": {}}, "required": ["a"]}]}, True, 200),
    ],
)
def test_only_a_strict_tool_needs_an_enforceable_schema(thinker, parameters, strict, status):
    function = {"name": "f", "parameters": parameters, "strict": strict}
    body = {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    assert thinker.call(PATH, HELLO | body | {"max_tokens": 1}).status == status


def test_with_none_the_model_sees_no_tools(thinker, replies):
    replies.say("a", call("time", "{}"))
    choice_of(thinker, **HELLO, tools=[])
    assert "tool_calls" not in choice_of(thinker, **ASK, tool_choice="none")["message"]
    assert replies.prompts[0] == replies.prompts[1]


WEATHER = {"type": "function", "function": {"name": "weather"}}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [WEATHER]}}


@pytest.mark.parametrize("tool_choice", ["required", WEATHER, ALLOWED], ids=range(3))
def test_a_random_model_is_made_to_call_after_its_reasoning(thinker, tool_choice):
    think = thinker.runtime.tokenizer.added_tokens["<think>"]
    answer = thinker.openai.chat.completions.create(
        **ASK,
        tool_choice=tool_choice,
        parallel_tool_calls=False,
        n=12,
        seed=0,
        logit_bias={think: 30},
        extra_body={"thinking_token_budget": 6},
    )
    assert {choice.finish_reason for choice in answer.choices} == {"tool_calls"}
    assert any(getattr(choice.message, "reasoning", "") for choice in answer.choices)
    calls = [call for choice in answer.choices for call in calls_of(choice)]
    expected = set(PARAMETERS) if tool_choice == "required" else {"weather"}
    assert len(calls) == 12 and {name for name, _ in calls} == expected
    for name, arguments in calls:
        jsonschema.validate(arguments, PARAMETERS[name])


@pytest.mark.parametrize(
    ("arguments", "allowed"),
    [('{"city": "Oslo"}', True), ('{"city": "Rome"}', False), (None, True)],
)
def test_strict_tools_allow_prose_and_right_calls_only(thinker, replies, arguments, allowed):
    """A scripted token that the grammar forbids fails the request."""
    strict = [{**tool, "function": tool["function"] | {"strict": True}} for tool in TOOLS]
    replies.say(f"{THOUGHT}Fine.\n" + (call("weather", arguments) if arguments else ""))
    response = thinker.call(PATH, ASK | {"tools": strict})
    assert (response.status == 200) == allowed
    if allowed:
        [choice] = response.json["choices"]
        assert choice["message"]["content"].strip() == "Fine."
        assert choice["finish_reason"] == ("tool_calls" if arguments else "stop")


def test_with_a_response_format_the_answer_is_a_call_or_follows_it(thinker):
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": [[1]]}}}
    opening = thinker.runtime.tokenizer.added_tokens["<tool_call>"]
    answer = thinker.openai.chat.completions.create(
        **ASK,
        response_format=wanted,
        n=12,
        seed=0,
        temperature=50,
        logit_bias=dict.fromkeys((*support.byte_tokens("["), opening), 20),
        parallel_tool_calls=False,
        extra_body={"thinking_token_budget": 3},
    )
    kinds = {bool(calls_of(c)) or str(json.loads(c.message.content)) for c in answer.choices}
    assert kinds == {True, "[1]"}


def test_a_template_with_an_unknown_form_of_calls_is_refused_tools(tmp_path):
    template = "{% for m in messages %}{{ m.content }}{{ m.tool_calls | length }}{% endfor %}"
    folder = scripted.save_model(tmp_path, template + "{{ tools }}")
    with servers.in_process(folder, stages=1) as server:
        assert "has no tool calls" in server.call(PATH, ASK).text


def test_an_unknown_field_is_logged_once(thinker, logged):
    body = HELLO | {"max_tokens": 1, "mood\n": 1, "self": 1, "user": "a", "typical_p": 1.0}
    with logged.at_level(logging.WARNING):
        for _ in range(2):
            choice_of(thinker, **body)
    assert [record.args for record in logged.records] == [(repr("mood\n"),), ("'self'",)]


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        (PATH, HELLO | {"system": "a"}, "system"),
        (PATH, HELLO | {"stop_sequences": ["a"]}, "stop_sequences"),
        ("/v1/responses", {"input": "a", "reasoning_effort": "low"}, "reasoning_effort"),
        ("/v1/responses", {"input": "a", "n": 2}, "n"),
        ("/v1/messages", HELLO | {"response_format": {"type": "json_object"}}, "response_format"),
        ("/v1/completions", {"prompt": "a", "tools": TOOLS}, "tools"),
    ],
)
def test_another_api_s_field_is_refused(thinker, path, body, name):
    assert thinker.call(path, body).json["error"]["message"].startswith(f"{name} is not supported")


def test_a_stream_is_kept_alive_while_its_tokens_are_held_back(thinker, replies, monkeypatch):
    clock = SimpleNamespace(monotonic=count(step=60).__next__)
    monkeypatch.setattr("raysharded.serving.apis.exchange.time", clock)
    monkeypatch.setattr("raysharded.serving.apis.chat.Chat._chunk_choices", lambda *_: ())
    replies.say("a")
    assert thinker.call(PATH, HELLO | {"stream": True}).text.startswith(": keep-alive\n\n")


@pytest.mark.parametrize("scores", [False, True])
def test_salts_separate_the_prefix_cache(thinker, scores):
    prompt = support.random_prompt(40, seed=70 + scores)

    def cached(**more):
        usage = thinker.call("/v1/completions", {"prompt": prompt, "max_tokens": 1} | more).json
        return usage["usage"]["prompt_tokens_details"]["cached_tokens"]

    cached(cache_salt="a", **{"echo": True, "logprobs": 0, "max_tokens": 0} if scores else {})
    assert [cached(), cached(cache_salt="b"), cached(cache_salt="a")] == [0, 0, 32]
