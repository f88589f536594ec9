"""What the plan made room for. Stages allocate it, and the scheduler keeps every step within it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

CHEAP_ROWS = 16
"""A step of up to this many tokens costs little more than one of a single token."""
DRAFTED_SEQUENCES = 32
"""The most sequences of one step for which an MTP layer or a draft model proposes tokens."""
MOST_REREAD_TOKENS = 2**16
"""In a decode graph, each of a sequence's tokens reads its context anew. Up to this many keys in
all, that costs little."""


class Pools(NamedTuple):
    """The size of each cache group's pool, or 0 if the model has no such group."""

    full: int = 0
    """Blocks, for layers that attend to the whole context."""
    window: int = 0
    """Blocks, for layers with a sliding window."""
    states: int = 0
    """Recurrent states, of running requests and of snapshots."""

    @property
    def blocks(self) -> int:
        return self.full + self.window


@dataclass(frozen=True)
class Limits:
    context: int
    pools: Pools
    """All 0 for a model that only trains."""
    step_tokens: int
    step_sequences: int
    window: int | None = None
    """How many keys the window pool keeps for a request."""
    shares_prefixes: bool = True
    """Whether a request can resume from what another has computed."""
    lookbehind: int = 0
    """How many tokens before its own each sequence of a step must come with."""
    max_drafts: int = 0
    """The most draft tokens of one request in one step."""
    whole_images: bool = False
    """Whether all of an image's tokens must be in one step, since they attend both ways."""
    stages: int = 1
    checked_tokens: int = CHEAP_ROWS
    """Draft tokens fill a step up to this many."""
    graph_tokens: int = 0
    """Steps with prompts replay a CUDA graph if they have at most this many tokens."""
    streamed_tokens: int = 0
    """With offloaded experts, a step with a prompt waits for most of them, and takes about as long
    as one of this many tokens however short it is."""

    @property
    def max_running(self) -> int:
        """The most requests that run at once."""
        most = self.step_sequences * self.stages
        return min(most, self.pools.states or most)

    @property
    def rows(self) -> int:
        """Of a stage's tables. Snapshots of recurrent state take rows too."""
        return self.pools.states or self.max_running
