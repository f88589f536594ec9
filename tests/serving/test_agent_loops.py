"""The official clients' tool loops and images, against `raysharded serve` with a scripted model."""

import json
from pathlib import Path

import psutil
import pytest

from raysharded.config import LoadOptions
from raysharded.launch import Launcher
from tests import scripted
from tests.models import seeing
from tests.serving import servers
from tests.serving.apis.test_images import TEXTS, body_for

anthropic, grpc = pytest.importorskip("anthropic"), pytest.importorskip("grpc")

from raysharded.v1 import inference_pb2 as pb  # noqa: E402
from raysharded.v1.inference_pb2_grpc import InferenceStub  # noqa: E402

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CHAT_TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
USER = {"role": "user", "content": "Is it dry?"}
TURN = "<think>\nHm.\n</think>\n\n" + scripted.call("weather", '{"city": "北京"}')
MADE = ("Hm.", "weather", {"city": "北京"})
ANSWER = "It is dry."


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    return seeing.save_model(folder, scripted.TEMPLATE, scripted.MARKERS, scripted.SPECIAL)


@pytest.fixture(scope="module")
def server(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    flags = ["--model", saved[0], "--served-name", "tiny", "--stages", 2, "--api-key", servers.KEY]
    flags += ["--quantize", "none", "--dtype", "float32"]
    site, reply = Path(__file__).with_name("scripted_site"), folder / "reply.json"
    with servers.command(folder, *flags, PYTHONPATH=str(site), SCRIPTED_REPLY=str(reply)) as client:
        client.reply = reply
        yield client


@pytest.fixture
def say(saved, server):
    tokenizer = Launcher(LoadOptions(model=saved[0])).checkpoint.tokenizer

    def dictate(text):
        tokens = [*scripted.tokens_of(tokenizer, text), tokenizer.end_token]
        server.reply.write_text(json.dumps(tokens))

    yield dictate
    server.reply.unlink()


def chat_loop(server, streamed):
    def create(*messages):
        body = {"model": "tiny", "messages": list(messages), "tools": [CHAT_TOOL]}
        if not streamed:
            return server.openai.chat.completions.create(**body).choices[0].message
        with server.openai.chat.completions.stream(**body) as stream:
            return stream.get_final_completion().choices[0].message

    [call] = (first := create(USER)).tool_calls
    yield first.reasoning_content, call.function.name, json.loads(call.function.arguments)
    yield create(USER, first, {"role": "tool", "tool_call_id": call.id, "content": "dry"}).content


def responses_loop(server, streamed):
    def create(*items):
        tool = {"type": "function", "name": "weather", "parameters": SCHEMA}
        body = {"model": "tiny", "input": list(items), "tools": [tool]}
        if not streamed:
            return server.openai.responses.create(**body)
        with server.openai.responses.stream(**body) as stream:
            return stream.get_final_response()

    reasoning, call = create(USER).output
    yield reasoning.content[0].text, call.name, json.loads(call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "dry"}
    yield create(USER, reasoning, call, result).output_text


def messages_loop(server, streamed):
    client = anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0)

    def create(*messages):
        body = {"model": "tiny", "messages": list(messages), "max_tokens": 99}
        body |= {"tools": [{"name": "weather", "input_schema": SCHEMA}]}
        body |= {"thinking": {"type": "adaptive"}}
        if not streamed:
            return client.messages.create(**body).content
        with client.messages.stream(**body) as stream:
            return stream.get_final_message().content

    thinking, call = first = create(USER)
    yield thinking.thinking, call.name, call.input
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "dry"}
    turns = [{"role": "assistant", "content": first}, {"role": "user", "content": [result]}]
    yield create(USER, *turns)[0].text


def grpc_loop(server, streamed):
    def create(*messages):
        tools = [pb.Tool(name="weather", parameters=json.dumps(SCHEMA))]
        request = pb.ChatRequest(messages=messages, tools=tools)
        with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
            stub = InferenceStub(channel)
            answer = (stub.ChatStream if streamed else stub.Chat)(request, metadata=server.metadata)
            pieces = [piece.message for piece in (answer if streamed else [answer])]
        return pb.Message(
            role="assistant",
            content="".join(piece.content for piece in pieces),
            reasoning="".join(piece.reasoning for piece in pieces),
            tool_calls=[call for piece in pieces for call in piece.tool_calls],
        )

    [call] = (first := create(USER)).tool_calls
    yield first.reasoning, call.name, json.loads(call.arguments)
    yield create(USER, first, pb.Message(role="tool", content="dry", tool_call_id=call.id)).content


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("loop", [chat_loop, responses_loop, messages_loop, grpc_loop])
def test_a_tool_loop(server, say, loop, streamed):
    turns = loop(server, streamed)
    say(TURN)
    assert next(turns) == MADE
    say(ANSWER)
    assert next(turns) == ANSWER


def test_every_api_gives_transformers_answer_to_an_image(saved, server):
    around = ("<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n")
    for seed in range(2):
        wanted = seeing.expected(*saved, data := seeing.png(seed), around)
        for path, text_of in TEXTS.items():
            assert text_of(server.call(path, body_for(path, data)).json) == wanted
            assert server.call(path, body_for(path, data[:200])).status == 400


def test_a_call_goes_on_when_a_stage_dies_within_its_arguments(server, say):
    arguments = json.dumps({"city": "Oslo " * 40})
    say(scripted.call("weather", arguments))
    stage = psutil.Process(server.status()["stages"][1]["pid"])
    assert stage in server.process.children(recursive=True)
    body = {"model": "tiny", "messages": [USER], "tools": [CHAT_TOOL], "stream": True}
    chunks = server.openai.chat.completions.create(**body)
    deltas = (call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ())
    first = next(deltas)
    stage.kill()
    assert "".join(delta.function.arguments for delta in (first, *deltas)) == arguments
    assert server.metrics()["pipeline_losses_total"] == 1
