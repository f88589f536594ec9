"""Run a drafter once for each draft token, without waiting for the device.

Where the drafts begin depends on how many the step accepts, which only the device knows yet. So the
host lists the indices for every position that may come up, and a cursor on the device picks them.
"""

from __future__ import annotations

import logging
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raysharded.errors import summary
from raysharded.kernels.interface import BLOCK_TOKENS, AttentionMetadata, Kernels
from raysharded.layers.context import PagedContext
from raysharded.models.interface import StageModel
from raysharded.models.mtp import MtpModel
from raysharded.stage.block_tables import BlockTables
from raysharded.stage.config import StageConfig
from raysharded.stage.cuda_graphs import NotCapturableError, batch_sizes, capture
from raysharded.stage.input_batch import InputBatch
from raysharded.stage.kv_cache import bind_kv_caches
from raysharded.stage.limits import DRAFTED_SEQUENCES, Pools
from raysharded.stage.proposers.interface import DeviceDrafts
from raysharded.stage.request_table import UnreadDrafts
from raysharded.stage.sampler import Sampled, Sampler
from raysharded.stage.transfer import Marker, staged, to_device, to_host

log = logging.getLogger(__name__)


class _Indices(NamedTuple):
    positions: Tensor
    shifted_positions: Tensor
    rotary_lengths: Tensor
    slots: Tensor
    context_lengths: Tensor
    table_starts: Tensor
    rows: Tensor
    drafted_positions: Tensor


_SLOTS = _Indices._fields.index("slots")


def bind_draft_cache(model: StageModel, config: StageConfig, device: torch.device) -> None:
    """All its layers use the full pool's blocks, and a spare one takes what has no slot."""
    blocks = config.limits.pools.full + 1
    bind_kv_caches(model, Pools(blocks, blocks), device, config.dtype, config.kv_int8)


