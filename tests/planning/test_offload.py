"""Plans that keep experts in host memory, on imagined GPUs."""

import pickle
import random
import re
from dataclasses import replace
from functools import partial

import pytest

from raysharded import InputError
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.records import mixtures
from raysharded.config import GIB, LoadOptions, TrainOptions
from raysharded.kernels.expert_cache import MAX_SLOTS
from raysharded.launch import Launcher
from raysharded.planning.choice import choose_plan, helpful_gpus
from raysharded.planning.forecast import forecast
from raysharded.planning.planner import make_plan
from raysharded.planning.replan import plan_successor
from raysharded.planning.training import plan_training
from raysharded.planning.training_memory import Needs
from raysharded.planning.training_room import make_room
from raysharded.stage.device import DeviceInfo, Host
from raysharded.training.lora import choose_targets
from tests import support
from tests.offload import results_of
from tests.planning.plans import CONFIGS, counts, gpus, plan, spec_of

MIXTURES = ["gpt-oss-20b", "mixtral-8x7b", "qwen3-30b-a3b", "qwen3.5-35b-a3b", "glm-4.7-flash"]


def host(gib, name="node"):
    return Host(name, round(gib * GIB), round(0.7 * gib * GIB))


def on_nodes(names, ram):
    return [
        DeviceInfo("cuda", "GPU", str(i), 2**40, host=host(ram[n], n)) for i, n in enumerate(names)
    ]


def assert_within_memory(made, cpu_memory=None):
    spec, taken = made.footprint.spec, {}
    for index, stage in enumerate(made.stages):
        assert stage.peak_bytes <= stage.budget_bytes
        taken[stage.device.host] = taken.get(stage.device.host, 0) + stage.host_bytes
        if cpu_memory:
            assert stage.host_bytes <= cpu_memory[index % len(cpu_memory)] * GIB
        if offload := stage.config.offload:
            own = mixtures(spec, offload.layers)
            assert offload.layers.stop == stage.config.layers.stop
            assert (
                own[0].num_experts <= offload.slots <= min(len(own) * own[0].num_experts, MAX_SLOTS)
            )
            records = [each.record_bytes(made.storage, made.dtype) for each in own]
            assert stage.host_bytes > own[0].num_experts * sum(records)
            assert stage.cache_bytes > offload.slots * max(records)
    for node, size in taken.items():
        assert size <= (node.available_bytes if cpu_memory else node.default_bytes)


def advice_in(error, ram):
    """The options and the RAM of each thing that a refusal says would fit."""
    text = str(error)
    context = int(re.search(r"(?:context|examples) of (\d+)", text)[1])
    yield {"gpu_memory": re.search(r"--gpu-memory (.*)\.$", text)[1]}, context, ram
    if shorter := re.search(r"--max-context (\d+)", text):
        yield {}, int(shorter[1]), ram
    if sizes := re.search(r"--cpu-memory (.*?) would fit", text):
        more = {
            node: float(gib)
            for gib, node in re.findall(r"([\d.]+) GiB more RAM free on (\w+)", text)
        }
        yield {"cpu_memory": sizes[1]}, context, {n: ram[n] + more.get(n, 0) for n in ram}


def random_case(seed):
    rng = random.Random(seed)
    stages = rng.randint(1, 3)
    names = rng.choice(["aaa", "aab", "aba", "abc"])[:stages]
    ram = {name: rng.uniform(1, 30) / len(set(names)) for name in names}
    stated = [rng.uniform(0, 24) / stages for _ in range(stages)]
    options = {
        "quantize": "Q4_K_M" if seed % 3 == 0 else "int4",
        "random_weights": seed % 3 == 0,
        "gpu_memory": [1.3 + rng.uniform(2, 12) / stages for _ in range(stages)],
        "cpu_memory": rng.choice([None, None, stated, stated[:1], [0]]),
        "max_context": rng.choice([None, 2048, 32768]),
    }
    return rng.choice(MIXTURES), names, ram, options


def test_a_plan_fits_every_budget_and_a_refusal_says_what_would():
    outcomes = set()
    for seed in range(24):
        shape, names, ram, options = random_case(seed)
        try:
            made = plan(shape, on_nodes(names, ram), **options)
        except InputError as error:
            assert re.search(r"it is [1-9][\d.]* [KMG]iB short", str(error))
            for changes, context, own in advice_in(error, ram):
                given = options | changes | {"max_context": context}
                made = plan(shape, on_nodes(names, own), **given)
                assert_within_memory(made, LoadOptions(model="m", **given).cpu_memory)
                outcomes |= {*changes, "more RAM" * (own != ram)}
        else:
            assert_within_memory(made, options["cpu_memory"])
            outcomes.add("offloaded" * made.offloads)
    assert outcomes >= {"offloaded", "gpu_memory", "cpu_memory", "more RAM"}


