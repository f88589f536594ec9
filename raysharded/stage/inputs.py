"""Lay a step's indices out in one buffer, so that they reach the device in one copy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from raysharded.kernels.interface import AttentionMetadata, Kernels
from raysharded.kernels.recurrent import StateMetadata
from raysharded.layers.context import PagedContext
from raysharded.stage.block_tables import BlockTables
from raysharded.stage.input_batch import InputBatch
from raysharded.stage.limits import CHEAP_ROWS
from raysharded.stage.transfer import to_device

_PER_TOKEN, _PER_SEQUENCE = 8, 4

AdapterIndex = Callable[[int], int]
"""From an adapter's number to what the kernels know it by."""


@dataclass(frozen=True)
class Layout:
    """Room for some tokens and sequences; a smaller step is padded.

    Sequences with one token take the first `decodes` places, and the others those after them.
    If there are no others, each token attends as a sequence of its own.
    """

    tokens: int
    sequences: int
    decodes: int
    recurrent: bool = False
    """Whether it also has what `StateMetadata` needs."""

    @cached_property
    def _widths(self) -> tuple[int, int]:
        # Triton compiles a kernel anew for a pointer that is not on a 16-byte boundary.
        return -(-self.tokens // 4) * 4, (self.sequences // 4 + 1) * 4

    @cached_property
    def size(self) -> int:
        per_token, per_sequence = self._widths
        return _PER_TOKEN * per_token + _PER_SEQUENCE * (1 + self.recurrent) * per_sequence

    def pack(
        self, batch: InputBatch, tables: BlockTables, adapter_index: AdapterIndex
    ) -> np.ndarray:
        tokens, (per_token, per_sequence) = batch.num_tokens, self._widths
        buffer, end = np.zeros(self.size, np.int32), _PER_TOKEN * per_token
        by_token = buffer[:end].reshape(-1, per_token)
        by_sequence = buffer[end:].reshape(-1, per_sequence)
        by_token[-2:] = -1  # Padding has no slots.
        token_ids, positions, shifted, lengths, adapters, rows, *slots = by_token[:, :tokens]
        query_starts, contexts, *table_starts = by_sequence[:_PER_SEQUENCE]

        owners, shifts = batch.owners, batch.step.position_shifts
        token_ids[:], positions[:], rows[:] = batch.token_ids, batch.positions, batch.rows[owners]
        shifted[:] = positions if shifts is None else positions + shifts[owners]
        prompt_lengths = np.array([each.prompt_length for each in batch.requests], np.int32)
        np.maximum(positions + 1, prompt_lengths[owners], out=lengths)
        if batch.adapters:
            adapters[:] = np.array([adapter_index(each.adapter) for each in batch.requests])[owners]

        places = np.arange(len(batch.requests))
        if by_tokens := self.decodes == self.sequences:
            query_starts[:], contexts[:tokens] = np.arange(per_sequence), positions + 1
        else:
            places[batch.num_single :] += self.decodes - batch.num_single
            query_starts[places + 1], contexts[places] = batch.ends, batch.starts + batch.lengths
            query_starts[self.sequences] = self.tokens  # The last place takes the padding.
            np.maximum.accumulate(query_starts, out=query_starts)
        for windowed in (False, True):
            if (starts := tables.starts(windowed, rows)) is not None:
                slots[windowed][:] = tables.slots(starts, positions)
                table_starts[windowed][slice(tokens) if by_tokens else places[owners]] = starts

        if self.recurrent:  # A state takes its sequence's tokens in order, whatever the layout.
            own = by_sequence[_PER_SEQUENCE:]
            own[0, places + 1] = batch.ends
            np.maximum.accumulate(own[0], out=own[0])
            own[1:, places] = batch.rows, batch.starts, batch.num_drafts
        return buffer

    def view(
        self,
        buffer: Tensor,
        blocks: Tensor,
        kernels: Kernels,
        *,
        longest_query: int,
        longest_context: int,
        adapted: bool,
    ) -> PagedContext:
        end = _PER_TOKEN * self._widths[0]
        by_token = buffer[:end].view(_PER_TOKEN, -1)[:, : self.tokens]
        token_ids, positions, shifted, lengths, adapters, rows, *slots = by_token
        by_sequence = buffer[end : self.size].view(-1, _PER_SEQUENCE, self._widths[1])
        bounds, columns = (
            by_sequence[:, 0, : self.sequences + 1],
            by_sequence[:, 1:, : self.sequences],
        )
        query_starts, (contexts, *table_starts), states = bounds[0], columns[0], None
        if self.recurrent:
            stepwise = self.sequences if longest_query <= CHEAP_ROWS else self.decodes
            state_rows, first_positions, num_drafts = columns[1]
            states = StateMetadata(
                bounds[1], state_rows, first_positions, num_drafts, stepwise, longest_query
            )
        full, window = (
            AttentionMetadata(
                slot_mapping=slot_mapping,
                query_starts=query_starts,
                context_lengths=contexts,
                table_starts=own_starts,
                blocks=blocks,
                decodes=self.decodes,
                longest_query=longest_query,
                longest_context=longest_context,
            )
            for slot_mapping, own_starts in zip(slots, table_starts, strict=True)
        )
        return PagedContext(
            kernels=kernels,
            token_ids=token_ids,
            positions=positions,
            shifted_positions=shifted,
            rotary_lengths=lengths,
            sequences=[],
            adapters=adapters if adapted else None,
            full=full,
            window=window,
            states=states,
            rows=rows,
        )


def upload(
    batch: InputBatch,
    tables: BlockTables,
    kernels: Kernels,
    adapter_index: AdapterIndex,
    recurrent: bool = False,
    by_tokens: bool = False,
) -> PagedContext:
    """For a step that is launched by hand. `by_tokens` lays it out as a decode graph does."""
    step, tokens, device = batch.step, batch.num_tokens, tables.blocks.device
    places = (tokens, tokens) if by_tokens else (len(batch.requests), batch.num_single)
    layout = Layout(tokens, *places, recurrent)
    ctx = layout.view(
        to_device(layout.pack(batch, tables, adapter_index), device),
        tables.blocks,
        kernels,
        longest_query=1 if by_tokens else int(batch.lengths.max()),
        longest_context=int(batch.positions.max()) + 1,
        adapted=bool(batch.adapters),
    )
    if step.grid_positions is not None:
        ctx.grid_positions = to_device(batch.exact_positions(step.grid_positions), device)
    if step.last_visible is not None:
        ctx.window.last_visible = to_device(batch.exact_positions(step.last_visible), device)
    return ctx


def as_bytes(hidden: Tensor) -> np.ndarray:
    """How hidden states and their gradients travel: NumPy has no bfloat16."""
    return hidden.contiguous().cpu().view(torch.uint8).numpy()


def from_bytes(hidden: np.ndarray, dtype: torch.dtype) -> Tensor:
    return torch.tensor(hidden).view(dtype)
