"""How a layer declares what it keeps for each request between steps."""

from __future__ import annotations

from dataclasses import dataclass

from raysharded.kernels.interface import BLOCK_TOKENS, blocks_for


@dataclass(frozen=True)
class Paged:
    """Keys and values in blocks of the full pool or, with a `window`, of the window pool."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None = None
    """How many keys a token sees, its own included."""
    uneven_keys: bool = False
    """Whether a bias or a norm's weight sets the size of each channel of a key; see `PreRope`."""
    latent_dim: int = 0
    """In latent attention: how many channels of the one key are the latent, and so the value."""

    def token_bytes(self, itemsize: int, int8: bool) -> int:
        """An int8 vector comes with a float32 scale."""
        vector = self.latent_dim or self.head_dim
        stored = vector + 4 if int8 else vector * itemsize
        if self.latent_dim:
            return stored + (self.head_dim - self.latent_dim) * itemsize
        return 2 * self.num_kv_heads * stored


@dataclass(frozen=True)
class Recurrent:
    """State in a request's own row, which only moves forward. Sizes are upper bounds in bytes."""

    per_request: int
    per_token: int = 0
    kv_per_token: int = 0
    """Not bytes, but values in the activations' dtype."""

    @property
    def grows(self) -> bool:
        """If so, each request also reserves blocks of the full pool for it."""
        return bool(self.per_token or self.kv_per_token)


@dataclass(frozen=True)
class PooledKeys:
    """An indexer's key for each group of tokens, in blocks of the full pool."""

    head_dim: int
    group_size: int


CacheSpec = Paged | PooledKeys | Recurrent


def first_block(position: int, window: int | None) -> int:
    """The first block that the token at a position attends to."""
    return max(position + 1 - window, 0) // BLOCK_TOKENS if window else 0


def window_blocks(window: int, step_tokens: int) -> int:
    """The most blocks of the window pool that a request holds at a time."""
    return blocks_for(window + step_tokens) + 1