def test_a_refusal_asks_no_more_of_a_card_that_is_large_enough():
    with pytest.raises(InputError, match=r"--gpu-memory 6144MiB 2\d\d\dMiB\.$"):
        plan("qwen3-30b-a3b", gpus(80, 80), gpu_memory=[6, 1], cpu_memory=64, layers=[40, 8])


def test_more_memory_never_shortens_the_context_or_empties_the_cache():
    def planned(gpu, ram, **options):
        try:
            made = plan("qwen3-30b-a3b", gpus(gpu, gpu, host=host(ram)), quantize="int4", **options)
        except InputError:
            return 0, 0
        return made.limits.context, made.resident_share

    by_ram = [planned(6, ram)[0] for ram in (8, 10.5, 11, 12, 14, 16)]
    assert by_ram == sorted(by_ram) and by_ram[0] == 0 < by_ram[3] < by_ram[-1] == 32768
    fixed = {"step_tokens": 1024, "max_batch": 1, "max_adapters": 0, "max_context": 8192}
    shares = [planned(gpu, 64, **fixed)[1] for gpu in (2, 4, 6, 8, 9, 10)]
    assert shares == sorted(set(shares)) and shares[0] == 0 and shares[-1] == 1


@pytest.mark.parametrize(
    ("shape", "quantize", "sizes"),
    [
        ("gpt-oss-120b", "mxfp4", [16]),
        ("gpt-oss-120b", "mxfp4", [24, 24]),
        ("qwen3.5-122b-a10b", "int4", [24, 24]),
    ],
)
def test_the_large_mixtures_take_a_long_prompt_in_one_step(shape, quantize, sizes):
    options = {"quantize": quantize, "random_weights": quantize == "mxfp4", "max_context": "32k"}
    made = plan(shape, gpus(*sizes, host=host(128)), **options)
    assert_within_memory(made)
    assert made.limits.step_tokens == 8192 >= made.limits.streamed_tokens > 1024
    assert (made.limits.graph_tokens, made.limits.step_sequences) == (0, 16)
    assert made.typical_requests >= 8 and made.stages[0].config.offload.embedding
    for stage in made.stages:
        assert stage.placement.streams_ahead and stage.peak_bytes > 0.99 * stage.budget_bytes
    assert made.stages[-1].config.draft_cost > 0.5


def test_offloading_comes_after_quantizing_and_after_a_shorter_context():
    spec = spec_of("qwen3-30b-a3b")

    def chosen(size, **options):
        options = LoadOptions(model=CONFIGS / "shapes/qwen3-30b-a3b", **options)
        storages, devices = Checkpoint(options).storages, gpus(size, host=host(128))
        made = choose_plan(spec, storages, options, devices, partial(make_plan, spec))
        return made.storage.method, made.offloads, made.limits.context >= 32768

    assert chosen(40) == chosen(40, cpu_memory=64) == ("int8", False, True)
    assert chosen(24) == ("nf4", False, True)
    assert chosen(20) == ("nf4", False, False)
    for size, asked in ((20, {"cpu_memory": 64}), (20, {"max_context": "32k"}), (16, {})):
        assert chosen(size, **asked) == ("nf4", True, True)
    assert chosen(24, quantize="int8") == ("int8", True, True)
    with pytest.raises(InputError, match=r"By offloading experts, --cpu-memory \d+MiB") as refused:
        chosen(16, cpu_memory=0)
    assert str(pickle.loads(pickle.dumps(refused.value))) == str(refused.value)


def test_a_model_that_is_a_little_too_large_needs_little_ram():
    made = plan("qwen3-30b-a3b", gpus(18), quantize="int4", cpu_memory=4)
    [stage] = made.stages
    assert stage.config.offload.layers.start > 36 and stage.resident_share > 0.75
    assert made.limits.context == 32768 and stage.host_bytes <= 4 * GIB


def test_the_split_follows_the_caches_and_the_links():
    first, second = plan("qwen3-30b-a3b", gpus(12, 6, host=host(64)), quantize="int8").stages
    assert len(first.config.layers) > 2 * len(second.config.layers)
    assert first.resident_share == pytest.approx(second.resident_share, abs=0.05)
    fast, slow = gpus(10, 10, host=host(64))
    devices = [replace(fast, link_bandwidth=25e9), replace(slow, link_bandwidth=6e9)]
    first, second = plan("qwen3-30b-a3b", devices, quantize="int8").stages
    assert second.resident_share > first.resident_share + 0.3


