"""Load a range of layers and run steps through them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from raysharded.checkpoint import loader
from raysharded.checkpoint.quantize import Quantization
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.kernels.avx2 import Avx2Kernels
from raysharded.kernels.fallback import TorchKernels
from raysharded.kernels.interface import (
    BLOCK_TOKENS,
    FUSED_ROWS,
    GpuTraits,
    Kernels,
    KernelSet,
    blocks_for,
)
from raysharded.model.decoder import Backend, Decoder
from raysharded.model.spec import ModelSpec
from raysharded.stage.graphs import DecodeGraphs
from raysharded.stage.inputs import Inputs, upload
from raysharded.stage.messages import Draw, Step, StepResult
from raysharded.stage.sampler import ROWS_AT_ONCE, sample


@dataclass(frozen=True)
class Limits:
    """What the plan made room for. The scheduler keeps every step within them."""

    context: int
    kv_blocks: int
    step_tokens: int
    step_sequences: int


@dataclass(frozen=True)
class StageConfig:
    spec: ModelSpec
    quantization: Quantization
    dtype: torch.dtype
    limits: Limits
    layers: range
    kernels: KernelSet
    graphs: bool

    @property
    def load_parts(self) -> int:
        """How often `Stage.load` yields: after each layer, and once more when ready to run."""
        return len(self.layers) + 1


class Stage:
    def __init__(self, config: StageConfig, device: torch.device) -> None:
        self._config, self._device = config, device
        kernels = _kernels(config.kernels, device)
        backend = Backend(device, config.dtype, kernels, config.quantization.encoding_for)
        self.decoder = Decoder(config.spec, config.layers, backend)
        self._is_last = self.decoder.head is not None
        self._caches: list[Tensor] = []
        self._graphs: DecodeGraphs | None = None

    def load(self, files: TensorFiles | None) -> Iterator[None]:
        yield from loader.load(self.decoder, files, self._config.quantization)
        spec, slots = self._config.spec, self._config.limits.kv_blocks * BLOCK_TOKENS
        shape = (len(self._config.layers), 2, spec.kv_heads, slots, spec.head_size)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        self._caches = list(self.decoder.backend.empty(*shape))
        if self._config.graphs:
            self._capture()
        if self._device.type == "cuda":
            # Compiling, and any lack of memory, should come before traffic. The matmul has a
            # variant for each of these row counts.
            most = self._config.limits.step_tokens
            for tokens in (most, *(rows for rows in (FUSED_ROWS, 64, 32, 16) if rows < most)):
                self._rehearse(tokens)
        yield

    @torch.inference_mode()
    def run(self, step: Step) -> Step | StepResult:
        """The step for the next stage or, from the last, its result."""
        tokens, sequences = len(step.token_ids), step.spans.shape[1]
        if not tokens:
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)  # Raises if the device has failed.
            return StepResult([], {}, []) if self._is_last else step

        hidden = None
        if step.hidden is not None:
            hidden = torch.tensor(step.hidden).view(self._config.dtype)
        if self._graphs and tokens == sequences and not step.logits_for:
            output = self._graphs.replay(step, hidden)
            if self._is_last:
                if len(step.draws) < sequences:
                    output = output[[draw.sequence for draw in step.draws]]
                return StepResult(*sample(output, step.draws), logits=[])
        else:
            output = self._forward(upload(step, self._device), hidden)
            if self._is_last:
                return self._finish(step, output)
        return replace(step, hidden=output.cpu().view(torch.uint8).numpy())

    def _forward(self, inputs: Inputs, hidden: Tensor | None) -> Tensor:
        x = inputs.token_ids
        if self.decoder.embedding is None:
            assert hidden is not None
            x = hidden.to(self._device)
        return self.decoder(x, inputs.positions, inputs.rotary_lengths, self._caches, inputs.batch)

    def _finish(self, step: Step, hidden: Tensor) -> StepResult:
        lengths = step.spans[1].tolist()
        ends = np.cumsum(lengths).tolist()
        result = StepResult([], {}, [])
        if step.draws:
            rows = hidden[[ends[draw.sequence] - 1 for draw in step.draws]]
            result.tokens, result.logprobs = sample(self.decoder.logits(rows), step.draws)
        for sequence in step.logits_for:
            pieces = hidden[ends[sequence] - lengths[sequence] : ends[sequence]].split(ROWS_AT_ONCE)
            logits = [self.decoder.logits(piece).float().cpu().numpy() for piece in pieces]
            result.logits.append(np.concatenate(logits))
        return result

    @torch.inference_mode()
    def _capture(self) -> None:
        spec, limits, backend = self._config.spec, self._config.limits, self.decoder.backend

        def forward(inputs: Inputs, hidden: Tensor) -> Tensor:
            hidden = self._forward(inputs, hidden)
            return self.decoder.logits(hidden) if self._is_last else hidden

        rows = limits.step_sequences
        self._graphs = DecodeGraphs(
            forward,
            hidden=backend.empty(rows, spec.hidden).zero_(),
            output=backend.empty(rows, spec.vocabulary if self._is_last else spec.hidden),
            blocks_per_sequence=blocks_for(limits.context),
        )

    def _rehearse(self, tokens: int) -> None:
        limits, config = self._config.limits, self._config
        sequences = min(limits.step_sequences, max(tokens // 2, 1))
        lengths = np.full(sequences, min(tokens // sequences, limits.context))
        tokens = int(lengths.sum())
        step = Step(
            token_ids=np.zeros(tokens, np.int32),
            spans=np.stack((np.zeros_like(lengths), lengths, lengths)),
            blocks=np.zeros(sum(map(blocks_for, lengths)), np.int32),
            draws=[Draw(row, 0, temperature=1.0, top_p=0.5) for row in range(sequences)],
            hidden=np.zeros((tokens, config.spec.hidden * config.dtype.itemsize), np.uint8),
        )
        self.run(step)


def _kernels(name: KernelSet, device: torch.device) -> Kernels:
    if name != "Triton":
        return Avx2Kernels() if name == "AVX2" else TorchKernels()
    from raysharded.kernels.fast import TritonKernels

    gpu = torch.cuda.get_device_properties(device)
    return TritonKernels(
        device, GpuTraits(gpu.multi_processor_count, gpu.shared_memory_per_multiprocessor)
    )
