"""Sample from 16-bit logits as `reference/sampling.py` does, in two launches.

`scan` spreads each row over many programs. Then one program per row chooses its token, and the last
of a sequence's programs accepts drafts and commits.
"""

from collections.abc import Hashable

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels import sampling
from raysharded.kernels.cuda.overlap import OVERLAP, await_predecessor_only
from raysharded.kernels.cuda.sampling_scan import (
    ALTERNATIVES,
    COLUMNS,
    DEPTH,
    DRAFT,
    FINISHED,
    FORCED,
    GROUP,
    HAS_ENTRIES,
    LENGTH,
    PEAK,
    PEAK_TOKEN,
    RAW_PEAK,
    RECORD,
    ROW,
    SEQUENCE,
    SETTINGS_WORDS,
    SUMMARIES,
    TEMPERATURE,
    TILE_GROUPS,
    load_float,
    scan,
)
from raysharded.kernels.cuda.sampling_select import draw, record_logprobs
from raysharded.kernels.sampling import Column, FusedScratch, SamplerTables

_NOT_FINITE, _RECORD_WORDS = tl.constexpr(sampling.NOT_FINITE), tl.constexpr(sampling.RECORD_WORDS)
_COUNT_ONE = tl.constexpr(1 << sampling.COUNT_SHIFT)
_TILE = GROUP.value * TILE_GROUPS.value


