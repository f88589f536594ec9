"""From compute capability 9.0 on, a kernel may start while the one before it still runs.

That hides the gaps between a decode step's many short kernels. One that is launched with
`launch_pdl=OVERLAP` must call `await_predecessor` before it touches anything but weights, the
step's metadata, or recurrent state, which no earlier kernel of the step's layers writes.
The Triton matmul is not, because it ran slower that way.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

OVERLAP = torch.cuda.is_available() and all(
    torch.cuda.get_device_capability(gpu) >= (9, 0) for gpu in range(torch.cuda.device_count())
)
_OVERLAP = tl.constexpr(OVERLAP)


@triton.jit
def await_predecessor() -> None:
    if _OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def await_predecessor_only() -> None:
    """Without letting the next kernel start early."""
    if _OVERLAP:
        gdc_wait()
