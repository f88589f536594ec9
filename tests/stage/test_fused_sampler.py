"""The Triton kernels against the sampler in PyTorch."""

import random

import numpy as np
import pytest
import torch

from raysharded.protocol import NOT_FINITE, NewRequest, SamplingParams
from raysharded.stage.sampler import Sampler, SamplingBatch, scratch_bytes, table_bytes
from tests.support import DEVICE

ON_GPU = DEVICE.type == "cuda"
pytest.importorskip("triton", minversion="3.6" if ON_GPU else "3.8")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy.

CHOICES = {
    "temperature": (0, 1e-3, 0.7, 1, 1, 2, 1e38),
    "top_k": (0, 0, 0, 1, 5, 20, 200, 5000, 2**31 - 1),
    "top_p": (1, 1, 1e-9, 0.3, 0.9),
    "min_p": (0, 0, 0, 0.1, 1),
    "logprobs": (None, None, None, 0, 2, 20 if ON_GPU else 3),
    "repetition_penalty": (1, 1, 0.5, 1.3),
    "presence_penalty": (0, 0, -2, 1.5),
    "frequency_penalty": (0, 0, 0.3),
    "bias": (None, None, None, {7: 100.0}, {n: n % 7 - 3.1 for n in range(300)}),
}


def both(requests, size):
    samplers = [Sampler(len(requests), size, DEVICE, fused) for fused in (True, False)]
    for sampler in samplers:
        for request in requests:
            sampler.add(request)
    return samplers


def plain_requests(*params):
    return [NewRequest(row, np.zeros(1, np.int32), 1, 0, each) for row, each in enumerate(params)]


def random_request(chance, row, likeliest):
    settings = {name: chance.choice(values) for name, values in CHOICES.items()}
    if settings["temperature"] > 2:  # Every logit then rounds to the same probability.
        settings["top_p"] = 1
    if chance.random() < 0.3:
        settings |= {"banned": tuple(likeliest[:3]), "banned_until": chance.randint(8, 12)}
    tokens = np.array(chance.choices(likeliest, k=8), np.int32)
    return NewRequest(row, tokens, 4, sampling=SamplingParams(chance.getrandbits(64), **settings))


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def compare(samplers, logits, batch):
    ours, theirs = (sampler.sample(logits, batch) for sampler in samplers)
    assert ours.tokens.tolist() == theirs.tokens.tolist()
    assert ours.num_accepted.tolist() == theirs.num_accepted.tolist()
    assert torch.equal(*(sampler.last_tokens for sampler in samplers))
    (tokens, logprobs), (expected_tokens, expected) = ours.read(), theirs.read()
    assert tokens == expected_tokens and logprobs.keys() == expected.keys()
    for sequence, entries in logprobs.items():
        first = sum(1 + len(drafts) for drafts in batch.drafts[:sequence])
        for row, (own, other) in enumerate(zip(entries, expected[sequence], strict=True), first):
            # Tokens that tie may come in either order.
            table = logits[row].float().log_softmax(-1).clamp(min=torch.finfo().min)
            for values in (list(other.top.values()), table[list(own.top)].tolist()):
                assert list(own.top.values()) == pytest.approx(values, abs=1e-4)
            assert own.logprob == pytest.approx(other.logprob, abs=1e-4)
    return tokens


@pytest.mark.parametrize(
    ("size", "dtype", "rows"),
    [(301, torch.float16, 200), (128256, torch.bfloat16, 200), (248320, torch.float16, 200)]
    if ON_GPU
    else [(301, torch.float16, 10), (2500, torch.float16, 4)],
)
def test_it_draws_the_same_tokens(size, dtype, rows):
    chance, generator = random.Random(size), torch.Generator().manual_seed(size)
    spreads = torch.tensor(chance.choices((0.3, 3, 3), k=rows))[:, None]
    logits = (spreads * torch.randn(rows, size, generator=generator)).to(DEVICE, dtype)
    likeliest = logits.topk(6).indices.tolist()
    samplers = both([random_request(chance, row, likeliest[row]) for row in range(rows)], size)
    order, positions, accepted = chance.sample(range(rows), rows), [8] * rows, 0
    for _ in range(3 if ON_GPU else 1):
        guesses = samplers[1].draft(logits[order], ints(order), ints(positions)).tolist()
        drafts = [[token] * chance.choice((0, 0, 1, 2)) for token in guesses]
        repeated = [row for row, each in zip(order, drafts, strict=True) for _ in (row, *each)]
        jobs = range(len(repeated))
        masks = {job: chance.randbytes(size // 8 + 9) for job in jobs if chance.random() < 0.2}
        batch = SamplingBatch(order, positions, drafts, {chance.choice(jobs): 0}, masks)
        tokens = compare(samplers, logits[repeated], batch)
        positions = [position + len(new) for position, new in zip(positions, tokens, strict=True)]
        accepted += sum(map(len, tokens)) - rows
    assert accepted
    # These follow from what was committed.
    shortened = logits[order, : size // 2]
    assert torch.equal(*(x.draft(shortened, ints(order), ints(positions)) for x in samplers))


def test_overflow_is_told_and_a_tie_goes_to_the_first():
    logits = torch.zeros(5, 100, dtype=torch.float16, device=DEVICE)
    logits[0, 50], logits[1, 99], logits[2], logits[3, [70, 9]] = (np.nan, np.inf, -np.inf, 9)
    hot = SamplingParams(temperature=1, top_p=0.5, presence_penalty=1, logprobs=1)
    samplers = both(plain_requests(hot, SamplingParams(), hot, SamplingParams(), hot), 100)
    batch = SamplingBatch([0, 1, 2, 3, 4], [1] * 5, [[]] * 5, {0: 3}, {4: b""})
    assert compare(samplers, logits, batch) == [[NOT_FINITE]] * 3 + [[9], [0]]
    for sampler in samplers:
        drafts = sampler.draft(logits[:3], ints([0, 1, 2]), ints([1] * 3))
        assert ((drafts >= 0) & (drafts < 100)).all()


def test_filters_keep_ties_and_cope_with_few_finite_logits():
    logits = torch.zeros(5, 200, dtype=torch.float16, device=DEVICE)
    logits[2:, 3:] = -torch.inf
    params = SamplingParams(temperature=1, top_k=4, top_p=0.5, logprobs=4)
    # More rows of logits than one launch takes.
    batch = SamplingBatch([0], [1], [[1] * 4], {}, {})
    compare(both(plain_requests(params), 200), logits, batch)


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [True, False])
def test_nothing_waits_or_outgrows_the_plan_and_a_graph_captures_drafts(fused):
    rows, size, chance = 32, 128256, random.Random(0)
    logits = torch.randn(2 * rows, size, device=DEVICE).bfloat16()
    requests = [random_request(chance, row, [1, 2, 3]) for row in range(rows)]
    order, positions = ints(range(rows)), ints([9] * rows)
    batch = SamplingBatch([*range(rows)], [8] * rows, [[7]] * rows, {0: 1}, {1: b"\7"})
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    (sampler := Sampler(rows, size, DEVICE, fused)).warm_up(torch.bfloat16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for request in requests:
            sampler.add(request)
        sampler.sample(logits, batch)
        expected = sampler.draft(logits[:rows], order, positions)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before <= table_bytes(
        rows, size, fused
    ) + scratch_bytes(2 * rows, size, fused)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        drafts = sampler.draft(logits[:rows], order, positions)
    graph.replay()
    assert torch.equal(drafts, expected)
