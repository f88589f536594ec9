"""`ShardedModel.chat`, and the thinking budget under every way of scheduling."""

import asyncio
import json

import pytest

from raysharded import InputError, Sampling
from tests import scripted, support
from tests.engine.test_running_ahead import feed_back

HELLO = [{"role": "user", "content": "a"}]
PARAMETERS = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return scripted.save_model(tmp_path_factory.mktemp("thinker"))


@pytest.fixture(scope="module")
def model(folder):
    with support.load_in_process(folder, stages=2) as loaded:
        yield loaded


@pytest.fixture
def replies(model, monkeypatch):
    return scripted.Script(monkeypatch, model._runtime.tokenizer)


async def collect(pieces):
    return [piece async for piece in pieces]


@pytest.mark.parametrize(
    "ask",
    [
        lambda model: [model.chat(HELLO, tools=TOOLS)],
        lambda model: [asyncio.run(model.achat(HELLO, tools=TOOLS))],
        lambda model: list(model.chat_stream(HELLO, tools=TOOLS)),
        lambda model: asyncio.run(collect(model.achat_stream(HELLO, tools=TOOLS))),
    ],
    ids=["chat", "achat", "chat_stream", "achat_stream"],
)
def test_every_form_gives_the_same_answer(model, replies, ask):
    replies.say(reply := f"<think>{'Hm. ' * 70}</think>So." + scripted.call("f", '{"n": 1}'))
    pieces = ask(model)
    assert "".join(piece.reasoning for piece in pieces) == ("Hm. " * 70).strip()
    assert "".join(piece.text for piece in pieces) == "So."
    [call] = (call for piece in pieces for call in piece.tool_calls)
    assert (call.name, json.loads(call.arguments)) == ("f", {"n": 1})
    assert [p.finish_reason for p in pieces] == [None] * (len(pieces) - 1) + ["tool_calls"]
    assert [t for piece in pieces for t in piece.token_ids][:-1] == replies.tokens(reply)


def test_an_answer_s_message_continues_the_conversation(model, replies):
    replies.say(turn := "<think>\nHm.\n</think>\n\n" + scripted.call("f", '{"n": 1}'), "Done.")
    answer = model.chat(HELLO, tools=TOOLS)
    result = {"role": "tool", "tool_call_id": answer.tool_calls[0].id, "content": "b"}
    assert model.chat([*HELLO, answer.message, result], tools=TOOLS).text == "Done."
    assert "".join(turn.split()) in "".join(replies.prompts[1].split())


def test_a_call_is_enforced_also_inside_an_event_loop(model):
    async def ask():
        options = {"tool_choice": "required", "parallel_tool_calls": False}
        return model.chat(HELLO, Sampling(seed=0), tools=TOOLS, reasoning_effort="none", **options)

    [call] = asyncio.run(ask()).tool_calls
    assert json.loads(call.arguments) in ({"n": 1}, {"n": 2})


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ("a", {}, "list of messages"),
        ([HELLO], {}, "list of messages"),
        (HELLO, {"temperature": 0}, "'temperature' is not an option"),
        (HELLO, {"sampling": {}}, "must be a Sampling"),
        ([{"role": "user", "content": [{"type": "image", "image": "no.png"}]}], {}, "no.png"),
        ([{"role": "user", "content": [{"type": "image", "image": b"a"}]}], {}, "images"),
    ],
)
def test_mistakes_are_named(model, messages, options, message):
    with pytest.raises(InputError, match=message):
        model.chat(messages, **options)


@pytest.mark.parametrize("way", ["plain", "async", "drafts"])
def test_the_budget_is_exact_however_steps_are_scheduled(tmp_path, monkeypatch, way):
    opening = scripted.TEMPLATE.replace("enable_thinking is false", "false") + "<think>"
    scripted.save_model(tmp_path, opening)
    followed = feed_back(monkeypatch) if way == "async" else []
    with support.load_in_process(tmp_path, speculate=4 * (way == "drafts")) as model:
        repeats = support.greedy(30, logit_bias={support.VOCABULARY["b"]: 100})
        for budget in (0, 1, 2, 3, 11, 17):
            answer = model.chat(HELLO, repeats, thinking_token_budget=budget)
            assert (answer.reasoning, answer.text) == ("b" * budget, "b" * (29 - budget))
        assert not model.chat(HELLO, repeats, reasoning_effort="none").reasoning
        assert bool(model._runtime.engine.accepted_draft_tokens) == (way == "drafts")
        assert bool(followed) == (way == "async")
