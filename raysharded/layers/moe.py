"""A mixture of experts. Rows are sorted by expert, so that each routed expert is read once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import cast

import torch
from torch import Tensor, nn

from raysharded.kernels.interface import Routing, RoutingKernels
from raysharded.layers.context import ForwardContext
from raysharded.layers.linear import Linear, concatenate, linears_of
from raysharded.layers.weights import LinearSpec, WeightedModule, WeightLoader, WeightSpec

MAX_EXPERTS = 2**12


class Dispatch:
    """The step's (token, expert) pairs, sorted by expert."""

    def __init__(self, topk_ids: Tensor, bounds: Tensor) -> None:
        """`bounds` counts from 0 to the number of experts."""
        self.experts, self._order = topk_ids.flatten().sort(stable=True)
        starts = torch.searchsorted(self.experts, bounds, out_int32=True)
        self.routing = Routing(self.experts, starts, most=len(topk_ids))
        self.tokens = self._order // topk_ids.shape[1]

    @cached_property
    def counts(self) -> list[int]:
        """Rows per expert. Asking waits for the device."""
        return self.routing.starts.diff().tolist()

    def combine(self, rows: Tensor, topk_weights: Tensor) -> Tensor:
        # Put back in place and summed, since atomic adds would round differently from run to run.
        by_token = torch.empty_like(rows).index_copy_(0, self._order, rows)
        return by_token.view(*topk_weights.shape, -1).mul_(topk_weights[:, :, None]).sum(1)


class ExpertLinear(WeightedModule):
    """The same linear of every expert."""

    def __init__(self, spec: LinearSpec) -> None:
        super().__init__()
        if not 1 <= spec.top_k <= spec.num_experts <= MAX_EXPERTS:
            raise ValueError(
                f"choosing {spec.top_k} of {spec.num_experts} experts is not supported"
            )
        self.spec = replace(spec, lora="serve")
        self.members = nn.ModuleList()
        self.adapted = False
        """Whether an adapter changes an expert. Steps with adapters then take them one by one."""

    def weights(self) -> list[WeightSpec]:
        return [self.spec]

    def load(self, loader: WeightLoader) -> None:
        self._stacks = loader.stacks(self.spec)
        for index, spec in enumerate(self.spec.members()):
            self.members.append(member := Linear(spec))
            member.load(loader, [stack[index] for stack in self._stacks or ()])

    def note_adapters(self) -> None:
        self.adapted = any(member.lora for member in linears_of(self.members))

    def forward(self, rows: Tensor, dispatch: Dispatch, ctx: ForwardContext) -> Tensor:
        if self._stacks and ctx.can_group_experts(self.adapted):
            multiply = cast(RoutingKernels, ctx.kernels).routed_linear
            return concatenate([multiply(rows, x, dispatch.routing) for x in self._stacks], dim=1)
        counts, outputs = dispatch.counts, []
        for member, own, tokens in zip(
            self.members, rows.split(counts), dispatch.tokens.split(counts), strict=True
        ):
            if len(own):
                outputs.append(member(own, ctx.select(tokens) if self.adapted else ctx))
        return concatenate(outputs, dim=0)


RowwiseFunction = Callable[[Tensor, Dispatch], Tensor]


class Experts(WeightedModule):
    """Routed experts: two linears each, with an activation between them."""

    def __init__(self, up_proj: LinearSpec, down_proj: LinearSpec) -> None:
        super().__init__()
        self.up_proj, self.down_proj = ExpertLinear(up_proj), ExpertLinear(down_proj)

    def weights(self) -> list[WeightSpec]:
        return []

    def load(self, loader: WeightLoader) -> None:
        self._bounds = torch.arange(self.up_proj.spec.num_experts + 1, device=loader.device)

    def forward(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        ctx: ForwardContext,
        activation: RowwiseFunction,
        finish: RowwiseFunction | None = None,
    ) -> Tensor:
        dispatch = Dispatch(topk_ids, self._bounds)
        rows = self.up_proj(x.index_select(0, dispatch.tokens), dispatch, ctx)
        rows = activation(rows, dispatch)
        rows = self.down_proj(rows, dispatch, ctx)
        return dispatch.combine(finish(rows, dispatch) if finish else rows, topk_weights)


class FusedMoE(nn.Module):
    """SwiGLU experts under a softmax router."""

    def __init__(
        self,
        prefix: str,
        hidden_size: int,
        width: int,
        *,
        num_experts: int,
        top_k: int,
        renormalize: bool,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        stacked_prefix: str | None = None,
    ) -> None:
        """`stacked_prefix` is the block's name in transformers, if checkpoints have another."""
        super().__init__()
        self._top_k, self._renormalize = top_k, renormalize
        router = LinearSpec((f"{prefix}.gate",), (num_experts,), hidden_size)
        self.gate = Linear(replace(router, quantizable=False, lora="serve"))

        def stack(own: tuple[str, ...], outputs: int, inputs: int, stacked: str) -> LinearSpec:
            return LinearSpec(
                names=tuple(f"{prefix}.experts.{{}}.{name}" for name in own),
                parts=(outputs,) * len(own),
                inputs=inputs,
                num_experts=num_experts,
                top_k=top_k,
                stacked_name=f"{stacked_prefix or prefix}.experts.{stacked}",
            )

        self.experts = Experts(
            stack(names[:2], width, hidden_size, "gate_up_proj"),
            stack(names[2:], hidden_size, width, "down_proj"),
        )

    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        topk_weights, topk_ids = self.gate(x, ctx).softmax(-1, torch.float32).topk(self._top_k)
        if self._renormalize:
            topk_weights = topk_weights / topk_weights.sum(-1, keepdim=True)
        return self.experts(x, topk_ids, topk_weights, ctx, lambda rows, _: ctx.gated_silu(rows))
