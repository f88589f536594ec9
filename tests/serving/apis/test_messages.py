"""`/v1/messages`, as Anthropic's client sees it, and against that client's models."""

import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pydantic
import pytest

from raysharded.chat.messages import Image
from raysharded.errors import InputError, RayShardedError
from raysharded.serving.admission import MAX_BODY_BYTES
from raysharded.serving.apis.messages import Messages
from raysharded.serving.parsing.bodies import Models
from raysharded.serving.parsing.message_blocks import BlockReader
from raysharded.stage.model_runner import ModelRunner
from tests import support
from tests.chat import dialects
from tests.scripted import call

anthropic = pytest.importorskip("anthropic")

PATH, COUNT = "/v1/messages", "/v1/messages/count_tokens"
CITY = {"type": "object", "properties": {"city": {"enum": ["北京", "Oslo"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "input_schema": CITY}
TIME = {"name": "time", "input_schema": {"type": "object", "properties": {}}}
THOUGHT = "<think>\nHm.\n</think>\n\n"
MARK = {"cache_control": {"type": "ephemeral"}}
EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)


def said(role, *blocks, **fields):
    content = [text(block) if isinstance(block, str) else block for block in blocks]
    return {"role": role, "content": content, **fields}


def text(words):
    return {"type": "text", "text": words}


def use(name="time", call_id="a"):
    return {"type": "tool_use", "id": call_id, "name": name, "input": {}}


def result(content, call_id="a", **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


HELLO = {"model": "tiny", "max_tokens": 300, "messages": [said("user", "a")]}
ASK = HELLO | {"tools": [WEATHER, TIME]}


def after(body, *messages):
    return body | {"messages": [*body["messages"], *messages]}


def checked(model):
    """The client's models take unknown fields without a word."""
    if isinstance(model, pydantic.BaseModel):
        assert not model.model_extra
    if isinstance(model, pydantic.BaseModel | list):
        for each in model if isinstance(model, list) else vars(model).values():
            checked(each)
    return model


def events_of(server, body):
    events = []
    for chunk in server.call(PATH, body | {"stream": True}).text.split("\n\n")[:-1]:
        name, data = re.fullmatch(r"event: (\w+)\ndata: (.*)", chunk).groups()
        events.append(event := json.loads(data))
        assert event["type"] == name
        if name not in ("ping", "error"):
            checked(EVENT.validate_python(event, strict=True))
    return events


@pytest.fixture(scope="module")
def client(thinker):
    with anthropic.Anthropic(base_url=thinker.url, api_key=thinker.key, max_retries=0) as opened:
        yield opened


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def create(request, client):
    def run(body, **extra):
        if not request.param:
            raw = client.messages.with_raw_response.create(**body, extra_body=extra).http_response
            return checked(anthropic.types.Message.model_validate(raw.json(), strict=True))
        with client.messages.stream(**body, extra_body=extra) as stream:
            return stream.get_final_message()

    return run


@pytest.fixture
def prompt_of(thinker, replies):
    """Without its whitespace, and with `|` for each turn's markup."""

    def run(body):
        replies.say("")
        response = thinker.call(PATH, body)
        assert response.status == 200, response.text
        return re.sub(r"\s|<\|im_start\|>", "", replies.prompts[-1]).replace("<|im_end|>", "|")

    return run


def calls_of(message):
    return [(block.name, block.input) for block in message.content if block.type == "tool_use"]


def total(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


@pytest.mark.parametrize(("display", "shown"), [("summarized", "Hm."), ("omitted", "")])
def test_a_tool_loop(create, client, replies, display, shown):
    turn = THOUGHT + "So." + call("weather", '{"city": "北京"}') + call("time", "{}")
    replies.say(turn, "Dry at noon.")
    body = ASK | {"thinking": {"type": "adaptive", "display": display}}
    first = create(body)
    thinking, words, weather, time = first.content
    assert (thinking.thinking, words.text, first.stop_reason) == (shown, "So.", "tool_use")
    assert thinking.signature
    assert calls_of(first) == [("weather", {"city": "北京"}), ("time", {})]
    assert first.usage.output_tokens == len(replies.tokens(turn)) + 1
    assert first.usage.output_tokens_details.thinking_tokens == len("\nHm.\n") + 1

    results = said("user", result("noon", time.id), result([text("dry")], weather.id))
    second = create(body := after(body, said("assistant", *first.content), results))
    assert ([b.text for b in second.content], second.stop_reason) == (["Dry at noon."], "end_turn")
    expected = f"{turn}<|im_end|><|im_start|>tool dry<|im_end|><|im_start|>tool noon"
    assert "".join(expected.split()) in "".join(replies.prompts[1].split())
    assert second.usage.cache_read_input_tokens > total(first.usage) - 16
    del body["max_tokens"]
    assert client.messages.count_tokens(**body).input_tokens == total(second.usage)


def test_a_stream_s_events_are_in_order(thinker, replies):
    replies.say("", THOUGHT + "So." + call("weather", '{"city": "Oslo"}'))
    thinker.call(PATH, ASK)
    events = events_of(thinker, ASK)
    names = " ".join(
        f"{event.get('delta', {}).get('type', event['type'])}{event.get('index', '')}"
        for event in events
    )
    assert re.fullmatch(
        "message_start S0 (thinking_delta0 )+signature_delta0 E0 S1 (text_delta1 )+E1 "
        "S2 (input_json_delta2 )+E2 message_delta message_stop",
        names.replace("content_block_start", "S").replace("content_block_stop", "E"),
    )
    first, last = events[0]["message"]["usage"], events[-2]["usage"]
    for name in ("input_tokens", "cache_read_input_tokens"):
        assert first[name] == last[name] > 0


def test_a_silent_stream_gets_pings_and_a_failed_one_an_error(thinker, client, monkeypatch):
    pings, keep_alive = [], Messages._keep_alive

    def fail(stage, batch):
        support.wait_until(lambda: pings)
        raise RuntimeError("broken")

    monkeypatch.setattr(Messages, "keep_alive_seconds", 0.01)
    monkeypatch.setattr(Messages, "_keep_alive", lambda self: pings.append(1) or keep_alive(self))
    monkeypatch.setattr(ModelRunner, "forward", fail)
    start, *middle, last = events_of(thinker, HELLO)
    assert start["type"] == "message_start" and {event["type"] for event in middle} == {"ping"}
    checked(anthropic.types.ErrorResponse.model_validate(last))
    with pytest.raises(anthropic.APIStatusError, match="broken"):
        list(client.messages.create(**HELLO, stream=True))


def test_the_client_reads_a_call_that_is_cut_at_any_token(client, replies):
    turn = call("time", r'{"a":["\ud83d\ude00é",-1e3]}')
    first, last = (len(replies.tokens(turn[: turn.index(end)])) for end in ('"a"', "\n</"))
    for count in range(first, last):
        replies.say(turn)
        with client.messages.stream(**ASK | {"max_tokens": count}) as stream:
            assert stream.get_final_message().stop_reason == "max_tokens"


def test_a_cut_call_is_text_or_not_json(thinker, replies):
    turn = call("weather", '{"city": "Oslo"}')
    body = ASK | {"max_tokens": len(replies.tokens(turn[: turn.index("}") + 1]))}
    replies.say(turn, turn)
    assert [block["type"] for block in thinker.call(PATH, body).json["content"]] == ["text"]
    deltas = (event.get("delta", {}) for event in events_of(thinker, body))
    assert "".join(delta.get("partial_json", "") for delta in deltas) == '{"city": "Oslo"'


@pytest.mark.parametrize(
    ("arguments", "most", "reason", "expected"),
    [
        ('{"city": "Oslo"}', 300, "end_turn", ["Oslo"]),
        ('{"city": "Oslo"}', 52, "max_tokens", []),
        ('{"city": "Oslo", oops}', 300, "schema_enforcement_failed", []),
    ],
)
def test_the_official_runner_runs_no_broken_call(
    client, replies, arguments, most, reason, expected
):
    asked = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Tells it."""
        asked.append(city)
        return "dry"

    replies.say(call("weather", arguments) + "And so on.", "Dry.")
    body = HELLO | {"max_tokens": most, "tools": [weather], "stream": True}
    last = client.beta.messages.tool_runner(**body, run_tools_eagerly=True).until_done()
    assert (last.stop_reason, asked) == (reason, expected)
    assert expected or calls_of(last) == [("weather", {"city": "Oslo"})]
    assert expected or last.content[-1].type == "tool_use"


def test_stop_reasons(create, replies, thinker):
    replies.say("<think>END</think>abENDc", call("time", "{}") + "aEND", "abc", "a" * 40)

    def ending(**body):
        message = create(ASK | body)
        return message.stop_reason, message.stop_sequence, getattr(message.content[-1], "text", "")

    assert ending(stop_sequences=["x", "END"]) == ("stop_sequence", "END", "ab")
    assert ending(stop_sequences=["END"])[:2] == ("tool_use", None)
    assert ending(max_tokens=2) == ("max_tokens", None, "ab")
    full = filled(thinker, 3)
    assert ending(**full, tools=[]) == ("model_context_window_exceeded", None, "aaa")


def filled(server, room):
    """A body whose prompt leaves that much of the context."""
    left = server.service.runtime.prompts.context - server.call(COUNT, HELLO).json["input_tokens"]
    return HELLO | {"messages": [said("user", "a" + "\0" * (left - room))]}


def test_a_prompt_past_the_context_is_counted_and_refused_in_anthropic_s_words(thinker, client):
    context, body = thinker.service.runtime.prompts.context, filled(thinker, -9)
    assert thinker.call(COUNT, body).json == {"input_tokens": context + 9}
    with pytest.raises(anthropic.BadRequestError) as refusal:
        client.messages.create(**body, stream=True)
    words = refusal.value.body["error"]["message"]
    needed = re.fullmatch(rf"prompt is too long: (\d+) tokens > {context} maximum", words)
    assert context < int(needed[1]) <= context + 10


def test_no_tokens_only_caches_the_prompt(create, replies):
    body = HELLO | {"system": f"{id(replies)} {create}" * 2}
    warmed = create(body | {"max_tokens": 0})
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert create(body).usage.cache_read_input_tokens > total(warmed.usage) - 17


def test_a_final_assistant_message_is_continued(create, replies):
    replies.say(" blue.", "Hi.")
    assert create(after(HELLO, said("assistant", "It is"))).content[0].text == " blue."
    assert replies.prompts[0].endswith("It is")
    create(after(HELLO, {"role": "assistant", "content": ""}))
    assert replies.prompts[1].count("assistant") == 1


@pytest.mark.parametrize(
    ("choice", "names"),
    [({"type": "any"}, {"weather", "time"}), ({"type": "tool", "name": "time"}, {"time"})],
)
def test_a_random_model_is_made_to_call(client, choice, names):
    choice = choice | {"disable_parallel_tool_use": True}
    body = ASK | {"tool_choice": choice, "thinking": {"type": "enabled", "budget_tokens": 3}}
    messages = [client.messages.create(**body, extra_body={"seed": seed}) for seed in range(8)]
    assert {(m.stop_reason, len(calls_of(m))) for m in messages} == {("tool_use", 1)}
    assert {calls_of(message)[0][0] for message in messages} == names


def test_tool_choices_that_allow_text(create, replies):
    replies.say(*[call("time", "{}") * 2] * 3)
    choices = [{"type": "auto"}, {"type": "auto", "disable_parallel_tool_use": True}]
    messages = [create(ASK | {"tool_choice": choice}) for choice in (*choices, {"type": "none"})]
    assert [len(calls_of(message)) for message in messages] == [2, 1, 0]


@pytest.mark.parametrize(("strict", "status"), [(False, 200), (True, 400)])
def test_a_strict_tool_s_schema_is_enforced(thinker, replies, strict, status):
    """A scripted token that the grammar forbids fails the request."""
    replies.say(call("weather", '{"city": "Rome"}'))
    assert thinker.call(PATH, HELLO | {"tools": [WEATHER | {"strict": strict}]}).status == status


def test_a_random_model_follows_the_format(thinker):
    wanted = {"type": "json_schema", "schema": CITY | {"additionalProperties": False}}
    for fields in ({"output_config": {"format": wanted}}, {"output_format": wanted}):
        body = HELLO | fields | {"thinking": {"type": "disabled"}, "seed": 0}
        [block] = thinker.call(PATH, body).json["content"]
        assert json.loads(block["text"]) in ({"city": "北京"}, {"city": "Oslo"})


def test_a_budget_closes_the_thinking(create, replies):
    replies.say("<think>" + "a" * 30)
    thinking, words = create(HELLO | {"thinking": {"type": "enabled", "budget_tokens": 5}}).content
    assert thinking.thinking == "aaaaa" and set(words.text) == {"a"}


DOCUMENT = {"type": "document", "source": {"type": "text", "data": "d"}, "title": "t"}
NESTED = {"type": "document", "source": {"type": "content", "content": [text("n")]}}
FOUND = {"type": "search_result", "title": "t", "source": "s", "content": [text("f")]}
FOREIGN = [
    {"type": "thinking", "thinking": "", "signature": "RXVZQkNrUVlB"},
    {"type": "redacted_thinking", "data": "secret"},
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
    {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
]
CLEARED = said("system", "s", clear_at="next_user_message")
CALLED = 'assistant<tool_call>{"name":"time","arguments":{}}</tool_call>|'


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (HELLO | {"system": "s"}, "systems|usera|assistant"),
        (HELLO | {"system": ""}, "usera|assistant"),
        (
            HELLO | {"system": [text("x-anthropic-billing-header: cch=1;"), text("s"), text("t")]},
            "systemst|usera|assistant",
        ),
        (after(HELLO, said("user", DOCUMENT, NESTED, FOUND)), "useratdntsf|assistant"),
        (after(HELLO, CLEARED), "useras|assistant"),
        (
            after(HELLO, said("assistant", *FOREIGN), said("assistant", "b")),
            "usera|assistantb",
        ),
        (
            after(HELLO, said("assistant", use()), said("user", "b", result("r", is_error=True))),
            f"usera|{CALLED}toolError:r|userb|assistant",
        ),
        (
            after(HELLO, CLEARED, said("assistant", use()), said("user", result(None))),
            f"usera|{CALLED}tool|assistant",
        ),
        (HELLO | {"thinking": {"type": "disabled"}}, "usera|assistant<think></think>"),
        (HELLO | {"thinking": {"type": "between_tools"}}, "usera|assistant<think></think>"),
        (HELLO | {"tools": [{"type": "web_search_20250305", "name": "w"}]}, "usera|assistant"),
    ],
)
def test_what_the_model_reads(prompt_of, body, expected):
    assert prompt_of(body) == expected


def test_harmless_fields_change_no_token_and_are_not_logged(prompt_of, logged):
    def body(mark):
        answer = said("user", result([text("r") | mark]) | mark, text("b") | mark)
        turns = said("assistant", use() | mark), answer
        return after(HELLO, *turns) | {"system": [text("s") | mark], "tools": [TIME | mark]} | mark

    keep = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    harmless = {"metadata": {"user_id": "u"}, "service_tier": "auto", "context_management": keep}
    with logged.at_level(logging.WARNING):
        assert prompt_of(body({})) == prompt_of(body(MARK) | harmless | {"mcp_servers": []})
    assert not logged.records


def test_a_deferred_tool_is_described_where_it_is_loaded(thinker, replies, prompt_of):
    body = HELLO | {"tools": [TIME, WEATHER | {"defer_loading": True}]}
    found = result([{"type": "tool_reference", "tool_name": "weather"}])
    reference = {"tool": {"type": "tool_reference", "name": "weather"}}
    defined = {"tool": {"type": "tool_definition", "definition": WEATHER}}
    loaded = after(body, said("assistant", use()), said("user", found))
    added = after(body, said("system", reference | {"type": "tool_addition"}))
    inline = after(HELLO | {"tools": [TIME]}, said("system", defined | {"type": "tool_addition"}))
    removed = after(loaded, said("system", reference | {"type": "tool_removal"}))

    def may_call(request):
        replies.say(call("weather", '{"city": "Oslo"}'))
        return thinker.call(PATH, request).json["stop_reason"] == "tool_use"

    assert "Oslo" not in (before := prompt_of(body))
    for request in (loaded, added, inline):
        prompt = prompt_of(request)
        assert prompt.startswith(before.removesuffix("|assistant")) and prompt.count("Oslo") == 1
        assert may_call(request)
    assert not may_call(body) and not may_call(removed)
    assert may_call(body | {"tool_choice": {"type": "tool", "name": "weather"}})
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert prompt_of(body | {"tools": [*body["tools"], search]}).count("Oslo") == 1


def test_the_latest_effort_reaches_the_template():
    template = "{{ reasoning_effort }}{% for m in messages %} {{ m.content }}{% endfor %}"
    reader = dialects.reader_of(dialects.byte_tokenizer(), template)

    def prompt(body):
        parsed = Messages.parse(Models(("tiny",), {"tiny": reader}), json.dumps(body).encode())
        return bytes(parsed.prompts[0].tolist())

    body = HELLO | {"output_config": {"effort": "max"}}
    lowered = after(body, {"role": "system", "output_config": {"effort": "low"}})
    assert list(map(prompt, (HELLO, body, lowered))) == [b" a", b"high a", b"low a"]


def test_a_result_may_hold_images():
    image = {"type": "image", "source": {"type": "base64", "data": "YWJj"}}
    reader = BlockReader([], SimpleNamespace(images=object()))
    [message] = reader.user([result([text("r"), image])])
    assert (message.role, message.content) == ("tool", ["r", Image(b"abc")])


def test_a_body_with_any_value_replaced_is_read_or_refused(thinker):
    reference = {"type": "tool_reference", "tool_name": "weather"}
    change = {"type": "tool_addition", "tool": {"definition": TIME}}
    body = after(
        HELLO | {"tools": [WEATHER | {"defer_loading": True, "input_examples": [{}]}]},
        said("assistant", *FOREIGN, use()),
        said("user", result([reference, FOUND]), DOCUMENT, NESTED),
        said("system", change, output_config={"effort": "low"}),
    ) | {"system": [text("s")], "context_management": {"edits": []}, "stop_sequences": ["a"]}

    def variants(value):
        yield from (None, 1, "\ud800", [[]], {"type": {}})
        if isinstance(value, dict):
            yield from (value | {key: new} for key in value for new in variants(value[key]))
        elif isinstance(value, list):
            for index, item in enumerate(value):
                yield from ([*value[:index], new, *value[index + 1 :]] for new in variants(item))

    models, read = Models(("tiny",), {"tiny": thinker.service.runtime.prompts}), 0
    for variant in variants(body):
        with suppress(InputError):
            read += bool(Messages.parse(models, json.dumps(variant).encode()))
    assert read > 50


def with_block(block):
    return {"messages": [said("user", block)]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "content is required"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "role"),
        ({"messages": [{"role": "user", "content": 1}]}, "a list of blocks"),
        ({"messages": [said("system", "")]}, "1 to"),
        (after(HELLO, said("assistant", use())), "must end in text"),
        (with_block(use()), "misplaced"),
        (with_block({"type": "text"}), "incomplete"),
        (with_block({"type": "image", "source": {"type": "url", "url": "a"}}), "fetches no URL"),
        (with_block({"type": "image", "source": {"type": "base64", "data": ""}}), "process image"),
        (with_block({"type": "document", "source": {"type": "base64"}}), "Could not process PDF"),
        (with_block(DOCUMENT | {"citations": {"enabled": True}}), "Citations"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": False}, "max_tokens"),
        ({"tools": [{"name": "f"}]}, "input_schema"),
        ({"tools": [TIME, TIME]}, "same name"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ({"tool_choice": {"type": "any"}}, "no tool"),
        ({"tool_choice": {"type": "tool"}}, "go together"),
        ({"tools": [TIME], "tool_choice": {"type": "tool", "name": "f"}}, "unknown tool"),
        ({"thinking": {"type": "on"}}, "thinking"),
        ({"output_config": {"task_budget": {"total": 1}}}, "task_budget"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "does not edit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests_are_named(thinker, fields, words):
    for path in (PATH, COUNT):
        response = thinker.call(path, HELLO | fields)
        error = checked(anthropic.types.ErrorResponse.model_validate(response.json)).error
        assert (response.status, error.type) == (400, "invalid_request_error")
        assert words in error.message


def test_every_refusal_has_anthropic_s_format(thinker, monkeypatch):
    def refusal(path=PATH, body=HELLO, **headers):
        response = thinker.call(path, body, **headers)
        assert response.json.keys() == {"type", "error"} and response.json["type"] == "error"
        assert response.json["error"].keys() == {"type", "message"}
        return response.status, response.json["error"]["type"]

    def unready():
        raise RayShardedError("Not now.")

    for path in (PATH, COUNT, f"{PATH}/batches"):
        assert refusal(path, authorization="") == (401, "authentication_error")
        assert refusal(path, HELLO | {"model": "other"}) == (404, "not_found_error")
    assert refusal(body=None) == (405, "invalid_request_error")
    too_large = {"content-length": str(MAX_BODY_BYTES + 1)}
    assert refusal(**too_large) == (413, "request_too_large")
    monkeypatch.setattr(thinker.service, "preparing", thinker.service.options.max_queue)
    assert refusal() == (429, "rate_limit_error")
    monkeypatch.setattr(thinker.service, "working", unready)
    assert refusal() == (503, "overloaded_error")


def test_a_burst_of_counts_needs_no_place_in_the_queue(thinker, client, monkeypatch):
    def count(size):
        messages = [said("user", "a" + "\0" * size)]
        return client.messages.count_tokens(model="tiny", messages=messages).input_tokens - size

    monkeypatch.setattr(thinker.service, "preparing", thinker.service.options.max_queue)
    with ThreadPoolExecutor(50) as threads:
        assert len(set(threads.map(count, range(50)))) == 1
