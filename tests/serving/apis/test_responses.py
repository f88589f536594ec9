"""`/v1/responses`, held to the types of OpenAI's client."""

import base64
import json
import logging
import random
from dataclasses import replace
from functools import cache
from itertools import count, groupby
from types import SimpleNamespace

import pytest
from pydantic import TypeAdapter

from raysharded.chat.messages import Image
from raysharded.serving.apis.responses import Responses
from raysharded.serving.parsing.responses import ResponsesRequest
from raysharded.serving.parsing.responses_tools import Toolset
from tests import support
from tests.scripted import call
from tests.serving import servers

PATH = "/v1/responses"
CITY = {"type": "object", "properties": {"city": {"enum": ["北京", "Oslo"]}}, "required": ["city"]}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
TIME = {"type": "function", "name": "time", "parameters": NOTHING, "strict": False}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: HUNK+"}
PATCH = {"type": "custom", "name": "patch", "description": "Edits.", "format": GRAMMAR}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": CITY}
SKY = {"type": "namespace", "name": "sky", "description": "Looks up.", "tools": [WEATHER, TIME]}
HELLO = {"model": "tiny", "input": "a"}
USER = {"role": "user", "content": "a"}
THOUGHT = "<think>\nHm.\n</think>\n\n"
OSLO = call("weather", '{"city": "Oslo"}')


@cache
def adapter(name):
    return TypeAdapter(getattr(servers.openai.types.responses, name))


def checked(name, body):
    adapter(name).validate_python(body, strict=True)
    return body


def events_of(server, body):
    response = server.call(PATH, body | {"stream": True})
    assert response.status == 200, response.text
    events = []
    for number, chunk in enumerate(response.text.removesuffix("\n\n").split("\n\n")):
        name, data = chunk.split("\n")
        events.append(event := json.loads(data.removeprefix("data: ")))
        assert (name, event["sequence_number"]) == (f"event: {event['type']}", number)
        checked("ResponseStreamEvent", event)
    return events


def names_of(events):
    return [name for name, _ in groupby(e["type"].removeprefix("response.") for e in events)]


def done_items(events):
    return [event["item"] for event in events if event["type"] == "response.output_item.done"]


def whole(server, body):
    response = server.call(PATH, body)
    assert response.status == 200, response.text
    return checked("Response", response.json)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def respond(request, thinker):
    def run(**body):
        if not request.param:
            return whole(thinker, HELLO | body)
        return events_of(thinker, HELLO | body)[-1]["response"]

    return run


def read(**body):
    return ResponsesRequest(**HELLO | body).read(Toolset())


def squeezed(text):
    return "".join(text.split())


def result(item, output, kind="function_call_output"):
    return {"type": kind, "call_id": item["call_id"], "output": output}


@pytest.mark.parametrize("streamed", [False, True])
def test_the_official_client_runs_a_tool_loop(thinker, replies, streamed):
    def create(items):
        body = {"model": "tiny", "instructions": "Help.", "input": items, "tools": [WEATHER, TIME]}
        if not streamed:
            return thinker.openai.responses.create(**body)
        with thinker.openai.responses.stream(**body) as stream:
            return stream.get_final_response()

    turn = THOUGHT + "Wait." + call("weather", '{"city": "北京"}') + call("time", "{}")
    replies.say(turn, "Dry at noon.")
    first = create([USER])
    reasoning, _, weather, time = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Hm.", "Wait.")
    assert (weather.name, json.loads(weather.arguments)) == ("weather", {"city": "北京"})
    assert (time.name, time.arguments, first.status) == ("time", "{}", "completed")
    assert first.usage.output_tokens == len(replies.tokens(turn)) + 1
    assert first.usage.output_tokens_details.reasoning_tokens == len("\nHm.\n") + 1

    results = [result(dict(time), "noon"), result(dict(weather), "dry")]
    second = create([USER, *first.output, *results])
    assert second.output_text == "Dry at noon."
    expected = (
        f"system Help.<|im_end|><|im_start|>user a<|im_end|><|im_start|>assistant {turn}<|im_end|>"
        "<|im_start|>tool dry<|im_end|><|im_start|>tool noon"
    )
    assert squeezed(expected) in squeezed(replies.prompts[1])
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 16


