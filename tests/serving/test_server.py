"""`raysharded serve` as a client and an operator see it. The last tests end the shared server."""

import asyncio
import ipaddress
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest

from raysharded import Sampling
from tests import support
from tests.serving import servers

aiohttp, grpc = pytest.importorskip("aiohttp"), pytest.importorskip("grpc")

from raysharded.v1 import inference_pb2 as pb  # noqa: E402
from raysharded.v1.inference_pb2_grpc import InferenceStub  # noqa: E402

GREEDY = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}
ENDLESS = {"prompt": [5], "max_tokens": 255, "ignore_eos": True}


@pytest.fixture(scope="module")
def root(tiny, tmp_path_factory):
    support.save_adapter(tiny, (folder := tmp_path_factory.mktemp("adapters")) / "one")
    return folder


@pytest.fixture(scope="module")
def server(tiny, root, tmp_path_factory):
    flags = ["--model", tiny, "--served-name", "tiny", "--stages", 3, "--quantize", "none"]
    flags += ["--adapter", f"tuned={root / 'one'}", "--adapter-root", root, "--dtype", "float32"]
    flags += ["--kv-memory", "768KiB", "--step-tokens", 64]
    folder = tmp_path_factory.mktemp("server")
    with servers.command(folder, *flags, RAYSHARDED_API_KEY=f"{servers.KEY}\n") as client:
        yield client


@pytest.fixture(scope="module")
def stub(server):
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        yield InferenceStub(channel)


@pytest.fixture(scope="module")
def local(tiny, root):
    with support.load_in_process(
        tiny, adapter={"tuned": root / "one"}, prefix_cache=False
    ) as model:
        yield model


def endless_rpc():
    return pb.GenerateRequest(prompt_token_ids=[5], sampling={"ignore_eos": True})


def health(server):
    return server.call("/health").status


def generated(server):
    server.wait_until_idle()
    return server.metrics()["generated_tokens_total"]


def test_adapters_come_and_go_on_the_actors(server, local):
    tuned, base = (local.generate(["a"], support.greedy(20), adapter=a)[0] for a in ("tuned", None))
    named = {"lora_name": "later", "lora_path": "one"}
    assert server.call("/v1/load_lora_adapter", named).status == 200
    for model, expected in (("tuned", tuned), ("later", tuned), ("tiny", base)):
        answer = server.openai.completions.create(
            prompt="a", max_tokens=20, **GREEDY | {"model": model}
        )
        assert (answer.model, answer.choices[0].text) == (model, expected.text)
    assert tuned.text != base.text
    assert server.call("/v1/unload_lora_adapter", named).status == 200
    assert server.status()["adapters"] == ["tuned"]


def test_200_streams_of_which_a_third_drop(server, local):
    """The pool holds about 20 as they arrive, and 8 of the long ones once they have grown."""
    rng, stem = random.Random(0), support.random_prompt(20)
    prompts = [stem[: rng.randint(1, 20)] + support.random_prompt(8, n) for n in range(200)]
    lengths = [100 if 100 <= n < 120 else rng.randint(4, 16) for n in range(200)]
    settings = [{"seed": n, "max_tokens": lengths[n], "ignore_eos": True} for n in range(200)]
    models = ["tuned" if n % 4 == 0 else "tiny" for n in range(200)]

    async def stream(session, n):
        body = settings[n] | {"prompt": prompts[n], "model": models[n], "stream": True}
        async with session.post(f"{server.url}/v1/completions", json=body) as response:
            assert response.status == 200
            text = ""
            async for line in response.content:
                if n % 3 == 0:
                    return response.close()
                if line.startswith(b"data: {"):
                    text += json.loads(line[6:])["choices"][0]["text"]
            return text

    async def all_streams():
        settings = {"headers": dict(server.metadata), "connector": aiohttp.TCPConnector(limit=0)}
        async with aiohttp.ClientSession(**settings) as session:
            return await asyncio.gather(*(stream(session, n) for n in range(200)))

    texts = asyncio.run(all_streams())
    server.wait_until_idle()
    for n in range(200):
        if n % 3:
            adapter = "tuned" if models[n] == "tuned" else None
            [alone] = local.generate([prompts[n]], Sampling(**settings[n]), adapter=adapter)
            assert texts[n] == alone.text
    metrics = server.metrics()
    assert metrics["preemptions_total"] > 0 < metrics["prefix_cache_hit_tokens_total"]
    assert not [name for name in metrics if name.startswith("requests_total") and " 5" in name]


