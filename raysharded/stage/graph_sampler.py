"""Sampling as the last node of a CUDA graph, for requests that need only their own settings."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from raysharded.kernels.cuda import sampling as kernel
from raysharded.protocol import NOT_FINITE, ModelOutput, SamplingMetadata
from raysharded.stage import sampler

_GREEDY = (0, 0.0, 0, 1.0, 0.0)


class GraphSampler:
    def __init__(self, rows: int, device: torch.device) -> None:
        self._rows = [_GREEDY] * rows
        self._settings = _as_tensor(self._rows).to(device)
        self._tokens = torch.zeros(rows, dtype=torch.int32, device=device)

    def prepare(self, sampling: list[SamplingMetadata]) -> None:
        """Each takes the row of its `sequence`. Settings are copied only when they change."""
        rows = self._rows.copy()
        for d in sampling:
            own = (d.seed, min(d.temperature, 1e30), d.top_k, d.top_p, d.min_p)
            rows[d.sequence] = _GREEDY if d.temperature < sampler.GREEDY_BELOW else own
        if rows != self._rows:
            self._settings.copy_(_as_tensor(rows))
            self._rows = rows

    def launch(self, logits: Tensor, positions: Tensor) -> None:
        kernel.sample(logits, self._settings, positions, self._tokens, NOT_FINITE)

    def collect(self, logits: Tensor, sampling: list[SamplingMetadata]) -> ModelOutput:
        """Requests that ask for more are sampled again by the ordinary sampler."""
        by_row = self._tokens.tolist()
        result = ModelOutput([by_row[metadata.sequence] for metadata in sampling], {})
        if again := [index for index, metadata in enumerate(sampling) if _asks_for_more(metadata)]:
            own = [sampling[index] for index in again]
            whole = len(own) == len(logits)
            tokens, logprobs = sampler.sample(
                logits if whole else logits[[metadata.sequence for metadata in own]], own
            )
            result.logprobs = {again[row]: entry for row, entry in logprobs.items()}
            for index, token in zip(again, tokens, strict=True):
                result.tokens[index] = token
        return result


def _asks_for_more(metadata: SamplingMetadata) -> bool:
    return (
        sampler.is_reshaped(metadata)
        or metadata.logprobs is not None
        or metadata.forced is not None
    )


def _as_tensor(rows: list[tuple[int, float, int, float, float]]) -> Tensor:
    return torch.from_numpy(np.array(rows, kernel.SETTINGS).view(np.int64))
