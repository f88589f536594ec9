import random
from itertools import combinations, pairwise

import pytest

from raysharded.planning.partition import can_partition_at, partition


@pytest.mark.parametrize("seed", range(150))
def test_equals_the_best_of_all_splits(seed):
    rng = random.Random(seed)
    layers = rng.randint(1, 9)
    stages = rng.randint(1, min(layers, 4))
    sizes = [rng.randint(1, 5) for _ in range(layers)]
    devices = [(rng.randint(3, 25), rng.choice([1, 1, 2, 3])) for _ in range(stages)]

    def cost(stage, part):
        (budget, speed), size = devices[stage], sum(sizes[layer] for layer in part)
        return size / speed if size <= budget else None

    costs = [
        [cost(stage, range(*ends)) for stage, ends in enumerate(pairwise((0, *cuts, layers)))]
        for cuts in combinations(range(1, layers), stages - 1)
    ]
    best = min((max(each) for each in costs if None not in each), default=None)

    split = partition(layers, stages, cost)

    assert can_partition_at(range(1, layers + 1), stages, lambda *own: cost(*own) is not None) == (
        best is not None
    )
    if best is None:
        assert split is None
    else:
        assert all(split) and [layer for part in split for layer in part] == list(range(layers))
        assert max(cost(stage, part) for stage, part in enumerate(split)) == best
