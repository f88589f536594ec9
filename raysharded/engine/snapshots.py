"""Where in a prompt the recurrent state is worth saving. Positions count whole blocks.

A snapshot costs a row and one more step, so there are few: where the next turn of a conversation
will branch off, after the system prompt, and where two prompts are seen to part.

With `Limits.streamed_tokens`, one more step costs as much as that many tokens. A step then ends
early only for a prefix that two prompts share, and only if the snapshot saves as many. Any other
snapshot is taken at the start of the chunk that passes its position.
"""

from __future__ import annotations

from bisect import bisect_left

from raysharded.engine.sequence import Sequence
from raysharded.kernels.interface import BLOCK_TOKENS, blocks_for

_LEAST_GAIN = 2


def first_turn(sequence: Sequence) -> int:
    return sequence.first_turn_length // BLOCK_TOKENS


def plan(sequence: Sequence, hit: int, branch: int) -> None:
    """`branch` is where it parts from an earlier prompt."""
    # A template may rewrite how it opened the answer, such as `<think>`, so a block is left out.
    sequence.snapshots = {sequence.prompt_length // BLOCK_TOKENS - 1}
    sequence.num_shared_blocks = branch
    for position in (first_turn(sequence), branch):
        if position >= hit + _LEAST_GAIN:
            _cover(sequence, position)


def awaits(sequence: Sequence, hit: int, earlier: Sequence, streamed_tokens: int) -> bool:
    """Whether a running sequence is yet to compute a prefix that both have. It then saves it."""
    if earlier.num_computed_tokens >= earlier.prompt_length:
        return False
    blocks = range((min(earlier.prompt_length, len(sequence.tokens)) - 1) // BLOCK_TOKENS)
    shared = bisect_left(
        blocks,
        True,
        key=lambda i: earlier.block_hashes(i, i + 1) != sequence.block_hashes(i, i + 1),
    )
    least_gain = max(_LEAST_GAIN, blocks_for(streamed_tokens))
    if shared < hit + least_gain or shared * BLOCK_TOKENS < earlier.num_computed_tokens:
        return False
    earlier.num_shared_blocks = max(earlier.num_shared_blocks, shared)
    return _cover(earlier, shared) * BLOCK_TOKENS >= earlier.num_computed_tokens


def next_stop(sequence: Sequence, streamed_tokens: int) -> int | None:
    """In tokens. A step must end there, since only a step's last state is kept."""
    earliest = sequence.num_computed_tokens + max(streamed_tokens, 1)
    stops = (
        position * BLOCK_TOKENS
        for position in sequence.snapshots
        if not streamed_tokens or position <= sequence.num_shared_blocks
    )
    return min((stop for stop in stops if stop >= earliest), default=None)


def is_due(sequence: Sequence, start: int, stop: int, streamed_tokens: int) -> bool:
    """Whether to save the state from which a step is to compute these tokens."""
    if not start or start % BLOCK_TOKENS:
        return False
    served = range(start // BLOCK_TOKENS, blocks_for(stop if streamed_tokens else start + 1))
    return any(position in served for position in sequence.snapshots)


def _cover(sequence: Sequence, position: int) -> int:
    """The snapshot from which to resume for that position. One just before it will do."""
    near = sequence.snapshots.intersection(range(position + 1 - _LEAST_GAIN, position + 1))
    sequence.snapshots.add(chosen := max(near, default=position))
    return chosen
