import json
import random
import re
from functools import partial

import pytest
import torch

from raysharded import InputError
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.config import GIB, LoadOptions, ServeOptions
from raysharded.engine.executor import assign_gpus
from raysharded.launch import Launcher
from raysharded.models.registry import FAMILIES
from raysharded.planning.planner import make_plan
from raysharded.stage.device import DeviceInfo
from tests import support
from tests.planning.plans import CONFIGS, counts, gpus, plan, spec_of

SHAPES = sorted(path.name for path in CONFIGS.glob("shapes/*"))


@pytest.mark.parametrize("seed", range(40))
def test_a_plan_fits_and_a_refusal_says_what_would(seed):
    rng = random.Random(seed)
    shape, stages = rng.choice(SHAPES), rng.randint(1, 4)
    own = spec_of(shape).context
    options = {
        "quantize": rng.choice(["nf4", "int4", "int8"]),
        "gpu_memory": [rng.uniform(1, 24) for _ in range(stages)],
        "max_context": rng.choice([None, 500, min(2048, own), own]),
        "kernels": rng.choice(["auto", "torch"]),
    }
    devices = gpus(*[1000] * stages)
    try:
        made = plan(shape, devices, **options)
    except InputError as error:
        if shorter := re.search(r"--max-context (\d+)", str(error)):
            assert plan(shape, devices, **options | {"max_context": int(shorter[1])})
        budgets = re.search(r"--gpu-memory (.*)\.$", str(error))[1]
        made = plan(shape, devices, **options | {"gpu_memory": budgets})
    else:
        if not options["max_context"] and made.limits.context < own:
            try:
                longer = plan(shape, devices, **options | {"max_context": made.limits.context + 1})
                assert made.limits.context >= 2048 and longer.economies
            except InputError as error:
                assert "short" in str(error)
    assert all(stage.peak_bytes <= stage.budget_bytes for stage in made.stages)
    assert sum(counts(made)) == spec_of(shape).num_layers
    assert made.limits.pools.blocks * 16 >= min(made.limits.context, spec_of(shape).window or own)


def test_more_memory_never_shortens_the_context():
    sizes = [size / 20 for size in range(64, 80)]
    plans = [plan("mistral-7b-awq", gpus(size, size), quantize="int4") for size in sizes]
    contexts = [made.limits.context for made in plans]
    assert contexts == sorted(contexts) and contexts[0] <= 2048 < contexts[-1]
    assert all(
        plan("mistral-7b-awq", gpus(n, n), quantize="int4", max_context=3000) for n in sizes[1:]
    )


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
    assert some.limits.pools.blocks < none.limits.pools.blocks


def test_an_adapter_that_is_given_is_planned_at_its_own_size():
    ranks = {f"model.layers.{layer}.self_attn.o_proj": 256 for layer in range(3)}
    first, second = plan("llama-7b", gpus(8, 8), [ranks], max_adapters=0).stages
    assert (first.adapter_bytes, second.adapter_bytes) == (3 * 256 * 2 * 4096 * 2, 0)


def test_room_on_experts_is_kept_only_when_asked_for():
    made = partial(plan, "qwen3.5-35b-a3b", gpus(40), quantize="int4")
    values = 40 * 256 * 16 * ((2048 + 1024) + (512 + 2048))
    [others], asked = made(max_adapters=1).stages, made(max_expert_lora_rank=16)
    assert asked.spare_adapters == 1 and others.adapter_bytes < 2 * values / 20
    assert asked.stages[0].adapter_bytes == others.adapter_bytes + 2 * values
    two = made(max_expert_lora_rank=16, max_adapters=2)
    assert two.stages[0].adapter_bytes == 2 * asked.stages[0].adapter_bytes
    ranks = {x.stacked_name: 16 for x in asked.footprint.linears if x.num_experts}
    assert made([ranks], max_adapters=0).stages[0].adapter_bytes == 2 * values


def test_defaults_give_way_to_a_short_context_but_stated_options_do_not():
    roomy, tight = (plan("llama-13b", gpus(size, size), quantize="int4") for size in (7, 5.5))
    assert (roomy.spare_adapters, roomy.economies, roomy.limits.context) == (3, [], 2048)
    assert tight.spare_adapters == 0 and "--max-adapters 0" in tight.headline
    stated = plan("llama-13b", gpus(5.5, 5.5), quantize="int4", max_adapters=3, max_batch=64)
    assert (stated.spare_adapters, stated.limits.step_sequences) == (3, 64)
    assert stated.limits.step_tokens < tight.limits.step_tokens


def test_a_token_reads_only_its_experts():
    [stage] = plan("mixtral-8x7b", gpus(200), quantize="none").stages
    # The model has 46.7 billion parameters, of which a token uses 12.9 with the embedding.
    assert stage.weight_bytes / 2 == pytest.approx(46.7e9, rel=0.002)
    assert stage.step_read_bytes / 2 + 32000 * 4096 == pytest.approx(12.9e9, rel=0.002)