@pytest.mark.parametrize("streamed", [False, True])
def test_clients_that_leave_stop_their_work(server, streamed):
    """Their prompts fill the pool, so some wait, some prefill and some decode."""
    before, gone = generated(server), "requests_total /v1/completions 499"
    gone_before = server.metrics().get(gone, 0)
    bodies = [{"prompt": support.random_prompt(100, n), "max_tokens": 150} for n in range(20)]
    settings = {"stream": streamed, "ignore_eos": True}
    connections = [server.send("/v1/completions", body | settings) for body in bodies]
    support.wait_until(lambda: server.status()["waiting"] >= 8)
    for connection in connections:
        connection.close()
    assert generated(server) - before < 20 * 150 / 4
    assert server.metrics()[gone] - gone_before == 20
    assert server.call("/v1/completions", {"prompt": [5] * 255}).status == 200


def test_a_client_that_reads_nothing_stalls_nobody(server):
    body = ENDLESS | {"stream": True, "logprobs": 20, "n": 16, "max_tokens": 40}
    slow = server.send("/v1/completions", body)
    slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    support.wait_until(lambda: server.status()["running"])
    assert server.openai.completions.create(prompt="a", **GREEDY).usage.completion_tokens == 16
    server.wait_until_idle()
    slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
    assert slow.getresponse().read().count(b'"finish_reason": "length"') == 16


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(server):
    connection = server.send("/v1/completions", b"{", **{"content-length": str(2**40)})
    assert connection.getresponse().status == 413


def test_grpc_answers_as_the_engine_does(server, stub, local):
    """A random model writes many broken characters, and max_tokens cuts some."""
    bias = dict.fromkeys(support.byte_tokens("🙂中"), 4.0)
    for seed in range(4):
        settings = {"seed": seed, "max_tokens": 15, "logprobs": 2, "logit_bias": bias, "top_k": 30}
        [expected] = local.generate(["the a"], Sampling(**settings), adapter="tuned")
        request = pb.GenerateRequest(model="tuned", prompt="the a", sampling=settings)
        whole = stub.Generate(request, metadata=server.metadata)
        pieces = list(stub.GenerateStream(request, metadata=server.metadata))
        assert whole.text == "".join(piece.text for piece in pieces) == expected.text
        assert list(whole.token_ids) == expected.token_ids
        assert dict(whole.logprobs[0].top) == pytest.approx(expected.logprobs[0].top, abs=1e-4)
        assert (pieces[-1].finish_reason, pieces[-1].usage) == (whole.finish_reason, whole.usage)
        assert whole.usage.completion_tokens == len(expected.token_ids)
    request = pb.GenerateRequest(prompt="a", json_schema='{"const": ["🙂", null]}')
    pieces = list(stub.GenerateStream(request, metadata=server.metadata))
    assert json.loads("".join(piece.text for piece in pieces)) == ["🙂", None]
    hello = [{"role": "user", "content": "a"}]
    request = pb.ChatRequest(messages=hello, sampling={"seed": 1, "max_tokens": 9})
    expected = local.chat(hello, Sampling(seed=1, max_tokens=9)).text
    pieces = stub.ChatStream(request, metadata=server.metadata)
    assert "".join(piece.message.content for piece in pieces) == expected
    assert stub.Chat(request, metadata=server.metadata).message.content == expected
    listed = stub.ListModels(pb.ListModelsRequest(), metadata=server.metadata).models
    assert [(m.id, m.parent, m.max_context) for m in listed] == [
        ("tiny", "", 256),
        ("tuned", "tiny", 256),
    ]


