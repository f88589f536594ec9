"""`raysharded serve` while it starts, beside a rival, and when its engine or its replica dies."""

import signal
import socket

import pytest

from raysharded.config import ServeOptions
from raysharded.errors import InputError
from raysharded.serving import ingress, preflight
from tests import support
from tests.serving import servers
from tests.serving.servers import descendants
from tests.training.reference import random_rows

JOBS = "/v1/fine_tuning/jobs"


@pytest.mark.parametrize("moment", ["imports", "raylet"])
def test_sigterm_while_starting(tiny, tmp_path, moment):
    with servers.started(tmp_path, "--model", tiny) as server:
        if moment == "imports":
            support.wait_until(server.log.read_text)
            assert not server.process.children()
        else:
            support.wait_until(lambda: descendants(server, moment), 200)
        children = server.process.children(recursive=True)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    assert not support.alive(children)
    assert {line.split()[0] for line in server.log.read_text().splitlines()} == {"Starting"}


def test_a_model_that_does_not_exist_is_refused_before_ray_starts(tmp_path):
    with servers.started(tmp_path, "--model", tmp_path / "absent") as server:
        assert server.process.wait(60) == 2
    assert "no folder" in server.log.read_text() and "Ray" not in server.log.read_text()


def test_a_model_that_cannot_fit_is_refused_without_ray(tiny):
    options = ServeOptions(model=str(tiny), num_gpus=0, gpu_memory=[1e-4])
    with preflight.checking(options) as wait, pytest.raises(InputError, match="not fit"):
        wait()


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_the_ipv6_wildcard_takes_ipv4_too():
    with ingress.listen("::", 0) as listener:
        socket.create_connection(("127.0.0.1", listener.getsockname()[1])).close()
        with listener.accept()[0] as connection:
            assert connection.getpeername()[0] == "::ffff:127.0.0.1"


def test_one_of_two_servers_gets_the_ports_and_outlives_three_replicas(tiny, tmp_path):
    flags = ["--model", tiny, "--quantize", "none", "--num-gpus", 0, "--adapter-root", tmp_path]
    ports = (support.free_port(), support.free_port())
    with (
        servers.started(tmp_path / "a", *flags, ports=ports) as first,
        servers.started(tmp_path / "b", *flags, ports=ports) as second,
    ):
        pair = (first, second)
        support.wait_until(lambda: all(map(servers.has_settled, pair)), 200)
        server, rival = sorted(pair, key=lambda each: each.process.poll() is not None)
        assert (server.process.poll(), rival.process.poll()) == (None, 2)
        assert f"Cannot listen on 127.0.0.1:{ports[0]}" in rival.log.read_text()

        body = {"examples": random_rows(2), "name": "kept", "steps": 1}
        job = f"{JOBS}/{server.call(JOBS, body).json['id']}"
        support.wait_until(lambda: server.call(job).json["status"] == "succeeded")
        [engine], [stage] = descendants(server, "EngineActor"), descendants(server, "StageActor")
        engine.suspend()
        descendants(server, "ServeReplica")[0].kill()
        support.wait_until(lambda: not support.alive([engine, stage]), 200)
        support.wait_until(lambda: "has started" in server.log.read_text(), 200)
        [successor] = descendants(server, "ServeReplica")
        assert server.call("/health").status == 503
        support.wait_until(lambda: descendants(server, "EngineActor"))
        [engine] = descendants(server, "EngineActor")
        successor.kill()
        support.wait_until(lambda: not support.alive([engine]))
        support.wait_until(
            lambda: "is ready" in server.log.read_text() or server.process.poll(), 200
        )
        assert server.process.poll() is None, server.log.read_text()
        assert server.call(job).json["status"] == "succeeded"
        assert server.call("/v1/completions", {"model": "kept", "prompt": [5]}).status == 200

        [engine], [stage] = descendants(server, "EngineActor"), descendants(server, "StageActor")
        engine.kill()
        support.wait_until(lambda: "engine's process died" in server.call("/health").text)
        support.wait_until(lambda: not support.alive([stage]))
        support.wait_until(lambda: server.log.read_text().count("has started") == 3, 200)
