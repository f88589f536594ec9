"""What the last stage makes of its hidden states: tokens, drafts, logits and scores."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from raysharded.kernels.reference.sampling import ROWS_AT_ONCE
from raysharded.layers.context import PagedContext
from raysharded.models.interface import StageModel
from raysharded.protocol import Logprob, Masks, ModelOutput
from raysharded.stage.input_batch import InputBatch
from raysharded.stage.proposers.interface import Proposer, ReadDrafts
from raysharded.stage.sampler import Sampled, Sampler, SamplingBatch, score
from raysharded.stage.transfer import to_device


class ModelHead:
    def __init__(self, model: StageModel, sampler: Sampler, proposer: Proposer | None) -> None:
        self._model, self.sampler, self.proposer = model, sampler, proposer

    def logits(self, batch: InputBatch, ctx: PagedContext, hidden: Tensor) -> Tensor | None:
        """Those that the sampler needs."""
        if not batch.step.sampled:
            return None
        tokens = batch.sampled_tokens()
        rows = tokens if isinstance(tokens, slice) else to_device(tokens, hidden.device)
        return self._model.logits(hidden[rows], ctx.select(rows))

    def sample(
        self,
        batch: InputBatch,
        ctx: PagedContext,
        hidden: Tensor,
        logits: Tensor | None,
        masks: Masks,
    ) -> tuple[Callable[[], ModelOutput], ReadDrafts | None]:
        """Call the results when the device has finished."""
        output = ModelOutput(num_checked_drafts=int(batch.num_drafts.sum()))
        sampled: Sampled | None = None
        if logits is not None:
            sampled = self.sampler.sample(logits, _sampling_batch(batch, masks))
        for sequence in batch.step.logits_for:
            pieces = self._all_logits(batch, sequence, ctx, hidden)
            output.logits.append(np.concatenate([each.float().cpu().numpy() for each in pieces]))
        for sequence, targets, alternatives in batch.step.scores:
            scores: list[Logprob] = []
            for piece in self._all_logits(batch, sequence, ctx, hidden):
                wanted = targets[len(scores) : len(scores) + len(piece)]
                scores += score(piece, wanted, [alternatives] * len(piece))
            output.scores.append(scores)

        def read() -> ModelOutput:
            if sampled:
                output.tokens, output.logprobs = sampled.read()
            return output

        return read, self.proposer.launch(batch, ctx, hidden, sampled) if self.proposer else None

    def _all_logits(
        self, batch: InputBatch, sequence: int, ctx: PagedContext, hidden: Tensor
    ) -> Iterator[Tensor]:
        stop = int(batch.ends[sequence])
        for first in range(stop - batch.lengths[sequence], stop, ROWS_AT_ONCE):
            rows = slice(first, min(first + ROWS_AT_ONCE, stop))
            yield self._model.logits(hidden[rows], ctx.select(rows))


def _sampling_batch(batch: InputBatch, masks: Masks) -> SamplingBatch:
    step, token_ids = batch.step, batch.token_ids
    counts, ends = batch.num_drafts.tolist(), batch.ends.tolist()
    positions = (batch.starts + batch.lengths - batch.num_drafts).tolist()
    result, first = SamplingBatch([], [], [], {}, {}), 0
    for sequence in step.sampled:
        request, count, end = batch.requests[sequence], counts[sequence], ends[sequence]
        result.rows.append(request.row)
        result.positions.append(position := positions[sequence])
        result.drafts.append(token_ids[end - count : end].tolist() if count else [])
        if forced := step.forced.get(sequence):
            for index in range(count + 1):
                if position + index in forced:
                    result.forced[first + index] = forced[position + index]
        if own := masks.get(sequence):
            allowed = [mask or request.mask for mask in own[: count + 1]]
            result.masks.update(enumerate(allowed, first))
            request.mask = allowed[0]
        first += count + 1
    return result
