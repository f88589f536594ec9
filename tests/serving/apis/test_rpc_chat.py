"""The `Chat` RPCs' methods, called as Serve calls them. test_server.py has them over the wire."""

import json
from unittest.mock import Mock

import pytest

from raysharded import RayShardedError
from tests.scripted import call
from tests.serving import servers

grpc = pytest.importorskip("grpc")

from raysharded.serving.rpc import Inference  # noqa: E402
from raysharded.v1 import inference_pb2 as pb  # noqa: E402

HELLO = [pb.Message(role="user", content="a")]
SCHEMA = json.dumps({"properties": {"n": {"enum": [1, 2]}}, "required": ["n"]})
TOOLS = [pb.Tool(name="f", parameters=SCHEMA), pb.Tool(name="g")]


def chat(server, method="Chat", context=None, **fields):
    inference, context = Inference(), context or Mock()
    inference.service = server.service
    context.invocation_metadata.return_value = [("authorization", f"Bearer {servers.KEY}")]
    context.peer.return_value = "ipv4:127.0.0.1:1"

    async def run():
        body = pb.ChatRequest(**{"messages": HELLO} | fields).SerializeToString()
        answer = getattr(inference, method)(body, context)
        return [await answer] if method == "Chat" else [piece async for piece in answer]

    return server.run(run())


@pytest.mark.parametrize("method", ["Chat", "ChatStream"])
def test_a_tool_loop(thinker, replies, method):
    replies.say(turn := "<think>\nHm.\n</think>\n\n" + call("f", '{"n": 1}'), "Done.")
    pieces = chat(thinker, method, tools=TOOLS)
    message = pb.Message(
        role="assistant",
        reasoning="".join(piece.message.reasoning for piece in pieces),
        tool_calls=[call for piece in pieces for call in piece.message.tool_calls],
    )
    assert pieces[-1].finish_reason == pb.FINISH_REASON_TOOL_CALLS
    assert pieces[-1].usage.reasoning_tokens == 6

    result = pb.Message(role="tool", content="b", tool_call_id=message.tool_calls[0].id)
    pieces = chat(thinker, method, tools=TOOLS, messages=[*HELLO, message, result])
    assert "".join(piece.message.content for piece in pieces) == "Done."
    assert "".join(turn.split()) in "".join(replies.prompts[1].split())


def test_a_call_is_enforced(thinker):
    rules = {"tool_choice": "required", "allowed_tools": ["f"], "parallel_tool_calls": False}
    [answer] = chat(thinker, tools=TOOLS, thinking_token_budget=0, sampling={"seed": 0}, **rules)
    [made] = answer.message.tool_calls
    assert (made.name, list(json.loads(made.arguments)), answer.message.reasoning) == (
        "f",
        ["n"],
        "",
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": []}, "messages"),
        ({"tools": [pb.Tool(name="f", parameters="{")]}, "parameters is not valid JSON"),
        ({"reasoning_effort": "heroic"}, "reasoning_effort"),
        ({"messages": [pb.Message(role="user", images=[b"a"])]}, "images"),
    ],
)
def test_mistakes_are_named(thinker, fields, message):
    with pytest.raises(RayShardedError, match="INVALID_ARGUMENT"):
        chat(thinker, context=(context := Mock()), **fields)
    assert message in context.set_details.call_args.args[0]
