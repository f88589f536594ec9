"""Rotary angles, computed for each step's tokens so that no table grows with the context."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class RotarySpec:
    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    threshold: int = 0
    """Sequences longer than this use `long_frequencies` or `dynamic_factor`, where set."""
    long_frequencies: tuple[float, ...] | None = None
    dynamic_factor: float | None = None
    still_pairs: int = 0
    """That follow the rotating ones in each half of a head; see `PartialRotary`."""
    axes: tuple[int, ...] = ()
    """Under M-RoPE, per rotating pair: whether it follows the time (0), row (1) or column (2)."""

    def variant(self, prompt_length: int) -> int:
        """Prompts of one variant rotate their tokens alike, so they can share a prefix's keys."""
        if prompt_length <= self.threshold:
            return 0
        return 1 if self.long_frequencies else prompt_length if self.dynamic_factor else 0


class Rotary:
    def __init__(self, spec: RotarySpec, device: torch.device) -> None:
        self._spec = spec
        self._short = torch.tensor(spec.frequencies, device=device)
        self._long = torch.tensor(spec.long_frequencies or spec.frequencies, device=device)
        self._axes = torch.tensor(spec.axes, dtype=torch.int64, device=device)
        pairs = len(spec.frequencies)
        self._stretch_powers = torch.arange(pairs, device=device) / -max(pairs - 1, 1)

    def frequencies(self, lengths: Tensor) -> Tensor:
        """For all tokens alike, or with a row for each.

        `lengths` is how long each token's sequence was when the token first entered the model.
        Two scalings depend on it, and it stays the same under chunking and replay.
        """
        spec = self._spec
        if spec.long_frequencies is not None:
            return torch.where(lengths[:, None] > spec.threshold, self._long, self._short)
        if spec.dynamic_factor is not None:
            excess = (lengths[:, None] / spec.threshold - 1).clamp_(min=0)
            return self._short * (1 + spec.dynamic_factor * excess) ** self._stretch_powers
        return self._short

    def __call__(self, positions: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Float32 cosines and sines, [tokens, head size / 2]. `positions` may have three axes."""
        by_pair = positions[:, None] if positions.dim() == 1 else positions[:, self._axes]
        angles, amplitude = by_pair * self.frequencies(lengths), self._spec.amplitude
        cos, sin = angles.cos(), angles.sin()
        if amplitude != 1:
            cos, sin = cos * amplitude, sin * amplitude
        if still := (0, self._spec.still_pairs) if self._spec.still_pairs else None:
            return pad(cos, still, value=1), pad(sin, still)
        return cos, sin
