"""Lay a step's indices out in one buffer, so that they reach the device in one copy."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raysharded.kernels.interface import BLOCK_TOKENS, Batch
from raysharded.stage.messages import Step


@dataclass
class Inputs:
    token_ids: Tensor
    positions: Tensor
    rotary_lengths: Tensor
    batch: Batch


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
        return 4 * per_token + 3 * per_sequence

    def pack(self, step: Step) -> Tensor:
        starts, lengths, prompt_lengths = step.spans
        tokens, sequences = len(step.token_ids), len(lengths)
        per_token, per_sequence = self._widths
        buffer = np.zeros(self.header_size + len(step.blocks), np.int32)
        token_ids, positions, rotary_lengths, slots = buffer[: 4 * per_token].reshape(4, -1)
        query_starts, contexts, table_starts = buffer[4 * per_token : self.header_size].reshape(
            3, per_sequence
        )

        query_starts[1 : sequences + 1] = lengths.cumsum()
        query_starts[sequences + 1 :] = tokens + np.arange(1, per_sequence - sequences)
        contexts[:sequences] = starts + lengths
        table_starts[1 : sequences + 1] = (-(-contexts[:sequences] // BLOCK_TOKENS)).cumsum()

        owner = np.arange(sequences).repeat(lengths)
        position = np.arange(tokens) + (starts - query_starts[:sequences])[owner]
        block = step.blocks[table_starts[owner] + position // BLOCK_TOKENS]
        token_ids[:tokens] = step.token_ids
        positions[:tokens] = position
        rotary_lengths[:tokens] = np.maximum(position + 1, prompt_lengths[owner])
        slots[:tokens] = block * BLOCK_TOKENS + position % BLOCK_TOKENS
        slots[tokens:] = -1
        buffer[self.header_size :] = step.blocks
        return torch.from_numpy(buffer)

    def view(self, buffer: Tensor, decodes: int, longest_query: int) -> Inputs:
        tokens_end = 4 * self._widths[0]
        token_ids, positions, lengths, slots = buffer[:tokens_end].view(4, -1)[:, : self.tokens]
        query_starts, contexts, table_starts = buffer[tokens_end : self.header_size].view(3, -1)
        batch = Batch(
            slots=slots,
            query_starts=query_starts[: self.sequences + 1],
            context_lengths=contexts[: self.sequences],
            table_starts=table_starts[: self.sequences],
            blocks=buffer[self.header_size :],
            decodes=decodes,
            longest_query=longest_query,
        )
        return Inputs(token_ids, positions, lengths, batch)


def upload(step: Step, device: torch.device) -> Inputs:
    lengths = step.spans[1]
    layout = Layout(len(step.token_ids), len(lengths))
    decodes = int((lengths == 1).cumprod().sum())
    return layout.view(layout.pack(step).to(device), decodes, int(lengths.max()))
