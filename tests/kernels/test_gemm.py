"""The wgmma matmul: its own source on the CPU, through emulated_hopper.h, and on an H100."""

import ctypes
import shutil
import sys
from itertools import product

import pytest
import torch

from raysharded.kernels.interface import HOPPER_FUSED_ROWS, WARM_UP_ROWS, GpuTraits
from tests.kernels.cases import FORMATS, encoding_for, random_weight
from tests.support import DEVICE, relative_error

pytest.importorskip("triton")
from raysharded.kernels.cuda import TritonKernels, gemm, nvrtc
from raysharded.kernels.cuda.strip import TableAddresses
from tests.kernels import emulation

CPU, BF16, F16 = torch.device("cpu"), torch.bfloat16, torch.float16
TOLERANCE = {F16: 1e-3, BF16: 5e-3}
H100 = (132, 66, 39, 30, 22, 17, 15, 15)


class EmulatedMap(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("rows", ctypes.c_int), ("columns", ctypes.c_int))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def kernels():
    if torch.cuda.get_device_capability(DEVICE) != gemm.CAPABILITY:
        pytest.skip("needs compute capability 9.0")
    return TritonKernels(DEVICE, GpuTraits.of(DEVICE), 2**27)


def check(multiply, weight, rows, dtype):
    """The product goes into the middle of a larger matrix, which must not change elsewhere."""
    x = torch.randn(rows, weight.inputs, device=weight.device).to(dtype)
    whole = x.new_zeros(rows + 1, weight.outputs + 8)
    out = whole[:-1, 4:-4]
    multiply(x, out)
    assert relative_error(out, x.float() @ weight.dequantize().T) < TOLERANCE[dtype]
    assert whole.count_nonzero() == out.count_nonzero()


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize(
    ("method", "dtype", "step", "grid"),
    [
        ("4bit", BF16, 128, (1, 1)),  # One block takes all four tiles, and goes round its ring.
        ("Q4_K", BF16, 64, (3, 4)),
        ("nf4", F16, 128, (2, 4)),
        ("Q2_K", F16, 64, (1, 3)),
        ("Q3_K", BF16, 128, (1, 4)),
        ("fp8", BF16, 128, (1, 4)),
        ("early", BF16, 128, (1, 4)),
    ],
)
def test_emulated_tiles_and_splits(method, dtype, step, grid, tmp_path):
    weight = random_weight(method, 128, 144, 512, CPU)
    headers = (emulation.FOLDER / "emulated_cuda.h", emulation.FOLDER / "emulated_hopper.h")
    source = gemm.Variant(weight.encoding, dtype, 32, step).source(headers)
    kernel = emulation.kernel(source, "gemm", tmp_path)

    def multiply(x, out):
        operands = (EmulatedMap(x.data_ptr(), *x.shape), TableAddresses.of(weight))
        kernel(grid, *operands, out, out.stride(0), *out.shape, weight.inputs, cluster=grid[0])

    check(multiply, weight, 37, dtype)


@pytest.mark.parametrize(
    ("method", "group", "inputs", "step"),
    [
        ("int4", 128, 4096, 128),
        ("int4", 128, 576, 64),
        ("int4", 192, 384, 64),
        ("int8", 0, 2880, 64),
        ("Q2_K", 0, 256, 128),
        ("int4", 96, 384, None),
        ("int4", 8, 128, None),
        ("Q8_0", 0, 96, None),
        ("IQ2_S", 0, 256, None),
    ],
)
def test_steps_line_up_with_the_scales(method, group, inputs, step):
    assert gemm.longest_step(encoding_for(method, group, inputs), inputs) == step


