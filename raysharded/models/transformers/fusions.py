"""Run common parts of transformers' layers as one kernel each.

A part is recognised by what it computes on a test input, since every model has its own copy of it.
"""

from __future__ import annotations

import inspect
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from raysharded.kernels.interface import Norm
from raysharded.kernels.reference import TorchKernels
from raysharded.layers.context import PagedContext
from raysharded.models.transformers.layer_runner import LayerRunner

_ROTATION = "apply_rotary_pos_emb"


def fuse_rms_norm(runner: LayerRunner, module: Any) -> None:
    """If the module computes an RMS norm, run it as one kernel instead of about eight."""
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if (
        not isinstance(eps, float)
        or [*module.state_dict()] != ["weight"]
        or module.weight.dim() != 1
    ):
        return
    if (offset := _weight_offset(module, eps)) is None:
        return
    weight, original = module.weight.data, module.forward
    norm = Norm(weight.float() + offset if offset else weight, None, eps)

    def forward(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or x.dtype != weight.dtype or x.shape[-1] != len(weight):
            return original(x, *args, **kwargs)
        return runner.ctx.add_norm(x.reshape(-1, len(weight)).contiguous(), None, norm)[0].view(
            x.shape
        )

    module.forward = forward


def _weight_offset(module: Any, eps: float) -> int | None:
    """0, or 1 for Gemma's kind. The test's values are small enough for the epsilon to matter."""
    size, generator = len(module.weight), torch.Generator().manual_seed(0)
    weight, x = torch.randn(size, generator=generator), torch.randn(1, 2, size, generator=generator)
    x = (x + 1) * torch.tensor([[eps**0.5], [1]])
    try:
        actual = torch.func.functional_call(module, {"weight": weight}, (x,))
        matches = (
            actual.allclose(rms_norm(x, (size,), weight + n, eps), atol=1e-5) for n in (0, 1)
        )
        return next((offset for offset, same in enumerate(matches) if same), None)
    except (TypeError, RuntimeError, AttributeError, ValueError):  # It takes other inputs.
        return None


def fuse_rotation(runner: LayerRunner, module: nn.Module) -> None:
    """If the module rotates queries and keys as Llama does, run that as one kernel instead of ten.

    The rotation is a global function of the model's file, so the module gets a forward pass with
    globals of its own. Other users of transformers in this process see no change.
    """
    forward = inspect.unwrap(type(module).forward)
    if not isinstance(forward, FunctionType) or _ROTATION not in forward.__code__.co_names:
        return
    if not _rotates_like_llama(original := forward.__globals__.get(_ROTATION)):
        return
    names = forward.__globals__ | {_ROTATION: partial(_rotate, runner, original)}
    fused = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    fused.__kwdefaults__ = forward.__kwdefaults__
    module.forward = MethodType(fused, module)


def _rotate(runner: LayerRunner, original: Any, *args: Tensor, **kwargs: Any) -> Any:
    if len(args) != 4 or kwargs or not isinstance(runner.ctx, PagedContext):
        return original(*args, **kwargs)
    q, k, cos, sin = args
    shape = (1, len(runner.ctx.token_ids), q.shape[-1])
    usual = all(x.dim() == 4 and (len(x), *x.shape[2:]) == shape for x in (q, k))
    if not (usual and cos.shape == sin.shape == shape and q.dtype == k.dtype == cos.dtype):
        return original(*args)
    both = runner.ctx.kernels.rotate_heads(
        q[0].transpose(0, 1), k[0].transpose(0, 1), cos[0], sin[0]
    )
    return both.transpose(0, 1)[None].split([q.shape[1], k.shape[1]], dim=1)


@cache
def _rotates_like_llama(function: Any) -> bool:
    generator = torch.Generator().manual_seed(0)
    q, k, angles = (torch.randn(3, heads, 8, generator=generator) for heads in (4, 2, 2))
    cos, sin = angles.unbind(1)
    expected = TorchKernels().rotate_heads(q, k, cos, sin)
    try:
        actual = function(q.transpose(0, 1)[None], k.transpose(0, 1)[None], cos[None], sin[None])
        return torch.cat(actual, 1)[0].transpose(0, 1).allclose(expected, atol=1e-5)
    except (TypeError, RuntimeError, ValueError, IndexError):  # It takes other inputs.
        return False
