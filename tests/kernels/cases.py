"""Inputs for the kernels, and the plainest possible references."""

from itertools import accumulate

import torch

from raysharded.checkpoint.formats import ggml
from raysharded.checkpoint.quantize import Quantization
from raysharded.kernels.encoding import Encoding, fp8, nvfp4, whole_row
from raysharded.kernels.interface import (
    BLOCK_TOKENS,
    PLAIN_SCORES,
    LowRank,
    Packing,
    blocks_for,
    rank_width,
)
from raysharded.kernels.quantized import QuantizedWeight
from tests.steps import context_of
from tests.support import DEVICE

FORMATS = (*ggml.ENCODINGS, "nvfp4", "fp8", "nf4", "int8", "2bit", "3bit", "4bit", "8bit")


def encoding_for(method, group_size, inputs):
    if method in ggml.ENCODINGS:
        return ggml.ENCODINGS[method]
    if method in ("nvfp4", "fp8"):
        return nvfp4(inputs) if method == "nvfp4" else fp8(group_size)
    if method == "early":
        return Encoding(4, whole_row(inputs), torch.float32, torch.float32)
    if method.endswith("bit"):
        return Encoding(int(method[0]), group_size, torch.float16, torch.uint8)
    return Quantization(method, group_size).encoding_for(inputs)


def random_weight(method, group_size, outputs, inputs, device, std=0.3):
    """`method` is one of `FORMATS` or of --quantize's, or `early`; `+order` shuffles the inputs."""
    method, _, ordered = method.partition("+")
    encoding = encoding_for(method, group_size, inputs)
    weight = QuantizedWeight.empty(encoding, (outputs, inputs), device, bool(ordered)).random(std)
    for table in (weight.tables.zeros, weight.tables.mins):
        if table is not None:
            span = table.float() if table is weight.tables.mins else 2**encoding.bits
            table.copy_(torch.rand(table.shape, device=device) * span)
    return weight


def random_update(ranks, parts, inputs, dtype, device, experts=1):
    """With a rank for each slot. They lie in reverse, and whatever is not theirs is NaN."""
    width = rank_width(inputs, parts)
    table = torch.zeros(len(ranks), 3, experts, 2, dtype=torch.int64)
    size = (sum(ranks) + len(ranks)) * width * experts
    values = torch.full((size,), torch.nan, dtype=dtype, device=device)
    extents = {}
    for slot, rank in ((slot, rank) for slot, rank in enumerate(ranks, 1) if rank):
        first = sum(later + 1 for later in ranks[slot:]) * experts
        own = {1: 0, 2: -(-rank // 2)} if slot == 2 else {}  # Some experts have a lower rank.
        extents[slot] = [((first + e * rank) * width, own.get(e, rank)) for e in range(experts)]
    for slot, extent in extents.items():
        table[slot - 1, 1] = torch.tensor(extent)
    max_rank = -(-max(ranks) // 16) * 16
    update = LowRank(values, table.to(device)[:, 1], extents, max_rank, inputs, parts, width)
    for lora_a, lora_b in (update.matrices(slot, e) for slot in extents for e in range(experts)):
        lora_a.copy_(torch.randn(lora_a.shape) / inputs**0.5)
        lora_b.copy_(torch.randn(lora_b.shape))
    return update


def update_matrix(update, slot, expert=0):
    """[outputs, inputs], in float64."""
    if slot not in update.extents:
        return update.values.new_zeros(sum(update.parts), update.inputs).double()
    lora_a, lora_b = (matrix.double() for matrix in update.matrices(slot, expert))
    parts = enumerate(lora_b.split(update.parts, 1))
    return torch.cat([own.T @ lora_a[:, part] for part, own in parts])


def low_rank_case(rows, parts, inputs, dtype, device):
    """An update, the rows' slots, their inputs, and what it adds to their outputs."""
    update = random_update([3, 2, 0, 16, 5, 0, 1, 0, 0, 19], parts, inputs, dtype, device)
    for matrix in update.matrices(2):  # No row is for it.
        matrix.fill_(torch.inf)
    slots = torch.tensor([10, 0, 1, 3, 4, 5] * rows, dtype=torch.int32, device=device)[:rows]
    x = torch.randn(rows, inputs).to(device, dtype)
    added = x.new_zeros(rows, sum(parts)).double()
    for slot in set(slots.tolist()):
        added[slots == slot] = x[slots == slot].double() @ update_matrix(update, slot).T
    return update, slots, x, added


def attention_weights(scores, seen, size, options):
    """From [heads, queries, keys] of unscaled scores."""
    scores = scores * (options.scale or size**-0.5)
    if options.softcap:
        scores = options.softcap * (scores / options.softcap).tanh()
    scores = scores.masked_fill(~seen, -torch.inf)
    if options.sinks is None:
        return scores.softmax(-1)
    sinks = options.sinks.to(scores)[:, None, None].expand(-1, scores.shape[1], 1)
    return torch.cat((scores, sinks), -1).softmax(-1)[..., :-1]


def paged_case(
    spans,
    heads,
    kv_heads,
    size,
    dtype,
    device,
    window=None,
    options=PLAIN_SCORES,
    images=(),
    layout=None,
):
    """`spans` are (tokens cached before, new tokens). Unused slots hold NaN. `images` are the
    (start, stop) within which attention goes both ways, in each sequence that is long enough."""
    counts = [blocks_for(before + new) for before, new in spans]
    blocks = torch.randperm(sum(counts) + 3)[: sum(counts)]
    cache = torch.full(
        (2, kv_heads, (sum(counts) + 3) * BLOCK_TOKENS, size), torch.nan, dtype=dtype
    )
    queries, expected, last_visible = [], [], []
    for (before, new), table in zip(spans, blocks.split(counts), strict=True):
        position = torch.arange(before + new)
        kv = torch.randn(2, kv_heads, before + new, size).to(dtype)
        cache[:, :, table[position // BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS] = kv
        queries.append(torch.randn(new, heads, size).to(dtype))
        keys, values = kv.double().repeat_interleave(heads // kv_heads, dim=1)
        scores = queries[-1].double().transpose(0, 1) @ keys.mT
        behind = position[before:, None] - position
        seen, last = behind >= 0, position.int()
        for start, stop in images:
            if stop <= before + new:
                inside = (start <= position) & (position < stop)
                seen |= inside[before:, None] & inside
                last[inside] = stop - 1
        seen &= behind < (window or before + new)
        last_visible.append(last[before:])
        expected.append((attention_weights(scores, seen, size, options) @ values).transpose(0, 1))
    batch = context_of(spans, device, blocks=blocks, layout=layout).full
    if images:
        batch.last_visible = torch.cat(last_visible).to(device)
    return torch.cat(queries).to(device), cache.to(device), batch, torch.cat(expected)


def packing_of(lengths, device=DEVICE):
    return Packing(lengths, torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(device))
