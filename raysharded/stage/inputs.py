"""Lay a step's indices out in one buffer, so that they reach the device in one copy."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raysharded.kernels.interface import BLOCK_TOKENS, AttentionMetadata, Kernels, blocks_for
from raysharded.kernels.recurrent import StateMetadata
from raysharded.layers.context import PagedContext
from raysharded.protocol import SchedulerOutput
from raysharded.stage.limits import CHEAP_ROWS

_PER_TOKEN, _PER_SEQUENCE = 7, 4


@dataclass(frozen=True)
class Layout:
    """Room for this many tokens and sequences; a smaller step is padded."""

    tokens: int
    sequences: int
    window: int | None
    """Of the window pool."""
    recurrent: bool = False
    """Whether it also has what `StateMetadata` needs."""

    @property
    def _widths(self) -> tuple[int, int]:
        # Triton compiles a kernel anew for a pointer that is not on a 16-byte boundary.
        return -(-self.tokens // 4) * 4, (self.sequences // 4 + 1) * 4

    @property
    def header_size(self) -> int:
        per_token, per_sequence = self._widths
        return _PER_TOKEN * per_token + _PER_SEQUENCE * (1 + self.recurrent) * per_sequence

    def pack(self, step: SchedulerOutput, as_decodes: bool = False) -> np.ndarray:
        """With `as_decodes`, each token becomes a sequence of its own, as a CUDA graph needs."""
        starts, lengths, prompt_lengths = step.spans
        tokens, (per_token, per_sequence) = len(step.token_ids), self._widths
        tables = [table for table in (step.blocks, step.window_blocks) if table is not None]
        buffer = np.concatenate((np.zeros(self.header_size, np.int32), *tables), dtype=np.int32)
        end, blocks = _PER_TOKEN * per_token, buffer[self.header_size :]
        by_token = buffer[:end].reshape(-1, per_token)
        token_ids, positions, shifted, rotary_lengths, adapters, *slots = by_token
        by_sequence = buffer[end : self.header_size].reshape(-1, per_sequence)
        query_starts, contexts, *table_starts = by_sequence[:_PER_SEQUENCE]

        owner, stops = np.arange(len(lengths)).repeat(lengths), starts + lengths
        position = np.arange(tokens) + (stops - lengths.cumsum())[owner]
        token_ids[:tokens], positions[:tokens] = step.token_ids, position
        shifts = step.position_shifts
        shifted[:tokens] = position if shifts is None else position + shifts[owner]
        rotary_lengths[:tokens] = np.maximum(position + 1, prompt_lengths[owner])
        if step.adapters is not None:
            adapters[:tokens] = step.adapters[owner]

        if self.recurrent:  # A state takes its sequence's tokens in order, in a CUDA graph too.
            own, count = by_sequence[_PER_SEQUENCE:], len(lengths)
            own[0, 1 : count + 1], own[0, count + 1 :] = lengths.cumsum(), tokens
            own[1:, :count] = step.rows, starts, step.num_drafts()

        count = tokens if as_decodes else len(lengths)
        query_starts[1 : count + 1] = np.arange(1, count + 1) if as_decodes else lengths.cumsum()
        query_starts[count + 1 :] = tokens + np.arange(1, per_sequence - count)
        contexts[:count] = position + 1 if as_decodes else stops

        offset, ends = 0, blocks_for(stops)
        for pool, table in enumerate((step.blocks, step.window_blocks)):
            if table is None:
                slots[pool][:] = -1
                continue
            firsts = np.maximum(starts + 1 - (self.window or 0), 0) // BLOCK_TOKENS if pool else 0
            origins = offset + (ends - firsts).cumsum() - ends
            table_starts[pool][:count] = origins[owner] if as_decodes else origins
            block = blocks[origins[owner] + position // BLOCK_TOKENS]
            slots[pool][:tokens] = block * BLOCK_TOKENS + position % BLOCK_TOKENS
            slots[pool][tokens:] = -1
            offset += len(table)
        return buffer

    def view(
        self,
        buffer: Tensor,
        kernels: Kernels,
        *,
        decodes: int,
        longest_query: int,
        longest_context: int,
        adapted: bool,
    ) -> PagedContext:
        end = _PER_TOKEN * self._widths[0]
        by_token = buffer[:end].view(_PER_TOKEN, -1)[:, : self.tokens]
        token_ids, positions, shifted, lengths, adapters, *slots = by_token
        by_sequence = buffer[end : self.header_size].view(-1, _PER_SEQUENCE, self._widths[1])
        bounds, columns = (
            by_sequence[:, 0, : self.sequences + 1],
            by_sequence[:, 1:, : self.sequences],
        )
        query_starts, (contexts, *table_starts) = bounds[0], columns[0]
        blocks, states = buffer[self.header_size :], None
        if self.recurrent:
            stepwise = self.sequences if longest_query <= CHEAP_ROWS else decodes
            rows, first_positions, num_drafts = columns[1]
            states = StateMetadata(
                bounds[1], rows, first_positions, num_drafts, stepwise, longest_query
            )
        full, window = (
            AttentionMetadata(
                slot_mapping=slot_mapping,
                query_starts=query_starts,
                context_lengths=contexts,
                table_starts=own_starts,
                blocks=blocks,
                decodes=decodes,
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
        )


def upload(
    step: SchedulerOutput,
    window: int | None,
    kernels: Kernels,
    device: torch.device,
    as_decodes: bool = False,
    recurrent: bool = False,
) -> PagedContext:
    lengths = np.ones_like(step.token_ids) if as_decodes else step.spans[1]
    layout = Layout(len(step.token_ids), len(lengths), window, recurrent)
    ctx = layout.view(
        torch.from_numpy(layout.pack(step, as_decodes)).to(device),
        kernels,
        decodes=int((lengths == 1).cumprod().sum()),
        longest_query=int(lengths.max()),
        longest_context=int(step.spans[:2].sum(0).max()),
        adapted=step.adapters is not None,
    )
    if step.grid_positions is not None:
        ctx.grid_positions = torch.tensor(step.grid_positions, device=device)
    if step.last_visible is not None:
        ctx.window.last_visible = torch.tensor(step.last_visible, device=device)
    return ctx


def as_bytes(hidden: Tensor) -> np.ndarray:
    """How hidden states and their gradients travel: NumPy has no bfloat16."""
    return hidden.contiguous().cpu().view(torch.uint8).numpy()


def from_bytes(hidden: np.ndarray, dtype: torch.dtype) -> Tensor:
    return torch.tensor(hidden).view(dtype)
