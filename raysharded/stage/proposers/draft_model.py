"""Propose tokens with a small model."""

from __future__ import annotations

from dataclasses import replace
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from torch import Tensor

from raysharded.kernels.interface import BLOCK_TOKENS, Kernels
from raysharded.layers.context import PagedContext
from raysharded.models.interface import StageModel
from raysharded.protocol import SchedulerOutput, StageInput
from raysharded.stage.block_tables import BlockTables
from raysharded.stage.config import StageConfig
from raysharded.stage.input_batch import InputBatch
from raysharded.stage.inputs import upload
from raysharded.stage.proposers.draft_length import DraftLengths
from raysharded.stage.proposers.draft_loop import DraftLoop
from raysharded.stage.proposers.interface import ReadDrafts
from raysharded.stage.request_table import RunningRequest
from raysharded.stage.sampler import Sampled, Sampler
from raysharded.stage.transfer import Marker


class DraftModelProposer:
    """The model runs only for requests that are to get drafts. It first catches up on their
    tokens, at most a step's worth at a time."""

    def __init__(
        self,
        model: StageModel,
        config: StageConfig,
        kernels: Kernels,
        tables: BlockTables,
        sampler: Sampler,
    ) -> None:
        self._model, self._kernels, self._tables = model, kernels, tables
        self._step_tokens = config.limits.step_tokens
        self._lengths = DraftLengths(config)
        self._loop = DraftLoop(model, config, kernels, tables, sampler)
        self._cached: WeakKeyDictionary[RunningRequest, int] = WeakKeyDictionary()
        """How many of a request's tokens, and then of its drafts, are in the model's cache."""
        self._behind: WeakSet[RunningRequest] = WeakSet()
        """Those that were to get drafts, and have not caught up yet."""
        self._is_filled = np.zeros(config.limits.pools.full, bool)
        """By block: whether the model's cache has its tokens, so that a prefix hit holds for it."""

    def launch(
        self, batch: InputBatch, ctx: PagedContext, hidden: Tensor, sampled: Sampled | None
    ) -> ReadDrafts | None:
        self._is_filled[self._blocks(batch.rows[batch.owners], batch.positions)] = False
        counts = self._lengths.choose(batch)
        if batch.step.max_drafts:
            decodes = enumerate(batch.requests[: batch.step.num_decodes])
            counts = {i: 1 for i, request in decodes if request in self._behind} | counts
        marker = Marker(hidden.device) if counts else None
        counts = self._catch_up(batch, counts)
        for sequence, request in enumerate(batch.requests):
            if sequence not in counts and request in self._cached:  # Its drafts may be rejected.
                self._cached[request] = min(self._cached[request], int(batch.starts[sequence]) + 1)
        if not (counts and sampled and marker):
            return None
        drafts = self._loop.launch(batch, counts, sampled, marker, ctx.token_ids)
        capacities = self._tables.capacities[batch.rows].tolist()

        def read() -> dict[int, list[int]]:
            for sequence in counts:
                request = batch.requests[sequence]
                written = len(request.tokens) - 1 + max(counts.values())
                self._cached[request] = min(written, capacities[sequence])
            return drafts.read()

        return replace(drafts, read=read)

    def fill(self, batch: InputBatch) -> None:
        """Put these tokens into the model's cache."""
        ctx = upload(batch, self._tables, self._kernels, adapter_index=int)
        ctx.token_ids = ctx.token_ids.clamp(max=self._model.info.vocab_size - 1)
        ctx.adapters, ctx.window = None, ctx.full
        self._model(range(self._model.info.num_layers), None, ctx)

    def _catch_up(self, batch: InputBatch, counts: dict[int, int]) -> dict[int, int]:
        """Up to each sequence's last token in the step. Returns those that get so far."""
        ready, room, requests, spans, token_ids = {}, self._step_tokens, [], [], []
        for sequence, count in counts.items():
            request, start = batch.requests[sequence], int(batch.starts[sequence])
            end, length = batch.ends[sequence], int(batch.lengths[sequence])
            if (cached := self._cached.get(request)) is None:
                cached = self._cached_prefix(request.row, start)
            drafted = batch.token_ids[end - length : end - 1].tolist()
            missing = request.tokens[cached : min(start, cached + room + 1)]
            missing += drafted[max(cached - start, 0) :]
            if len(missing) <= room:
                ready[sequence] = count
                self._behind.discard(request)
            else:
                self._behind.add(request)
            if missing := missing[:room]:
                requests.append(request)
                spans.append((request.row, cached, len(missing), 0))
                token_ids += missing
                room -= len(missing)
            self._cached[request] = cached + len(missing)
            # The block before may have been completed by accepted drafts.
            first = max(min(cached, start) - BLOCK_TOKENS, 0) // BLOCK_TOKENS
            whole = np.arange(first, min(cached + len(missing), start) // BLOCK_TOKENS)
            self._is_filled[self._blocks(request.row, whole * BLOCK_TOKENS)] = True
        if spans:
            columns = np.array(spans, np.int32).T
            given = StageInput(np.array(token_ids, np.int32), columns[1:])
            self.fill(InputBatch(SchedulerOutput(columns[:3]), requests, given))
        return ready

    def _cached_prefix(self, row: int, start: int) -> int:
        whole = np.arange(start // BLOCK_TOKENS) * BLOCK_TOKENS
        return int(self._is_filled[self._blocks(row, whole)].cumprod().sum()) * BLOCK_TOKENS

    def _blocks(self, rows: np.ndarray | int, positions: np.ndarray) -> np.ndarray:
        starts = self._tables.starts(False, np.asarray(rows))
        assert starts is not None
        return self._tables.slots(starts, positions) // BLOCK_TOKENS
