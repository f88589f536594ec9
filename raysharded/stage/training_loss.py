"""The last stage's end of a pass: the targets' log-probabilities, and the loss's gradient."""

from __future__ import annotations

from collections.abc import Generator

import numpy as np
import torch
from torch import Tensor

from raysharded.layers.training_context import TrainingContext
from raysharded.models.interface import StageModel
from raysharded.stage.layer_pass import recording
from raysharded.stage.train_commands import NO_TARGET, Forward
from raysharded.stage.transfer import to_device

_LOGITS_AT_ONCE = {"cuda": 2**26, "cpu": 2**23}

_HeadPass = Generator[None, None, tuple[Tensor, Tensor | None]]
"""Yields where it may be broken off. Gives the log-probabilities, and the gradient."""


def loss_rows(vocab_size: int, device_kind: str) -> int:
    """How many tokens' logits exist at once."""
    return max(_LOGITS_AT_ONCE[device_kind] // vocab_size // 32, 1) * 32


class Loss:
    """Logits are made a few rows at a time, and only for rows with a target."""

    def __init__(
        self, model: StageModel, ctx: TrainingContext, hidden: Tensor, command: Forward
    ) -> None:
        self._model, self._ctx, self._hidden, self._command = model, ctx, hidden, command
        counted = np.flatnonzero(command.batch.targets != NO_TARGET)
        pairs = np.stack((counted, command.batch.targets[counted]))
        self._rows, self._targets = to_device(pairs, hidden.device)

    def run(self) -> _HeadPass:
        """Cross-entropy knows its tokens' weights beforehand. Other losses take a pass for them."""
        weight, loss, device = self._command.weight, self._command.loss, self._hidden.device
        if weight is None:
            return (yield from self._pass(None))
        if loss is None:
            return (yield from self._pass(torch.full(self._rows.shape, weight, device=device)))
        logprobs, _ = yield from self._pass(None)
        with recording():
            leaf = logprobs.to("cpu", torch.float64).requires_grad_()
            [slopes] = torch.autograd.grad(loss(leaf), leaf)
        return (yield from self._pass((-weight * slopes).to(device, torch.float32)))

    def _pass(self, weights: Tensor | None) -> _HeadPass:
        """With `weights`, the gradient is that of the weighted sum of the cross-entropies."""
        hidden = self._hidden
        logprobs = hidden.new_empty(len(self._rows), dtype=torch.float32)
        gradient = None if weights is None else torch.zeros_like(hidden)
        at_once = loss_rows(self._model.info.vocab_size, hidden.device.type)
        for own in (slice(at, at + at_once) for at in range(0, len(logprobs), at_once)):
            logprobs[own], share = self._chunk(own, weights)
            if gradient is not None and share is not None:
                gradient.index_copy_(0, self._rows[own], share)
            yield
        return logprobs, gradient

    def _chunk(self, own: slice, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
        rows, targets = self._rows[own], self._targets[own, None]
        with recording():
            hidden = self._hidden[rows].requires_grad_()
            logits = self._model.logits(hidden, self._ctx.select(rows))
            if (temperature := self._command.batch.temperature) != 1:
                logits = logits / temperature
            logprobs = logits.detach().log_softmax(1, torch.float32)
            chosen = logprobs.gather(1, targets)
            if weights is None:
                return chosen[:, 0], None
            errors = logprobs.exp_().scatter_(1, targets, chosen.expm1()).mul_(weights[own, None])
            return chosen[:, 0], torch.autograd.grad(logits, hidden, errors.to(logits.dtype))[0]
