"""A mixture of experts.

With grouped kernels, a block is five launches that never wait for the host: the router's logits,
routing, gate and up with the activation, down, and the sum. Adapters add one to each of the two
linears. Otherwise the routed experts run one by one as ordinary linears, which is the definition.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor, nn

from raysharded.kernels.interface import LowRank
from raysharded.kernels.moe import Activation, MoeKernels, Tiles
from raysharded.kernels.reference import moe as reference
from raysharded.kernels.reference.low_rank import add_low_rank
from raysharded.layers.context import ForwardContext, PagedContext
from raysharded.layers.expert_cache import CachedLayer
from raysharded.layers.linear import Linear, concatenate
from raysharded.layers.mlp import GatedMLP
from raysharded.layers.router import Router
from raysharded.layers.weights import (
    LinearSpec,
    TensorSpec,
    Weight,
    WeightedModule,
    WeightLoader,
    WeightSpec,
)

MAX_EXPERTS = 2**12
LOOPED_TOKENS = 2048
"""Experts need more memory one by one or with adapters, and then take a long step in slices."""

RowwiseFunction = Callable[[Tensor, Tensor], Tensor]
"""Takes rows, and each row's expert."""


class ExpertReads(NamedTuple):
    """Since loading, summed over the layers."""

    passes: int
    experts: int
    """The distinct ones of each pass."""


class _Expert(Linear):
    """With a cache, it looks for its matrices at each use, since a backward pass comes later."""

    cached: CachedLayer | None = None

    @property
    def matrices(self) -> list[Weight]:
        return self.cached.if_held(self.spec.index, self._loaded) if self.cached else self._loaded

    @matrices.setter
    def matrices(self, loaded: list[Weight]) -> None:
        self._loaded = loaded


class ExpertLinear(WeightedModule):
    """The same linear of every expert."""

    def __init__(self, spec: LinearSpec, bias: bool = False) -> None:
        """The biases are one tensor, named after the stack."""
        super().__init__()
        if not 1 <= spec.top_k <= spec.num_experts <= MAX_EXPERTS:
            raise ValueError(
                f"choosing {spec.top_k} of {spec.num_experts} experts is not supported"
            )
        self.spec = replace(spec, lora="serve")
        shape = (spec.num_experts, spec.outputs)
        self._bias_spec = TensorSpec(f"{spec.stacked_name}_bias", shape) if bias else None
        self.bias: Tensor | None = None
        self.members = nn.ModuleList()
        self.lora: LowRank | None = None

    def weights(self) -> list[WeightSpec]:
        return [self.spec, self._bias_spec] if self._bias_spec else [self.spec]

    def load(self, loader: WeightLoader) -> None:
        spec = self.spec
        self.stacks = self._loaded_stacks = loader.stacks(spec) or []
        if self._bias_spec:
            parts = enumerate(loader.tensor(self._bias_spec).split(spec.parts, 1))
            self.bias = torch.cat([part[:, spec.places(i).argsort()] for i, part in parts], 1)
        for index, own in enumerate(spec.members()):
            self.members.append(member := _Expert(own))
            member.load(loader, [stack[index] for stack in self.stacks])
            member.bias = None if self.bias is None else self.bias[index]

    def use_cache(self, cached: CachedLayer) -> None:
        self.stacks = [cached.in_slots(stack) for stack in self._loaded_stacks]
        for member in self.members:
            cast(_Expert, member).cached = cached

    def served_lora(self, ctx: ForwardContext) -> tuple[LowRank, Tensor] | None:
        """The updates and each token's slot, if served adapters may change it in this step."""
        if self.lora is None or not isinstance(ctx, PagedContext) or ctx.adapters is None:
            return None
        return self.lora, ctx.adapters

    def forward(
        self, rows: Tensor, tokens: Tensor, counts: list[int], ctx: ForwardContext
    ) -> Tensor:
        """One by one. `rows` are sorted by expert, and `tokens` says whose they are."""
        outputs, served = [], self.served_lora(ctx)
        shares = zip(self.members, rows.split(counts), tokens.split(counts), strict=True)
        for expert, (member, own, own_tokens) in enumerate(shares):
            if len(own):
                outputs.append(out := member(own, ctx))
                if served:
                    update, adapters = served
                    add_low_rank(out, own, update, adapters[own_tokens], expert)
        return concatenate(outputs, dim=0)


