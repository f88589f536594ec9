"""The CUDA GEMV's own source, run on the CPU by emulated_cuda.h. The GPU tests run it for real."""

import shutil
from functools import cache

import pytest
import torch

from raysharded.kernels.moe import Activation, Tiles
from raysharded.kernels.quantized import QuantizedWeight
from raysharded.kernels.reference import moe as reference
from tests.kernels.cases import encoding_for, low_rank_case, random_weight
from tests.support import DEVICE, relative_error

pytest.importorskip("triton")
from raysharded.kernels.cuda import gemv, gemv_experts, gemv_low_rank
from tests.kernels import emulation

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
CPU, BF16, F16 = torch.device("cpu"), torch.bfloat16, torch.float16
TOLERANCE = {F16: 1e-3, BF16: 5e-3}


@pytest.fixture(autouse=True)
def emulate(monkeypatch, tmp_path):
    torch.manual_seed(0)

    @cache
    def kernel_for(variant, device):
        source = variant.source((emulation.FOLDER / "emulated_cuda.h",))
        return emulation.kernel(source, variant.name, tmp_path)

    monkeypatch.setattr(gemv, "kernel_for", kernel_for)


def check(weight, dtype, tiling, rows):
    x = torch.randn(rows, weight.inputs).to(dtype)
    out = torch.zeros(rows, weight.outputs + 8, dtype=dtype)
    assert gemv.multiply(x, weight, tiling, out[:, 8:])
    assert relative_error(out[:, 8:], x.float() @ weight.dequantize().T) < TOLERANCE[dtype]
    assert not out[:, :8].any()


@pytest.mark.parametrize(
    ("method", "dtype"),
    [(x, BF16) for x in ("Q4_1", "Q8_0", "Q3_K", "Q6_K", "MXFP4", "IQ4_XS", "IQ2_S", "fp8")]
    + [(x, F16) for x in ("Q2_K", "IQ3_S", "nvfp4", "early")],
)
def test_every_kind_of_code_and_scale(method, dtype):
    weight = random_weight(method, 128, 32, 512, CPU)
    for rows in (2, 5):
        check(weight, dtype, gemv.Tiling(octets=1, tiles=1, warps=2, resident=1), rows)


@pytest.mark.parametrize(("method", "group"), [("4bit", 128), ("3bit", 16), ("IQ4_NL", 32)])
def test_two_octets_and_a_short_last_step(method, group):
    weight = random_weight(method, group, 32, 288, CPU)
    check(weight, BF16, gemv.Tiling(octets=2, tiles=2, warps=4, resident=1), 19)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="its Triton kernel needs the interpreter")
def test_each_row_gets_its_adapter_as_it_is_stored():
    update, slots, x, added = low_rank_case(4, (20, 12), 256, F16, CPU)
    weight, tiling = random_weight("int4", 128, 32, 256, CPU), gemv.Tiling(1, 1, 2, 1)
    out = gemv_low_rank.multiply(x, weight, tiling, update, slots)
    assert relative_error(out, x.double() @ weight.dequantize().double().T + added) < TOLERANCE[F16]


@pytest.mark.parametrize("method", ["Q5_K", "IQ2_XS"])
def test_gated_experts_with_a_shared_one(method):
    both = QuantizedWeight.empty(encoding_for(method, 0, 256), (3, 32, 256), CPU).random(1 / 16)
    x, silu = torch.randn(3, 256).to(BF16), Activation("silu")
    ids = torch.tensor([[0, 1], [1, 2], [1, 0]], dtype=torch.int32)
    slots = torch.tensor([[0, 2], [1, 3], [0, 0], [2, 1]], dtype=torch.int32)
    pairs = torch.zeros(4, 8, dtype=torch.int32)
    pairs[:, :3] = torch.tensor([[0, 5, 0], [1, 2, 4], [0, 0, 0], [3, 0, 0]])

    out = gemv_experts.multiply(x, both, Tiles(ids, slots, pairs, 3), None, silu, both[2], 2, 8)

    experts, tokens = [*ids.flatten().tolist(), 2, 2, 2], [0, 0, 1, 1, 2, 2, 0, 1, 2]
    rows = [both[e].dequantize() @ x[t].float() for e, t in zip(experts, tokens, strict=True)]
    assert relative_error(out, reference.activate(torch.stack(rows), silu)) < 2 * TOLERANCE[BF16]
