import numpy as np
import pytest
import torch
from transformers import generation

from raysharded.protocol import NOT_FINITE, Penalties, SamplingMetadata
from raysharded.stage.sampler import sample
from tests.support import DEVICE

LOGITS = torch.tensor([2.0, 1.5, 1.0, 0.0, -0.5, -1.0, -3.0, 0.7])


@pytest.mark.parametrize("varying", ["seed", "position"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"temperature": 2.0, "top_k": 6, "top_p": 0.8, "min_p": 0.1},
    ],
    ids=str,
)
def test_frequencies_follow_transformers(settings, varying):
    warpers = {
        "temperature": generation.TemperatureLogitsWarper,
        "top_k": generation.TopKLogitsWarper,
        "top_p": generation.TopPLogitsWarper,
        "min_p": generation.MinPLogitsWarper,
    }
    expected, count = LOGITS[None], 6000
    for name, value in settings.items():
        expected = warpers[name](value)(None, expected)
    expected = expected[0].softmax(-1)

    base = SamplingMetadata(0, 0, **{"temperature": 1.0} | settings)
    tokens, _ = sample(
        LOGITS.repeat(count, 1), [base._replace(**{varying: n}) for n in range(count)]
    )

    seen = torch.tensor(tokens).bincount(minlength=len(LOGITS)) / count
    assert ((seen - expected).abs() <= 4 * (expected * (1 - expected) / count).sqrt()).all()


def test_a_row_does_not_depend_on_its_neighbours():
    logits = torch.randn(40, 500, generator=torch.Generator().manual_seed(0))
    sampling = [
        SamplingMetadata(0, n, n - 2**70, n % 3 / 2, top_k=n % 4 * 50, top_p=1 - n % 5 / 10)
        for n in range(40)
    ]
    together, _ = sample(logits, sampling)
    assert together == [
        sample(row[None], [d])[0][0] for row, d in zip(logits, sampling, strict=True)
    ]


@pytest.mark.parametrize(
    ("strengths", "history", "expected"),
    [
        ((1.4, 0, 0), [0], 1),  # Repetition counts the prompt.
        ((1, 2, 2), [0], 0),  # Presence and frequency do not.
        ((1, 0.4, 0), [7, 0, 0], 0),
        ((1, 0.6, 0), [7, 0], 1),
        ((1, 0, 0.4), [7, 0], 0),
        ((1, 0, 0.4), [7, 0, 0], 1),
    ],
)
def test_penalties(strengths, history, expected):
    penalties = Penalties(*strengths, np.array(history, np.int32), prompt_length=1)
    assert sample(LOGITS[None], [SamplingMetadata(0, 0, penalties=penalties)])[0] == [expected]


def test_logprobs_are_the_model_s_own():
    [token], logprobs = sample(LOGITS[None], [SamplingMetadata(0, 0, temperature=5.0, logprobs=2)])
    expected = LOGITS.log_softmax(-1).tolist()
    assert logprobs[0].logprob == pytest.approx(expected[token])
    assert logprobs[0].top == pytest.approx({0: expected[0], 1: expected[1]})


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("temperature", [0, 1e-30, 1, 1e300])
def test_a_broken_row_is_marked_and_spoils_no_other(bad, temperature):
    logits = LOGITS.repeat(2, 1)
    logits[0, 3] = bad
    sampling = [SamplingMetadata(0, 0, 0, temperature, top_k=1, top_p=1e-60, logprobs=1)] * 2
    assert sample(logits, sampling)[0] == [NOT_FINITE, 0]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_mask_outranks_a_bias_and_a_bias_the_logits(temperature):
    logits = torch.zeros(3, 20, device=DEVICE)
    logits[:, 4] = 50
    only_17 = (1 << 17).to_bytes(4, "little")
    shapes = [{}, {"bias": {9: 100.0}}, {"bias": {9: 100.0, 17: -100.0}, "allowed": only_17}]
    sampling = [
        SamplingMetadata(row, 0, temperature=temperature, **shape)
        for row, shape in enumerate(shapes)
    ]
    assert sample(logits, sampling)[0] == [4, 9, 17]