@triton.jit
def _commit(
    job: tl.tensor, tokens: tl.tensor, token: int, entries: tl.tensor, counted: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """From a sequence's first job and token. Returns its last token and its accepted drafts."""
    length, accepted, going = tl.load(job + LENGTH), tl.zeros((), tl.int32), tl.full((), 1, tl.int1)
    while going:
        tl.atomic_add(entries + token, _COUNT_ONE, counted & (token >= 0), sem="relaxed")
        going = accepted + 1 < length
        if going:
            going = token == tl.load(job + (accepted + 1) * COLUMNS + DRAFT)
        if going:
            accepted += 1
            token = tl.load(tokens + accepted, volatile=True)
    return token, accepted


@triton.jit(do_not_specialize=["size", "first", "num_jobs", "num_sequences"])
def _choose(
    logits: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    settings: tl.tensor,
    entries: tl.tensor,
    last_tokens: tl.tensor,
    shaped: tl.tensor,
    summaries: tl.tensor,
    listed: tl.tensor,
    size: int,
    first: int,
    num_jobs: int,
    num_sequences: int,
    VOCABULARY: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    await_predecessor_only()  # The next kernel may take these tokens for its step's metadata.
    slot, group = tl.program_id(0), tl.arange(0, GROUPS)
    index = first + slot
    job = inputs + index * COLUMNS
    row, length, depth = tl.load(job + ROW), tl.load(job + LENGTH), tl.load(job + DEPTH)
    forced, record = tl.load(job + FORCED) - 1, tl.load(job + RECORD) - 1
    settings += row * SETTINGS_WORDS
    temperature, counted = load_float(settings + TEMPERATURE), tl.load(settings + HAS_ENTRIES) != 0
    shaped += slot * ((VOCABULARY + GROUP - 1) // GROUP * GROUP)
    summaries += slot * SUMMARIES * GROUPS + group
    listed += slot * GROUPS

    exists = group * GROUP < size
    raw_peaks = tl.load(summaries + RAW_PEAK * GROUPS, exists, -float("inf"))
    peaks = tl.load(summaries + PEAK * GROUPS, exists, -float("inf"))
    peak_tokens = tl.load(summaries + PEAK_TOKEN * GROUPS, exists, 0.0).to(tl.int32, bitcast=True)
    raw_peak, peak = tl.max(raw_peaks), tl.max(peaks)
    if forced >= 0:
        token = forced
    elif (temperature > 0) & (tl.abs(peak) < float("inf")):
        token = draw(shaped, summaries, listed, peaks, peak, job, settings)
    else:
        token = tl.min(tl.where(peaks == peak, peak_tokens, size - 1))
    token = tl.where((tl.abs(raw_peak) < float("inf")) | (length == 0), token, _NOT_FINITE)
    tl.store(outputs + index, token)

    if (record >= 0) & (token != _NOT_FINITE):
        record_logprobs(
            record=outputs + num_jobs + num_sequences + record * _RECORD_WORDS,
            logits=logits + index.to(tl.int64) * size,
            size=size,
            summaries=summaries,
            listed=listed,
            peaks=raw_peaks,
            peak=raw_peak,
            chosen=token,
            alternatives=tl.load(job + ALTERNATIVES),
        )

    first_job, tokens, commits = job - depth * COLUMNS, outputs + index - depth, length == 1
    if length > 1:
        tl.debug_barrier()
        commits = tl.atomic_add(first_job + FINISHED, 1, sem="acq_rel") == length - 1
        token = tl.load(tokens, volatile=True)
    if commits:
        entries += row.to(tl.int64) * VOCABULARY
        token, accepted = _commit(first_job, tokens, token, entries, counted)
        tl.store(outputs + num_jobs + tl.load(job + SEQUENCE), accepted)
        tl.store(last_tokens + row, tl.maximum(token, 0))


class _Launcher:
    """No graph holds these launches, and Triton's dispatch checks every global constant in each.
    So only a variant's first launch goes through it."""

    def __init__(self, kernel: triton.JITFunction, warps: int) -> None:
        self._kernel, self._warps = kernel, warps
        self._compiled: dict[Hashable, triton.compiler.CompiledKernel] = {}

    def __call__(
        self, variant: Hashable, grid: tuple[int, int, int], *arguments: Tensor | int
    ) -> None:
        """`variant` must cover all that Triton specializes on."""
        if (compiled := self._compiled.get(variant)) is not None:
            compiled[grid](*arguments)
        else:  # The interpreter returns None.
            launch = self._kernel[grid]
            self._compiled[variant] = launch(*arguments, num_warps=self._warps, launch_pdl=OVERLAP)


class TritonSampler:
    def __init__(self, tables: SamplerTables) -> None:
        self._tables, device = tables, tables.entries.device
        rows, self._vocab_size = tables.entries.shape
        self._slots, tokens, self._groups = FusedScratch.of(rows, self._vocab_size)
        self._shaped = torch.empty(self._slots, tokens, dtype=torch.float32, device=device)
        self._summaries = self._shaped.new_empty(self._slots, SUMMARIES.value, self._groups)
        self._listed = torch.empty(self._slots, self._groups, dtype=torch.int32, device=device)
        self._scan, self._choose = _Launcher(scan, warps=8), _Launcher(_choose, warps=16)

    def sample(self, logits: Tensor, jobs: np.ndarray, inputs: Tensor, outputs: Tensor) -> None:
        self._launch(logits, inputs, outputs, sequences=int(jobs[-1, Column.SEQUENCE]) + 1)

    def draft(self, logits: Tensor, jobs: Tensor) -> Tensor:
        tokens = jobs.new_empty(len(jobs))
        self._launch(logits, jobs, tokens, sequences=0)
        return tokens

    def _launch(self, logits: Tensor, inputs: Tensor, outputs: Tensor, sequences: int) -> None:
        if logits.data_ptr() % 16 or not logits.is_contiguous():  # That would be another variant.
            logits = logits.clone(memory_format=torch.contiguous_format)
        (jobs, size), (settings, entries, biases, last_tokens) = logits.shape, self._tables
        variant, constants = (logits.dtype, size), (self._vocab_size, self._groups)
        for first in range(0, jobs, self._slots):
            count = min(self._slots, jobs - first)
            self._scan(
                variant, (-(-size // _TILE), count, 1),
                logits, inputs, settings, entries, biases, self._shaped, self._summaries,
                size, first, jobs, *constants,
            )  # fmt: skip
            self._choose(
                variant, (count, 1, 1),
                logits, inputs, outputs, settings, entries, last_tokens,
                self._shaped, self._summaries, self._listed,
                size, first, jobs, sequences, *constants,
            )  # fmt: skip
