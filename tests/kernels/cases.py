"""Inputs for the kernels, and the plainest possible references."""

import numpy as np
import torch

from raysharded.checkpoint.quantize import Quantization
from raysharded.kernels.interface import BLOCK_TOKENS, blocks_for
from raysharded.kernels.quantized import QuantizedWeight
from raysharded.stage.inputs import upload
from raysharded.stage.messages import Step


def random_weight(method, group_size, outputs, inputs, device):
    encoding = Quantization(method, group_size).encoding_for(inputs)
    groups = (outputs, -(-inputs // encoding.group_size))
    codes = torch.randint(2**encoding.bits, (outputs, inputs), dtype=torch.uint8)
    scales = (torch.rand(groups) + 0.5) / (1 if encoding.codebook else 2**encoding.bits)
    zeros = torch.randint(2**encoding.bits, groups).to(device) if encoding.has_zeros else None
    return QuantizedWeight.pack(encoding, codes.to(device), scales.to(device), zeros)


def paged_case(spans, heads, kv_heads, size, dtype, device):
    """`spans` are (tokens cached before, new tokens). Unused slots hold NaN."""
    counts = [blocks_for(before + new) for before, new in spans]
    blocks = torch.randperm(sum(counts) + 3)[: sum(counts)]
    cache = torch.full(
        (2, kv_heads, (sum(counts) + 3) * BLOCK_TOKENS, size), torch.nan, dtype=dtype
    )
    queries, expected = [], []
    for (before, new), table in zip(spans, blocks.split(counts), strict=True):
        position = torch.arange(before + new)
        kv = torch.randn(2, kv_heads, before + new, size).to(dtype)
        cache[:, :, table[position // BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS] = kv
        queries.append(torch.randn(new, heads, size).to(dtype))
        keys, values = kv.double().repeat_interleave(heads // kv_heads, dim=1)
        scores = queries[-1].double().transpose(0, 1) @ keys.mT / size**0.5
        scores.masked_fill_(position > position[before:, None], -torch.inf)
        expected.append((scores.softmax(-1) @ values).transpose(0, 1))
    extents = np.array([(before, new, before + new) for before, new in spans], np.int32).T
    step = Step(np.zeros(extents[1].sum(), np.int32), extents, blocks.numpy())
    batch = upload(step, device).batch
    return torch.cat(queries).to(device), cache.to(device), batch, torch.cat(expected)