def test_every_split_has_inputs_and_a_cluster_for_each_tile():
    shapes = product((17, 64, 200, 512, 2048), (16, 4096, 28672), (64, 192, 4096), (H100, (16, 0)))
    for rows, outputs, inputs, resident in shapes:
        tiling = gemm.choose(rows, outputs, inputs, resident)
        assert 1 <= tiling.clusters <= resident[tiling.splits - 1]
        assert tiling.splits <= max(inputs // 128, 1)
        if tiling.splits > 1:
            assert tiling.clusters == -(-rows // tiling.rows) * -(-outputs // 128)
    assert gemm.choose(64, 4096, 14336, H100) == (64, 3, 32)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("method", "dtype"),
    [(method, BF16) for method in (*FORMATS, "early", "4bit+order")]
    + [(method, F16) for method in ("4bit", "Q4_K", "nf4", "int8", "fp8", "nvfp4")],
)
def test_every_encoding_in_every_tile(kernels, method, dtype, monkeypatch):
    weight = random_weight(method, 128, 400, 2560, DEVICE)
    if weight.encoding.grid:
        pytest.skip("grids are left to the other kernels")
    for tile_rows, splits in product(gemm.TILE_ROWS, (1, 3, 8)):
        tiling, chosen = gemm.Tiling(tile_rows, splits, 3 if splits == 1 else 8), []
        monkeypatch.setattr(gemm, "choose", lambda *_, x=tiling, to=chosen: to.append(x) or x)
        check(lambda x, out: kernels.linear(x, weight, out), weight, tile_rows + 5, dtype)
        assert chosen


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("outputs", "inputs"), [(16, 64), (960, 576), (4096, 14336), (28672, 4096), (4672, 4544)]
)
def test_a_graph_repeats_the_result(kernels, outputs, inputs):
    weight = random_weight("int4", 128, outputs, inputs, DEVICE)
    for rows in (33, 64, 100, 256, 320, 500, HOPPER_FUSED_ROWS):
        check(lambda x, out: kernels.linear(x, weight, out), weight, rows, BF16)
        gate_up, graph = torch.empty(rows, 2 * inputs).to(DEVICE, BF16), torch.cuda.CUDAGraph()
        kernels.gated_silu(gate_up)
        with torch.cuda.graph(graph):
            out = kernels.linear(kernels.gated_silu(gate_up), weight)
        for _ in range(3):
            gate_up.normal_()
            graph.replay()
            x = kernels.gated_silu(gate_up)
            torch.cuda.synchronize()  # So that this product cannot overlap the activation.
            assert out.equal(kernels.linear(x, weight))


@pytest.mark.gpu
def test_unaligned_columns_are_left_to_the_other_kernels(kernels):
    x, dense = torch.randn(45, 128).to(DEVICE, BF16).split([40, 5])
    weight = random_weight("int4", 128, 64, 128, DEVICE)
    expected = x.float() @ torch.cat((dense, weight.dequantize())).T
    assert relative_error(kernels.joined_linear(x, [dense, weight]), expected) < TOLERANCE[BF16]


@pytest.mark.gpu
def test_nothing_is_compiled_after_the_warm_up(kernels, monkeypatch):
    weight = random_weight("int4", 128, 1024, 2048, DEVICE)
    x = torch.randn(2 * HOPPER_FUSED_ROWS, 2048).to(DEVICE, BF16)
    for rows in WARM_UP_ROWS:
        kernels.linear(x[:rows], weight)
    compiled = []
    monkeypatch.setattr(nvrtc, "compile_for", lambda *arguments, **_: compiled.append(arguments))
    runtime = pytest.importorskip("triton").knobs.runtime
    monkeypatch.setattr(runtime, "jit_cache_hook", lambda **about: compiled.append(about["repr"]))
    for rows in (*range(1, 600), len(x)):
        kernels.linear(x[:rows], weight)
    assert not compiled


@pytest.mark.gpu
def test_without_nvrtc_many_rows_are_dequantized(kernels, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(nvrtc, "warn_of", (errors := []).append)
    weight = random_weight("int4", 320, 64, 320, DEVICE)
    check(lambda x, out: kernels.linear(x, weight, out), weight, 200, F16)
    assert [type(error) for error in errors] == [ModuleNotFoundError]
