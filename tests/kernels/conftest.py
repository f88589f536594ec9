from importlib.util import find_spec

import pytest
import torch

from raysharded.kernels import x86
from raysharded.kernels.interface import GpuTraits
from raysharded.kernels.reference import TorchKernels
from tests.support import DEVICE


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    if DEVICE.type == "cpu" and find_spec("triton"):
        from tests.kernels.interpreter import skip_needless_work

        skip_needless_work()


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
        if reason := x86.library.obstacle() or (
            DEVICE.type != "cpu" and "the inputs are on the GPU"
        ):
            pytest.skip(reason)
        return x86.Avx2Kernels(), dtype
    # Older interpreters do not work with current NumPy.
    pytest.importorskip("triton", minversion="3.6" if DEVICE.type == "cuda" else "3.8")
    from raysharded.kernels.cuda import TritonKernels

    gpu = GpuTraits(132 if DEVICE.type == "cuda" else 8, 99 * 1024)
    return TritonKernels(DEVICE, gpu, slab_bytes=2**27), dtype
