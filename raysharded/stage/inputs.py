"""Lay a step's indices out in one buffer, so that they reach the device in one copy."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raysharded.kernels.interface import BLOCK_TOKENS, AttentionMetadata, blocks_for
from raysharded.models.decoder import Inputs
from raysharded.protocol import SchedulerOutput

_PER_TOKEN = 5


@dataclass(frozen=True)
class Layout:
    """Room for this many tokens and sequences; a smaller step is padded."""

    tokens: int
    sequences: int

    @property
    def _widths(self) -> tuple[int, int]:
        # Triton compiles a kernel anew for a pointer that is not on a 16-byte boundary.
        return -(-self.tokens // 4) * 4, (self.sequences // 4 + 1) * 4

    @property
    def header_size(self) -> int:
        per_token, per_sequence = self._widths
        return _PER_TOKEN * per_token + 3 * per_sequence

    def pack(self, step: SchedulerOutput) -> np.ndarray:
        starts, lengths, prompt_lengths = step.spans
        tokens, sequences = len(step.token_ids), len(lengths)
        per_token, per_sequence = self._widths
        buffer = np.zeros(self.header_size + len(step.blocks), np.int32)
        end = _PER_TOKEN * per_token
        token_ids, positions, rotary_lengths, adapters, slots = buffer[:end].reshape(-1, per_token)
        query_starts, contexts, table_starts = buffer[end : self.header_size].reshape(3, -1)

        query_starts[1 : sequences + 1] = lengths.cumsum()
        query_starts[sequences + 1 :] = tokens + np.arange(1, per_sequence - sequences)
        contexts[:sequences] = starts + lengths
        table_starts[1 : sequences + 1] = blocks_for(contexts[:sequences]).cumsum()

        owner = np.arange(sequences).repeat(lengths)
        position = np.arange(tokens) + (starts - query_starts[:sequences])[owner]
        block = step.blocks[table_starts[owner] + position // BLOCK_TOKENS]
        token_ids[:tokens] = step.token_ids
        positions[:tokens] = position
        rotary_lengths[:tokens] = np.maximum(position + 1, prompt_lengths[owner])
        if step.adapters is not None:
            adapters[:tokens] = step.adapters[owner]
        slots[:tokens] = block * BLOCK_TOKENS + position % BLOCK_TOKENS
        slots[tokens:] = -1
        buffer[self.header_size :] = step.blocks
        return buffer

    def view(self, buffer: Tensor, decodes: int, longest_query: int, adapted: bool) -> Inputs:
        tokens_end = _PER_TOKEN * self._widths[0]
        by_token = buffer[:tokens_end].view(_PER_TOKEN, -1)[:, : self.tokens]
        token_ids, positions, lengths, adapters, slots = by_token
        query_starts, contexts, table_starts = buffer[tokens_end : self.header_size].view(3, -1)
        batch = AttentionMetadata(
            slots=slots,
            query_starts=query_starts[: self.sequences + 1],
            context_lengths=contexts[: self.sequences],
            table_starts=table_starts[: self.sequences],
            blocks=buffer[self.header_size :],
            decodes=decodes,
            longest_query=longest_query,
        )
        return Inputs(token_ids, positions, lengths, adapters if adapted else None, batch)


def upload(step: SchedulerOutput, device: torch.device) -> Inputs:
    lengths = step.spans[1]
    layout = Layout(len(step.token_ids), len(lengths))
    decodes = int((lengths == 1).cumprod().sum())
    buffer = torch.from_numpy(layout.pack(step)).to(device)
    return layout.view(buffer, decodes, int(lengths.max()), step.adapters is not None)


def as_bytes(hidden: Tensor) -> np.ndarray:
    """How hidden states and their gradients travel: NumPy has no bfloat16."""
    return hidden.cpu().view(torch.uint8).numpy()


def from_bytes(hidden: np.ndarray, dtype: torch.dtype) -> Tensor:
    return torch.tensor(hidden).view(dtype)
