"""Stages that offload their experts: what they find of their host, and what they give back."""

import gc
import re
import weakref
from types import SimpleNamespace

import psutil
import pytest

from raysharded import InputError, ShardedModel, StageError
from raysharded.config import GIB, LoadOptions, ServeOptions
from raysharded.launch import Launcher
from tests import support
from tests.support import greedy

pytest.importorskip("ray")

from raysharded.cluster.executor import RayExecutor
from raysharded.cluster.nodes import live_nodes
from tests import stand_in_gpu

MIXTURE = {"model_type": "qwen3_moe", "num_hidden_layers": 8, "moe_intermediate_size": 128}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2}
SMALL = {"quantize": "none", "dtype": "float32", "max_batch": 2, "max_context": 128, "speculate": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return support.save_llama(tmp_path_factory.mktemp("mixture"), **MIXTURE | EXPERTS)


def offloading(folder, **options):
    """With two budgets that are each 2 MiB short of holding their experts."""
    options = SMALL | {"model": folder} | options
    with pytest.raises(InputError) as caught:
        Launcher(LoadOptions(**options, gpu_memory=["1MiB"] * 2, cpu_memory=0)).plan()
    enough = re.search(r"--gpu-memory (\d+)MiB (\d+)MiB", str(caught.value)).groups()
    budgets = [f"{int(mib) - 2}MiB" for mib in enough]
    return LoadOptions(**options, gpu_memory=budgets, cpu_memory="64MiB")


@pytest.mark.parametrize("gpus", [0, pytest.param(1, marks=pytest.mark.gpu)])
def test_a_stream_outlives_a_stage(folder, gpus, monkeypatch, logged):
    logged.set_level("INFO", "raysharded")
    with ShardedModel(runtime := Launcher(offloading(folder, num_gpus=gpus)).start()) as model:
        plan, stages = runtime.plan, model.stages
        assert all(s.config.offload for s in plan.stages) and plan.offload_line in logged.text
        assert 0 < live_nodes()[0].store_bytes <= 2 * GIB
        [expected], calls = model.generate([[5, 6]], greedy(100)), []
        oracle = support.load_oracle(folder)
        assert expected.token_ids[:12] == support.oracle_greedy(oracle, [5, 6], 12)

        def kill_at_a_step(executor, step, submit=RayExecutor.submit):
            calls.extend([step.number] * (not step.is_empty))
            if len(calls) == 20 and not runtime.engine.losses:
                psutil.Process(stages[1].pid).kill()
            return submit(executor, step)

        monkeypatch.setattr(RayExecutor, "submit", kill_at_a_step)
        pieces = model.stream([5, 6], greedy(100))
        assert [token for piece in pieces for token in piece.token_ids] == expected.token_ids
        assert runtime.engine.losses == 1 and model.stages[0] == stages[0]
        assert [s.config for s in runtime.plan.stages] == [s.config for s in plan.stages]
        if gpus:
            uses = zip(runtime.executor.memory_use(), plan.stages, strict=True)
            assert all(use.host_peak > stage.host_bytes for use, stage in uses)


@pytest.mark.parametrize("fails", [False, True])
def test_closing_frees_the_experts_at_once(folder, fails, monkeypatch):
    def fail(*_):
        raise RuntimeError

    launcher = Launcher(offloading(folder, num_gpus=0))
    gc.disable()
    try:
        with ShardedModel(runtime := launcher.start(in_process=True)) as model:
            held = [
                weakref.ref(x) for s in runtime.executor.stages for x in s.offloaded.places.values()
            ]
            held += [weakref.ref(stage.offloaded.cache) for stage in runtime.executor.stages]
            model.generate([[5, 6]], greedy(2))
            if fails:
                monkeypatch.setattr("raysharded.stage.model_runner.upload", fail)
                with pytest.raises(StageError):
                    model.generate([[5, 6]], greedy(2))
        assert held and not any(each() is not None for each in held)
    finally:
        gc.enable()


@pytest.fixture
def host(monkeypatch):
    memory = SimpleNamespace(total=128 * GIB, available=120 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr("raysharded.stage.container.memory_limits", dict)
    return memory


@pytest.fixture
def large(pytestconfig):
    """Its experts take 14 GiB."""
    folder = pytestconfig.rootpath / "configs/shapes/qwen3-30b-a3b"
    return {"model": folder, "quantize": "nf4", "random_weights": True, "max_context": 1024}


def test_imagined_gpus_are_on_this_machine_unless_a_host_budget_is_stated(host, large):
    assert Launcher(LoadOptions(**large, gpu_memory=6)).plan().offloads
    host.available = 16 * GIB
    with pytest.raises(InputError, match="RAM"):
        Launcher(LoadOptions(**large, gpu_memory=6)).plan()
    assert Launcher(LoadOptions(**large, gpu_memory=6, cpu_memory=20)).plan().offloads


def test_the_preflight_refuses_only_what_an_idle_host_could_not_hold(host, large, monkeypatch):
    stand_in_gpu.install(monkeypatch, count=8)
    host.available = GIB  # The replicas have loaded already.
    Launcher(ServeOptions(**large, stages=1, replicas=2)).check_fit(devices_are_local=True)
    host.total = 64 * GIB
    with pytest.raises(InputError, match="RAM"):
        Launcher(ServeOptions(**large, stages=1, replicas=8)).check_fit(devices_are_local=True)
