"""How the split weighs time and KV room, and a split that the user states."""

import random
from dataclasses import replace
from functools import partial

import pytest

from raysharded import InputError
from raysharded.config import GIB, LoadOptions
from raysharded.planning.choice import helpful_gpus, token_seconds_under_load
from raysharded.planning.planner import make_plan
from raysharded.planning.replan import plan_successor
from raysharded.stage.device import DeviceInfo
from tests.planning.plans import counts, gpus, plan, spec_of


def test_equal_cards_take_equally_long():
    made = plan("llama-3-8b", gpus(24, 24), quantize="int4")
    first, last = (stage.busy_step_seconds for stage in made.stages)
    assert counts(made) == [18, 14] and first == pytest.approx(last, rel=0.05)


def test_a_faster_gpu_gets_more_layers():
    slow, fast = gpus(400, 400, bandwidth=3e11)
    few, many = counts(plan("llama-65b", [slow, replace(fast, bandwidth=9e11)]))
    assert many / few == pytest.approx(3, rel=0.1)


def test_a_slow_card_is_not_filled_for_the_sake_of_the_kv_pool():
    fast, slow = gpus(24, 24, bandwidth=936e9)
    devices = [fast, replace(slow, bandwidth=360e9)]
    many, few = counts(plan("qwen3.5-27b", devices, quantize="int4", max_context=32768))
    assert many > 2 * few


def test_snapshots_take_no_room_without_a_prefix_cache():
    plans = (plan("qwen3.5-27b", gpus(24), max_batch=1, prefix_cache=on) for on in (True, False))
    assert [each.limits.pools.states for each in plans] == [3, 1]


def test_a_third_card_adds_to_the_kv_pool():
    two, three = (plan("qwen3-30b-a3b", gpus(*sizes)) for sizes in ((24, 12), (24, 12, 8)))
    assert three.limits.pools.full > 1.2 * two.limits.pools.full
    assert three.slowest_step_seconds < two.slowest_step_seconds
    assert all(stage.peak_bytes > 0.85 * stage.budget_bytes for stage in three.stages)


@pytest.mark.parametrize("rates", [(9e11, 9e11), (9e11, 3e11), (3e11, 9e11)], ids=str)
def test_no_stated_split_scores_higher(rates):
    devices = [replace(gpu, bandwidth=rate) for gpu, rate in zip(gpus(16, 10), rates, strict=True)]

    def score(**layers):
        made = plan("llama-3-8b", devices, max_context=1024, kv_memory=4, **layers)
        return made.kv_bytes / made.slowest_step_seconds**1.25

    assert score() > 0.98 * max(score(layers=[n, 32 - n]) for n in range(1, 32, 2))


def random_cards(seed, sizes):
    """A shape, GPUs that hold it, and the same with one more somewhere among them."""
    rng = random.Random(seed)
    shape = rng.choice(["llama-3-8b", "llama-13b", "mistral-7b-awq", "qwen3-30b-a3b"])

    def card(name, size):
        return DeviceInfo("cuda", "GPU", name, size * GIB, rng.choice([288e9, 504e9, 1792e9]))

    fewer = [card("a", rng.choice([20, 24, 48])), card("b", rng.choice(sizes))][: rng.randint(1, 2)]
    place = rng.randint(0, len(fewer))
    return shape, fewer, [*fewer[:place], card("new", rng.choice(sizes)), *fewer[place:]]


@pytest.mark.parametrize("seed", range(12))
def test_a_stated_card_never_costs_both_context_and_throughput(seed):
    shape, *both = random_cards(seed, [6, 8, 12, 24])
    before, after = (plan(shape, devices) for devices in both)
    assert after.limits.context >= before.limits.context
    slower = after.slowest_step_seconds > before.slowest_step_seconds
    assert not (slower and after.kv_bytes < before.kv_bytes)


@pytest.mark.parametrize("seed", range(12))
def test_no_card_makes_a_plan_worse_where_the_planner_chooses(seed):
    shape, *both = random_cards(seed, [1, 2, 3, 8, 24])
    before, after = (helpful_gpus(devices, partial(plan, shape))[1] for devices in both)
    assert after.limits.context >= before.limits.context
    if after.limits.context == before.limits.context:
        slower = token_seconds_under_load(after) > token_seconds_under_load(before)
        assert not (slower and after.kv_bytes < before.kv_bytes)


def test_a_large_but_slow_card_is_left_out():
    fast, slow = gpus(24, 48, bandwidth=1e12)
    assert helpful_gpus([fast, replace(slow, bandwidth=2e10)], partial(plan, "llama-7b"))[0] == [0]


def test_a_stated_split_is_refused_with_the_cause():
    spec = replace(spec_of("llama-3-8b"))
    vars(spec)["cuts"] = {cut: 4096 for cut in range(1, 33) if not 20 < cut < 32}
    assert counts(plan(spec, gpus(24, 24), layers=[20, 12])) == [20, 12]
    for layers, message in (
        ([20, 11], "--layers 20 11 adds up to 31 layers, not the model's 32"),
        ([20, 6, 6], "3 count.* for 2 stage"),
        ([24, 8], "at layer 24, but layers 20-31 share state"),
        ([2, 30], r"does not fit in 24.00 GiB \+ 4.00 GiB as --layers 2 30 .* short"),
    ):
        with pytest.raises(InputError, match=message):
            plan(spec, gpus(24, 4), layers=layers)


def test_recovery_keeps_a_stated_split_where_it_fits():
    options = LoadOptions(model="m", layers=[2, 2, 28])
    first = plan("llama-3-8b", gpus(24, 24, 24), layers=options.layers)
    anew = partial(make_plan, first.footprint.spec, first.storage)

    def successor(*sizes):
        devices = dict(enumerate(gpus(*sizes)))
        made = plan_successor(first, first, options, lambda _: True, anew, devices)
        assert made.limits.context == first.limits.context
        return counts(made)

    assert successor(24, 24, 12) == [2, 2, 28]
    assert successor(24, 24, 5)[-1] < 28
    assert len(successor(24, 24)) == 2
