"""Give transformers' modules our forward passes. The modules stay, since models read their
attributes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from raysharded.kernels.moe import Activation
from raysharded.kernels.reference.moe import activate
from raysharded.layers.linear import Linear
from raysharded.layers.rotary import Rotary, RotarySpec
from raysharded.layers.weights import LinearSpec
from raysharded.models.transformers.layer_runner import LayerRunner


def is_linear(module: nn.Module) -> bool:
    """Subclasses may compute something else. GPT-2's Conv1D is a linear stored transposed."""
    return type(module) is nn.Linear or type(module).__name__ in ("Conv1D", "FalconLinear")


def is_experts(module: nn.Module) -> bool:
    """Whether it follows transformers' interface for experts."""
    return hasattr(module, "is_transposed") and hasattr(module, "_apply_gate")


def length_dependent_rotaries(model: nn.Module) -> list[Any]:
    kinds = ((module, str(getattr(module, "rope_type", ""))) for module in model.modules())
    return [module for module, kind in kinds if "dynamic" in kind or "longrope" in kind]


class SharedMatmul:
    """Modules that read the same input, such as q, k and v. The first call computes them all."""

    def __init__(self, linear: Linear, runner: LayerRunner, dtype: torch.dtype) -> None:
        self._linear, self._runner, self._dtype = linear, runner, dtype
        self._starts = [0, *accumulate(linear.spec.parts)]
        self._kept: tuple[Tensor, Tensor] | None = None

    def part(self, index: int, x: Tensor) -> Tensor:
        spec = self._linear.spec
        if index and self._kept and self._kept[0] is x:
            out = self._kept[1]
        else:
            rows, ctx = x.reshape(-1, spec.inputs).to(self._dtype).contiguous(), self._runner.ctx
            if spec.lora != "none" and len(rows) != len(ctx.token_ids):
                # Latent attention projects a request's whole cache. All rows have its adapter.
                assert ctx.sequences
                ctx = ctx.select(ctx.token_ids.new_zeros(len(rows)))
            out = self._linear(rows, ctx)
        self._kept = (x, out) if index < len(spec.parts) - 1 else None
        if len(spec.parts) > 1:
            out = out.narrow(1, self._starts[index], spec.parts[index]).contiguous()
        return out.view(*x.shape[:-1], spec.parts[index])


def replace_linear(runner: LayerRunner, linear: Linear, dtype: torch.dtype) -> None:
    matmul = SharedMatmul(linear, runner, dtype)
    for index, name in enumerate(linear.spec.names):
        runner.model.get_submodule(name).forward = partial(matmul.part, index)


def cast_around(linear: Any) -> None:
    """For one that stays in float32. Not every model converts its input."""
    forward = linear.forward
    linear.forward = lambda x: forward(x.to(linear.weight.dtype)).to(x.dtype)


def skip_linear(runner: LayerRunner, spec: LinearSpec, nan: Tensor) -> None:
    """For one that another stage holds, but that the forward pass calls on every stage."""
    for name, outputs in zip(spec.names, spec.parts, strict=True):
        runner.model.get_submodule(name).forward = lambda x, n=outputs: nan.repeat(*x.shape[:-1], n)


def replace_experts(runner: LayerRunner, module: Any, experts: Callable[..., Tensor]) -> None:
    """The module keeps its activation, its biases and its norm."""

    def activation(rows: Tensor, ids: Tensor) -> Tensor:
        if module.has_bias:
            bias = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias
            rows = rows + bias[ids].to(rows.dtype)
        return (
            (module._apply_gate if module.has_gate else module.act_fn)(rows)
            .to(rows.dtype)
            .contiguous()
        )

    def finish(rows: Tensor, ids: Tensor) -> Tensor:
        if module.has_bias:
            rows = rows + module.down_proj_bias[ids].to(rows.dtype)
        if module.has_post_expert_norm:
            rows = module._apply_post_expert_norm(rows, ids)
        return rows

    def forward(*args: Tensor, **kwargs: Tensor) -> Tensor:
        x, topk_ids, topk_weights = signature.bind(*args, **kwargs).arguments.values()
        rows = x.reshape(-1, x.shape[-1]).to(module.down_proj.dtype)
        topk_ids, topk_weights = (each.reshape(len(rows), -1) for each in (topk_ids, topk_weights))
        out = experts(rows, topk_ids.long(), topk_weights, runner.ctx, known or activation, finish)
        return out.view(x.shape).to(x.dtype)

    signature, known = inspect.signature(module.forward), _known_activation(module)
    module.forward = forward


def _known_activation(module: Any) -> Activation | None:
    """One that the matmul can apply. The test's values are large enough to meet any clamp."""
    if not (module.has_gate and module.is_concatenated) or module.has_bias:
        return None
    if any(True for child in module.children() for _ in child.state_dict()):
        return None
    outputs = module.gate_up_proj.shape[2 if module.is_transposed else 1]
    x = torch.randn(6, outputs, generator=torch.Generator().manual_seed(0))
    x *= torch.logspace(-1, 4, len(x))[:, None]
    try:
        actual = module._apply_gate(x.clone())
    except RuntimeError:  # It uses tensors that are on the stage's device.
        return None
    candidates = (Activation("silu"), Activation("gelu_tanh"))
    return next((c for c in candidates if actual.allclose(activate(x, c), atol=1e-5)), None)


def replace_rotary(runner: LayerRunner, module: Any, spec: RotarySpec) -> None:
    """transformers picks frequencies by the longest sequence in the batch. Ours are by token."""
    rotary, short = Rotary(spec, module.inv_freq.device), module.inv_freq
    static = inspect.unwrap(type(module).forward)

    def forward(x: Tensor, position_ids: Tensor) -> Any:
        lengths = runner.ctx.rotary_lengths
        is_long = lengths[:, None] > spec.threshold
        module.inv_freq = torch.where(is_long, rotary.frequencies(lengths), short)
        return static(module, x, position_ids)

    module.forward = forward