def test_a_stage_whose_experts_fit_offloads_nothing():
    made = plan("qwen3-30b-a3b", gpus(8, 8), layers=[8, 40], cpu_memory=[0, 32])
    assert [bool(stage.config.offload) for stage in made.stages] == [False, True]
    assert made.stages[0].host_bytes == 0
    with pytest.raises(InputError, match="one per stage: got 3 for 2"):
        plan("qwen3-30b-a3b", gpus(8, 8), cpu_memory=[1, 2, 3])


def test_a_stated_batch_or_kv_memory_takes_from_the_cache():
    planned = partial(plan, "qwen3.5-35b-a3b", gpus(16, host=host(64)))
    usual, batched, pooled = planned(), planned(max_batch=32), planned(kv_memory=3)
    assert usual.limits.max_running < batched.limits.max_running == 32
    assert usual.kv_bytes < 0.95 * 3 * GIB < pooled.kv_bytes <= 3 * GIB
    assert usual.resident_share > max(batched.resident_share, pooled.resident_share)


def test_another_gpu_is_used_if_it_makes_more_resident():
    def used(*sizes):
        return helpful_gpus(gpus(*sizes, host=host(64)), partial(plan, "qwen3-30b-a3b"))

    kept, made = used(10, 8)
    assert kept == [0, 1] and made.resident_share > used(10)[1].resident_share
    # Together they hold a shorter context, with every expert resident.
    kept, made = used(11, 10)
    assert kept == [0, 1] and not made.offloads and made.limits.context < 32768


def test_the_forecast_lies_between_no_locality_and_all_hits():
    options = {"quantize": "mxfp4", "random_weights": True}
    made = plan("gpt-oss-120b", gpus(16, host=host(128), link_bandwidth=50e9), **options)
    speed = forecast(made, [1e12], 0, runs_ahead=True)
    # A token uses 4 experts in each of 36 layers, with 3 x 2,880 x 2,880 weights of 4.25 bits.
    missed = 36 * 4 * 3 * 2880**2 * 4.25 / 8 * (1 - made.resident_share)
    added = 1 / speed.tokens_per_second - 1 / speed.tokens_per_second_all_hits
    assert added == pytest.approx(missed / (0.9 * 50e9), rel=0.01)


def test_an_mtp_layer_is_loaded_where_it_gains_or_is_asked_for():
    def planned(**options):
        model = CONFIGS / "shapes/qwen3.5-35b-a3b"
        given = {"quantize": "int4", "gpu_memory": [10, 10], "cpu_memory": 32} | options
        return Launcher(LoadOptions(model=model, **given)).plan()

    assert planned().proposer == "n-grams"
    last = planned(speculate=2).stages[-1]
    assert last.config.drafter.is_mtp and last.config.offload.embedding
    assert 0 < last.draft_weight_bytes < last.placement.embedding_bytes


def test_recovery_checks_the_new_nodes_memory_and_offloads_only_if_it_must():
    options = LoadOptions(model="m")

    def successor(first, devices):
        anew = partial(make_plan, first.footprint.spec, first.storage)
        return plan_successor(first, first, options, lambda _: True, anew, dict(enumerate(devices)))

    first = plan("qwen3-30b-a3b", gpus(12, host=host(64)))
    assert first.moved_to(gpus(12, host=host(20)), options)
    smaller = gpus(12, host=host(14))
    assert first.moved_to(smaller, options) is None
    assert_within_memory(successor(first, smaller))

    first = plan("qwen3-30b-a3b", gpus(20, 20, host=host(64)))
    assert not successor(first, gpus(20, host=host(64))).offloads
    assert successor(first, gpus(16, host=host(64))).offloads


def test_training_offloads_too_and_its_refusals_say_what_would_fit():
    spec, outcomes = spec_of("qwen3-30b-a3b"), set()
    storage = plan(spec, gpus(80)).storage
    needs = Needs(choose_targets(spec, TrainOptions()), False, 1024, 8192)

    def trained(names, ram, **options):
        options = LoadOptions(model="m", **options)
        made = plan_training(spec, storage, options, on_nodes(names, ram), needs)
        assert_within_memory(made, options.cpu_memory)
        assert all(stage.training_bytes for stage in made.stages)
        return made

    for seed in range(8):
        _, names, ram, options = random_case(seed)
        budgets = {"gpu_memory": options["gpu_memory"]}
        try:
            outcomes.add(trained(names, ram, **budgets).offloads)
        except InputError as error:
            for changes, _, own in advice_in(error, ram):
                trained(names, own, **budgets | changes)
                outcomes |= {*changes}
    assert outcomes >= {True, "cpu_memory", "gpu_memory"}


