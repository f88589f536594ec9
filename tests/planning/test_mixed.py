"""Plans for GPUs and then a CPU stage."""

import random
import re

import pytest
import torch

from raysharded import InputError
from raysharded.config import GIB, LoadOptions, TrainOptions
from raysharded.planning.forecast import forecast
from raysharded.planning.timing import bandwidths
from raysharded.planning.training import plan_training
from raysharded.planning.training_memory import Needs
from raysharded.stage.device import DeviceInfo, Host
from raysharded.training.lora import choose_targets
from tests.planning.plans import counts, gpus, plan


def cpu(gib=64):
    size = round(gib * GIB)
    return DeviceInfo("cpu", "CPU", "", size, cores=8, host=Host("node", size, 0))


def test_the_cpu_takes_as_few_layers_as_it_can():
    devices = [*gpus(5, 4, bandwidth=5e11), cpu()]
    made = plan("llama-13b", devices, cpu_memory=16)
    *on_gpus, on_cpu = made.stages
    assert made.limits.context == 2048 and made.micro_batches == 3
    assert all(stage.peak_bytes <= stage.budget_bytes for stage in made.stages)
    assert (on_cpu.config.dtype, on_cpu.config.kernels) == (torch.float32, "AVX2")
    assert {(s.config.dtype, s.config.kernels) for s in on_gpus} == {(torch.bfloat16, "Triton")}
    assert {stage.config.wire_dtype for stage in made.stages} == {torch.bfloat16}
    assert f"last {made.cpu_layers} layer(s)" in made.offload_line

    first, second, last = counts(made)
    assert plan("llama-13b", devices, cpu_memory=16, layers=counts(made), stages=2)
    for fewer in ([first + 1, second, last - 1], [first, second + 1, last - 1]):
        with pytest.raises(InputError, match="does not fit"):
            plan("llama-13b", devices, cpu_memory=16, layers=fewer, stages=2, max_context=2048)

    rates = bandwidths(devices)
    assert rates[:2] == [5e11, 5e11]
    *fast, slow = forecast(made, rates, 0, runs_ahead=True).stage_seconds
    assert slow > sum(fast)


@pytest.mark.parametrize("seed", range(8))
def test_a_refusal_says_what_would_fit(seed):
    rng = random.Random(seed)
    shape, sizes = rng.choice(["llama-13b", "llama-3-8b"]), [rng.uniform(1, 3), rng.uniform(2, 3)]
    ram, options = rng.uniform(1, 8), {"gpu_memory": sizes, "cpu_memory": rng.uniform(0.1, 2)}
    with pytest.raises(InputError, match=r"it is [1-9].* short") as refused:
        plan(shape, [*gpus(80, 80), cpu(ram)], **options)
    text = str(refused.value)
    for name, value in re.findall(r"--(\w+)-memory (\d+MiB(?: \d+MiB)*)", text):
        options[f"{name}_memory"] = value
    ram += sum(map(float, re.findall(r"([\d.]+) GiB more RAM", text)))
    context = int(re.search(r"context of (\d+)", text)[1])
    made = plan(shape, [*gpus(80, 80), cpu(ram)], max_context=context, **options)
    assert all(stage.peak_bytes <= stage.budget_bytes for stage in made.stages)
    assert made.stages[-1].peak_bytes <= ram * GIB


def test_a_refusal_does_not_repeat_a_cpu_budget_that_is_enough():
    with pytest.raises(InputError, match=r"Budgets that would fit: --gpu-memory \d+MiB\.$"):
        plan("llama-3-8b", [*gpus(80), cpu()], gpu_memory=0.5, cpu_memory=16)


def test_a_dense_model_that_is_a_little_too_large_is_told_of_the_cpu():
    with pytest.raises(InputError) as refused:
        plan("llama-13b", gpus(8))
    layers, size = re.search(r"last (\d+) layer.* --cpu-memory (\w+)", str(refused.value)).groups()
    made = plan("llama-13b", [*gpus(8), cpu()], cpu_memory=size)
    assert (made.cpu_layers, made.limits.context) == (int(layers), 2048)
    with pytest.raises(InputError) as refused:
        plan("llama-65b", gpus(8))
    assert "--cpu-memory" not in str(refused.value)


def test_training_keeps_the_cpus_share_small_too():
    served = plan("llama-13b", [*gpus(8), cpu()], cpu_memory=32)
    spec, options = served.footprint.spec, LoadOptions(model="m", cpu_memory=32)
    needs = Needs(choose_targets(spec, TrainOptions()), False, 256, 4096)
    made = plan_training(spec, served.storage, options, [*gpus(8), cpu()], needs)
    assert 0 < made.cpu_layers < 16 and made.stages[-1].config.dtype == torch.float32
    assert all(0 < s.training_bytes < s.peak_bytes <= s.budget_bytes for s in made.stages)
