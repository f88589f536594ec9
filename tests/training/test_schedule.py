"""Seeded properties of the order of examples, their packing and the order of passes."""

import random
from collections import deque

import numpy as np
import pytest

from raysharded import InputError
from raysharded.training.batches import Batches, Packer, hold_out
from raysharded.training.examples import Example
from raysharded.training.pipeline_schedule import Pass, one_forward_one_backward


def test_packing_keeps_every_example_whole_and_within_its_limits():
    chance = random.Random(0)
    for _ in range(500):
        most_tokens, most_examples = chance.randint(2, 3000), chance.choice([None, 1, 2, 7])
        lengths = [
            chance.randint(2, chance.choice([2, most_tokens])) for _ in range(chance.randint(1, 70))
        ]
        packer = Packer(
            chance.randint(1, 8), chance.choice(["cpu", "cuda"]), most_tokens, most_examples
        )
        groups = packer.group(lengths)
        assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
        assert all(0 < sum(lengths[index] for index in group) <= most_tokens for group in groups)
        assert max(map(len, groups)) <= (most_examples or len(lengths))


@pytest.mark.parametrize(("stages", "sizes"), [(1, [4, 4]), (2, [1] * 8), (4, [1] * 8)])
def test_more_stages_get_more_and_even_micro_batches(stages, sizes):
    assert list(map(len, Packer(stages, "cpu", 1024, None).group([256] * 8))) == sizes


def test_no_token_is_a_target_across_examples():
    examples = [
        Example(np.array(tokens), np.arange(3) >= first)
        for tokens, first in (([1, 2, 3], 1), ([4, 5, 6], 2))
    ]
    [batch] = Packer(1, "cpu", 100, None).pack(examples, None)
    assert (batch.targets.tolist(), batch.lengths) == ([2, 3, -1, -1, 6, -1], [3, 3])


def test_each_epoch_takes_every_example_once_in_an_order_that_never_changes():
    batches = Batches(list(range(7)), 3, seed=42)
    epochs = [[e for step in range(start, start + 3) for e in batches[step]] for start in (3, 0)]
    assert epochs == [[0, 5, 6, 2, 1, 4, 3], [6, 3, 1, 2, 0, 5, 4]]
    assert hold_out(list(range(10)), 0.2, 42)[1] == [0, 5]
    assert [len(hold_out(list(range(10)), size, 0)[1]) for size in (0, 0.01, 0.7, 1, 9)] == [
        0,
        1,
        7,
        1,
        9,
    ]
    with pytest.raises(InputError, match="leaves none"):
        hold_out([1], 0.2, 0)


@pytest.mark.parametrize("stages", range(1, 7))
def test_the_passes_end_in_the_least_time_and_hold_little(stages):
    """With a forward pass taking 1 and a backward pass 2."""
    for count in range(1, 12):
        queues = [deque(one_forward_one_backward(stage, stages, count)) for stage in range(stages)]
        ready = {(0, Pass(False, index)): 0 for index in range(count)}
        clocks, held = [0] * stages, [0] * stages
        while any(queues):
            stage = next(s for s, queue in enumerate(queues) if queue and (s, queue[0]) in ready)
            each, last = queues[stage].popleft(), stage == stages - 1
            clocks[stage] = max(clocks[stage], ready.pop((stage, each))) + (
                3 if last else 1 + each.backward
            )
            held[stage] += 0 if last else -1 if each.backward else 1
            assert held[stage] <= stages - stage
            backward = each.backward or last
            ready[stage + (-1 if backward else 1), each._replace(backward=backward)] = clocks[stage]
        assert (clocks[0], held) == (3 * (count + stages - 1), [0] * stages)