def test_training_beside_serving_takes_the_room_of_the_long_steps():
    loaded = plan("qwen3-30b-a3b", gpus(12, host=host(64)))
    needs = Needs(choose_targets(loaded.footprint.spec, TrainOptions()), False, 1024, 4096)
    shared = make_room(loaded, needs)
    assert_within_memory(shared)
    assert shared.limits.streamed_tokens <= shared.limits.step_tokens < loaded.limits.step_tokens
    assert shared.stages[0].config == loaded.stages[0].config
    stated = plan("qwen3-30b-a3b", gpus(12, host=host(64)), step_tokens=shared.limits.step_tokens)
    assert shared.stages[0].workspace_bytes >= stated.stages[0].workspace_bytes


def test_training_beside_serving_then_takes_from_the_caches():
    loaded = plan("gpt-oss-120b", gpus(24, 24, host=host(128)))
    needs = Needs(choose_targets(loaded.footprint.spec, TrainOptions()), False, 4096, 4096)
    shared = make_room(loaded, needs)
    assert_within_memory(shared)
    assert shared.sizer.requests(shared.limits.context, shared.limits.pools)
    for stage, before in zip(shared.stages, loaded.stages, strict=True):
        assert 2 * 128 <= stage.expert_slots < before.expert_slots


def test_a_table_is_mapped_from_disk_to_leave_room_for_the_experts():
    planned = partial(plan, "qwen4-moe-from-defaults", quantize="int4")
    held, mapped = (planned(gpus(24, host=host(ram))).stages[0] for ram in (200, 100))
    assert (held.config.maps_tables, mapped.config.maps_tables) == (False, True)
    assert held.config.offload == mapped.config.offload
    assert held.host_bytes - mapped.host_bytes == pytest.approx(76.3 * GIB, rel=0.01)
    held, mapped = (planned([DeviceInfo("cpu", "CPU", "", n * GIB)]).stages[0] for n in (200, 64))
    assert (held.config.maps_tables, mapped.config.maps_tables) == (False, True)
    assert mapped.peak_bytes < 64 * GIB < held.peak_bytes and mapped.host_bytes == 0


def test_cpu_stages_offload_only_with_both_budgets_and_within_the_machine():
    def planned(ram, **options):
        return plan("gpt-oss-20b", [DeviceInfo("cpu", "CPU", "", ram * GIB)] * 2, **options)

    assert sum(counts(planned(64, gpu_memory=[6, 6], cpu_memory=16))) == 24
    made = planned(20, gpu_memory=[6, 6], cpu_memory=16)
    assert made.offloads and sum(s.peak_bytes + s.host_bytes for s in made.stages) <= 20 * GIB
    for ram, options in ((64, {"gpu_memory": [6, 6]}), (12, {"cpu_memory": 16})):
        with pytest.raises(InputError, match="does not fit"):
            planned(ram, **options)


def test_a_model_that_budgets_offload_answers_alike_and_trains_with_shorter_steps(tmp_path):
    shape = {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 256}
    folder = support.save_llama(tmp_path / "model", max_position_embeddings=1024, **shape)
    support.save_tokenizer(folder)
    options = {"num_gpus": 0, "quantize": "none", "max_context": 1024}
    options |= {"step_tokens": 1024, "max_batch": 1, "max_adapters": 1}
    with support.load_in_process(folder, **options) as model:
        resident, [stage] = results_of(model), model._runtime.plan.stages

    one_context = stage.peak_bytes - stage.kv_bytes + stage.pool_costs.full * 1024 // 16
    budgets = {"gpu_memory": (one_context - stage.weight_bytes / 2) / GIB, "cpu_memory": 1}
    with support.load_in_process(folder, **options, **budgets) as model:
        engine, seen = model._runtime.engine, set()
        assert model._runtime.plan.resident_share < 0.7
        assert results_of(model) == resident
        model.finetune(
            [{"text": "the cat " * 8}] * 2,
            tmp_path / "adapter",
            steps=1,
            batch_size=2,
            on_step=lambda _: seen.add(engine.scheduler.limits.step_tokens),
        )
        assert seen == {256} and engine.scheduler.limits.step_tokens == 1024