def test_a_stream_has_every_event_in_order(thinker, replies):
    replies.say(f"{THOUGHT}Wait.{OSLO}" + call("patch", '{"input": "+é\\n"}'))
    events = events_of(thinker, HELLO | {"tools": [WEATHER, PATCH]})

    def item(text, part=()):
        inner = [f"{text}.delta", f"{text}.done"]
        inner = [f"{part}.added", *inner, f"{part}.done"] if part else inner
        return ["output_item.added", *inner, "output_item.done"]

    assert names_of(events) == [
        *("created", "in_progress"),
        *item("reasoning_text", "content_part"),
        *item("output_text", "content_part"),
        *item("function_call_arguments"),
        *item("custom_tool_call_input"),
        "completed",
    ]
    output = events[-1]["response"]["output"]
    assert done_items(events) == output and events[0]["response"]["output"] == []
    texts = [""] * len(output)
    for event in events[2:-1]:
        owner = event.get("item_id") or event["item"]["id"]
        assert owner == output[event["output_index"]]["id"]
        texts[event["output_index"]] += event.get("delta", "")
    assert texts == ["Hm.", "Wait.", '{"city": "Oslo"}', "+é\n"]


@pytest.mark.parametrize("kept", ["summary", "encrypted_content"])
def test_reasoning_comes_back_from_whichever_field_a_client_keeps(thinker, replies, kept):
    replies.say("<think>\nHm é.\n</think>\n\nYes.", "No.")
    body = HELLO | {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    events = events_of(thinker, body)
    summary = ["part.added", "text.delta", "text.done", "part.done"]
    assert names_of(events)[3:7] == [f"reasoning_summary_{name}" for name in summary]
    reasoning, message = done_items(events)
    items = [USER, {"type": "reasoning", "content": None, kept: reasoning[kept]}, message, USER]
    whole(thinker, HELLO | {"input": items})
    assert "<think>Hmé.</think>Yes." in squeezed(replies.prompts[1])


def test_reasoning_settings_reach_the_chat():
    assert read(reasoning={"effort": "low"}).thinking.effort == "low"
    assert read(reasoning={"effort": "none"}).thinking.enabled is False
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    chat = read(input=[USER, thought, USER, thought], reasoning={"context": "current_turn"})
    assert [message.reasoning for message in chat.messages] == ["", "", "", "Hm."]


def test_what_another_provider_did_is_left_out():
    foreign = [
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAAAB"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "tool_search_call", "execution": "server", "call_id": None, "arguments": {}},
    ]
    assert read(input=[USER, *foreign]) == read()


def test_images_may_be_in_messages_and_in_results():
    url = "data:image/png;base64," + base64.b64encode(b"file").decode()
    parts = [{"type": "input_text", "text": "a"}, {"type": "input_image", "image_url": url}]
    chat = read(input=[{"role": "user", "content": parts}, result({"call_id": "1"}, parts)])
    assert [(each.role, each.content) for each in chat.messages] == [
        (role, ["a", Image(b"file")]) for role in ("user", "tool")
    ]


def test_custom_and_namespaced_tools_are_functions_to_the_model(respond, replies):
    turn = call("patch", '{"input": "+a\\n"}') + call("sky__weather", '{"city": "Oslo"}')
    replies.say(turn, "Done.")
    first = respond(tools=[PATCH, SKY, {"type": "web_search"}])
    patch, weather = first["output"]
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "patch", "+a\n")
    assert (weather["namespace"], weather["name"]) == ("sky", "weather")
    assert first["tools"] == [PATCH, SKY] and "web_search" not in replies.prompts[0]
    assert "start: HUNK+" in replies.prompts[0] and replies.prompts[0].count("Looks up.") == 1

    results = [result(patch, "ok", "custom_tool_call_output"), result(weather, "dry")]
    respond(tools=[PATCH, SKY], input=[USER, patch, weather, *results])
    assert squeezed(f"{turn}<|im_end|><|im_start|>tool ok") in squeezed(replies.prompts[1])


