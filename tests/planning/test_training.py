"""Seeded properties of the plans for training."""

import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

from raysharded import InputError
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.config import LoadOptions, TrainOptions
from raysharded.planning.planner import make_plan
from raysharded.planning.training import plan_training
from raysharded.planning.training_memory import Needs
from raysharded.planning.training_room import make_room
from raysharded.stage.device import DeviceInfo
from raysharded.training.lora import choose_targets

SHAPES = Path(__file__).parents[2] / "configs/shapes"


def planned(planner, checkpoint, budgets, *more):
    devices = [DeviceInfo("cuda", "GPU", str(index), 2**40) for index in range(len(budgets))]
    options = LoadOptions(model=checkpoint.name, gpu_memory=budgets)
    return planner(checkpoint.spec, checkpoint.storage, options, devices, *more)


def assert_fits(plan, needs):
    assert all(
        0 < stage.training_bytes < stage.peak_bytes <= stage.budget_bytes for stage in plan.stages
    )
    assert needs.longest <= plan.training_tokens <= needs.most_tokens


@pytest.mark.parametrize("shape", ["llama-3-8b", "mistral-7b-awq"])
def test_a_plan_fits_and_a_refusals_advice_works(shape):
    chance, outcomes = random.Random(0), set()
    checkpoint = Checkpoint(LoadOptions(model=SHAPES / shape, random_weights=True), "nf4")
    for _ in range(25):
        stages, longest = chance.randint(1, 3), chance.choice([100, 2048, 8000])
        budgets = [1.5 + chance.uniform(4, 12) / stages for _ in range(stages)]
        targets = choose_targets(checkpoint.spec, TrainOptions(lora_r=chance.choice([4, 32])))
        needs = Needs(targets, chance.random() < 0.5, longest, longest * chance.choice([1, 8]))
        try:
            plan = planned(plan_training, checkpoint, budgets, needs)
        except InputError as error:
            outcomes.add("refused")
            if shorter := re.search(r"--cutoff-len (\d+)", str(error)):
                cut = replace(needs, longest=int(shorter[1]))
                assert_fits(planned(plan_training, checkpoint, budgets, cut), cut)
            plan = planned(plan_training, checkpoint, re.findall(r"\d+MiB", str(error)), needs)
            assert_fits(plan, needs)
            continue
        assert_fits(plan, needs)
        assert not any(stage.kv_bytes for stage in plan.stages)
        try:
            loaded = planned(make_plan, checkpoint, budgets)
            shared = make_room(loaded, needs)
        except InputError:
            outcomes.add("alone")
            continue
        outcomes.add("shared")
        assert_fits(shared, needs)
        assert (
            min(32, loaded.limits.pools.blocks)
            <= shared.limits.pools.blocks
            <= loaded.limits.pools.blocks
        )
    assert outcomes == {"refused", "alone", "shared"}
