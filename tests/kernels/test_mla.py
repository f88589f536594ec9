"""Latent attention against keys and values that are written out in float64."""

import pytest
import torch

from raysharded.kernels.interface import BLOCK_TOKENS, LatentCache, Norm, UpProjection
from tests.kernels.cases import paged_case, random_update, random_weight, update_matrix
from tests.kernels.test_kernels import TOLERANCE, rms_norm
from tests.support import DEVICE, relative_error

SMALL, GLM, DEEPSEEK = (3, 64, 24, 8, 20), (20, 512, 192, 64, 256), (128, 512, 128, 64, 128)
"""Heads, and the sizes of the latent, a key's still and rotating channels, and a value."""
DECODES, SHORT, LONG = [(70, 1), (0, 1)], [(3, 1), (130, 2), (90, 3)], [(20, 1), (9, 70), (0, 5)]
ON_A_GPU = [[(5000, 1)], [(100, 1)] * 150, [(40, 1), (3000, 30)], [(9, 1), (2500, 900), (0, 300)]]


def latent_case(spans, sizes, method, dtype, adapted=False, int8=False):
    """The arguments of `latent_attention`, and its result. Unused slots hold NaN."""
    heads, rank, nope, rope, value = sizes
    _, pool, batch, _ = paged_case(spans, 1, 1, rank + rope, dtype, DEVICE)
    latents, keys = (x.contiguous() for x in pool[0, 0].split([rank, rope], 1))
    cache = LatentCache(latents, keys)
    if int8:
        scales = latents.abs().amax(1).float() / 127
        cache = LatentCache((latents / scales[:, None]).round().to(torch.int8), keys, scales)
        latents = cache.latents * scales[:, None]
    outputs, adapters = heads * (nope + value), [index % 3 for index in range(1, len(spans) + 1)]
    weight = random_weight(method or "int8", 32, outputs, rank, DEVICE)
    dense = weight.dequantize().to(dtype)
    lora = random_update([1, 18], (outputs,), rank, dtype, DEVICE)
    by_token = torch.tensor(adapters).repeat_interleave(torch.tensor(spans)[:, 1])
    adaptation = (lora, by_token.to(DEVICE, torch.int32)) if adapted else ()
    up = UpProjection(weight if method else dense, nope, value, *adaptation)
    queries, scale = torch.randn(len(by_token), heads, nope + rope).to(DEVICE, dtype), 4 / rank

    expected, starts = [], batch.query_starts.tolist()
    for index, (before, new) in enumerate(spans):
        position = torch.arange(before + new, device=DEVICE)
        block = batch.blocks[batch.table_starts[index] + position // BLOCK_TOKENS]
        slots = block * BLOCK_TOKENS + position % BLOCK_TOKENS
        matrix = dense.double() + adapted * update_matrix(lora, adapters[index])
        k, v = (
            (latents[slots].double() @ matrix.T)
            .view(-1, heads, nope + value)
            .split([nope, value], 2)
        )
        k = torch.cat((k, keys[slots, None].expand(-1, heads, -1)), 2)
        scores = torch.einsum("qhd,khd->hqk", queries[starts[index] :][:new].double(), k) * scale
        weights = scores.masked_fill(position > position[before:, None], -torch.inf).softmax(-1)
        expected.append(torch.einsum("hqk,khd->qhd", weights, v))
    return (queries, cache, batch, up, scale), torch.cat(expected)


@pytest.mark.parametrize(
    ("spans", "method", "options"),
    [
        (DECODES, "int4", {}),
        (DECODES, "3bit+order", {"int8": True}),
        (SHORT, "nf4", {"adapted": True}),
        (SHORT, None, {}),
        (LONG, "int8", {"adapted": True, "int8": True}),
        (LONG[1:], None, {}),
    ],
)
def test_latent_attention(setup, spans, method, options, monkeypatch):
    kernels, dtype = setup
    if type(kernels).__name__ == "TritonKernels":
        from raysharded.kernels.cuda import mla_prefill

        monkeypatch.setattr(mla_prefill, "EXPANDED_KEYS", 48)
    inputs, expected = latent_case(spans, SMALL, method, dtype, **options)
    assert relative_error(kernels.latent_attention(*inputs), expected) < 3 * TOLERANCE[dtype]


def test_only_chunks_with_many_queries_for_their_context_are_expanded():
    pytest.importorskip("triton")
    from raysharded.kernels.cuda.mla_prefill import expanding_pays

    def pays(spans, sizes):
        batch = paged_case(spans, 1, 1, 2, torch.float32, "cpu")[2]
        return expanding_pays(batch, UpProjection(None, sizes[2], sizes[4]), sizes[1])

    assert pays(LONG, SMALL) and not pays(SHORT, SMALL)
    assert pays([(4000, 200)], DEEPSEEK) and not pays([(4000, 200)], GLM)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [GLM, DEEPSEEK], ids=["glm", "deepseek"])
@pytest.mark.parametrize("spans", ON_A_GPU, ids=["one", "many", "absorbed", "expanded"])
def test_latent_attention_at_real_sizes(setup, sizes, spans):
    kernels, dtype = setup
    inputs, expected = latent_case(spans, sizes, "int4", dtype)
    assert relative_error(kernels.latent_attention(*inputs), expected) < 3 * TOLERANCE[dtype]


@pytest.mark.parametrize("int8", [False, True])
def test_rotate_and_store_latent(setup, int8):
    kernels, dtype = setup
    queries, compressed, gain = (
        torch.randn(shape).to(DEVICE, dtype) for shape in ((3, 18, 36), (3, 100), 40)
    )
    turns, slots = torch.randn(3, 6).to(DEVICE), torch.tensor([17, 2, 30]).to(DEVICE).int()
    rotating = torch.cat((queries[..., 24:], compressed[:, None, 88:]), 1).double()
    turned = torch.complex(*rotating.chunk(2, dim=-1)) * (1j * turns[:, None]).exp()
    turned = torch.cat((turned.real, turned.imag), dim=-1)
    expected = torch.cat((queries[..., :24], turned[:, :18]), 2)
    latents = rms_norm(compressed[:, 48:88], gain)

    scales = torch.ones(32, device=DEVICE)
    codes = queries.new_zeros(32, 40, dtype=torch.int8 if int8 else dtype)
    cache = LatentCache(codes, queries.new_zeros(32, 12), scales if int8 else None)
    angles, norm = (turns.cos(), turns.sin()), Norm(gain, None, 0.1)
    kernels.rotate_and_store_latent(queries, compressed[:, 48:], angles, cache, slots, norm)

    assert relative_error(queries, expected) < TOLERANCE[dtype]
    assert relative_error(cache.rotary_keys[slots], turned[:, 18]) < TOLERANCE[dtype]
    stored = (codes * scales[:, None])[slots]
    assert relative_error(stored, latents) < TOLERANCE[dtype] + int8 * 1.5e-2
    assert codes.any(1).sum() == 3
