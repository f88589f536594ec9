import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from raysharded import InputError
from raysharded.checkpoint.model_config import read_spec
from raysharded.config import GIB, LoadOptions
from raysharded.engine.pipeline import assign_gpus
from raysharded.launch import Blueprint
from raysharded.planning.plan import make_plan
from raysharded.stage.device import DeviceInfo

CONFIGS = Path(__file__).parents[2] / "configs"
SHAPES = {
    path.parent.name: read_spec(path) for path in sorted(CONFIGS.glob("shapes/*/config.json"))
}


def gpus(*sizes, **traits):
    return [DeviceInfo("cuda", "GPU", str(i), size * GIB, **traits) for i, size in enumerate(sizes)]


def plan(shape, devices, **options):
    return make_plan(SHAPES[shape], LoadOptions(model=shape, **options), devices)


def counts(made):
    return [len(stage.config.layers) for stage in made.stages]


@pytest.mark.parametrize("seed", range(40))
def test_a_plan_fits_and_a_refusal_says_what_would(seed):
    rng = random.Random(seed)
    shape, stages = rng.choice(list(SHAPES)), rng.randint(1, 4)
    options = {
        "quantize": rng.choice(["nf4", "int4", "int8"]),
        "gpu_memory": [rng.uniform(1, 24) for _ in range(stages)],
        "max_context": rng.choice([None, 2048]),
        "kernels": rng.choice(["auto", "torch"]),
    }
    devices = gpus(*[200] * stages)
    try:
        made = plan(shape, devices, **options)
    except InputError as error:
        if shorter := re.search(r"--max-context (\d+)", str(error)):
            assert plan(shape, devices, **options | {"max_context": int(shorter[1])})
        budgets, tokens = re.search(r"--gpu-memory (.*) --step-tokens (\d+)", str(error)).groups()
        made = plan(shape, devices, **options | {"gpu_memory": budgets, "step_tokens": tokens})
    else:
        if not options["max_context"] and made.limits.context < SHAPES[shape].context:
            with pytest.raises(InputError, match="short"):
                plan(shape, devices, **options | {"max_context": made.limits.context + 1})
    assert all(stage.peak_bytes <= stage.budget_bytes for stage in made.stages)
    assert sum(counts(made)) == SHAPES[shape].layers
    assert made.limits.kv_blocks * 16 >= made.limits.context


def test_the_head_counts_as_work():
    assert counts(plan("llama-3-8b", gpus(80, 80), quantize="int4")) == [21, 11]


def test_a_faster_gpu_gets_more_layers():
    slow, fast = gpus(80, 80)
    assert counts(plan("llama-65b", [slow, replace(fast, speed=3.0)])) == [20, 60]


def test_a_smaller_gpu_gets_fewer_layers():
    small, large = counts(plan("llama-65b", gpus(12, 36), max_context=2048))
    assert small <= 20 and small + large == 80


def test_stages_on_one_gpu_share_its_memory():
    [gpu] = gpus(24)
    assert [s.budget_bytes for s in plan("llama-7b", [gpu] * 3).stages] == [8 * GIB] * 3
    made = plan("llama-7b", [gpu] * 2, gpu_memory=[36, 12])
    assert [stage.budget_bytes for stage in made.stages] == [18 * GIB, 6 * GIB]


def test_adapters_take_room():
    none, some = (plan("llama-7b", gpus(8), max_adapters=n, max_lora_rank=64) for n in (0, 2))
    # peft counts 159,907,840 parameters for rank 64 on all of this model's linears.
    assert some.stages[0].adapter_bytes == 2 * 159_907_840 * 2
    assert some.limits.kv_blocks < none.limits.kv_blocks


def test_an_old_gpu_gets_float16_and_the_fallback():
    old = gpus(32, capability=(7, 0), obstacle="too old")
    made = plan("llama-7b", old)
    assert (made.dtype, made.stages[0].config.kernels) == (torch.float16, "PyTorch")
    assert plan("llama-7b", gpus(32)).stages[0].config.graphs
    with pytest.raises(InputError, match="no bfloat16"):
        plan("llama-7b", old, dtype="bfloat16")


def test_the_kv_cap():
    assert plan("llama-3-8b", gpus(80), kv_memory="512MiB").limits.context == 4096
    with pytest.raises(InputError, match=r"--kv-memory .* needs 1.00 GiB.*--max-context 4096"):
        plan("llama-3-8b", gpus(80), kv_memory="512MiB", max_context=8192)
    with pytest.raises(InputError, match="longer than the model's own, 8192"):
        plan("llama-3-8b", gpus(80), max_context=8193)


def test_a_cpu_keeps_a_modest_pool():
    cpu = [DeviceInfo("cpu", "CPU", "", 500 * GIB)]
    assert plan("llama-3-8b", cpu, max_context=128).limits.kv_blocks == 8 * 8
    assert plan("llama-3-8b", cpu, max_context=1024).stages[0].kv_bytes == GIB
    assert plan("llama-3-8b", cpu).limits.kv_blocks == 8192 // 16


def test_choosing_gpus():
    assert assign_gpus((2, 0), visible=3, stages=4) == [2, 2, 0, 0]
    assert assign_gpus(None, visible=4, stages=2) == [0, 1]
    assert assign_gpus(None, visible=0, stages=2) == []
    with pytest.raises(InputError, match="GPU 2, but 2"):
        assign_gpus((2,), visible=2, stages=1)


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("llama*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_plan(path):
    options = LoadOptions.resolve(path)
    options = options.model_copy(update={"gpu_memory": options.gpu_memory or (24,)})
    assert Blueprint(options).plan().limits.context == 8192
