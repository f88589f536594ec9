"""SmolLM2, served, as the `openai` client and a gRPC client compiled from `protos/` see it."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import pydantic
import pytest

from tests import support
from tests.serving import servers
from tests.serving.servers import openai

ROOT = Path(__file__).parents[2]
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
REPEATING = "你好🙂 你好🙂 你好🙂 你好🙂"

CLIENT = """
import sys, grpc
from raysharded.v1 import inference_pb2 as pb, inference_pb2_grpc as stubs
stub = stubs.InferenceStub(grpc.insecure_channel(sys.argv[1]))
key = [("authorization", sys.argv[2])]
[model] = stub.ListModels(pb.ListModelsRequest(), metadata=key).models
tokens = stub.Tokenize(pb.TokenizeRequest(text=sys.argv[3]), metadata=key).token_ids
sampling = pb.Sampling(max_tokens=12, temperature=0)
request = pb.GenerateRequest(model=model.id, prompt_token_ids=tokens, sampling=sampling)
print(pb.__file__, stub.Generate(request, metadata=key).text, sep="|", end="|")
print(*(piece.text for piece in stub.GenerateStream(request, metadata=key)), sep="", end="")
"""


@pytest.fixture(scope="module")
def server(smollm, tmp_path_factory):
    from huggingface_hub.constants import HF_HOME

    flags = ["--model", smollm, "--served-name", "smol", "--api-key", servers.KEY]
    flags += ["--quantize", "none", "--dtype", "float32", "--stages", 1]
    with servers.command(tmp_path_factory.mktemp("smol"), *flags, HF_HOME=HF_HOME) as client:
        yield client


def test_chat_sync_async_and_streamed(server):
    settings = {"model": "smol", "messages": FRANCE, "temperature": 0, "stop": "."}

    async def both():
        async with openai.AsyncOpenAI(**server.settings) as client:
            whole = await client.chat.completions.create(**settings)
            stream = await client.chat.completions.create(**settings, stream=True)
            return whole, [chunk.choices[0].delta.content or "" async for chunk in stream]

    [choice], (other, pieces) = (
        server.openai.chat.completions.create(**settings).choices,
        asyncio.run(both()),
    )
    assert (choice.message.content, choice.finish_reason) == (
        "The capital of France is Paris",
        "stop",
    )
    assert other.choices[0].message.content == "".join(pieces) == choice.message.content
    assert other.usage.prompt_tokens_details.cached_tokens == 32


def test_the_client_parses_a_structured_answer(server):
    class Answer(pydantic.BaseModel):
        capital: str

    settings = {"model": "smol", "messages": FRANCE, "temperature": 0}
    answer = server.openai.chat.completions.parse(**settings, response_format=Answer)
    assert "Paris" in answer.choices[0].message.parsed.capital


def test_chinese_and_emoji_over_both_protocols(server, tmp_path):
    pytest.importorskip("grpc_tools")
    settings = {"model": "smol", "prompt": REPEATING, "temperature": 0, "max_tokens": 12}
    [choice] = server.openai.completions.create(**settings, logprobs=0).choices
    pieces = [c.choices[0].text for c in server.openai.completions.create(**settings, stream=True)]
    assert "".join(pieces) == choice.text and "你好🙂" in choice.text
    assert any(token.startswith("bytes:") for token in choice.logprobs.tokens)

    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "grpc_python")]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs]
    subprocess.run([*protoc, "raysharded/v1/inference.proto"], cwd=ROOT / "protos", check=True)
    (tmp_path / "raysharded/__init__.py").touch()
    arguments = [f"127.0.0.1:{server.grpc_port}", f"Bearer {server.key}", REPEATING]
    printed = subprocess.check_output([sys.executable, "-c", CLIENT, *arguments], cwd=tmp_path)
    stubs = str(tmp_path / "raysharded/v1/inference_pb2.py")
    assert printed.decode().split("|") == [stubs, choice.text, choice.text]


def test_the_example_client(server):
    example = [
        ROOT / "examples/grpc_client.py",
        FRANCE[0]["content"],
        f"127.0.0.1:{server.grpc_port}",
    ]
    environment = os.environ | {"RAYSHARDED_API_KEY": server.key}
    assert b"Paris" in subprocess.check_output([sys.executable, *example], env=environment)


def test_ctrl_c_does_not_wait_for_answers(server):
    children = server.process.children(recursive=True)
    body = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    response = server.send("/v1/completions", body).getresponse()
    assert response.readline()
    os.killpg(server.process.pid, signal.SIGINT)
    assert server.process.wait(60) == 130
    assert not support.alive(children)
    assert not any(noise in server.log.read_text() for noise in ("Traceback", "Draining"))
