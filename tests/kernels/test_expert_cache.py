"""The cache's policy, the Triton kernels against it, and mixtures that run from a cache."""

import random

import numpy as np
import pytest
import torch

from raysharded.bench.routings import lru_hit_rate, skewed_routing
from raysharded.kernels.expert_cache import MAX_SLOTS, NONE, Access, CacheTables
from raysharded.kernels.moe import RoutingRule
from raysharded.kernels.reference import expert_cache as reference
from raysharded.stage.pinned import host_memory
from tests.kernels.test_moe import grouped, no_reads, on_gpu
from tests.support import DEVICE

CPU = torch.device("cpu")


def entries(experts, rng=None):
    """As tiles: an expert may have several, or only an empty one."""
    rows = []
    for expert in experts:
        rows += [(expert, count) for count in (rng.choice([[1], [8, 3, 0], [0]]) if rng else [1])]
    return torch.tensor(rows, dtype=torch.int32)


@grouped
@pytest.mark.parametrize(
    ("layers", "experts", "slots", "steps"),
    [(3, 5, 5, 6), (4, 6, 14, 6), (3, 90, 200, 2), on_gpu(60, 600, MAX_SLOTS - 3, 5)],
)
def test_the_kernels_follow_the_definition(setup, layers, experts, slots, steps):
    kernels, rng = setup[0], random.Random(slots)
    ours, expected = (CacheTables.empty(slots, layers, experts, each) for each in (DEVICE, CPU))
    for tables in (ours, expected):
        tables.clock.fill_(2**31 - 2)  # It wraps.
    records = host_memory(layers * experts * 128, DEVICE).random_().view(layers, experts, 128)
    cache = torch.zeros(slots, 256, dtype=torch.uint8, device=DEVICE)
    for step in range(steps):
        access = rng.choice([Access.DECODE, *Access]) if step else Access.DECODE
        for layer in range(layers):
            chosen = sorted(rng.sample(range(experts), rng.randint(1, experts)))
            wanted = entries(chosen, rng) if experts < 100 else entries(chosen)
            spared = (layer - 1) % layers if slots >= 2 * experts and step % 2 else layer
            kept = expected.slot_of[spared].clone()
            found = kernels.look_up_experts(ours, layer, wanted.to(DEVICE), access, spared)
            kernels.fetch_experts(records[layer], cache, ours.misses[layer], beside_others=False)

            assert found.cpu().equal(reference.look_up(expected, layer, wanted, access, spared))
            assert all(own.cpu().equal(other) for own, other in zip(ours, expected, strict=True))
            used = wanted[:, 1] > 0
            assert cache[found[used], :128].equal(records[layer][wanted[used, 0]])
            assert expected.slot_of[spared][kept != NONE].equal(kept[kept != NONE])
        held = (expected.owners != NONE).nonzero().flatten()
        assert expected.slot_of.flatten()[expected.owners[held]].equal(held.int())
        assert (expected.slot_of != NONE).sum() == len(held)
    assert not cache[:, 128:].any()


def hit_rate(tables, routing):
    before = tables.counts.sum(0)
    for step in routing:
        for layer, experts in enumerate(step):
            reference.look_up(tables, layer, entries(experts), Access.DECODE, layer)
    hits, misses, _ = (tables.counts.sum(0) - before).tolist()
    return hits / (hits + misses)


@pytest.mark.parametrize(("skew", "repeat"), [(1.0, 0.0), (0.5, 0.4)])
@pytest.mark.parametrize("slots", [32, 64, 160])
def test_it_hits_about_as_often_as_an_exact_lru(slots, skew, repeat):
    routing = skewed_routing(120, 12, 32, 4, skew=skew, repeat=repeat, seed=slots)
    ours, exact = (
        hit_rate(CacheTables.empty(slots, 12, 32, CPU), routing),
        lru_hit_rate(routing, slots),
    )
    assert ours > exact - 0.01
    if slots < 12 * 4:  # A step does not fit, so LRU evicts each expert just before its use.
        assert exact == 0 and ours > 0.1


@pytest.mark.parametrize("access", [Access.PROMPT, Access.AHEAD])
def test_a_prompt_takes_the_slots_of_two_layers_at_most(access):
    layers, experts, slots = 10, 8, 50
    tables = CacheTables.empty(slots, layers, experts, CPU)
    decodes = np.tile(np.arange(5), (1, layers, 1))
    hit_rate(tables, decodes)
    for layer in range(layers):
        spared = max(layer - 1, 0) if access == Access.AHEAD else layer
        reference.look_up(tables, layer, entries(range(experts)), access, spared)
    assert (tables.slot_of[:, :5] != NONE).sum() >= slots - 2 * experts


@grouped
def test_padding_takes_the_first_tokens_experts(setup):
    moe, logits = setup[0].moe, torch.randn(4, 32).to(DEVICE)
    lengths = torch.tensor([5, 1, 0, 0], dtype=torch.int32, device=DEVICE)
    own, padded = (
        moe.route(logits, RoutingRule(32, 4), None, None, no_reads(32), each)[0].topk_ids
        for each in (None, lengths)
    )
    assert padded.equal(own[[0, 1, 0, 0]]) and not padded.equal(own)
