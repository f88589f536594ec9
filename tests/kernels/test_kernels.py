"""Each set of kernels against plain references. Without a GPU, Triton's interpreter runs them."""

import pytest
import torch

from raysharded.kernels.interface import (
    ChosenGroups,
    GpuTraits,
    Int8Cache,
    Norm,
    PreRope,
    Sandwich,
    ScoreOptions,
)
from raysharded.kernels.reference import TorchKernels, matmul, training
from tests.kernels.cases import (
    FORMATS,
    attention_weights,
    low_rank_case,
    packing_of,
    paged_case,
    random_weight,
)
from tests.support import DEVICE, relative_error

TOLERANCE = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}


@pytest.mark.parametrize(
    ("method", "group", "rows", "outputs", "inputs"),
    [
        ("int4", 128, 1, 200, 1536),
        ("int4", 128, 17, 132, 576),  # A short last group.
        ("int4", 32, 70, 36, 160),
        ("int4", 4096, 3, 8, 1056),  # One group per row.
        ("int4", 128, 1, 48, 576),
        ("4bit", 32, 8, 16, 96),
        ("nf4", 0, 4, 32, 192),
        ("int4", 20, 3, 37, 91),
        ("int4", 64, 2, 35, 100),
        ("int4", 128, 130, 70, 576),
        ("nf4", 0, 5, 140, 1088),
        ("nf4", 0, 131, 33, 192),
        ("nf4", 0, 2, 16, 88),
        ("fp4", 0, 33, 68, 96),
        ("int8", 0, 4, 76, 1184),
        ("int8", 0, 129, 21, 75),
        ("early", 0, 2, 136, 1568),
        ("early", 0, 40, 12, 96),
        ("early", 0, 129, 21, 75),
        ("2bit", 32, 3, 132, 1056),
        ("2bit", 16, 3, 33, 80),
        ("3bit", 128, 18, 140, 576),
        ("3bit+order", 64, 129, 35, 160),
        ("4bit+order", 128, 2, 36, 576),
        ("4bit+order", 24, 2, 35, 100),
        ("8bit+order", 64, 5, 36, 192),
        *(
            pytest.param(method, group, rows, outputs, inputs, marks=pytest.mark.gpu)
            for method, group in (("int4", 128), ("4bit+order", 64), ("nf4", 0))
            for rows, outputs, inputs in ((1, 64, 64), (9, 8192, 1344), (16, 28672, 576))
        ),
        *((method, 128, 2, 48, 512) for method in FORMATS),
        *(
            pytest.param(method, 128, rows, 1024, 1280, marks=pytest.mark.gpu)
            for method in FORMATS
            for rows in (1, 7, 16, 33, 200)
        ),
        *((method, 64, 3, 36, 160) for method in ("Q5_1", "Q8_0", "nvfp4", "fp8", "MXFP4")),
        ("MXFP4", 0, 130, 48, 96),
        ("nvfp4", 0, 3, 21, 48),
        ("fp8", 128, 130, 21, 200),
        pytest.param("early", 0, 1, 8192, 22016, marks=pytest.mark.gpu),
        pytest.param("3bit+order", 128, 8, 4096, 11008, marks=pytest.mark.gpu),
        pytest.param("int4", 128, 1, 4672, 4544, marks=pytest.mark.gpu),
        pytest.param("nf4", 0, 32, 4096, 14336, marks=pytest.mark.gpu),
        pytest.param("nf4", 0, 300, 28672, 4096, marks=pytest.mark.gpu),
    ],
)
def test_linear(setup, method, group, rows, outputs, inputs):
    kernels, dtype = setup
    weight = random_weight(method, group, outputs, inputs, DEVICE)
    results = []
    for x in torch.randn(2, rows, inputs).to(DEVICE, dtype)[[0, 1, 0]]:
        results.append(kernels.linear(x.clone(), weight))
        assert (
            relative_error(results[-1], x.double() @ weight.dequantize().double().T)
            < TOLERANCE[dtype]
        )
    assert results[0].equal(results[2])
    gradient = torch.randn(rows, outputs + 8).to(DEVICE, dtype)[:, 8:]
    expected = gradient.double() @ weight.dequantize().double()
    assert relative_error(kernels.linear_backward(gradient, weight), expected) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 48, 16), (7, 64, 576), (32, 16, 80), (3, 50, 72)]
)
def test_dense_linear(setup, rows, outputs, inputs):
    kernels, dtype = setup
    x, weight = torch.randn(rows + outputs, inputs).to(DEVICE, dtype).split([rows, outputs])
    expected = x.double() @ weight.double().T
    assert relative_error(kernels.dense_linear(x, weight), expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("method", ["Q6_K", "IQ3_S", "4bit+order"])
def test_embedding(setup, method):
    kernels, dtype = setup
    table = random_weight(method, 32, 70, 256, DEVICE)
    ids = torch.tensor([69, 0, 3, 3], dtype=torch.int32, device=DEVICE)
    assert kernels.embedding(table, ids, dtype).equal(table.dequantize()[ids].to(dtype))


@pytest.mark.parametrize("rows", [1, 20, 130])
def test_joined_linear(setup, rows):
    kernels, dtype = setup
    x, dense = torch.randn(rows + 5, 64).to(DEVICE, dtype).split([rows, 5])
    first, last = (random_weight(method, 0, 64, 64, DEVICE) for method in ("Q4_0", "Q5_1"))
    expected = x.double() @ torch.cat((first.dequantize(), dense, last.dequantize())).double().T
    out = kernels.joined_linear(x, [first, dense, last])
    assert relative_error(out, expected) < TOLERANCE[dtype]


def test_linear_in_several_tiles(setup, monkeypatch):
    kernels, dtype = setup
    monkeypatch.setitem(matmul._TILE_WEIGHTS, DEVICE.type, 78 * 64)  # Leaves one output over.
    if not isinstance(kernels, TorchKernels):
        kernels._slab_bytes = 1
    weight, x = random_weight("int4", 32, 547, 64, DEVICE), torch.randn(129, 64).to(DEVICE, dtype)
    expected = x.double() @ weight.dequantize().double().T
    assert relative_error(kernels.linear(x, weight), expected) < TOLERANCE[dtype]
    back = kernels.linear_backward(expected.to(dtype), weight)
    assert relative_error(back, expected @ weight.dequantize().double()) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("rows", "parts", "inputs"),
    [
        (1, (70,), 40),
        (35, (130, 24, 24), 40),
        (6, (300, 300), 1100),
        pytest.param(513, (9,), 530, marks=pytest.mark.gpu),
        pytest.param(100, (512, 64, 64), 4112, marks=pytest.mark.gpu),
    ],
)
def test_low_rank_updates_go_to_their_own_rows(setup, rows, parts, inputs):
    kernels, dtype = setup
    update, slots, x, added = low_rank_case(rows, parts, inputs, dtype, DEVICE)
    out = torch.randn(rows, sum(parts)).to(DEVICE, dtype)
    expected = out.double() + added
    kernels.add_low_rank(out, x, update, slots)
    assert relative_error(out, expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("method", ["int4", pytest.param("int8+order", marks=pytest.mark.gpu)])
def test_a_packed_matrix_with_updates(setup, method):
    kernels, dtype = setup
    update, slots, x, added = low_rank_case(7, (104, 12, 12), 384, dtype, DEVICE)
    weight = random_weight(method, 128, 128, 384, DEVICE)
    expected = x.double() @ weight.dequantize().double().T + added
    out = kernels.adapted_linear(x, weight, update, slots)
    assert relative_error(out, expected) < TOLERANCE[dtype]


def score_options(kind, heads, dtype):
    sinks = torch.linspace(-1, 4, heads).to(DEVICE, dtype) if kind == "sinks" else None
    return ScoreOptions(0.4 if kind else None, 2.0 if kind == "softcap" else None, sinks)


@pytest.mark.parametrize("kind", ["scale", "softcap", "sinks"])
def test_score_options(setup, kind):
    kernels, dtype = setup
    options = score_options(kind, 4, dtype)
    for spans, window in (([(200, 1)], None), ([(3, 1), (40, 1), (5, 20)], 18)):
        *inputs, expected = paged_case(spans, 4, 2, 16, dtype, DEVICE, window, options)
        actual = kernels.attention(*inputs, window, options)
        assert relative_error(actual, expected) < TOLERANCE[dtype]


def test_rotate_heads(setup):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    kernels, dtype = setup
    q, k, angles = (torch.randn(5, heads, 24).to(DEVICE, dtype) for heads in (6, 2, 2))
    expected = apply_rotary_pos_emb(q.double(), k.double(), *angles.double().unbind(1))
    actual = kernels.rotate_heads(q, k, *angles.unbind(1))
    assert relative_error(actual, torch.cat(expected, 1)) < TOLERANCE[dtype]


@pytest.mark.parametrize("int8", [False, True])
def test_store_kv(setup, int8):
    kernels, dtype = setup
    keys = torch.randn(3, 5, 24).to(DEVICE, dtype).transpose(0, 1)
    values = torch.randn(5, 3, 40).to(DEVICE, dtype)[..., :24]
    slots = torch.tensor([7, 0, 31, 16, 2], dtype=torch.int32, device=DEVICE)
    codes = torch.zeros(2, 3, 32, 24, dtype=torch.int8 if int8 else dtype, device=DEVICE)
    scales = torch.ones(2, 3, 32, device=DEVICE)
    kernels.store_kv(keys, values, Int8Cache(codes, scales) if int8 else codes, slots)
    expected = torch.zeros(2, 3, 32, 24, device=DEVICE)
    expected[:, :, slots] = torch.stack((keys, values)).transpose(1, 2).float()
    assert relative_error(codes * scales[..., None], expected) <= (1e-2 if int8 else 0)


@pytest.mark.parametrize("window", [1, 16, 70, 1050])
def test_sliding_window(setup, window):
    kernels, dtype = setup
    for spans in ([(1100, 1)], [(3, 1), (200, 1), (0, 140), (1090, 9)]):
        *inputs, expected = paged_case(spans, 2, 1, 16, dtype, DEVICE, window)
        assert relative_error(kernels.attention(*inputs, window), expected) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("spans", "heads", "kv_heads", "size"),
    [
        ([(0, 1)], 2, 2, 16),
        ([(1100, 1)], 9, 3, 64),
        ([(15, 1), (16, 1), (700, 1), (3, 1)], 6, 2, 40),
        ([(n * 5, 1) for n in range(19)], 2, 1, 8),
        ([(40, 1)], 71, 1, 16),
        ([(0, 150)], 3, 1, 32),
        ([(33, 1), (1030, 19), (0, 2), (7, 1)], 4, 2, 100),
        pytest.param([(5000, 1), (3000, 700)], 32, 8, 128, marks=pytest.mark.gpu),
        pytest.param([(300, 1), (10, 90)], 4, 2, 256, marks=pytest.mark.gpu),
        pytest.param([(300, 1), (10, 90)], 8, 2, 512, marks=pytest.mark.gpu),
    ],
)
def test_attention(setup, spans, heads, kv_heads, size):
    kernels, dtype = setup
    queries, cache, batch, expected = paged_case(spans, heads, kv_heads, size, dtype, DEVICE)
    assert relative_error(kernels.attention(queries, cache, batch), expected) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("spans", "images", "window", "shape"),
    [
        ([(0, 20)], [(2, 8), (10, 20)], 4, (2, 1, 16)),
        # An image longer than the window and a tile, which the last chunk begins within.
        ([(149, 1), (0, 160), (100, 55)], [(3, 150)], 20, (2, 1, 24)),
        ([(1000, 60)], [(1010, 1050)], None, (2, 2, 16)),
        pytest.param(
            [(2000, 1), (900, 1500)],
            [(905, 1185), (1200, 2320)],
            1024,
            (8, 4, 256),
            marks=pytest.mark.gpu,
        ),
    ],
)
def test_attention_both_ways_within_images(setup, spans, images, window, shape):
    kernels, dtype = setup
    *inputs, expected = paged_case(spans, *shape, dtype, DEVICE, window, images=images)
    assert relative_error(kernels.attention(*inputs, window), expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("width", [24, 4544])
def test_add_norm_and_gated_silu(setup, width):
    kernels, dtype = setup
    x, residual = (torch.randn(3, width).mul(300).to(DEVICE, dtype) for _ in range(2))
    gain = torch.randn(width).to(DEVICE, dtype)
    for extra, total in ((None, x.double()), (residual, x.double() + residual)):
        normed, summed = kernels.add_norm(x, extra, Norm(gain, None, 1e-5))
        expected = total / (total.square().mean(-1, keepdim=True) + 1e-5).sqrt() * gain
        assert relative_error(normed, expected) < TOLERANCE[dtype]
        assert relative_error(summed, total) < TOLERANCE[dtype]
    normed, _ = kernels.add_norm(x + 500, None, Norm(gain, gain.flip(0), 1e-5))
    expected = torch.layer_norm((x + 500).double(), [width], gain.double(), gain.flip(0).double())
    assert relative_error(normed, expected) < TOLERANCE[dtype]

    gate, up = (x / 100).double().chunk(2, dim=1)
    assert (
        relative_error(kernels.gated_silu(x / 100), gate.sigmoid() * gate * up) < TOLERANCE[dtype]
    )


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (71, 1, 10)])
@pytest.mark.parametrize("normed", [False, True])
def test_rotate_and_store(setup, heads, kv_heads, size, normed):
    kernels, dtype = setup
    qkv = torch.randn(3, heads + 2 * kv_heads, size).to(DEVICE, dtype)
    angles = torch.randn(3, size // 2, device=DEVICE)
    slots = torch.tensor([17, 2, 30], dtype=torch.int32, device=DEVICE)
    norm, turned = Norm(torch.randn(2, size).to(DEVICE, dtype), None, 0.1), qkv.double()
    if normed:
        gains = norm.weight[[0] * heads + [1] * 2 * kv_heads]
        turned = turned / (turned.square().mean(-1, keepdim=True) + norm.eps).sqrt() * gains
    turned = torch.complex(*turned.chunk(2, dim=-1)) * (1j * angles[:, None].double()).exp()
    turned = torch.cat((turned.real, turned.imag), dim=-1)
    expected = torch.zeros(2, kv_heads, 32, size, dtype=torch.float64, device=DEVICE)
    expected[0][:, slots] = turned[:, heads:-kv_heads].transpose(0, 1)
    expected[1][:, slots] = qkv[:, -kv_heads:].double().transpose(0, 1)

    cache = torch.zeros_like(expected, dtype=dtype)
    queries = kernels.rotate_and_store(
        qkv, (angles.cos(), angles.sin()), cache, slots, norm if normed else None
    )

    assert relative_error(queries, turned[:, :heads]) < TOLERANCE[dtype]
    assert relative_error(cache, expected) < TOLERANCE[dtype]


def rms_norm(x, weight=1):
    return x.double() / (x.double().square().mean(-1, keepdim=True) + 0.1).sqrt() * weight


@pytest.mark.parametrize("given", [5, 7, 9], ids=["queries", "keys as values", "all"])
@pytest.mark.parametrize("size", [24, 512])
def test_norm_rotate_and_store(setup, given, size):
    kernels, dtype = setup
    x, gains = torch.randn(3, given, size).to(DEVICE, dtype), torch.randn(2, size).to(DEVICE, dtype)
    turns, slots = torch.randn(3, size // 2).to(DEVICE), torch.tensor([17, 2, 30]).to(DEVICE).int()
    turned = rms_norm(x[:, :7], gains[[0] * 5 + [1] * 2][:given])
    turned = torch.complex(*turned.chunk(2, dim=-1)) * (1j * turns[:, None]).exp()
    turned = torch.cat((turned.real, turned.imag), dim=-1)
    expected = torch.ones(2, 2, 32, size, dtype=torch.float64, device=DEVICE)
    cache = expected.to(dtype)
    if given > 5:
        expected[:, :, slots] = torch.stack((turned[:, 5:], rms_norm(x[:, -2:]))).transpose(1, 2)
    angles, norm = (turns.cos(), turns.sin()), Norm(gains, None, 0.1)
    queries = kernels.norm_rotate_and_store(x, 5, angles, cache, slots, norm)
    assert relative_error(queries, turned[:, :5]) < TOLERANCE[dtype]
    assert relative_error(cache[:, :, slots], expected[:, :, slots]) < TOLERANCE[dtype]
    assert cache[:, :, 3:17].eq(1).all()


@pytest.mark.parametrize(("branches", "inputs", "scaled"), [(1, 3, False), (2, 0, True)])
def test_sandwich_norm(setup, branches, inputs, scaled):
    kernels, dtype = setup
    residual, first, second = torch.randn(3, 4, 2816).to(DEVICE, dtype)
    after, before = torch.randn(2, 3, 2816).to(DEVICE, dtype)
    x = rms_norm(first, after[1]) + rms_norm(second, after[2]) if branches == 2 else first
    expected = (residual + rms_norm(x, after[0])) * (0.75 if scaled else 1)
    scale = after.new_full((1, 1), 0.75) if scaled else None
    sandwich = Sandwich(after, 0.1, scale, before if inputs else None)
    normed, total = kernels.sandwich_norm([first, second][:branches], residual, sandwich)
    assert relative_error(total, expected) < TOLERANCE[dtype]
    for actual, gain in zip(normed, before[:inputs], strict=True):
        assert relative_error(actual, rms_norm(expected, gain)) < TOLERANCE[dtype]


def test_norm_across_heads_and_of_a_slice(setup):
    kernels, dtype = setup
    qkv, gains = (torch.randn(shape).to(DEVICE, dtype) for shape in ((3, 136), 116))
    (q, k, v), (q_gain, k_gain) = qkv.split([96, 20, 20], 1), gains.split([96, 20])
    expected = torch.cat((rms_norm(q, q_gain), rms_norm(k, k_gain), v), 1)
    q_norm, k_norm = Norm(q_gain, None, 0.1), Norm(k_gain, None, 0.1)
    assert relative_error(kernels.add_norm(q, None, q_norm)[0], expected[:, :96]) < TOLERANCE[dtype]
    actual = kernels.norm_across_heads(qkv, q_norm, k_norm)
    assert relative_error(actual, expected) < TOLERANCE[dtype]


def test_an_int8_cache_is_written_and_read(setup):
    kernels, dtype = setup
    queries, dense, batch, expected = paged_case([(70, 1), (3, 20)], 4, 2, 48, dtype, DEVICE)
    slots = dense[0, 0, :, 0].isfinite().nonzero()[:, 0].int()
    qkv = dense[:, :, slots].flatten(0, 1).transpose(0, 1)[:, [0, 0, 1, 2, 3]].contiguous()
    codes = torch.zeros_like(dense, dtype=torch.int8)
    cache = Int8Cache(codes, torch.full_like(dense[..., 0], torch.nan, dtype=torch.float32))
    still = torch.zeros(len(slots), 24, device=DEVICE)
    kernels.rotate_and_store(qkv, (still.cos(), still.sin()), cache, slots)
    error = (codes * cache.scales[..., None] - dense).abs() / cache.scales[..., None]
    assert error[:, :, slots].max() < 0.501 and codes[:, :, slots].abs().amax(-1).eq(127).all()
    assert relative_error(kernels.attention(queries, cache, batch), expected) < 2e-2


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"),
    [(16, 1, 10), (4, 2, 48), pytest.param(28, 4, 128, marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("normed", [False, True])
def test_keys_stored_before_rotation_keep_their_small_channels(
    setup, heads, kv_heads, size, normed
):
    kernels, dtype = setup
    spans = [(70, 1), (3, 20)] if DEVICE.type == "cuda" else [(17, 1), (0, 4)]
    _, dense, batch, _ = paged_case(spans, heads, kv_heads, size, dtype, DEVICE)
    slots = dense[0, 0, :, 0].isfinite().nonzero()[:, 0].int()
    qkv = torch.randn(len(slots), heads + 2 * kv_heads, size, device=DEVICE)
    turns = 6 * torch.rand(len(slots), size // 2, device=DEVICE)
    offsets, gains, norm = qkv.new_zeros(kv_heads, size), qkv.new_ones(size), None
    if normed:
        turns[:, 1], gains[1] = turns[:, 1] / 1000, 96
        gains[1 + size // 2] = 2
        norm = Norm(torch.stack((1 / gains, gains)).to(dtype), None, 1e-6)
    else:
        offsets[:, 1], offsets[0, -1] = 100, -60
        qkv[:, :heads, [1, 1 + size // 2, size // 2 - 1, -1]] /= 20
        qkv[:, heads:-kv_heads] += offsets

    def attend(cache):
        angles = (turns.cos(), turns.sin())
        queries = kernels.rotate_and_store(qkv.to(dtype, copy=True), angles, cache, slots, norm)
        return kernels.attention(queries[torch.isin(slots, batch.slot_mapping)], cache, batch)

    scales = torch.full_like(dense[..., 0], torch.nan, dtype=torch.float32)
    angles = torch.full_like(dense[0, 0], torch.nan, dtype=PreRope.angle_dtype(dtype))
    int8, expected = (torch.zeros_like(dense, dtype=torch.int8), scales), attend(dense)
    error = relative_error(attend(Int8Cache(*int8, PreRope(offsets, gains, angles))), expected)
    assert error < 1.5e-2 + TOLERANCE[dtype]
    assert relative_error(attend(Int8Cache(*int8)), expected) > 3 * error


def gradient_of(function, x, upstream):
    """By autograd, in float64."""
    x = x.double().requires_grad_()
    return torch.autograd.grad(function(x), x, upstream.double())[0]


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("bypassed", [False, True])
def test_add_norm_backward(setup, centred, bypassed):
    kernels, dtype = setup
    (total, gradient, bypassing), gain = (
        (torch.randn(3, 5, 576) + 0.5).to(DEVICE, dtype),
        torch.randn(576).to(DEVICE, dtype),
    )
    norm, function = Norm(gain, gain if centred else None, 1e-5), torch.nn.functional
    plain = function.layer_norm if centred else function.rms_norm
    expected = gradient_of(lambda x: plain(x, [576], gain.double(), eps=1e-5), total, gradient)
    actual = kernels.add_norm_backward(gradient, bypassing if bypassed else None, total, norm)
    assert relative_error(actual, expected + bypassed * bypassing) < TOLERANCE[dtype]


def test_gated_silu_backward(setup):
    kernels, dtype = setup
    gate_up, gradient = (3 * torch.randn(5, width).to(DEVICE, dtype) for width in (2200, 1100))
    expected = gradient_of(
        lambda x: x[:, :1100] * x[:, :1100].sigmoid() * x[:, 1100:], gate_up, gradient
    )
    actual = kernels.gated_silu_backward(gradient, gate_up)
    assert relative_error(actual, expected) < TOLERANCE[dtype]


def test_gated_gelu_and_its_backward(setup):
    kernels, dtype = setup
    gate_up, gradient = (3 * torch.randn(5, width).to(DEVICE, dtype) for width in (2200, 1100))

    def plain(x):
        return torch.nn.functional.gelu(x[:, :1100], approximate="tanh") * x[:, 1100:]

    assert relative_error(kernels.gated_gelu(gate_up), plain(gate_up.double())) < TOLERANCE[dtype]
    actual = kernels.gated_gelu_backward(gradient, gate_up)
    assert relative_error(actual, gradient_of(plain, gate_up, gradient)) < TOLERANCE[dtype]


@pytest.mark.parametrize(("kv_heads", "norm_values"), [(2, False), (2, True), (0, True)])
def test_norm_heads(setup, kv_heads, norm_values):
    kernels, dtype = setup
    wider = torch.randn(3, 6 + 2 * kv_heads, 200).to(DEVICE, dtype).requires_grad_()
    qkv, gains = wider[:, 1:], torch.rand(2, 200).to(DEVICE) + 0.5

    def plain(x):
        normed = x * (x.square().mean(2, keepdim=True) + 1e-3).rsqrt()
        queries, keys, values = normed.split([5, kv_heads, kv_heads], 1)
        values = values if norm_values else x[:, 5 + kv_heads :]
        return torch.cat((queries * gains[0], keys * gains[1], values), 1)

    out = kernels.norm_heads(qkv, 5, Norm(gains, None, 1e-3), norm_values)
    [actual] = torch.autograd.grad(out, qkv, upstream := torch.randn_like(out))
    assert relative_error(out, plain(qkv.double())) < TOLERANCE[dtype]
    assert relative_error(actual, gradient_of(plain, qkv.detach(), upstream)) < TOLERANCE[dtype]


def test_rotate(setup):
    kernels, dtype = setup
    qkv, angles = torch.randn(5, 19, 24).to(DEVICE, dtype), torch.randn(5, 12).to(DEVICE)
    turned = torch.complex(*qkv[:, :17].double().chunk(2, -1)) * (1j * angles[:, None]).exp()
    expected = torch.cat((torch.cat((turned.real, turned.imag), -1), qkv[:, 17:]), 1)
    actual = kernels.rotate(qkv, (angles.cos(), angles.sin()), 17)
    assert relative_error(actual, expected) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("window", "kind"),
    [(None, ""), (1, ""), (20, ""), (20, "scale"), (20, "softcap"), (None, "sinks")],
)
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(4, 2, 64), (7, 1, 24), (2, 2, 128)])
def test_packed_attention(setup, window, kind, heads, kv_heads, size, monkeypatch):
    is_interpreted = DEVICE.type == "cpu" and not isinstance(setup[0], TorchKernels)
    if is_interpreted and heads != 2 and (window, kind) != (20, "scale"):
        pytest.skip("the interpreter takes too long for each head")
    monkeypatch.setattr(training, "WINDOW_TILE", 16)
    assert_packed_attention(*setup, [3, 61, 1, 20, 21], window, kind, heads, kv_heads, size, size)


@pytest.mark.parametrize(
    ("window", "kind", "heads", "kv_heads", "size", "value_size"),
    [
        (150, "sinks", 1, 1, 16, 32),
        (None, "chosen", 1, 1, 192, 128),
        pytest.param(None, "", 2, 2, 192, 128, marks=pytest.mark.gpu),
        pytest.param(None, "chosen", 4, 2, 256, 256, marks=pytest.mark.gpu),
        pytest.param(None, "", 8, 2, 128, 128, marks=pytest.mark.gpu),
        pytest.param(128, "sinks", 8, 1, 64, 64, marks=pytest.mark.gpu),
        pytest.param(300, "softcap", 4, 2, 256, 256, marks=pytest.mark.gpu),
        pytest.param(None, "", 4, 1, 512, 512, marks=pytest.mark.gpu),
    ],
)
def test_packed_attention_over_many_tiles(setup, window, kind, heads, kv_heads, size, value_size):
    lengths = [0, 30, 0, 900 if heads > 1 else 200, 2, 0]
    (kernels, dtype), case = setup, (lengths, window, kind, heads, kv_heads, size, value_size)
    assert_packed_attention(kernels, dtype, *case)
    if DEVICE.type == "cuda" and not isinstance(kernels, TorchKernels):  # With this GPU's tiles.
        assert_packed_attention(type(kernels)(DEVICE, GpuTraits.of(DEVICE), 2**27), dtype, *case)


def test_many_examples_do_not_go_to_the_kernel_that_pads_each():
    pytest.importorskip("triton")
    from raysharded.kernels.cuda.packed_attention import flash_takes

    x = torch.empty(4096, 64, 128, device="meta")
    assert flash_takes(x, x, packing_of([512] * 8), ScoreOptions())
    assert not flash_takes(x, x, packing_of([16] * 256), ScoreOptions())


def assert_packed_attention(
    kernels, dtype, lengths, window, kind, heads, kv_heads, size, value_size
):
    options, tokens = score_options(kind, heads, dtype), sum(lengths)
    owner = torch.repeat_interleave(torch.tensor(lengths)).to(DEVICE)
    place = torch.arange(tokens, device=DEVICE)
    behind = place[:, None] - place
    seen = (owner[:, None] == owner) & (behind >= 0) & (behind < (window or tokens))
    packing = packing_of(lengths)
    if kind == "chosen":
        group = (place - packing.starts[owner]) // 4
        table = torch.rand(tokens, max(lengths) // 4 + 1, device=DEVICE) < 0.3
        table[place, group] = True
        seen, packing = seen & table[:, group], packing._replace(chosen=ChosenGroups(table, 4))
    widths = [heads * size, kv_heads * size, kv_heads * value_size]

    def split(qkv):
        pairs = zip(qkv.split(widths, 1), (size, size, value_size), strict=True)
        return [x.unflatten(1, (-1, own)) for x, own in pairs]

    def plain(qkv):
        q, k, v = (x.transpose(0, 1).repeat_interleave(heads // x.shape[1], 0) for x in split(qkv))
        return (attention_weights(q @ k.mT, seen, size, options) @ v).transpose(0, 1)

    qkv = torch.randn(tokens, sum(widths)).to(DEVICE, dtype).requires_grad_()
    upstream = torch.randn(tokens, heads, value_size).to(DEVICE, dtype)
    out = kernels.packed_attention(*split(qkv), packing, window, options)
    [actual] = torch.autograd.grad(out, qkv, upstream)
    assert relative_error(out, plain(qkv.double())) < TOLERANCE[dtype]
    assert relative_error(actual, gradient_of(plain, qkv.detach(), upstream)) < TOLERANCE[dtype]


def test_residual_streams(setup):
    kernels, dtype = setup
    streams, update, gates = (torch.randn(2, n).to(DEVICE, dtype) for n in (3 * 40, 40, 3))
    gains = torch.rand(3, 40).to(DEVICE)
    total = streams.view(2, 3, 40) + 2 * (gates.double()[..., None] / 3).sigmoid() * update[:, None]
    normed = total * total.square().mean(-1, keepdim=True).rsqrt() * gains
    ours = kernels.inject_and_norm(streams, update, gates, gains, 1e-6)
    assert max(map(relative_error, ours, (normed.flatten(1), total.flatten(1)))) < TOLERANCE[dtype]
    mixed = (normed * total.sigmoid()).mean(1)
    assert relative_error(kernels.mix_streams(*ours, 3), mixed) < 2 * TOLERANCE[dtype]