@pytest.mark.parametrize(
    ("arguments", "kind"), [('{"diff": "+a"}', "custom_tool_call"), ('{"input": 1}', "message")]
)
def test_a_custom_tool_needs_one_text(respond, replies, arguments, kind):
    replies.say(call("patch", arguments))
    assert [item["type"] for item in respond(tools=[PATCH])["output"]] == [kind]


def test_a_search_loads_tools(respond, replies):
    deferred = WEATHER | {"defer_loading": True}
    replies.say(call("tool_search", '{"city": "Oslo"}'), OSLO + call("sky__time", "{}"))
    [search] = respond(tools=[SEARCH, deferred])["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"city": "Oslo"})
    assert "weather" not in replies.prompts[0]

    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [deferred, SKY]}
    second = respond(tools=[SEARCH, deferred], input=[USER, search, found, search, found])
    called = [(item.get("namespace"), item["name"]) for item in second["output"]]
    assert called == [(None, "weather"), ("sky", "time")]
    assert replies.prompts[1].startswith(replies.prompts[0])
    assert '{"name": "sky__time", "description"' in replies.prompts[1]


def test_deferred_tools_are_shown_if_the_client_cannot_search():
    chat = read(tools=[{"type": "tool_search"}, WEATHER | {"defer_loading": True}])
    assert [tool.name for tool in chat.tools] == ["weather"]


def test_an_item_may_add_tools():
    added = {
        "type": "additional_tools",
        "role": "developer",
        "tools": [SKY | {"name": "functions"}],
    }
    assert [tool.name for tool in read(input=[added, USER]).tools] == ["weather", "time"]


