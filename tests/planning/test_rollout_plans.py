"""Seeded properties of the plans for runs that generate."""

import random

import pytest

from raysharded import InputError
from raysharded.checkpoint.quantize import Quantization
from raysharded.checkpoint.storage import Storage
from raysharded.config import GIB, LoadOptions, TrainOptions
from raysharded.planning.rollouts import plan_for_run, plan_rollouts, rollouts_at_once
from raysharded.training.lora import choose_targets
from raysharded.training.objectives.grpo import GroupRelative
from tests.planning.plans import gpus, plan, spec_of


def needs_of(spec, longest, **settings):
    options = TrainOptions(objective="grpo", **settings)
    return GroupRelative(options).most_needs(longest, choose_targets(spec, options))


def planned(spec, devices, needs, **options):
    storage = Storage.quantized(spec, Quantization("nf4", 128))
    return plan_rollouts(spec, storage, LoadOptions(model="m", **options), devices, needs, storage)


def assert_fits(made, needs):
    slot = made.footprint.adapter({name: target.rank for name, target in needs.targets.items()})
    for stage in made.stages:
        assert 0 < stage.training_bytes < stage.peak_bytes <= stage.budget_bytes
        assert stage.adapter_bytes >= slot(stage.config.layers) > 0
    assert rollouts_at_once(made, needs) >= 1 and made.training_tokens >= needs.longest


def test_a_plan_holds_a_rollout_a_slot_and_the_training():
    chance, spec, outcomes = random.Random(0), spec_of("llama-3-8b"), set()
    for _ in range(12):
        stages, needs = chance.randint(1, 2), needs_of(spec, chance.choice([400, 4000]))
        devices = gpus(*(1.5 + chance.uniform(6, 11) / stages for _ in range(stages)))
        try:
            made = planned(spec, devices, needs)
        except InputError:
            outcomes.add("refused")
            continue
        assert_fits(made, needs)
        assert plan_for_run(made, needs) is made
        assert all(s.config.graphs and s.config.limits == made.limits for s in made.stages)
        try:
            assert_fits(plan_for_run(plan(spec, devices), needs), needs)
            outcomes.add("shared")
        except InputError:
            outcomes.add("alone")
    assert outcomes == {"refused", "alone", "shared"}


@pytest.mark.parametrize(("budget", "offloads"), [(80, False), (28, True)])
def test_an_adapter_on_experts_has_its_slot(budget, offloads):
    spec = spec_of("qwen3-30b-a3b")
    needs = needs_of(spec, 1024, target_modules="all")
    made = planned(spec, gpus(budget), needs, cpu_memory=64)
    assert_fits(made, needs)
    assert made.offloads == offloads and made.stages[0].adapter_bytes > GIB
    assert rollouts_at_once(made, needs) >= 8
