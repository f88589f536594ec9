import numpy as np
import pytest
import torch
from transformers import generation

from raysharded.protocol import NOT_FINITE, NewRequest, SamplingParams
from raysharded.stage.sampler import Sampler, SamplingBatch, score
from tests.support import DEVICE

LOGITS = torch.tensor([2.0, 1.5, 1.0, 0.0, -0.5, -1.0, -3.0, 0.7])


def sampler_for(params, size=8, tokens=(7,), prompt_length=1):
    sampler = Sampler(len(params), size, DEVICE, fused=False)
    for row, each in enumerate(params):
        sampler.add(NewRequest(row, np.array(tokens, np.int32), prompt_length, sampling=each))
    return sampler


def step(sampler, logits, positions=None, drafts=None, forced=None, masks=None):
    drafts = drafts or [[]] * len(logits)
    rows = list(range(len(drafts)))
    batch = SamplingBatch(rows, positions or [1] * len(rows), drafts, forced or {}, masks or {})
    sampled = sampler.sample(logits.to(DEVICE), batch)
    sampled.tokens.cpu()  # Waits for the device.
    return sampled.read()


def sample(logits, params, **batch):
    return [token for [token] in step(sampler_for(params, logits.shape[1]), logits, **batch)[0]]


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

    base, logits = SamplingParams(**{"temperature": 1.0} | settings), LOGITS.repeat(count, 1)
    if varying == "seed":
        tokens = torch.tensor(sample(logits, [base._replace(seed=n) for n in range(count)]))
    else:  # A row's token is reported whether or not the drafts before it are right.
        batch = SamplingBatch([0], [0], [[0] * (count - 1)], {}, {})
        tokens = sampler_for([base]).sample(logits.to(DEVICE), batch).tokens.cpu()

    seen = tokens.bincount(minlength=len(LOGITS)) / count
    assert ((seen - expected).abs() <= 4 * (expected * (1 - expected) / count).sqrt()).all()


def test_a_row_does_not_depend_on_its_neighbours():
    logits = torch.randn(40, 500, generator=torch.Generator().manual_seed(0))
    params = [
        SamplingParams(n - 2**70, n % 3 / 2, n % 4 * 50, 1 - n % 5 / 10, presence_penalty=n % 2)
        for n in range(40)
    ]
    assert sample(logits, params, positions=list(range(40))) == [
        sample(logits[n, None], [params[n]], positions=[n])[0] for n in range(40)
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
    names = ("repetition_penalty", "presence_penalty", "frequency_penalty")
    sampler = sampler_for([SamplingParams(**dict(zip(names, strengths, strict=True)))], 8, history)
    assert step(sampler, LOGITS[None])[0] == [[expected]]


def test_repetition_follows_transformers():
    logits = torch.randn(60, 1, 30, generator=torch.Generator().manual_seed(0)) - 1.5
    tokens, processor = [3, 4, 3], generation.RepetitionPenaltyLogitsProcessor(1.7)
    sampler = sampler_for([SamplingParams(repetition_penalty=1.7)], 30, tokens, prompt_length=2)
    for row in logits:
        tokens.append(int(processor(torch.tensor([tokens]), row).argmax()))
        assert step(sampler, row)[0] == [tokens[-1:]]
    assert tokens[3:] != logits.argmax(-1).flatten().tolist()


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_drafts_and_a_replay_change_no_token(temperature):
    params = SamplingParams(5, temperature, logprobs=1, frequency_penalty=0.7, presence_penalty=1)
    plain, drafting, tokens, logprobs = sampler_for([params]), sampler_for([params]), [7], [None]
    for position in range(1, 25):
        [new], asked = step(plain, LOGITS[None], [position])
        tokens, logprobs = tokens + new, logprobs + asked[0]

    position = 1
    for right in (3, 0, 1, 2, 3, 0, 2):
        drafts = tokens[position : position + 3]
        drafts[right : right + 1] = [(token + 1) % 8 for token in drafts[right : right + 1]]
        stop = position + right + 1
        result = step(drafting, LOGITS.repeat(4, 1), [position], [drafts])
        assert result == ([tokens[position:stop]], {0: logprobs[position:stop]})
        assert drafting.last_tokens.tolist() == [tokens[stop - 1]]
        where = torch.tensor([[0], [stop]], dtype=torch.int32, device=DEVICE)
        assert drafting.draft(LOGITS[None].to(DEVICE), *where).tolist() == [tokens[stop]]
        position = stop

    drafting.add(NewRequest(0, np.array(tokens[:9], np.int32), 1, sampling=params))
    assert step(drafting, LOGITS.repeat(4, 1), [9], [tokens[9:12]])[0] == [tokens[9:13]]


def test_a_ban_ends_and_a_row_forgets_its_last_request():
    sampler = sampler_for([SamplingParams(banned=(0, 1, 0), banned_until=3, bias={1: 9.0})])
    assert step(sampler, LOGITS.repeat(3, 1), drafts=[[2, 2]])[0] == [[2, 2, 1]]
    for params in (SamplingParams(), SamplingParams(presence_penalty=-2)):
        sampler.add(NewRequest(0, np.array([7], np.int32), 1, sampling=params))
        assert step(sampler, LOGITS[None])[0] == [[0]]


def test_logprobs_are_the_model_s_own():
    params = [SamplingParams(temperature=5.0, logprobs=n, bias={1: 3.0}) for n in (2, None, 20)]
    tokens, logprobs = step(sampler_for(params), LOGITS.repeat(3, 1), forced={2: 6})
    expected = LOGITS.log_softmax(-1).tolist()
    assert logprobs.keys() == {0, 2} and tokens[2] == [6]
    for [each] in (logprobs[0], score(LOGITS[None], tokens[0], [2])):
        assert each.logprob == pytest.approx(expected[tokens[0][0]])
        assert each.top == pytest.approx({0: expected[0], 1: expected[1]})
    assert logprobs[2][0].logprob == pytest.approx(expected[6])
    assert logprobs[2][0].top == pytest.approx(dict(enumerate(expected)))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("temperature", [0, 1e-30, 1, 1e300])
def test_a_broken_row_is_marked_and_spoils_no_other(bad, temperature):
    logits = LOGITS.repeat(2, 1)
    logits[0, 3] = bad
    params = [SamplingParams(0, temperature, top_k=1, top_p=1e-60, logprobs=1)] * 2
    assert sample(logits, params) == sample(logits, params, forced={0: 5}) == [NOT_FINITE, 0]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_mask_outranks_a_bias_and_a_bias_the_logits(temperature):
    logits = torch.zeros(3, 20)
    logits[:, 4] = 50
    biases = (None, {9: 100.0}, {9: 100.0, 17: -100.0})
    params = [SamplingParams(temperature=temperature, bias=bias) for bias in biases]
    assert sample(logits, params, masks={2: (1 << 17).to_bytes(8, "little")}) == [4, 9, 17]
