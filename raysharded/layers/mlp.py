"""Feed-forward blocks. Each is the last part of its layer."""

from __future__ import annotations

from torch import Tensor, nn

from raysharded.layers.context import ForwardContext
from raysharded.layers.linear import Linear, linear
from raysharded.layers.weights import (
    LinearSpec,
    TensorSpec,
    WeightedModule,
    WeightLoader,
    WeightSpec,
)


class GatedMLP(nn.Module):
    """SwiGLU."""

    def __init__(self, prefix: str, hidden_size: int, width: int, bias: bool = False) -> None:
        super().__init__()
        names = (f"{prefix}.gate_proj", f"{prefix}.up_proj")
        self.gate_up_proj = Linear(LinearSpec(names, (width, width), hidden_size, bias))
        self.down_proj = linear(f"{prefix}.down_proj", hidden_size, width, bias)

    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        return ctx.feed_forward(self._block, x)

    def _block(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        return self.down_proj(self.activate(self.gate_up_proj(x, ctx), ctx), ctx, ends_layer=True)

    def activate(self, gate_up: Tensor, ctx: ForwardContext) -> Tensor:
        return ctx.gated_silu(gate_up)


class GeluMLP(WeightedModule):
    def __init__(self, prefix: str, up_proj: Linear, down_proj: Linear) -> None:
        super().__init__()
        self.up_proj, self.down_proj = up_proj, down_proj
        # AWQ adds this tensor to a GELU, whose output is divided by it.
        self._spec = TensorSpec(f"{prefix}.act.scales", (up_proj.spec.outputs,), optional=True)

    def weights(self) -> list[WeightSpec]:
        return [self._spec]

    def load(self, loader: WeightLoader) -> None:
        self._scales = loader.tensor(self._spec) if loader.has(self._spec.name) else None

    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        return ctx.feed_forward(self._block, x)

    def _block(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        x = nn.functional.gelu(self.up_proj(x, ctx))
        x = x if self._scales is None else x.div_(self._scales)
        return self.down_proj(x, ctx, ends_layer=True)
