"""Multi-head latent attention (MLA). A token's keys and values for all heads are projections of
one latent, which is all that the cache holds besides one rotary key."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from raysharded.layers.attention import Attention
from raysharded.layers.caches import Paged
from raysharded.layers.context import Angles, ForwardContext
from raysharded.layers.linear import Linear, linear
from raysharded.layers.norm import RMSNorm
from raysharded.layers.row_orders import InterleavedRotary
from raysharded.layers.weights import LinearSpec

# Of the two inner norms. transformers does not take it from the config.
_EPS = 1e-6


class LatentShape(NamedTuple):
    num_heads: int
    q_rank: int | None
    """None where queries come straight from the hidden state."""
    kv_rank: int
    nope_dim: int
    """A query's and a key's channels before the rotating ones."""
    rope_dim: int
    value_dim: int


class LatentAttention(Attention):
    def __init__(
        self,
        prefix: str,
        hidden_size: int,
        shape: LatentShape,
        *,
        scale: float,
        bias: bool,
        interleaved: bool,
    ) -> None:
        """With `interleaved`, neighbouring channels rotate as a pair."""
        heads, q_rank, kv_rank, nope_dim, rope_dim, value_dim = shape
        if min(size for size in shape if size is not None) < 1:
            raise ValueError(f"the sizes of latent attention must be positive: {shape._asdict()}")
        super().__init__(Paged(heads, 1, kv_rank + rope_dim, latent_dim=kv_rank))
        self.shape, self.scale = shape, scale
        q_order, kv_order = (
            InterleavedRotary(still + rope_dim, rope_dim) if interleaved else None
            for still in (nope_dim, kv_rank)
        )
        names: tuple[str, ...] = (f"{prefix}.kv_a_proj_with_mqa",)
        parts: tuple[int, ...] = (kv_rank + rope_dim,)
        if q_rank:
            names, parts = (f"{prefix}.q_a_proj", *names), (q_rank, *parts)
        orders = (None, kv_order) if q_rank else (kv_order,)
        self.qkv_a_proj = Linear(LinearSpec(names, parts, hidden_size, bias, row_orders=orders))
        self.q_a_layernorm = RMSNorm(f"{prefix}.q_a_layernorm", q_rank, _EPS) if q_rank else None
        self.q_proj = Linear(
            LinearSpec(
                (f"{prefix}.q_b_proj" if q_rank else f"{prefix}.q_proj",),
                (heads * (nope_dim + rope_dim),),
                q_rank or hidden_size,
                row_orders=(q_order,),
            )
        )
        self.kv_a_layernorm = RMSNorm(f"{prefix}.kv_a_layernorm", kv_rank, _EPS)
        self.kv_b_proj = linear(f"{prefix}.kv_b_proj", heads * (nope_dim + value_dim), kv_rank)
        self.o_proj = linear(f"{prefix}.o_proj", hidden_size, heads * value_dim, bias)

    def forward(self, x: Tensor, angles: Angles, ctx: ForwardContext) -> Tensor:
        compressed = self.qkv_a_proj(x, ctx)
        if self.q_a_layernorm:
            x, compressed = compressed.split(self.qkv_a_proj.spec.parts, 1)
            x = self.q_a_layernorm(x, None, ctx)[0]
        queries = self.q_proj(x, ctx).view(len(x), self.shape.num_heads, -1)
        return self.o_proj(ctx.latent_attention(self, queries, compressed, angles).flatten(1), ctx)
