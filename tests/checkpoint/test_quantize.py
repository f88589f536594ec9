import os
import subprocess
import sys

import pytest
import torch

from raysharded.checkpoint import loader
from raysharded.checkpoint.quantize import CODEBOOKS
from tests import support


@pytest.mark.parametrize("method", ["nf4", "fp4"])
@pytest.mark.parametrize("shape", [(8, 128), (6, 96), (6, 77)])
def test_four_bit_floats_are_those_of_bitsandbytes(method, shape):
    functional = pytest.importorskip("bitsandbytes.functional")
    assert functional.get_4bit_type(method, "cpu").tolist() == pytest.approx(CODEBOOKS[method])
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(support.DEVICE)
    expected = support.through_bitsandbytes(method)(weight)
    torch.testing.assert_close(support.through_quantizing(method, 0)(weight), expected)


def test_int8_is_that_of_bitsandbytes():
    functional = pytest.importorskip("bitsandbytes.functional")
    weight = torch.randn(9, 70, generator=torch.Generator().manual_seed(0))
    codes, largest, _ = functional.int8_vectorwise_quant(weight)
    expected = codes * largest[:, None] / 127
    torch.testing.assert_close(support.through_quantizing("int8", 0)(weight).cpu(), expected)


@pytest.mark.parametrize("size", [32, 128])
def test_int4_is_within_half_a_step(size):
    weight = torch.randn(6, 200, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1], weight[2] = 0, weight[1].abs() + 5, weight[2] * 1e-9
    error = (support.through_quantizing("int4", size)(weight).cpu() - weight).abs()
    for values, errors in zip(weight.split(size, 1), error.split(size, 1), strict=True):
        step = (values.amax(1).clamp(min=0) - values.amin(1).clamp(max=0)) / 15
        assert (errors.amax(1) <= 0.56 * step).all()


def test_loading_in_chunks_changes_nothing(tiny, monkeypatch):
    pytest.importorskip("bitsandbytes")
    logits = []
    for chunk in (2**22, 1):
        monkeypatch.setattr(loader, "_CHUNK_WEIGHTS", chunk)
        with support.load_in_process(tiny, quantize="nf4") as model:
            logits.append(model.logits([5, 6, 7]))
    assert logits[0].equal(logits[1])


# bitsandbytes asks `kernels` for the hub's code only on a CPU with AVX-512 BF16. This claims one.
QUANTIZING = """
import sys, types, torch
from raysharded.checkpoint.quantize import Quantization

class ClaimBf16:
    def find_spec(self, name, *_):
        if name == "bitsandbytes.backends.cpu.ops":
            import bitsandbytes.functional
            bitsandbytes.functional.has_avx512bf16 = lambda: print("claimed") or True

sys.meta_path.insert(0, ClaimBf16())
kernels = sys.modules["kernels"] = types.ModuleType("kernels")
kernels.get_kernel = lambda name, **_: print("fetched", name)
Quantization("nf4", 0).unpacked(torch.ones(1, 64))
assert sys.modules["kernels"] is kernels
"""


def test_quantizing_fetches_no_code():
    pytest.importorskip("bitsandbytes")
    command, offline = [sys.executable, "-c", QUANTIZING], os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, capture_output=True, text=True, env=offline)
    assert (result.returncode, set(result.stdout.splitlines())) == (0, {"claimed"}), result.stderr
    assert "kernels" not in result.stderr