@pytest.mark.parametrize(
    ("fields", "code", "message"),
    [
        ({}, "INVALID_ARGUMENT", "exactly one of"),
        ({"prompt": "a", "sampling": {"top_p": 2}}, "INVALID_ARGUMENT", "top_p"),
        ({"prompt_token_ids": [5] * 300}, "INVALID_ARGUMENT", "context length"),
        ({"prompt": "a", "json_schema": "{"}, "INVALID_ARGUMENT", "json_schema is not valid"),
        ({"prompt": "a", "model": "中\n"}, "NOT_FOUND", "'中\\n' is not served"),
        ({"prompt": "a" * 2**24}, "RESOURCE_EXHAUSTED", "larger than"),
        (b"\x12\x01a\xf8\x01\x01", "INVALID_ARGUMENT", "does not know"),
    ],
    ids=range(7),
)
def test_grpc_status_codes(server, stub, fields, code, message):
    is_raw = isinstance(fields, bytes)
    request = pb.GenerateRequest.FromString(fields) if is_raw else pb.GenerateRequest(**fields)
    for call in (stub.Generate, stub.GenerateStream):
        with pytest.raises(grpc.RpcError) as caught:
            list(call(request, metadata=server.metadata))
        assert caught.value.code().name == code and message in caught.value.details()
        assert "Traceback" not in caught.value.details()


def test_the_key_guards_every_rpc(server, stub):
    for method in pb.DESCRIPTOR.services_by_name["Inference"].methods:
        for metadata in ((), [("authorization", "Bearer wrong")]):
            with pytest.raises(grpc.RpcError) as caught:
                request = getattr(pb, method.input_type.name)()
                list(getattr(stub, method.name)(request, metadata=metadata))
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert server.call("/status", authorization="").status == 401


def test_a_deadline_or_a_cancellation_stops_the_work(server, stub):
    before = generated(server)
    with pytest.raises(grpc.RpcError) as caught:
        stub.Generate(endless_rpc(), metadata=server.metadata, timeout=0.2)
    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    stream = stub.GenerateStream(endless_rpc(), metadata=server.metadata)
    next(stream)
    stream.cancel()
    assert generated(server) - before < 255


def test_every_socket_is_on_loopback(server):
    processes = [server.process, *server.process.children(recursive=True)]
    sockets = [each for process in processes for each in process.net_connections("inet")]
    assert sum(each.status == psutil.CONN_LISTEN for each in sockets) >= 7
    addresses = {ipaddress.ip_address(end.ip) for s in sockets for end in (s.laddr, s.raddr) if end}
    assert [a for a in addresses if not (getattr(a, "ipv4_mapped", None) or a).is_loopback] == []
    # That process is the one that probes cloud metadata addresses.
    assert not any("dashboard/dashboard.py" in " ".join(p.cmdline()) for p in processes)


def test_only_the_engine_and_the_stages_load_pytorch(server):
    def has_torch(process):
        return any("libtorch" in mapped.path for mapped in process.memory_maps())

    [front], [engine] = (servers.descendants(server, t) for t in ("ServeReplica", "EngineActor"))
    assert [has_torch(each) for each in (server.process, front, engine)] == [False, False, True]


def test_serve_s_own_routes_need_no_key(server):
    assert server.call("/-/healthz", authorization="").text == "success"
    assert server.call("/-/routes", authorization="").json == {"/": "raysharded"}


def test_no_other_program_can_share_the_ports(server):
    for port in (server.port, server.grpc_port):
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", port), reuse_port=True).close()


def test_the_cluster_refuses_a_wrong_token(server):
    [gcs] = [child for child in server.process.children() if child.name() == "gcs_server"]
    [port] = [s.laddr.port for s in gcs.net_connections() if s.status == psutil.CONN_LISTEN]
    code = f"import ray; print(len(ray._raylet.GcsClient('127.0.0.1:{port}').get_all_node_info()))"

    def ask(token):
        environment = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        command = [sys.executable, "-c", code]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    assert ask(gcs.environ()["RAY_AUTH_TOKEN"]).stdout == "1\n"
    assert "Authentication" in ask("0" * 64).stderr


