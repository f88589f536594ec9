"""A layer's MLP, or its mixture of experts."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from raysharded.kernels.interface import Kernels, Routing, RoutingKernels
from raysharded.kernels.quantized import QuantizedWeight
from raysharded.models.linear import Linear, side_by_side
from raysharded.models.spec import LayerSpec, MixtureSpec
from raysharded.models.weights import Weight, Weights


class Mlp(nn.Module):
    def __init__(
        self, up: Linear, down: Linear, kernels: Kernels, divisors: Tensor | None = None
    ) -> None:
        super().__init__()
        self.up, self.down, self._kernels, self.divisors = up, down, kernels, divisors

    @classmethod
    def of(cls, layer: LayerSpec, weights: Weights, kernels: Kernels) -> Mlp:
        [(up, down)], name = layer.mlps, layer.activation_scales
        divisors = weights.tensor(name, down.inputs) if weights.has(name) else None
        return cls(Linear(up, weights, kernels), Linear(down, weights, kernels), kernels, divisors)

    def forward(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        x = self.up(x, adapters)
        x = self._kernels.gated_silu(x) if len(self.up.spec.parts) == 2 else nn.functional.gelu(x)
        return self.down(x if self.divisors is None else x.div_(self.divisors), adapters)


class Mixture(nn.Module):
    """Rows are sorted by expert, so that only routed experts are read, and each of them once."""

    def __init__(
        self, layer: LayerSpec, spec: MixtureSpec, weights: Weights, kernels: Kernels
    ) -> None:
        super().__init__()
        assert layer.router is not None
        self._spec, self._kernels = spec, kernels
        self._indices = torch.arange(spec.experts + 1, device=weights.device)
        self.router = Linear(layer.router, weights, kernels)
        self._ups = weights.stacks([mlp.up for mlp in layer.mlps])
        self._downs = weights.stacks([mlp.down for mlp in layer.mlps])

        def views(stacks: list[QuantizedWeight] | None, expert: int) -> list[Weight]:
            return [stack[expert] for stack in stacks or ()]

        self.experts = nn.ModuleList(
            Mlp(
                Linear(mlp.up, weights, kernels, views(self._ups, expert)),
                Linear(mlp.down, weights, kernels, views(self._downs, expert)),
                kernels,
            )
            for expert, mlp in enumerate(layer.mlps)
        )
        self._routes = isinstance(kernels, RoutingKernels) and bool(self._ups and self._downs)
        self.adapted = False
        """Whether an adapter changes an expert. Steps with adapters then take them one by one."""

    def forward(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        shares, experts, pairs, starts = self.route(self.router(x, adapters))
        tokens = pairs // self._spec.chosen
        rows = x.index_select(0, tokens)
        if adapters is not None and self.adapted:
            rows = self._one_by_one(rows, starts, adapters[tokens])
        elif self._routes:
            rows = self._at_once(rows, Routing(experts, starts, most=len(x)))
        else:
            rows = self._one_by_one(rows, starts, None)
        # Put back in place and summed, since atomic adds would round differently from run to run.
        by_token = torch.empty_like(rows).index_copy_(0, pairs, rows).view(*shares.shape, -1)
        return by_token.mul_(shares[:, :, None]).sum(1)

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each token's shares; the choices sorted by expert, as experts and as flat indices into
        the shares; and where each expert's begin."""
        shares, chosen = logits.softmax(-1, torch.float32).topk(self._spec.chosen)
        if self._spec.normalized:
            shares = shares / shares.sum(-1, keepdim=True)
        experts, pairs = chosen.flatten().sort(stable=True)
        return shares, experts, pairs, torch.searchsorted(experts, self._indices, out_int32=True)

    def _at_once(self, rows: Tensor, routing: Routing) -> Tensor:
        assert self._ups and self._downs
        multiply = self._kernels.routed_linear  # type: ignore[attr-defined]
        rows = side_by_side([multiply(rows, stack, routing) for stack in self._ups])
        return multiply(self._kernels.gated_silu(rows), self._downs[0], routing)

    def _one_by_one(self, rows: Tensor, starts: Tensor, adapters: Tensor | None) -> Tensor:
        bounds = starts.tolist()
        for expert, start, stop in zip(self.experts, bounds, bounds[1:], strict=False):
            if start < stop:
                own = None if adapters is None else adapters[start:stop]
                rows[start:stop] = expert(rows[start:stop], own)
        return rows