@pytest.mark.parametrize(
    ("name", "options", "context"),
    [
        *((name, {}, 2048) for name in "abd"),
        *(
            (f"c-{size}", {"groupsize": group}, 512)
            for size in ("13b", "30b")
            for group in (-1, 128)
        ),
        ("e", {}, 16385),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "fallback", [{}, {"kernels": "torch", "dtype": "float16"}], ids=["fast", "old"]
)
def test_the_five_scenarios_fit(name, options, context, fallback):
    made = Launcher(
        LoadOptions.resolve(CONFIGS / f"scenario-{name}.yaml", **options, **fallback)
    ).plan()
    assert made.limits.context >= context
    assert all(stage.peak_bytes <= stage.budget_bytes for stage in made.stages)
    assert max(counts(made)) - min(counts(made)) <= 2


def test_the_workspace_does_not_grow_with_the_context():
    short, long = (
        Launcher(LoadOptions.resolve(CONFIGS / "scenario-e.yaml", max_context=tokens)).plan()
        for tokens in (2048, 16384)
    )
    assert [s.workspace_bytes for s in short.stages] == [s.workspace_bytes for s in long.stages]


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
    assert plan("llama-3-8b", cpu, max_context=128).limits.pools.blocks == 8 * 8
    assert plan("llama-3-8b", cpu, max_context=1024).stages[0].kv_bytes == GIB
    assert plan("llama-3-8b", cpu).limits.pools.blocks == 8192 // 16


def test_choosing_gpus():
    assert assign_gpus(LoadOptions(model="m", gpus=[2, 0]), visible=3, stages=4) == [2, 2, 0, 0]
    assert assign_gpus(LoadOptions(model="m"), visible=4, stages=2) == [0, 1]
    assert assign_gpus(LoadOptions(model="m"), visible=0, stages=2) == []
    two = ServeOptions(model="m", replicas=2)
    assert [assign_gpus(two, 5, stages=2, replica=n) for n in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(InputError, match="2 replicas would share 1 GPU"):
        assign_gpus(two, visible=1, stages=1)
    with pytest.raises(InputError, match="needs 3 GPU"):
        assign_gpus(LoadOptions(model="m", num_gpus=3), visible=2, stages=3)
    with pytest.raises(InputError, match="GPU 2, but 2"):
        assign_gpus(LoadOptions(model="m", gpus=[2]), visible=2, stages=1)


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("llama*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_plan(path):
    options = LoadOptions.resolve(path)
    options = options.model_copy(update={"gpu_memory": options.gpu_memory or (24,)})
    assert Launcher(options).plan().limits.context == 8192


def test_a_window_needs_a_quarter_of_the_kv_memory_or_less():
    window = {"hf_overrides": '{"sliding_window": 4096}', "max_context": "32k"}
    options = LoadOptions(model=CONFIGS / "shapes/mistral-7b", max_batch=1, **window)
    checkpoint = Checkpoint(options, "nf4")
    made = make_plan(checkpoint.spec, checkpoint.storage, options, gpus(80))
    without_window = 32768 * 32 * 2 * 8 * 128 * 2
    assert 4096 / 32768 < made.stages[0].kv_bytes / without_window <= 1 / 4


def test_the_pools_admit_equally_many_typical_requests(tmp_path):
    windows = {"use_sliding_window": True, "sliding_window": 512, "max_window_layers": 2}
    config = support.llama_config(model_type="qwen2", max_position_embeddings=8192, **windows)
    config.save_pretrained(tmp_path)
    checkpoint = Checkpoint(options := LoadOptions(model=tmp_path, kv_memory="20MiB"), "none")
    made = make_plan(checkpoint.spec, checkpoint.storage, options, gpus(8))
    full, window, _ = made.limits.pools
    assert full / 256 == pytest.approx(window / 34, rel=0.01)
    assert made.typical_requests == full // 256 > 10
    assert 0.99 < made.stages[0].kv_bytes / (20 * 2**20) <= 1


def test_a_long_default_context_leaves_room_for_several_windows(tmp_path):
    config = json.loads((CONFIGS / "shapes/mistral-7b/config.json").read_text())
    config |= {"model_type": "qwen2", "architectures": None, "max_position_embeddings": 2**20}
    config |= {"use_sliding_window": True, "sliding_window": 1024, "max_window_layers": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    checkpoint = Checkpoint(options := LoadOptions(model=tmp_path), "nf4")
    made = make_plan(checkpoint.spec, checkpoint.storage, options, gpus(12))
    assert 2**15 < made.limits.context < 2**20
    assert made.typical_requests >= 8


def test_the_planner_the_engine_and_the_stage_name_no_family():
    names = {*FAMILIES, "gemma", "qwen", "gpt", "deepseek", "mamba", "model_type"}
    for package in ("planning", "engine", "stage"):
        for path in CONFIGS.parent.glob(f"raysharded/{package}/*.py"):
            assert not [name for name in names if name in path.read_text().lower()], path
