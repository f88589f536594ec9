"""A dense model's last layers on a CPU stage, after a GPU or a stand-in for one."""

import re

import psutil
import pytest
import torch

from raysharded import InputError, ShardedModel
from raysharded.config import LoadOptions
from raysharded.launch import Launcher
from tests import support
from tests.support import greedy, oracle_logits, relative_error
from tests.training import reference

pytest.importorskip("ray")

from tests import stand_in_gpu

SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "initializer_range": 0.05,
}
SMALL = {"quantize": "none", "dtype": "float16", "max_batch": 2, "kv_memory": "16MiB"}
PROMPT = support.random_prompt(30)
ROWS, RUN = reference.random_rows(4), {"steps": 3, "batch_size": 2, "lr": 1e-3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return support.save_llama(tmp_path_factory.mktemp("dense"), **SHAPE)


def start(folder, in_process=True, **options):
    return ShardedModel(Launcher(LoadOptions(model=folder, **SMALL | options)).start(in_process))


def kinds(model):
    return [stage.device.partition(":")[0] for stage in model.stages]


def assert_close(model, oracle, adapter=None):
    """Logprobs, since a near tie may go either way in 16 bits."""
    logits = model.logits(PROMPT, adapter=adapter)
    assert relative_error(logits, oracle_logits(oracle, PROMPT)) < 1e-2
    [output] = model.generate([PROMPT], greedy(8, logprobs=0), adapter=adapter)
    table = oracle_logits(oracle, PROMPT + output.token_ids)[-9:-1].log_softmax(-1)
    expected = table[range(8), output.token_ids].tolist()
    assert [entry.logprob for entry in output.logprobs] == pytest.approx(expected, abs=3e-2)


@pytest.mark.parametrize("gpu", ["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("in_process", [True, False])
def test_it_generates_adapts_trains_and_recovers(folder, tmp_path, monkeypatch, gpu, in_process):
    if gpu == "stand-in":
        stand_in_gpu.install(monkeypatch, with_ray=not in_process)
    adapted = support.save_adapter(folder, tmp_path / "a", target_modules="all-linear")
    trainable = reference.with_adapter(folder, tmp_path / "a", trainable=True)
    losses, norms = reference.train(trainable, ROWS, **RUN)
    with start(folder, gpu_memory=2, cpu_memory=1) as model:
        assert kinds(model) == ["cuda"]
        all_on_gpu = model.logits(PROMPT)

    with start(folder, in_process, gpu_memory=2, cpu_memory=1, layers=[2, 1]) as model:
        runtime = model._runtime
        assert kinds(model) == ["cuda", "cpu"] and runtime.engine._step_timeout == 600
        assert [s.config.dtype for s in runtime.plan.stages] == [torch.float16, torch.float32]
        assert relative_error(model.logits(PROMPT), all_on_gpu) < 1e-2
        assert_close(model, support.load_oracle(folder))
        model.load_adapter("a", tmp_path / "a")
        assert_close(model, adapted, "a")
        trained = model.finetune(ROWS, tmp_path / "b", adapter=tmp_path / "a", **RUN)
        assert trained.losses == pytest.approx(losses, abs=1e-2)
        logged = [entry["grad_norm"] for entry in reference.read_log(tmp_path / "b")]
        assert logged == pytest.approx(norms, rel=0.05)
        if not in_process:
            before = model.stages
            psutil.Process(before[1].pid).kill()
            assert_close(model, adapted, "a")
            assert model.stages[0] == before[0] and kinds(model) == ["cuda", "cpu"]


@pytest.mark.parametrize("gpus", [1, 2])
def test_it_is_added_to_gpus_that_are_a_little_too_small(tmp_path, monkeypatch, logged, gpus):
    folder = support.save_llama(tmp_path, **SHAPE | {"num_hidden_layers": 6})
    logged.set_level("INFO", "raysharded")
    stand_in_gpu.install(monkeypatch, gpus)
    with pytest.raises(InputError) as caught:
        start(folder, gpu_memory=["1MiB"] * gpus, max_context=256)
    enough = re.search(r"--gpu-memory((?: \d+MiB)+)", str(caught.value))[1].split()
    budgets = [*enough[:-1], f"{int(enough[-1].removesuffix('MiB')) - 1}MiB"]
    with pytest.raises(InputError, match="does not fit"):
        start(folder, gpu_memory=budgets, max_context=256)
    with start(folder, gpu_memory=budgets, max_context=256, cpu_memory=1, bandwidth=900) as model:
        assert kinds(model) == ["cuda"] * gpus + ["cpu"] and "on the CPU" in logged.text
        assert not model._runtime.plan.stages[-1].device.bandwidth
        assert_close(model, support.load_oracle(folder))
