"""A cluster of three nodes: this process's own, and two that join it."""

import re
import signal
import subprocess
import sys

import psutil
import pytest

from raysharded import InputError, ShardedModel, StageError
from tests import support
from tests.checkpoint.mock_hub import MockHub, cached_weights
from tests.support import greedy, oracle_greedy

ray = pytest.importorskip("ray")

from raysharded.cluster import nodes  # noqa: E402
from tests.nodes import faults  # noqa: E402
from tests.nodes.machines import Machine, start  # noqa: E402

EXACT = {"quantize": "none", "dtype": "float32", "num_gpus": 0}

COORDINATOR = """
import sys
from raysharded import ShardedModel
model = ShardedModel.load(sys.argv[1], address=sys.argv[2], stages=2, num_gpus=0, quantize="none")
print(*(stage.pid for stage in model.stages), flush=True)
input()
"""


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with MockHub(tmp_path_factory.mktemp("hub")) as hub:
        support.save_llama(hub.root / "org/model", shard_size="200KB")
        yield hub


@pytest.fixture(scope="module")
def machines(hub):
    """Each has a cache of its own. The fault run replaces some."""
    caches = [hub.root / name for name in "ab"]
    machines = start(*(Machine(HF_HUB_OFFLINE="0", **hub.environment(cache)) for cache in caches))
    for machine, cache in zip(machines, caches, strict=True):
        machine.cache = cache
    yield machines
    for machine in machines:
        machine.end()


@pytest.fixture
def headless(machines, monkeypatch):
    """No stage is placed on this process's node."""
    monkeypatch.setattr("raysharded.cluster.placement.live_nodes", lambda: nodes.live_nodes()[1:])


def test_each_node_fetches_only_its_own_files(hub, machines, headless, oracle, tmp_path):
    with hub.client(tmp_path), ShardedModel.load("org/model", stages=2, **EXACT) as model:
        support.assert_matches(model, oracle)
    shards = {path.name for path in (hub.root / "org/model").glob("*.safetensors")}
    first, second = (cached_weights(machine.cache) for machine in machines)
    assert first | second == shards and len(first & second) <= 1 < min(len(first), len(second))
    assert not cached_weights(tmp_path)


def test_a_file_that_a_node_lacks_is_reported_by_the_node_s_name(
    machines, headless, tmp_path, monkeypatch
):
    from raysharded.cluster.executor import RayExecutor

    def load_without_the_file(*arguments, load=RayExecutor.load):
        (tmp_path / "model.safetensors").unlink()
        load(*arguments)

    monkeypatch.setattr(RayExecutor, "load", load_without_the_file)
    with pytest.raises(InputError, match=r"^On \S+: .*model.safetensors") as caught:
        ShardedModel.load(support.save_llama(tmp_path), stages=1, **EXACT)
    assert any(machine.is_called(str(caught.value).split()[1][:-1]) for machine in machines)


def test_plan_measures_the_hop_on_a_cluster(tiny, machines):
    flags = ["--address", ray.get_runtime_context().gcs_address, "--stages", 1, "--num-gpus", 0]
    result = support.run_command("plan", "--model", tiny, *flags)
    assert re.search(r"[\d.]+ ms a hop \(measured\)", result.stdout), result.stderr


def test_stages_end_with_their_coordinator(tiny, machines):
    command = [sys.executable, "-c", COORDINATOR, tiny, ray.get_runtime_context().gcs_address]
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        stages = [psutil.Process(int(pid)) for pid in process.stdout.readline().split()]
        assert len(support.alive(stages)) == 2
        process.kill()
    support.wait_until(lambda: not support.alive(stages))


def test_a_model_on_three_nodes_gives_one_stage_s_tokens_through_faults(tiny, machines, tmp_path):
    support.save_adapter(tiny, tmp_path)
    few = [
        faults.Fault("first", signal.SIGKILL, "prefill"),
        faults.Fault("middle", signal.SIGSTOP, "decode"),
        faults.Fault("last", signal.SIGKILL, "replaying"),
        faults.Fault("node", signal.SIGKILL, "decode"),
    ]
    assert faults.run(tiny, tmp_path, machines, few, seed=1).streams >= faults.STREAMS


def test_a_model_that_needs_a_lost_node_is_down_until_another_joins(
    tiny, oracle, machines, headless
):
    expected, options = oracle_greedy(oracle, [5], 8), EXACT | {"max_context": 256}
    options |= {"kv_memory": "200KiB", "stages": 2}  # A context of three layers.
    with ShardedModel.load(tiny, transport="object-store", **options) as model:
        machines.pop().end()
        with pytest.raises(StageError, match="cannot run until capacity returns"):
            model.generate([[5]], greedy(8))
        machines.append(Machine().join())
        support.wait_until(lambda: not model._runtime.engine.trouble)
        assert model.generate([[5]], greedy(8))[0].token_ids == expected
