import random

import pytest
import torch

from raysharded.protocol import NOT_FINITE, SamplingMetadata
from raysharded.stage.sampler import sample
from tests.support import DEVICE

pytest.importorskip("triton")

from raysharded.stage.graph_sampler import GraphSampler

ON_GPU = DEVICE.type == "cuda"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy.


def through_the_kernel(logits, sampling):
    positions = torch.zeros(len(logits), dtype=torch.int32)
    positions[[draw.sequence for draw in sampling]] = torch.tensor(
        [d.position - 1 for d in sampling]
    ).int()
    (sampler := GraphSampler(len(logits), DEVICE)).prepare(sampling)
    sampler.launch(logits, positions.to(DEVICE))
    result = sampler.collect(logits, sampling)
    return result.tokens, result.logprobs


@pytest.mark.parametrize("dtype", [torch.float16, *[torch.bfloat16] * ON_GPU])
@pytest.mark.parametrize("size", [301, 128256 if ON_GPU else 9000])
def test_it_draws_the_ordinary_sampler_s_tokens(size, dtype):
    chance, rows = random.Random(size), 256 if ON_GPU else 24
    logits = 3 * torch.randn(rows, size, generator=torch.Generator().manual_seed(size))
    choices = {
        "temperature": (0, 1e-3, 0.7, 1, 2, 1e38),
        "top_k": (0, 0, 1, 5, 2**31 - 1),
        "top_p": (1, 1, 1e-9, 0.3, 0.9),
        "min_p": (0, 0, 0.1, 1),
        "logprobs": (None, None, None, 2),
        "bias": (None, None, None, {7: 100.0}),
    }
    sampling = []
    for row in range(1, rows):
        settings = {name: chance.choice(values) for name, values in choices.items()}
        if settings["temperature"] > 2:  # Every logit then rounds to the same probability.
            settings["top_p"] = 1
        sampling.append(
            SamplingMetadata(row, chance.randint(1, 2**20), chance.getrandbits(64), **settings)
        )
    logits = logits.to(DEVICE, dtype)
    assert through_the_kernel(logits, sampling) == sample(logits[1:], sampling)


@pytest.mark.parametrize("temperature", [0, 1])
def test_overflow_is_told_and_a_tie_goes_to_the_first(temperature):
    logits = torch.zeros(4, 100, dtype=torch.float16, device=DEVICE)
    logits[0, 50], logits[1, 99], logits[2], logits[3, [70, 9]] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        9,
    )
    sampling = [SamplingMetadata(row, 1, temperature=temperature * (row < 3)) for row in range(4)]
    assert through_the_kernel(logits, sampling)[0] == [NOT_FINITE] * 3 + [9]
