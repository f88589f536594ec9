"""`raysharded serve` with a second replica, which Serve adds under load."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from tests import support
from tests.serving import servers
from tests.training.reference import random_rows

ASK = {"prompt": [5, 6], "max_tokens": 40, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    support.save_adapter(tiny, (root := tmp_path_factory.mktemp("adapters")) / "one")
    flags = ["--model", tiny, "--served-name", "tiny", "--quantize", "none", "--dtype", "float32"]
    flags += ["--adapter-root", root, "--max-replicas", 2, "--target-requests", 2, "--num-gpus", 0]
    with servers.command(tmp_path_factory.mktemp("server"), *flags) as client:
        yield client


def text(server, model):
    return server.call("/v1/completions", ASK | {"model": model}).json["choices"][0]["text"]


def adapters(server):
    return [replica["adapters"] for replica in server.status()["replicas"]]


def busy_replicas(server):
    metrics = server.metrics()
    return sum(name.startswith("generated_tokens_total") and metrics[name] > 0 for name in metrics)


def test_a_replica_that_comes_later_has_the_adapters(server):
    named = {"lora_name": "early", "lora_path": "one"}
    assert server.call("/v1/load_lora_adapter", named).status == 200
    assert adapters(server) == [["early"]]
    expected = text(server, "early")
    assert expected != text(server, "tiny")

    def load_until(condition, clients, pause=0):
        def client():
            while not enough.wait(pause):
                assert text(server, "early") == expected

        enough = threading.Event()
        with ThreadPoolExecutor(clients) as threads:
            running = [threads.submit(client) for _ in range(clients)]
            try:
                support.wait_until(lambda: enough.wait(0.5) or condition(), 200)
            finally:
                enough.set()
        assert not any(each.result() for each in running)

    load_until(lambda: len(servers.descendants(server, "ServeReplica")) == 2, clients=8)
    # A light load leaves the cores to the replica that is starting.
    load_until(lambda: busy_replicas(server) == 2, clients=1, pause=1)
    assert adapters(server) == [["early"]] * 2
    assert server.call("/v1/unload_lora_adapter", named).status == 200
    assert adapters(server) == [[]] * 2


def test_every_replica_knows_a_job_and_serves_its_adapter(server):
    jobs = server.openai.fine_tuning.jobs
    more = {"examples": random_rows(4), "steps": 2}
    made = jobs.create(model="tiny", training_file="inline", suffix="made", extra_body=more)
    support.wait_until(lambda: jobs.retrieve(made.id).status in ("succeeded", "failed"))
    assert adapters(server) == [["made"]] * 2
    for _ in range(8):
        assert [job.status for job in (jobs.retrieve(made.id), *jobs.list())] == ["succeeded"] * 2


def test_the_server_is_healthy_while_one_replica_recovers(server):
    def states():
        return sorted(replica["state"] for replica in server.status()["replicas"])

    psutil.Process(server.status()["stages"][0]["pid"]).kill()
    support.wait_until(lambda: states() == ["ready", "recovering"])
    assert [server.call("/health").status for _ in range(6)] == [200] * 6
    assert len({text(server, "made") for _ in range(6)}) == 1
    support.wait_until(lambda: states() == ["ready"] * 2)


@pytest.mark.parametrize(("training", "wanted"), [(0, 0.5), (1, 2)])
def test_no_replica_is_removed_during_a_job(training, wanted):
    from ray.serve.config import AutoscalingConfig

    from raysharded.serving import scaling

    config = AutoscalingConfig(**scaling.autoscaling(1, 4, target_requests=8))
    context = SimpleNamespace(config=config, current_num_replicas=2, target_num_replicas=2)
    context.total_num_requests, context.aggregated_metrics = 4, {"training": {"a": training}}
    assert config.policy.get_policy()(context)[0] == wanted