class Experts(WeightedModule):
    """Routed experts: two linears each, with an activation between them."""

    def __init__(self, up_proj: LinearSpec, down_proj: LinearSpec, bias: bool = False) -> None:
        super().__init__()
        self.up_proj, self.down_proj = ExpertLinear(up_proj, bias), ExpertLinear(down_proj, bias)
        self._looped = ExpertReads(0, 0)
        self.cached: CachedLayer | None = None

    def weights(self) -> list[WeightSpec]:
        return []

    def load(self, loader: WeightLoader) -> None:
        size = self.up_proj.spec.num_experts + 1
        self.grouped_reads = torch.zeros(size, dtype=torch.int64, device=loader.device)
        """See `MoeKernels`."""

    def use_cache(self, cached: CachedLayer) -> None:
        """For experts that were loaded into that layer's records, and again after a resize."""
        self.cached = cached
        self.up_proj.use_cache(cached)
        self.down_proj.use_cache(cached)

    def reads(self) -> ExpertReads:
        """It waits for the device."""
        *experts, passes = self.grouped_reads.tolist()
        return ExpertReads(self._looped.passes + passes, self._looped.experts + sum(experts))

    def grouped_kernels(self, ctx: ForwardContext) -> MoeKernels | None:
        """None if the experts must run one by one in this step."""
        can_group = self.up_proj.stacks and self.down_proj.stacks and isinstance(ctx, PagedContext)
        return ctx.kernels.moe if can_group else None

    def is_adapted(self, ctx: ForwardContext) -> bool:
        """Whether served adapters may change them in this step."""
        return bool(self.up_proj.served_lora(ctx) or self.down_proj.served_lora(ctx))

    def forward(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        ctx: ForwardContext,
        activation: Activation | RowwiseFunction,
        finish: RowwiseFunction | None = None,
    ) -> Tensor:
        """`finish` follows the second linear."""
        if not isinstance(ctx, PagedContext):
            return ctx.routed_experts(self, x, topk_ids, topk_weights, activation, finish)
        if kernels := self.grouped_kernels(ctx):
            tiles = kernels.sort(topk_ids, self.grouped_reads)
            rows = self.grouped(x, self.acquire(tiles, ctx), ctx, kernels, activation)
            rows = finish(rows, topk_ids.flatten()) if finish else rows
            return kernels.combine(rows, topk_weights)
        return self.one_by_one(x, topk_ids, topk_weights, ctx, activation, finish)

    def one_by_one(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        ctx: ForwardContext,
        activation: Activation | RowwiseFunction,
        finish: RowwiseFunction | None,
    ) -> Tensor:
        experts, pairs = topk_ids.flatten().sort(stable=True)
        counts = experts.bincount(minlength=len(self.up_proj.members)).tolist()
        used = [expert for expert, count in enumerate(counts) if count]
        self._looped = ExpertReads(self._looped.passes + 1, self._looped.experts + len(used))
        if self.cached:
            self.cached.cache.hold(self.cached.layer, used, ctx)
        tokens = pairs // topk_ids.shape[1]
        rows = self.up_proj(x.index_select(0, tokens), tokens, counts, ctx)
        if not isinstance(activation, Activation):
            rows = activation(rows, experts)
        elif activation.kind == "silu":
            rows = ctx.gated_silu(rows)
        else:
            rows = reference.activate(rows, activation)
        rows = self.down_proj(rows, tokens, counts, ctx)
        rows = finish(rows, experts) if finish else rows
        # Put back in place and summed, since atomic adds would round differently from run to run.
        return reference.combine(torch.empty_like(rows).index_copy_(0, pairs, rows), topk_weights)

    def acquire(self, tiles: Tiles, ctx: ForwardContext) -> Tiles:
        """Bring the tiles' experts to the device, unless they are resident."""
        return self.cached.cache.acquire(self.cached.layer, tiles, ctx) if self.cached else tiles

    def can_fold(
        self, x: Tensor, shared: Sequence[Weight], tiles: Tiles, kernels: MoeKernels
    ) -> bool:
        """Whether a shared expert's two matrices can run in the routed experts' launches."""
        stacks = (*self.up_proj.stacks, *self.down_proj.stacks)
        return len(shared) == len(stacks) == 2 and all(
            kernels.can_fold(x, stack, own, tiles)
            for stack, own in zip(stacks, shared, strict=True)
        )

    def grouped(
        self,
        x: Tensor,
        tiles: Tiles,
        ctx: ForwardContext,
        kernels: MoeKernels,
        activation: Activation | RowwiseFunction,
        shared: Sequence[Weight | None] = (None, None),
    ) -> Tensor:
        """Each pair's output, and then each token's of a `shared` expert."""
        up, [down] = self.up_proj, self.down_proj.stacks
        up_lora, down_lora = up.served_lora(ctx), self.down_proj.served_lora(ctx)
        if isinstance(activation, Activation) and len(up.stacks) == 1:
            if up_lora:
                rows = kernels.up(x, up.stacks[0], tiles, up.bias)
                rows = kernels.add_low_rank(rows, x, *up_lora, tiles, activation)
            else:
                rows = kernels.up(x, up.stacks[0], tiles, up.bias, activation, shared[0])
        else:  # Gate and up are stored differently, or the activation is a model's own.
            experts = tiles.topk_ids.flatten()
            rows = concatenate([kernels.up(x, stack, tiles) for stack in up.stacks], dim=1)
            rows = rows if up.bias is None else rows.add_(up.bias[experts])
            rows = kernels.add_low_rank(rows, x, *up_lora, tiles) if up_lora else rows
            if isinstance(activation, Activation):
                rows = reference.activate(rows, activation)
            else:
                rows = activation(rows, experts)
        out = kernels.down(rows, down, tiles, self.down_proj.bias, shared[1])
        return kernels.add_low_rank(out, rows, *down_lora, tiles) if down_lora else out


