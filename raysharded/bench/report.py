"""What is measured, and the results."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    new_tokens: int
    batches: list[int]
    repeats: int

    def prompts(self, batch: int, vocabulary: int) -> list[list[int]]:
        shape = (batch, self.prompt_tokens)
        return np.random.default_rng(0).integers(vocabulary, size=shape).tolist()


class System(Protocol):
    name: str
    weight_bytes: int
    """That each decode step reads."""

    def cache_bytes(self, context: float) -> float:
        """That a decode step moves for one request."""

    def time_prefill(self, prompt: list[int]) -> float:
        """Seconds from the prompt to its first token."""

    def time_decode(self, prompts: list[list[int]], new_tokens: int) -> float:
        """Seconds for that many greedy tokens of each prompt, once all are prefilled."""


@dataclass(frozen=True)
class Row:
    system: str
    case: str
    batch: int
    tokens_per_second: float
    floor_share: float | None = None
    """The time that reading weights and KV once per step takes, over the time measured."""
    allocator_peak_bytes: int | None = None
    """In training on a GPU: the most that PyTorch held, over all stages."""
    distinct_experts: float | None = None
    """Of a mixture: how many of a layer's experts a decode step read, on average."""


@dataclass(frozen=True)
class LoadRow:
    case: str
    streams: int
    prompt_tokens: tuple[int, int]
    """The least and the most."""
    tokens_per_second: float
    """Generated ones, over the whole time, prefill included."""
    prompt_tokens_per_second: float
    first_token_seconds: float
    """The median."""
    gap_p99_seconds: float | None
    """Between two chunks of a stream."""


@dataclass(frozen=True)
class OffloadRow:
    """An average step of one stream."""

    routing: str
    hit_rate: float
    lru_hit_rate: float
    """Of an exact LRU cache of the same size."""
    fetched_bytes: float
    step_seconds: float
    link_seconds: float
    """What those bytes take at the link's measured bandwidth."""
    resident_seconds: float | None
    same_tokens: bool | None
    """As with resident experts. Both are None if the model does not fit that way."""


@dataclass
class Comparison:
    case: str
    unit: str
    value: float
    against: float
    ratio: float = field(init=False)

    def __post_init__(self) -> None:
        self.ratio = self.value / self.against


@dataclass(frozen=True)
class Stepwise:
    tokens: int
    median_seconds: float
    perplexity: float | None


@dataclass
class StageMemory:
    planned_bytes: int
    budget_bytes: int
    measured_bytes: int | None
    """The peak of the stage's whole process: on its GPU, or resident in a CPU's memory."""
    allocator_peak_bytes: int | None
    short_workspace_bytes: int | None = None
    """What tensors took for a while, with prompts of 2,048 tokens and then of the full context."""
    full_workspace_bytes: int | None = None
    planned_host_bytes: int = 0
    """Of weights that a GPU stage keeps in host memory."""
    measured_host_bytes: int | None = None
    """The peak resident size of a GPU stage's whole process."""


@dataclass
class Report:
    device: str
    context: int = 0
    bandwidth_bytes_per_second: float | None = None
    workload: Workload | None = None
    rows: list[Row] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    load: list[LoadRow] = field(default_factory=list)
    offloading: list[OffloadRow] = field(default_factory=list)
    link_bytes_per_second: float | None = None
    startup_seconds: float | None = None
    """From the start of `raysharded serve` until `/health` is 200."""
    stepwise: Stepwise | None = None
    stages: list[StageMemory] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
