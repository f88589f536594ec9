"""Propose tokens with the checkpoint's MTP layer."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from raysharded.kernels.interface import AttentionMetadata, Kernels
from raysharded.layers.context import Angles, PagedContext
from raysharded.layers.linear import concatenate
from raysharded.layers.mla import LatentAttention
from raysharded.models.interface import StageModel
from raysharded.stage.block_tables import BlockTables
from raysharded.stage.config import StageConfig
from raysharded.stage.input_batch import InputBatch
from raysharded.stage.proposers.draft_length import DraftLengths
from raysharded.stage.proposers.draft_loop import DraftLoop
from raysharded.stage.proposers.interface import ReadDrafts
from raysharded.stage.sampler import Sampled, Sampler
from raysharded.stage.transfer import Marker, to_device

_MOST_DEFERRED_STEPS = 64


class _Stored(Exception):
    """Ends a pass once the layer's keys and values are in its cache."""


class _StoringContext(PagedContext):
    """Only the last position's output makes a draft, so the others need no attention or MLP."""

    def attend(self, *_: object, **__: object) -> NoReturn:
        raise _Stored

    def latent_attention(
        self, layer: LatentAttention, queries: Tensor, compressed: Tensor, angles: Angles
    ) -> NoReturn:
        cache, slots, norm = layer.latent_cache, self.full.slot_mapping, layer.kv_a_layernorm.norm
        self.kernels.rotate_and_store_latent(queries, compressed, angles, cache, slots, norm)
        raise _Stored


class _Tokens(NamedTuple):
    """What the layer takes for some of the target's tokens."""

    hidden: Tensor
    next_ids: Tensor
    indices: np.ndarray
    """[3, tokens]: positions, shifted positions and slots."""


class MtpProposer:
    """The layer's cache needs the target's hidden state at every position, which cannot be had
    later. So steps without drafts keep theirs, and one pass stores those of many steps."""

    def __init__(
        self,
        mtp: StageModel,
        target: StageModel,
        config: StageConfig,
        kernels: Kernels,
        tables: BlockTables,
        sampler: Sampler,
    ) -> None:
        self._mtp, self._target, self._kernels, self._tables = mtp, target, kernels, tables
        self._lengths = DraftLengths(config)
        self._loop = DraftLoop(mtp, config, kernels, tables, sampler)
        self._deferred: list[_Tokens] = []
        self._num_deferred, self._most_deferred = 0, config.limits.step_tokens

    def launch(
        self, batch: InputBatch, ctx: PagedContext, hidden: Tensor, sampled: Sampled | None
    ) -> ReadDrafts | None:
        counts = self._lengths.choose(batch)
        marker = Marker(hidden.device) if counts else None
        tokens = _Tokens(hidden, self._next_ids(batch, hidden, sampled), self._indices(batch))
        # Later steps write over the slots of rejected drafts, so those go in order.
        defers = not counts and batch.num_tokens == batch.step.num_decodes
        is_full = self._num_deferred + batch.num_tokens > self._most_deferred
        if self._deferred and (
            not defers or is_full or len(self._deferred) == _MOST_DEFERRED_STEPS
        ):
            hiddens, ids, indices = map(list, zip(*self._deferred, strict=True))
            self._deferred, self._num_deferred = [], 0
            self._store(_Tokens(concatenate(hiddens, 0), concatenate(ids, 0), np.hstack(indices)))
        if defers:
            self._deferred.append(tokens._replace(hidden=hidden.clone()))
            self._num_deferred += batch.num_tokens
            return None
        inputs = self._store(tokens, ctx.grid_positions)
        return (
            self._loop.launch(batch, counts, sampled, marker, inputs)
            if marker and sampled
            else None
        )

    def _next_ids(self, batch: InputBatch, hidden: Tensor, sampled: Sampled | None) -> Tensor:
        """After a rejected draft they are wrong, and so is its hidden state."""
        if sampled and len(batch.requests) == batch.step.num_decodes:
            return sampled.tokens
        known, stops = np.roll(batch.token_ids, -1), (batch.starts + batch.lengths).tolist()
        for request, end, stop in zip(batch.requests, batch.ends.tolist(), stops, strict=True):
            known[end - 1] = request.tokens[stop] if stop < len(request.tokens) else 0
        next_ids = to_device(known, hidden.device)
        if sampled:
            next_ids[to_device(batch.ends[batch.step.sampled] - 1, hidden.device)] = sampled.tokens
        return next_ids

    def _indices(self, batch: InputBatch) -> np.ndarray:
        positions, shifts = batch.positions, batch.step.position_shifts
        starts = self._tables.starts(False, batch.rows[batch.owners])
        assert starts is not None
        shifted = positions if shifts is None else positions + shifts[batch.owners]
        return np.array((positions, shifted, self._tables.slots(starts, positions)), np.int32)

    def _store(self, tokens: _Tokens, grid_positions: Tensor | None = None) -> Tensor:
        """Returns the target's `mtp_input`."""
        count = len(tokens.hidden)
        # Triton compiles a kernel anew for a pointer that is not on a 16-byte boundary.
        indices = np.zeros((4, -(-count // 4) * 4), np.int32)
        indices[:3, :count], indices[3, :count] = tokens.indices, tokens.indices[0] + 1
        positions, shifted, slots, lengths = to_device(indices, tokens.hidden.device)[:, :count]
        nothing = slots[:0]
        metadata = AttentionMetadata(
            slot_mapping=slots,
            query_starts=nothing,
            context_lengths=nothing,
            table_starts=nothing,
            blocks=nothing,
            decodes=0,
            longest_query=0,
            longest_context=0,
        )
        ctx = _StoringContext(
            kernels=self._kernels,
            token_ids=torch.clamp(tokens.next_ids, min=0),
            positions=positions,
            shifted_positions=shifted,
            grid_positions=grid_positions,
            rotary_lengths=lengths,
            sequences=[],
            adapters=None,
            full=metadata,
            window=metadata,
        )
        inputs = self._target.mtp_input(tokens.hidden, ctx)
        with suppress(_Stored):
            self._mtp(range(1), inputs, ctx)
        return inputs