def test_the_log_has_the_start_the_failures_and_the_load_and_nothing_else(server):
    def lines():
        return server.log.read_text().splitlines()

    server.call("/absent")
    support.wait_until(lambda: "'GET /absent' from '127.0.0.1': 404" in "".join(lines()), 10)
    support.wait_until(lambda: any(line.startswith("Load: ") for line in lines()), 15)
    assert any("'gRPC Tokenize'" in line and "UNAUTHENTICATED" in line for line in lines())
    starts = [line.split()[0] for line in lines() if not re.match("Load: |.*' from '", line)]
    assert starts == [
        "Starting",
        "Starting",
        "Weights",
        "Speculation:",
        "Stage",
        "Stage",
        "Stage",
        "Loaded",
        "Serving",
    ]


def test_streams_go_on_when_the_middle_stage_dies(server, stub):
    request = pb.GenerateRequest(prompt="the", sampling={"ignore_eos": True, "seed": 1})
    settings = GREEDY | {"prompt": "the", "model": "tuned", "max_tokens": 250}
    whole = stub.Generate(request, metadata=server.metadata).text
    tuned = server.openai.completions.create(**settings).choices[0].text
    stage = psutil.Process(server.status()["stages"][1]["pid"])
    assert stage in server.process.children(recursive=True) and health(server) == 200

    def begin(open_stream):
        return next(stream := open_stream()), stream

    stage.suspend()  # It runs only a little at a time, so that the answers cannot end too soon.
    with ThreadPoolExecutor() as pool:
        begun = [
            pool.submit(begin, lambda: stub.GenerateStream(request, metadata=server.metadata)),
            pool.submit(begin, lambda: server.openai.completions.create(stream=True, **settings)),
        ]
        while wait(begun, 0.05).not_done:
            stage.resume()
            time.sleep(0.005)
            stage.suspend()
    (piece, rpc), (event, events) = (each.result() for each in begun)
    starts = [piece.text, event.choices[0].text]
    stage.kill()
    support.wait_until(lambda: health(server) == 503 and not server.status()["running"])
    status = server.status()
    assert (status["state"], status["waiting"]) == ("recovering", 2)
    assert "Stage 1 died" in status["trouble"]
    assert starts[0] + "".join(piece.text for piece in rpc) == whole
    assert starts[1] + "".join(event.choices[0].text for event in events) == tuned
    assert (health(server), server.metrics()["pipeline_losses_total"]) == (200, 1)
    support.wait_until(lambda: "Recovered in" in server.log.read_text())
    assert server.log.read_text().count("Stage 1 died") == 1


def test_sigterm_drains_and_leaves_nothing_behind(server, stub):
    children = server.process.children(recursive=True)
    stage = psutil.Process(server.status()["stages"][0]["pid"])
    stage.suspend()  # So that the answers cannot end too soon.
    with ThreadPoolExecutor() as pool:
        try:
            events = pool.submit(server.events, "/v1/completions", ENDLESS)
            rpc = stub.Generate.future(endless_rpc(), metadata=server.metadata)
            support.wait_until(lambda: sum(map(server.status().get, ("running", "waiting"))) == 2)
            os.killpg(server.process.pid, signal.SIGTERM)
            support.wait_until(lambda: health(server) == 503)
            assert "shutting down" in server.call("/v1/completions", ENDLESS).text
        finally:
            stage.resume()
        assert events.result()[-1]["choices"][0]["finish_reason"] == "length"
        assert len(rpc.result().token_ids) == 255
    assert server.process.wait(60) == 0
    assert not support.alive(children)
    socket.create_server(("127.0.0.1", server.port)).close()  # As the next server would.
    assert not any(
        noise in server.log.read_text() for noise in ("Traceback", "raylet", servers.KEY)
    )
    # NVIDIA's driver keeps a cache of compiled kernels there.
    assert [path for path in server.home.iterdir() if path.name != ".nv"] == []
