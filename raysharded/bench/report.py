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
    kv_token_bytes: int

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


@dataclass(frozen=True)
class StageMemory:
    planned_bytes: int
    allocator_peak_bytes: int | None


@dataclass
class Report:
    device: str
    bandwidth_bytes_per_second: float
    workload: Workload
    rows: list[Row] = field(default_factory=list)
    stages: list[StageMemory] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