class DraftLoop:
    """An MTP layer's pass takes one token of each sequence, and the hidden state before it.

    A draft model's takes the last two, each attending as a sequence of its own. If all drafts were
    accepted, it has not seen the last of them, and this saves a pass for that.
    """

    def __init__(
        self,
        model: StageModel,
        config: StageConfig,
        kernels: Kernels,
        tables: BlockTables,
        sampler: Sampler,
    ) -> None:
        """The model has its cache from `bind_draft_cache`."""
        self._model, self._kernels, self._tables, self._sampler = model, kernels, tables, sampler
        self._is_mtp, self._vocab_size = isinstance(model, MtpModel), config.spec.vocab_size
        self._width, self._span = 1 if self._is_mtp else 2, 2 * config.limits.max_drafts + 2
        self._spare_slot = config.limits.pools.full * BLOCK_TOKENS
        self._device, most = tables.blocks.device, DRAFTED_SEQUENCES
        zeros = partial(torch.zeros, dtype=torch.int32, device=self._device)
        self._listed = zeros(most * self._span, len(_Indices._fields))
        self._cursors, self._token_ids = zeros(most, self._width), zeros(most, self._width)
        self._query_starts = torch.arange(2 * most + 1, dtype=torch.int32, device=self._device)
        width = config.spec.cuts[config.spec.num_layers] * self._is_mtp
        self._hidden = zeros(most, width, dtype=config.dtype)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        """By their number of sequences; the smallest first."""
        if config.graphs:
            self._capture(min(most, config.limits.checked_tokens // 2), config.limits.context)

    def launch(
        self,
        batch: InputBatch,
        counts: dict[int, int],
        sampled: Sampled,
        marker: Marker,
        previous: Tensor,
    ) -> DeviceDrafts:
        """`counts` has the number of drafts by sequence, for some of the step's decodes.
        `previous` has a row for each of the step's tokens: its `mtp_input`, or else its id."""
        sequences, count, passes = np.array([*counts]), len(counts), max(counts.values())
        size = next((each for each in self._graphs if each >= count), count)
        self._list_indices(batch, sequences, size)
        # Decodes come first, so their tokens and their rows of logits have the same indices.
        firsts = (batch.ends - batch.lengths)[sequences]
        own, last = to_device(np.stack((sequences, firsts)), self._device)
        accepted = sampled.num_accepted[own]
        last = last + accepted
        self._cursors[:count] += accepted[:, None]
        self._token_ids[:count, -1] = sampled.tokens[last]
        if self._is_mtp:
            torch.index_select(previous, 0, last, out=self._hidden[:count])
        else:
            self._token_ids[:count, 0] = previous[last]

        drafts = self._token_ids.new_empty(count, passes)
        for index in range(passes):
            if size in self._graphs:
                self._graphs[size].replay()
            else:
                self._run_pass(size, int(batch.starts[sequences].max()) + self._span)
            drafts[:, index] = self._token_ids[:count, -1]
        on_host = to_host(drafts)
        unread = {
            sequence: UnreadDrafts(drafts[index, :wanted], on_host[index, :wanted])
            for index, (sequence, wanted) in enumerate(counts.items())
        }
        return DeviceDrafts(
            marker, unread, lambda: {i: x.on_host.tolist() for i, x in unread.items()}
        )

    def _list_indices(self, batch: InputBatch, sequences: np.ndarray, size: int) -> None:
        """Past a row's blocks, a token goes to a spare slot, and attends only to earlier ones."""
        listed = np.zeros((len(_Indices._fields), size, self._span), np.int32)
        listed[_SLOTS] = self._spare_slot
        rows, shifts = batch.rows[sequences, None], batch.step.position_shifts
        positions = batch.starts[sequences, None] + np.arange(self._span)
        starts, capacities = self._tables.starts(False, rows), self._tables.capacities[rows]
        assert starts is not None
        slots = self._tables.slots(starts, np.minimum(positions, capacities - 1))
        shift = shifts[sequences, None] if self._is_mtp and shifts is not None else 0
        listed[:, : len(sequences)] = np.broadcast_arrays(
            positions,
            positions + shift,
            positions + 1,
            np.where(positions < capacities, slots, self._spare_slot),
            np.minimum(positions + 1, capacities),
            starts,
            rows,
            positions + 2,
        )
        cursors = np.arange(size)[:, None] * self._span + np.arange(self._width)
        self._write(self._listed[: size * self._span], listed.reshape(len(listed), -1).T)
        self._write(self._cursors[:size], cursors.astype(np.int32))

    def _write(self, target: Tensor, array: np.ndarray) -> None:
        target.copy_(staged(array, self._device), non_blocking=True)

    def _run_pass(self, size: int, longest_context: int) -> None:
        model, width, tokens = self._model, self._width, size * self._width
        # Triton compiles a kernel anew for a pointer that is not on a 16-byte boundary.
        cursors = self._cursors.view(-1)[: -(-tokens // 4) * 4]
        indices = _Indices(*self._listed.T.index_select(1, cursors)[:, :tokens])
        metadata = AttentionMetadata(
            slot_mapping=indices.slots,
            query_starts=self._query_starts[: tokens + 1],
            context_lengths=indices.context_lengths,
            table_starts=indices.table_starts,
            blocks=self._tables.blocks,
            decodes=tokens,
            longest_query=1,
            longest_context=longest_context,
        )
        token_ids = self._token_ids[:size]
        ctx = PagedContext(
            kernels=self._kernels,
            token_ids=token_ids.flatten().clamp(0, model.info.vocab_size - 1),
            positions=indices.positions,
            shifted_positions=indices.shifted_positions,
            rotary_lengths=indices.rotary_lengths,
            sequences=[],
            adapters=None,
            full=metadata,
            window=metadata,
        )
        hidden = model(range(model.info.num_layers), self._hidden[:size], ctx)
        if self._is_mtp:
            self._hidden[:size] = model.mtp_input(hidden, ctx)
        else:
            token_ids[:, 0] = token_ids[:, 1]
        newest = slice(width - 1, None, width)
        logits = model.logits(hidden[newest].contiguous(), ctx.select(newest))
        token_ids[:, -1] = self._sampler.draft(
            logits[:, : self._vocab_size],
            rows=indices.rows[::width],
            positions=indices.drafted_positions[::width],
        )
        self._cursors[:size] += 1

    def _capture(self, most: int, context: int) -> None:
        self._listed[:, _SLOTS] = self._spare_slot
        pool, graphs = torch.cuda.graph_pool_handle(), dict[int, torch.cuda.CUDAGraph]()
        try:
            for size in reversed(batch_sizes(most)):
                self._cursors.zero_()
                graphs[size] = capture(
                    partial(self._run_pass, size, context), pool, check=not graphs
                )
        except NotCapturableError as error:
            log.warning("Drafts are made without CUDA graphs: %s", summary(error))
        self._graphs = dict(sorted(graphs.items()))
