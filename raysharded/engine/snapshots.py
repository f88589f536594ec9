"""Where in a prompt the recurrent state is worth saving. Positions count whole blocks.

A snapshot costs a row and one more step, so there are few: where the next turn of a conversation
will branch off, after the system prompt, and where two prompts are seen to part.
"""

from __future__ import annotations

from bisect import bisect_left

from raysharded.engine.sequence import Sequence
from raysharded.kernels.interface import BLOCK_TOKENS

_LEAST_GAIN = 2


def first_turn(sequence: Sequence) -> int:
    return sequence.first_turn_length // BLOCK_TOKENS


def plan(sequence: Sequence, hit: int, branch: int) -> None:
    """`branch` is where it parts from an earlier prompt."""
    # A template may rewrite how it opened the answer, such as `<think>`, so a block is left out.
    sequence.snapshots = {sequence.prompt_length // BLOCK_TOKENS - 1}
    for position in (first_turn(sequence), branch):
        if position >= hit + _LEAST_GAIN:
            _cover(sequence, position)


def awaits(sequence: Sequence, hit: int, earlier: Sequence) -> bool:
    """Whether a running sequence is yet to compute a prefix that both have. It then saves it."""
    if earlier.num_computed_tokens >= earlier.prompt_length:
        return False
    blocks = range((min(earlier.prompt_length, len(sequence.tokens)) - 1) // BLOCK_TOKENS)
    shared = bisect_left(
        blocks,
        True,
        key=lambda i: earlier.block_hashes(i, i + 1) != sequence.block_hashes(i, i + 1),
    )
    if shared < hit + _LEAST_GAIN or shared * BLOCK_TOKENS < earlier.num_computed_tokens:
        return False
    return _cover(earlier, shared) * BLOCK_TOKENS >= earlier.num_computed_tokens


def next_stop(sequence: Sequence) -> int | None:
    """In tokens. A step must end there, since only a step's last state is kept."""
    stops = (position * BLOCK_TOKENS for position in sequence.snapshots)
    return min((stop for stop in stops if stop > sequence.num_computed_tokens), default=None)


def _cover(sequence: Sequence, position: int) -> int:
    """The snapshot from which to resume for that position. One just before it will do."""
    near = sequence.snapshots.intersection(range(position + 1 - _LEAST_GAIN, position + 1))
    sequence.snapshots.add(chosen := max(near, default=position))
    return chosen