def allowing(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": list(tools)}


@pytest.mark.parametrize(
    ("choice", "mode", "allowed"),
    [
        ("none", "none", None),
        ("required", "required", None),
        ({"type": "function", "name": "time"}, "required", {"time"}),
        ({"type": "custom", "name": "patch"}, "required", {"patch"}),
        ({"type": "function", "name": "time", "namespace": "sky"}, "required", {"sky__time"}),
        (allowing("auto", TIME, {"type": "image_generation"}), "auto", {"time"}),
        (allowing("required", SKY), "required", {"sky__weather", "sky__time"}),
    ],
)
def test_tool_choices(choice, mode, allowed):
    chat = read(tools=[TIME, PATCH, SKY], tool_choice=choice)
    assert (chat.tool_choice, chat.allowed_tools) == (mode, allowed)


def test_a_random_model_is_held_to_a_choice_and_to_a_format(respond):
    settings = {"seed": 0, "max_output_tokens": 200, "reasoning": {"effort": "none"}}
    choice = {"type": "function", "name": "time"}
    [item] = respond(tools=[WEATHER, TIME], tool_choice=choice, **settings)["output"]
    assert (item["name"], item["arguments"]) == ("time", "{}")
    wanted = {"type": "json_schema", "name": "x", "schema": {"enum": [[1]]}, "strict": True}
    [item] = respond(text={"format": wanted}, **settings)["output"]
    assert json.loads(item["content"][0]["text"]) == [1]


def test_a_limit_makes_a_response_incomplete(respond, replies):
    replies.say("abcdef")
    response = respond(max_output_tokens=3)
    [item] = response["output"]
    assert response["status"] == item["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert (item["content"][0]["text"], response["usage"]["output_tokens"]) == ("abc", 3)


@pytest.mark.parametrize("name", ["weather", "patch", "tool_search"])
def test_a_broken_call_can_never_be_run(thinker, replies, name):
    written = call(name, '{"input": "Oslo"}')
    length, head = len(replies.tokens(written)), len(replies.tokens(written.partition(",")[0]))
    limits = [head, *random.Random(name).sample(range(head, length - 3), 3)]
    cases = [(written, limit) for limit in limits] + [(written.replace('o"}', 'o"]'), 200)]
    for text, limit in cases:
        replies.say(text)
        body = HELLO | {"tools": [WEATHER, PATCH, SEARCH], "max_output_tokens": limit}
        events = events_of(thinker, body)
        assert {item["type"] for item in events[-1]["response"]["output"]} <= {"message"}
        assert "function_call_arguments.done" not in names_of(events)
        assert len(done_items(events)) == names_of(events).count("output_item.added")
        for item in done_items(events):
            if item["type"] != "message":
                assert (item["type"], item["status"]) == ("function_call", "incomplete")
                with pytest.raises(ValueError, match="char"):
                    json.loads(item["arguments"])
                assert item["arguments"].startswith("{")


def test_the_official_client_reads_past_a_malformed_call(thinker, replies):
    replies.say(broken := call("weather", '{"city" "Oslo"}'))
    with thinker.openai.responses.stream(**HELLO, tools=[WEATHER]) as stream:
        assert stream.get_final_response().output_text == broken


def test_a_stream_is_kept_alive_while_a_call_is_held_back(thinker, replies, monkeypatch):
    clock = SimpleNamespace(monotonic=count(step=60).__next__)
    monkeypatch.setattr("raysharded.serving.apis.exchange.time", clock)
    own = Responses.chunks

    async def token_by_token(exchange, pieces):
        [(_, piece)] = pieces
        singles = ([(0, replace(piece, token_ids=[], events=[e]))] for e in piece.events)
        return "".join([await own(exchange, single) for single in singles])

    monkeypatch.setattr(Responses, "chunks", token_by_token)
    replies.say("Wait." + call("patch", '{"input": "a"}'))
    names = names_of(events_of(thinker, HELLO | {"tools": [PATCH]}))
    after_text = names[names.index("output_item.done") :]
    assert after_text[1:3] == ["in_progress", "output_item.added"] and names[-1] == "completed"


def test_a_stream_is_kept_alive_before_its_first_token(thinker, replies, monkeypatch):
    own, calls = Responses._keep_alive, []

    def keep_alive(exchange):
        calls.append(exchange)
        return own(exchange)

    def late(_):
        support.wait_until(lambda: len(calls) > 2)
        return "Yes."

    monkeypatch.setattr(Responses, "keep_alive_seconds", 0.01)
    monkeypatch.setattr(Responses, "_keep_alive", keep_alive)
    replies.say(late)
    kinds = [event["type"] for event in events_of(thinker, HELLO)]
    assert kinds[:4] == ["response.created", *["response.in_progress"] * 3]


def test_a_failure_ends_the_stream(thinker, replies):
    replies.say("Not JSON.")  # The grammar forbids it, which fails the request.
    last = events_of(thinker, HELLO | {"text": {"format": {"type": "json_object"}}})[-1]
    assert (last["type"], last["response"]["status"]) == ("response.failed", "failed")
    assert last["response"]["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompt_gets_the_code_that_codex_looks_for(thinker, stream):
    response = thinker.call(PATH, {"input": "é" * 5000, "stream": stream, "truncation": "auto"})
    assert (response.status, response.json["error"]["code"]) == (400, "context_length_exceeded")


def test_codex_finds_its_list_of_models(thinker):
    assert thinker.call("/v1/models?client_version=1").json["models"] == []


def test_harmless_fields_are_accepted_in_silence(thinker, logged):
    harmless = {
        **{"store": True, "background": False, "previous_response_id": None, "top_logprobs": 0},
        **{"prompt_cache_key": "k", "client_metadata": {"a": "b"}, "metadata": {"a": "b"}},
        **{"text": {"verbosity": "low"}, "service_tier": "flex", "max_tool_calls": 1},
    }
    with logged.at_level(logging.WARNING):
        response = whole(thinker, HELLO | harmless | {"max_output_tokens": 1})
    assert (response["store"], response["metadata"], logged.records) == (False, {"a": "b"}, [])


def test_a_large_field_is_not_repeated(thinker):
    body = {"tools": [TIME | {"description": "a" * 2**20}], "tool_choice": "none"}
    assert whole(thinker, HELLO | body | {"max_output_tokens": 1})["tools"] == []


def with_part(**part):
    return {"input": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores no responses"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "stores no responses"),
        ({"background": True}, "background", "stores no responses"),
        ({"input": [USER, {"id": "msg_1"}]}, "input", "input[1]: An item cannot be given by"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input", "stores no responses"),
        ({"prompt": {"id": "1"}}, "prompt", "not supported"),
        ({"top_logprobs": 2}, "top_logprobs", "/v1/chat/completions"),
        ({"include": ["message.output_text.logprobs"]}, "include", "/v1/chat/completions"),
        ({"max_output_tokens": 0}, "max_output_tokens", "max_output_tokens"),
        ({"reasoning": {"mode": "pro"}}, "reasoning", "standard"),
        ({"text": {"format": {"type": "json_schema"}}}, "text", "needs a schema"),
        ({"input": None}, "input", "required"),
        ({"input": []}, "input", "no message"),
        ({"input": [USER] * 20000}, "input", "at most"),
        ({"input": ["a"]}, "input", "must be an object"),
        ({"input": [{"type": "compaction"}]}, "input", "'compaction' are not supported"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input", "call_id is required"),
        (with_part(type="input_file", file_id="1"), "input", "A part must be"),
        (with_part(type="input_image", file_id="1"), "input", "data URL"),
        (with_part(type="input_image", image_url="a.png"), "input", "fetches no URL"),
        ({"tools": [{"type": "local_shell"}]}, "tools", "tools[0]: A tool's type"),
        ({"tools": [{"type": "function", "function": TIME}]}, "tools", "name is required"),
        ({"tools": [SKY, TIME | {"name": "sky__time"}]}, "tools", "same name"),
        ({"tools": [SKY | {"tools": [SKY]}]}, "tools", "A tool's type"),
        ({"tools": [{"type": "mcp"}] * 20000}, "tools", "over 16384 tools"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "that the client runs"),
        ({"tool_choice": {"type": "function", "name": "a"}}, "tool_choice", "unknown tool"),
    ],
)
def test_refusals(thinker, body, param, words):
    response = thinker.call(PATH, HELLO | body)
    assert (response.status, response.json["error"]["param"]) == (400, param)
    assert words in response.json["error"]["message"]


def test_a_value_of_the_wrong_type_never_fails_the_server(thinker):
    """Each place in a request that uses everything, in turn."""
    named = {"call_id": "1", "name": "time", "namespace": "sky"}
    body = {
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [{"text": "a"}], "encrypted_content": "raysharded:"},
            {"type": "function_call", "arguments": "{}", **named},
            {"type": "custom_tool_call", "input": "a", **named},
            {"type": "tool_search_call", "call_id": "1", "arguments": {}},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
            {"type": "tool_search_output", "call_id": "1", "tools": [{"type": "mcp"}]},
        ],
        "tools": [SKY | {"tools": [PATCH]}, {"type": "tool_search", "execution": "client"}],
        "tool_choice": allowing("auto", {"type": "custom", "name": "patch", "namespace": "sky"}),
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"format": {"type": "text"}},
        "max_output_tokens": 1,
    }
    chance = random.Random(0)

    def variants(value):
        yield chance.choice([None, True, 1.5, "\ud800", [[]], {"a": {}}])
        if isinstance(value, dict):
            yield from (value | {key: new} for key in value for new in variants(value[key]))
        elif isinstance(value, list):
            for at, each in enumerate(value):
                yield from ([*value[:at], new, *value[at + 1 :]] for new in variants(each))

    assert {thinker.call(PATH, each).status for each in list(variants(body))[1:]} == {200, 400}
