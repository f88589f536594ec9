"""Rotary angles, computed for each step's tokens so that no table grows with the context."""

from __future__ import annotations

import torch
from torch import Tensor

from raysharded.models.spec import RotarySpec


class Rotary:
    def __init__(self, spec: RotarySpec, device: torch.device) -> None:
        self._spec = spec
        self._short = torch.tensor(spec.frequencies, device=device)
        self._long = torch.tensor(spec.long_frequencies or spec.frequencies, device=device)
        pairs = len(spec.frequencies)
        self._stretch_powers = torch.arange(pairs, device=device) / -max(pairs - 1, 1)

    def __call__(self, positions: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Float32 cosines and sines, [tokens, head size / 2].

        `lengths` is how long each token's sequence was when the token first entered the model.
        Two scalings depend on it, and it stays the same under chunking and replay.
        """
        spec, frequencies = self._spec, self._short
        if spec.long_frequencies is not None:
            frequencies = torch.where(lengths[:, None] > spec.threshold, self._long, frequencies)
        elif spec.dynamic_factor is not None:
            excess = (lengths[:, None] / spec.threshold - 1).clamp_(min=0)
            frequencies = frequencies * (1 + spec.dynamic_factor * excess) ** self._stretch_powers
        angles = positions[:, None] * frequencies
        if spec.amplitude == 1:
            return angles.cos(), angles.sin()
        return angles.cos() * spec.amplitude, angles.sin() * spec.amplitude
