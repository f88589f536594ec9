"""Where each token's example begins and ends, so that a kernel's tiles may span examples."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 128


@triton.jit(do_not_specialize=["tokens", "examples", "window"])
def _find_bounds(
    starts: tl.tensor,
    bounds: tl.tensor,
    tokens: int,
    examples: int,
    window: int,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    low, remaining = tl.zeros((BLOCK,), tl.int32), examples
    while remaining > 1:  # Bisection finds the last example that starts at or before the token.
        half = remaining // 2
        low = tl.where(tl.load(starts + low + half) <= token, low + half, low)
        remaining -= half
    first, stop = tl.load(starts + low), tl.load(starts + low + 1)
    tl.store(bounds + 2 * token, tl.maximum(first, token - window + 1), token < tokens)
    tl.store(bounds + 2 * token + 1, tl.minimum(stop, token + window), token < tokens)


def token_bounds(starts: Tensor, tokens: int, window: int | None = None) -> Tensor:
    """int32 [tokens, 2]: the first token that each one sees, and one past the last that sees it.
    Neither decreases from token to token."""
    bounds = starts.new_empty(tokens, 2, dtype=torch.int32)
    _find_bounds[(triton.cdiv(tokens, _BLOCK),)](
        starts, bounds, tokens, len(starts) - 1, min(window or tokens, tokens), _BLOCK
    )
    return bounds


@triton.jit
def first_seen(bounds: tl.tensor, token: tl.tensor, tokens: int) -> tl.tensor:
    """Tokens past the end count as the last one."""
    return tl.load(bounds + 2 * tl.minimum(token, tokens - 1))


@triton.jit
def seen_until(bounds: tl.tensor, token: tl.tensor, tokens: int) -> tl.tensor:
    return tl.load(bounds + 2 * tl.minimum(token, tokens - 1) + 1)
