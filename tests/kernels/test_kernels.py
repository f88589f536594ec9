"""Each set of kernels against plain references. Without a GPU, Triton's interpreter runs them."""

import pytest
import torch

from raysharded.kernels import avx2
from raysharded.kernels.fallback import TorchKernels, matmul
from raysharded.kernels.interface import GpuTraits
from tests.kernels.cases import paged_case, random_weight
from tests.support import DEVICE, relative_error

TOLERANCE = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}


@pytest.fixture(
    params=[
        ("torch", torch.float32),
        ("torch", torch.float16),
        ("avx2", torch.float32),
        ("triton", torch.float16),
        pytest.param(("triton", torch.bfloat16), marks=pytest.mark.gpu),
    ],
    ids=lambda param: f"{param[0]}-{param[1]}",
)
def setup(request):
    kind, dtype = request.param
    torch.manual_seed(0)
    if kind == "torch":
        return TorchKernels(), dtype
    if kind == "avx2":
        if reason := avx2.obstacle() or (DEVICE.type != "cpu" and "the inputs are on the GPU"):
            pytest.skip(reason)
        return avx2.Avx2Kernels(), dtype
    # Older interpreters do not work with current NumPy.
    pytest.importorskip("triton", minversion="3.6" if DEVICE.type == "cuda" else "3.8")
    from raysharded.kernels.fast import TritonKernels

    return TritonKernels(DEVICE, GpuTraits(132 if DEVICE.type == "cuda" else 8, 99 * 1024)), dtype


@pytest.mark.parametrize(
    ("method", "group", "rows", "outputs", "inputs"),
    [
        ("int4", 128, 1, 200, 1536),
        ("int4", 128, 17, 132, 576),  # A short last group.
        ("int4", 32, 70, 36, 160),
        ("int4", 4096, 3, 8, 1056),  # One group per row.
        ("int4", 20, 3, 37, 91),
        ("int4", 64, 2, 35, 100),
        ("int4", 128, 130, 70, 576),
        ("nf4", 0, 5, 140, 1088),
        ("nf4", 0, 131, 33, 192),
        ("nf4", 0, 2, 16, 88),
        ("fp4", 0, 33, 68, 96),
        ("int8", 0, 4, 76, 1184),
        ("int8", 0, 129, 21, 75),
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


def test_linear_in_several_tiles(setup, monkeypatch):
    kernels, dtype = setup
    monkeypatch.setitem(matmul._TILE_WEIGHTS, DEVICE.type, 78 * 64)  # Leaves one output over.
    if not isinstance(kernels, TorchKernels):
        monkeypatch.setattr("raysharded.kernels.fast.dequantize.SLAB_BYTES", 1)
    weight, x = random_weight("int4", 32, 547, 64, DEVICE), torch.randn(129, 64).to(DEVICE, dtype)
    expected = x.double() @ weight.dequantize().double().T
    assert relative_error(kernels.linear(x, weight), expected) < TOLERANCE[dtype]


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
    ],
)
def test_attention(setup, spans, heads, kv_heads, size):
    kernels, dtype = setup
    queries, cache, batch, expected = paged_case(spans, heads, kv_heads, size, dtype, DEVICE)
    assert relative_error(kernels.attention(queries, cache, batch), expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("width", [24, 4544])
def test_add_norm_and_gated_silu(setup, width):
    kernels, dtype = setup
    x, residual = (torch.randn(3, width).mul(300).to(DEVICE, dtype) for _ in range(2))
    gain = torch.randn(width).to(DEVICE, dtype)
    for extra, total in ((None, x.double()), (residual, x.double() + residual)):
        normed, summed = kernels.add_norm(x, extra, gain, 1e-5)
        expected = total / (total.square().mean(-1, keepdim=True) + 1e-5).sqrt() * gain
        assert relative_error(normed, expected) < TOLERANCE[dtype]
        assert relative_error(summed, total) < TOLERANCE[dtype]

    gate, up = (x / 100).double().chunk(2, dim=1)
    assert (
        relative_error(kernels.gated_silu(x / 100), gate.sigmoid() * gate * up) < TOLERANCE[dtype]
    )


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (71, 1, 10)])
def test_rotate_and_store(setup, heads, kv_heads, size):
    kernels, dtype = setup
    qkv = torch.randn(3, heads + 2 * kv_heads, size).to(DEVICE, dtype)
    angles = torch.randn(3, size // 2, device=DEVICE)
    slots = torch.tensor([17, 2, 30], dtype=torch.int32, device=DEVICE)
    turned = torch.complex(*qkv.double().chunk(2, dim=-1)) * (1j * angles[:, None].double()).exp()
    turned = torch.cat((turned.real, turned.imag), dim=-1)
    expected = torch.zeros(2, kv_heads, 32, size, dtype=torch.float64, device=DEVICE)
    expected[0][:, slots] = turned[:, heads:-kv_heads].transpose(0, 1)
    expected[1][:, slots] = qkv[:, -kv_heads:].double().transpose(0, 1)

    cache = torch.zeros_like(expected, dtype=dtype)
    queries = kernels.rotate_and_store(qkv, angles.cos(), angles.sin(), cache, slots)

    assert relative_error(queries, turned[:, :heads]) < TOLERANCE[dtype]
    assert relative_error(cache, expected) < TOLERANCE[dtype]
