"""A mixture of experts. Rows are sorted by expert, so that each routed expert is read once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor, nn

from raysharded.kernels.moe import Routing
from raysharded.layers.context import ForwardContext
from raysharded.layers.linear import Linear, concatenate, linears_of
from raysharded.layers.mlp import GatedMLP
from raysharded.layers.router import Router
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
        if self._stacks and ctx.kernels.moe and ctx.can_group_experts(self.adapted):
            multiply = ctx.kernels.moe.routed_linear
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
    """Gated experts under a router, and maybe a shared expert that every token takes."""

    def __init__(
        self,
        prefix: str,
        router: Router,
        width: int,
        *,
        activation: Literal["silu", "gelu_tanh"] = "silu",
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        stacked_prefix: str | None = None,
        shared_expert: GatedMLP | None = None,
        shared_expert_gate: str | None = None,
    ) -> None:
        """`stacked_prefix` is the block's name in transformers, if checkpoints have another.
        `shared_expert_gate` names a linear whose sigmoid weights the shared expert."""
        super().__init__()
        self.router, self._activation, hidden_size = router, activation, router.gate.spec.inputs

        def stack(own: tuple[str, ...], outputs: int, inputs: int, stacked: str) -> LinearSpec:
            return LinearSpec(
                names=tuple(f"{prefix}.experts.{{}}.{name}" for name in own),
                parts=(outputs,) * len(own),
                inputs=inputs,
                num_experts=router.rule.num_experts,
                top_k=router.rule.top_k,
                stacked_name=f"{stacked_prefix or prefix}.experts.{stacked}",
            )

        self.experts = Experts(
            stack(names[:2], width, hidden_size, "gate_up_proj"),
            stack(names[2:], hidden_size, width, "down_proj"),
        )
        self.shared_expert, self.shared_expert_gate = shared_expert, None
        if shared_expert_gate:
            spec = LinearSpec((shared_expert_gate,), (1,), hidden_size, quantizable=False)
            self.shared_expert_gate = Linear(spec)

    def forward(self, x: Tensor, ctx: ForwardContext, routed_by: Tensor | None = None) -> Tensor:
        """The router reads `routed_by`, if it is given."""

        def activation(rows: Tensor, _: Dispatch) -> Tensor:
            if self._activation == "silu":
                return ctx.gated_silu(rows)
            gate, up = rows.chunk(2, dim=1)
            return nn.functional.gelu(gate, approximate="tanh") * up

        topk_ids, topk_weights = self.router(x if routed_by is None else routed_by, ctx)
        out = self.experts(x, topk_ids, topk_weights, ctx, activation)
        if (shared := self.shared_expert) is None:
            return out
        own = shared.down_proj(ctx.gated_silu(shared.gate_up_proj(x, ctx)), ctx)
        if self.shared_expert_gate:
            own = own * self.shared_expert_gate(x, ctx).sigmoid()
        return out + own
