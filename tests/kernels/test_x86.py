"""The packed matmuls of CPUs, in C and in PyTorch, against `QuantizedWeight.dequantize`."""

from dataclasses import replace

import pytest
import torch

from raysharded.kernels import x86
from raysharded.kernels.reference import TorchKernels, matmul
from raysharded.kernels.x86.packed import as_struct
from tests.kernels.cases import FORMATS, random_weight
from tests.planning.test_memory import traced
from tests.support import relative_error

CPU = torch.device("cpu")
METHODS = (*FORMATS, "int4", "early", "5bit", "6bit", "4bit+order")


@pytest.fixture(params=["AVX2", "AVX512"])
def kernels(request, monkeypatch):
    if reason := x86.library.obstacle():
        pytest.skip(reason)
    if request.param > torch.backends.cpu.get_cpu_capability():
        pytest.skip("this CPU has no AVX-512")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: request.param)
    monkeypatch.setattr(x86, "compiled", x86.library.compiled.__wrapped__)
    torch.manual_seed(0)
    return x86.Avx2Kernels()


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def check_products(kernels, weight, row_counts):
    dense = weight.dequantize().double()
    for rows in row_counts:
        x = torch.randn(rows, weight.inputs)
        assert relative_error(kernels.linear(x, weight), x.double() @ dense.T) < 1e-5
    gradient = torch.randn(3, weight.outputs)
    expected = gradient.double() @ dense
    assert relative_error(kernels.linear_backward(gradient, weight), expected) < 1e-5


@pytest.mark.parametrize("method", METHODS)
def test_c_multiplies_a_view_of_some_rows(kernels, method, monkeypatch):
    monkeypatch.setitem(matmul._TILE_WEIGHTS, "cpu", 96 * 512)  # Leaves five outputs over.
    weight = random_weight(method, 64, 300, 512, CPU).rows(3, 296)
    assert as_struct(weight) is not None
    check_products(kernels, weight, (1, 2, 7, 32, 33))


@pytest.mark.parametrize("method", METHODS)
def test_c_gives_exactly_the_defined_values(kernels, method):
    weight = random_weight(method, 64, 37, 512, CPU)
    ids = torch.tensor([36, 0, 5, 21, 22, 5], dtype=torch.int32)
    assert kernels.embedding(weight, ids, torch.float32).equal(weight.dequantize()[ids])


@pytest.mark.parametrize("method", ["MXFP4", "nvfp4"])
def test_every_byte_as_a_scale(kernels, method):
    weight = random_weight(method, 0, 254, 32, CPU)
    nans = (127, 255) if method == "nvfp4" else (254, 255)
    weight.tables.scales[:] = torch.tensor([byte for byte in range(256) if byte not in nans])
    assert kernels.embedding(weight, torch.arange(254), torch.float32).equal(weight.dequantize())


@pytest.mark.parametrize("token", [-1, 32])
def test_a_token_outside_the_table_is_refused(kernels, token):
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        kernels.embedding(random_weight("Q8_0", 0, 32, 32, CPU), torch.tensor([token]), torch.half)


@pytest.mark.parametrize("outputs", [16, 17, 47, 1000])
def test_threads_share_the_outputs(kernels, three_threads, outputs):
    check_products(kernels, random_weight("Q6_K", 0, outputs, 256, CPU), (5, 33))


def test_a_table_in_another_memory_order(kernels):
    weight = random_weight("Q4_0", 0, 32, 96, CPU)
    tables = weight.tables._replace(scales=weight.tables.scales.T.contiguous().T)
    check_products(kernels, replace(weight, tables=tables), (1,))


def test_zero_points_do_not_cancel_away_long_rows(kernels):
    weight = random_weight("int8", 0, 16, 16384, CPU)
    weight.tables.zeros.fill_(128)
    x = torch.rand(1, 16384)  # All positive, so that the codes' sum is far above the result.
    expected = x.double() @ weight.dequantize().double().T
    assert relative_error(kernels.linear(x, weight), expected) < 1e-5


@pytest.mark.parametrize("kernels", ["AVX2"], indirect=True)
@pytest.mark.parametrize("method", METHODS)
def test_tiles_stay_within_the_planned_scratch(kernels, method, monkeypatch):
    monkeypatch.setitem(matmul._TILE_WEIGHTS, "cpu", 256 * 512)
    weight = random_weight(method, 32, 512, 512, CPU)
    planned = matmul.scratch_bytes(512 * 512, "cpu")
    for dtype in (torch.float32, torch.float16):
        x = torch.randn(1, 512).to(dtype)

        def run(x=x):
            for each in (TorchKernels(), kernels):
                each.linear(x, weight), each.linear_backward(x, weight)

        assert 0.2 * planned < traced(run)[2] <= planned


def test_pytorch_looks_up_many_tokens_within_the_planned_scratch(monkeypatch):
    monkeypatch.setitem(matmul._TILE_WEIGHTS, "cpu", 64 * 512)
    table, ids = random_weight("IQ3_S", 0, 100, 512, CPU), torch.randint(100, (1000,))
    out, _, peak = traced(lambda: TorchKernels().embedding(table, ids, torch.float16))
    assert out.equal(table.dequantize()[ids].half())
    assert peak <= out.nbytes + matmul.scratch_bytes(100 * 512, "cpu")