def expert_reads(model: nn.Module) -> ExpertReads:
    """Of a loaded model."""
    layers = [module.reads() for module in model.modules() if isinstance(module, Experts)]
    return ExpertReads(sum(x.passes for x in layers), sum(x.experts for x in layers))


class FusedMoE(nn.Module):
    """Gated experts under a router, and maybe a shared expert that every token takes."""

    def __init__(
        self,
        prefix: str,
        router: Router,
        width: int,
        *,
        activation: Literal["silu", "gelu_tanh"] | Activation = "silu",
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        stacked_prefix: str | None = None,
        shared_expert: GatedMLP | None = None,
        shared_expert_gate: str | None = None,
    ) -> None:
        """`stacked_prefix` is the block's name in transformers, if checkpoints have another.
        `shared_expert_gate` names a linear whose sigmoid weights the shared expert."""
        super().__init__()
        self.router, hidden_size = router, router.gate.spec.inputs
        self._activation = Activation(activation) if isinstance(activation, str) else activation

        def stack(own: tuple[str, ...], outputs: int, inputs: int, stacked: str) -> LinearSpec:
            return LinearSpec(
                names=tuple(f"{prefix}.experts.{{}}.{name}" for name in own),
                parts=(outputs,) * len(own),
                inputs=inputs,
                num_experts=router.rule.num_experts,
                top_k=router.rule.top_k,
                stacked_name=f"{stacked_prefix or prefix}.experts.{stacked}",
            )

        self.experts = self.make_experts(
            stack(names[:2], width, hidden_size, "gate_up_proj"),
            stack(names[2:], hidden_size, width, "down_proj"),
        )
        self.shared_expert, self.shared_expert_gate = shared_expert, None
        if shared_expert_gate:
            spec = LinearSpec((shared_expert_gate,), (1,), hidden_size, quantizable=False)
            self.shared_expert_gate = Linear(spec)

    def make_experts(self, gate_up_proj: LinearSpec, down_proj: LinearSpec) -> Experts:
        """A family that stores its experts in another way overrides this."""
        return Experts(gate_up_proj, down_proj)

    def forward(self, x: Tensor, ctx: ForwardContext, routed_by: Tensor | None = None) -> Tensor:
        """The router reads `routed_by`, if it is given."""
        routed_by = x if routed_by is None else routed_by
        if len(x) <= LOOPED_TOKENS or not isinstance(ctx, PagedContext):
            return self._at_once(x, routed_by, ctx)
        if self.experts.grouped_kernels(ctx) and not self.experts.is_adapted(ctx):
            return self._at_once(x, routed_by, ctx)
        slices = (slice(at, at + LOOPED_TOKENS) for at in range(0, len(x), LOOPED_TOKENS))
        return torch.cat([self._at_once(x[s], routed_by[s], ctx.select(s)) for s in slices])

    def _at_once(self, x: Tensor, routed_by: Tensor, ctx: ForwardContext) -> Tensor:
        experts, gate = self.experts, self.shared_expert_gate
        if not (kernels := experts.grouped_kernels(ctx)):
            return self._one_by_one(x, routed_by, ctx)
        tiles, topk_weights = self.router.tiles(routed_by, ctx, kernels, experts.grouped_reads)
        tiles = experts.acquire(tiles, ctx)
        weight = gate.plain_weight if gate and not ctx.lora_of(gate) else None
        matrices = self._plain_shared_matrices(ctx)
        if (weight is not None or not gate) and experts.can_fold(x, matrices, tiles, kernels):
            both = experts.grouped(x, tiles, ctx, kernels, self._activation, matrices)
            rows, shared = both.split([topk_weights.numel(), len(x)])
        else:
            rows = experts.grouped(x, tiles, ctx, kernels, self._activation)
            shared = self._shared_output(x, ctx, gate if weight is None else None)
        return kernels.combine(rows, topk_weights, shared, None if weight is None else (x, weight))

    def _one_by_one(self, x: Tensor, routed_by: Tensor, ctx: ForwardContext) -> Tensor:
        out = self.experts(x, *self.router(routed_by, ctx), ctx, self._activation)
        shared = self._shared_output(x, ctx, self.shared_expert_gate)
        return out if shared is None else out + shared

    def _plain_shared_matrices(self, ctx: ForwardContext) -> list[Weight]:
        """Empty unless the shared expert computes just what a routed one does."""
        if (shared := self.shared_expert) is None or self._activation.kind != "silu":
            return []
        if self.experts.is_adapted(ctx):
            return []
        linears = (shared.gate_up_proj, shared.down_proj)
        is_plain = all(ctx.lora_of(each) is None and each.bias is None for each in linears)
        return [matrix for each in linears for matrix in each.matrices] if is_plain else []

    def _shared_output(self, x: Tensor, ctx: ForwardContext, gate: Linear | None) -> Tensor | None:
        if (shared := self.shared_expert) is None:
            return None
        out = shared.down_proj(ctx.gated_silu(shared.gate_up_proj(x, ctx)), ctx)
        return out * gate(x, ctx).sigmoid() if gate else out
