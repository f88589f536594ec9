"""GRPO's arithmetic, as TRL has it by default: its `dapo` loss, with one update for each batch."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_LEAST_SPREAD = 1e-4


def advantages(rewards: np.ndarray) -> np.ndarray:
    """Of one prompt's completions, in standard deviations. NaN is left out, and gets 0."""
    scored = rewards[~np.isnan(rewards)]
    if len(scored) < 2 or scored.min() == scored.max():
        return np.zeros_like(rewards)
    return np.nan_to_num((rewards - scored.mean()) / (scored.std(ddof=1) + _LEAST_SPREAD))


class PolicyLoss(NamedTuple):
    """The sum over a micro-batch's targets. Equal completions of a prompt run only once."""

    advantages: np.ndarray
    """Per target: the sum over the completions that it stands for."""
    copies: np.ndarray
    """Per target: how many those are."""
    reference: np.ndarray
    """Per target: its log-probability as the run began."""
    beta: float

    def __call__(self, logprobs: Tensor) -> Tensor:
        # The completions come from this very policy, so the ratio is 1 and is never clipped.
        ratios = (logprobs - logprobs.detach()).exp()
        losses = -torch.tensor(self.advantages)
        if self.beta:
            losses = losses + self.beta * self.divergences(logprobs)
        return (ratios * losses).sum()

    def divergences(self, logprobs: Tensor) -> Tensor:
        """Per target and with its copies: the k3 estimate of KL(policy || reference)."""
        difference = torch.tensor(self.reference, dtype=torch.float64) - logprobs
        return torch.tensor(self.copies) * (difference.expm1() - difference)
