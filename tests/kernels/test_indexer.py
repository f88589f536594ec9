"""The kernels of sparse attention's indexer."""

import pytest
import torch

from raysharded.kernels.interface import BLOCK_TOKENS, Norm
from raysharded.kernels.reference import indexer as reference
from tests.kernels.cases import paged_case
from tests.support import DEVICE, relative_error

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


@pytest.mark.parametrize(
    ("spans", "heads", "head_dim", "size", "count"),
    [
        ([(70, 1), (2, 1), (11, 7)], 3, 16, 4, 3),
        ([(33, 1), (0, 1)], 1, 16, 2, 5),
        pytest.param([(9000, 1), (0, 30), (8300, 300)], 4, 256, 4, 512, marks=pytest.mark.gpu),
    ],
)
def test_a_token_takes_its_best_groups_and_its_own(setup, spans, heads, head_dim, size, count):
    """Small whole numbers make every score exact, and many of them equal."""
    (kernels, dtype), per_block = setup, BLOCK_TOKENS // size
    _, pool, batch, _ = paged_case(spans, 1, 1, 2, dtype, DEVICE)
    queries = torch.randint(-1, 2, (len(batch.slot_mapping), heads, head_dim))
    cache = torch.randint(-1, 2, (pool.shape[2] // size, head_dim))
    on_device = (each.to(DEVICE, dtype) for each in (queries, cache))
    tables, lengths = (x.tolist() for x in kernels.select_groups(*on_device, batch, size, count))

    starts, blocks = batch.table_starts.tolist(), batch.blocks.tolist()
    tokens = [(at, b + i + 1) for at, (b, n) in zip(starts, spans, strict=True) for i in range(n)]
    for (start, seen), query, table, length in zip(tokens, queries, tables, lengths, strict=True):
        groups = range(-(-seen // size))
        pages = [blocks[start + g // per_block] * per_block + g % per_block for g in groups]
        scores = (cache[pages] @ query.T).relu().sum(1).tolist()
        best = sorted(sorted(range(seen // size), key=lambda g: -scores[g])[:count])
        expected = [*(pages[g] for g in best), *pages[seen // size :]]
        assert (table[: len(expected)], length) == (expected, len(best) * size + seen % size)


def test_only_the_last_token_of_a_group_stores_its_key(setup):
    kernels, dtype = setup
    heads, turns = torch.randn(4, 3, 16).to(DEVICE, dtype), torch.randn(8, 8).to(DEVICE)
    operands = (heads[:, :2], heads[:, 2].contiguous(), (turns.cos(), turns.sin()))
    norm, cache = Norm(torch.rand(2, 16).to(DEVICE), None, 1e-6), heads.new_zeros(4, 16)
    slots = torch.tensor([10, 11, 12, 3], dtype=torch.int32, device=DEVICE)
    queries, keys = reference.norm_and_rotate(*operands, norm)
    out = kernels.store_index_keys(*operands, norm, cache, slots, 4)
    assert relative_error(out, queries) < TOLERANCE[dtype]
    assert relative_error(cache[[2, 0]], keys[[1, 3]]) < TOLERANCE[dtype]
    assert not cache[[1, 3]].any()
