"""`raysharded serve` as a client and an operator see it. The last tests end the shared server."""

import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from raysharded import Sampling
from tests import support

pytest.importorskip("ray")
openai = pytest.importorskip("openai")

GREEDY = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}


def call(server, path, body=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{server.port}{path}", body, timeout=60) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return None, ""


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    support.save_adapter(tiny, folder := tmp_path_factory.mktemp("adapter"))
    return f"tuned={folder}"


@pytest.fixture(scope="module")
def server(tiny, adapter, tmp_path_factory):
    home, port = tmp_path_factory.mktemp("home"), support.free_port()
    log = tmp_path_factory.mktemp("log") / "output"
    flags = ["--model", str(tiny), "--served-name", "tiny", "--port", str(port), "--stages", "2"]
    flags += ["--adapter", adapter]
    # Without the settings that an earlier test's cluster left in this process.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with log.open("w") as output:
        process = psutil.Popen(
            [*support.COMMAND, "serve", *flags, "--quantize", "none", "--dtype", "float32"],
            env=environment | {"HOME": str(home)},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
    try:
        support.wait_until(lambda: "Serving" in log.read_text() or process.poll() is not None, 200)
        assert process.poll() is None, log.read_text()
        yield SimpleNamespace(process=process, port=port, home=home, log=log, client=client)
    finally:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
        process.wait(60)


@pytest.fixture(scope="module")
def local(tiny, adapter):
    with support.load_in_process(tiny, adapter=adapter) as model:
        yield model


def test_the_model_s_name_chooses_an_adapter(server, local):
    answer = server.client.completions.create(
        prompt="a", max_tokens=20, **GREEDY | {"model": "tuned"}
    )
    tuned, base = (local.generate(["a"], support.greedy(20), adapter=a)[0] for a in ("tuned", None))
    assert answer.model == "tuned" and answer.choices[0].text == tuned.text != base.text


def test_completions(server, local):
    prompts = ["the a", "中文 🙂"]
    expected = local.generate(prompts, support.greedy(20, logprobs=2))
    answer = server.client.completions.create(prompt=prompts, max_tokens=20, logprobs=2, **GREEDY)
    for choice, output in zip(answer.choices, expected, strict=True):
        assert (choice.text, choice.finish_reason) == (output.text, "length")
        wanted = [entry.logprob for entry in output.logprobs]
        assert choice.logprobs.token_logprobs == pytest.approx(wanted, abs=1e-4)
    assert (answer.model, answer.usage.completion_tokens) == ("tiny", 40)


def test_concurrent_streams(server, local):
    def streamed(seed):
        chunks = list(
            server.client.completions.create(
                model="tiny",
                prompt=[1, 270],
                seed=seed,
                max_tokens=30,
                stream=True,
                stream_options={"include_usage": True},
            )
        )
        text = "".join(chunk.choices[0].text for chunk in chunks[:-1])
        return text, chunks[-2].choices[0].finish_reason, chunks[-1].usage.completion_tokens

    expected = local.generate([[1, 270]] * 12, [Sampling(seed=n, max_tokens=30) for n in range(12)])
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(streamed, range(12)))
    assert answers == [(o.text, o.finish_reason, len(o.token_ids)) for o in expected]
    _, raw = call(server, "/v1/completions", b'{"prompt": "a", "stream": true}')
    assert raw.endswith("\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{", 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        ({}, 400, "prompt is required"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [[1], {}]}, 400, "prompt"),
        ({"prompt": [5] * 300, "stream": True}, 400, "too long"),
        ({"prompt": [5] * 200, "max_tokens": 57}, 400, "room for 56 new ones, not 57"),
        ({"prompt": "\ud800"}, 400, "Unicode"),
        ({"prompt": "a", "temperature": "hot"}, 400, "temperature"),
        ({"prompt": "a", "n": 2}, 400, "n is not supported"),
        ({"prompt": "a", "beams": 2}, 400, "beams"),
        ({"prompt": "a", "model": "other"}, 404, "'other' is not served"),
        ({"prompt": "a" * 2**24}, 413, "larger than"),
    ],
    ids=range(13),
)
def test_bad_requests(server, body, status, message):
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    code, answer = call(server, "/v1/completions", raw)
    assert code == status
    assert message in json.loads(answer)["error"]["message"]


def test_every_socket_is_on_loopback(server):
    processes = [server.process, *server.process.children(recursive=True)]
    sockets = [each for process in processes for each in process.net_connections("inet")]
    assert sum(each.status == psutil.CONN_LISTEN for each in sockets) >= 7
    addresses = {ipaddress.ip_address(end.ip) for s in sockets for end in (s.laddr, s.raddr) if end}
    assert [a for a in addresses if not (getattr(a, "ipv4_mapped", None) or a).is_loopback] == []
    # That process is the one that probes cloud metadata addresses.
    assert not any("dashboard/dashboard.py" in " ".join(p.cmdline()) for p in processes)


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


def test_it_is_quiet(server):
    starts = [line.split()[0] for line in server.log.read_text().splitlines()]
    assert starts == ["Weights", "Stage", "Stage", "Loaded", "Serving"]


def test_a_busy_port_is_refused(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = support.run_command("serve", "--model", tiny, "--port", taken.getsockname()[1])
    assert result.returncode == 2 and "Cannot listen" in result.stderr


def test_a_dead_stage_fails_health_until_the_model_is_reloaded(server):
    before = server.client.completions.create(prompt="the", **GREEDY).choices[0].text
    assert call(server, "/health")[0] == 200
    children = server.process.children(recursive=True)
    next(child for child in children if "StageActor" in "".join(child.cmdline())).kill()

    support.wait_until(lambda: call(server, "/health")[0] == 503)
    with pytest.raises(openai.InternalServerError, match=r"Stage \d died"):
        server.client.completions.create(prompt="the", **GREEDY)
    support.wait_until(lambda: call(server, "/health")[0] == 200, 200)
    assert server.client.completions.create(prompt="the", **GREEDY).choices[0].text == before


def test_ctrl_c_leaves_nothing_behind(server):
    children = server.process.children(recursive=True)
    os.killpg(server.process.pid, signal.SIGINT)
    assert server.process.wait(60) == 130
    assert not support.alive(children)
    assert not any(noise in server.log.read_text() for noise in ("Traceback", "raylet"))
    # NVIDIA's driver keeps a cache of compiled kernels there.
    assert [path for path in server.home.iterdir() if path.name != ".nv"] == []
