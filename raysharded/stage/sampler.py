"""Keep each request's sampling state on the device, and choose tokens without waiting for it."""

from __future__ import annotations

from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raysharded.config.sampling import MAX_LOGPROBS, MAX_TOKEN_IDS
from raysharded.kernels.reference.sampling import (
    BYTES_PER_LOGIT,
    BYTES_PER_SCORED_LOGIT,
    ROWS_AT_ONCE,
    TorchSampler,
    logprob_records,
    signed,
)
from raysharded.kernels.sampling import (
    BANNED,
    COUNT_SHIFT,
    IN_PROMPT,
    RECORD_WORDS,
    SETTINGS,
    Column,
    FusedScratch,
    SamplerKernels,
    SamplerTables,
    mask_words,
)
from raysharded.protocol import NOT_FINITE, Logprob, NewRequest, SamplingParams
from raysharded.stage.transfer import staged, to_device, to_host

GREEDY_BELOW = 1e-5
_NO_LOGPROBS = -1


class SamplingBatch(NamedTuple):
    rows: list[int]
    """Per sequence: its row in the sampler's tables."""
    positions: list[int]
    """Per sequence: the position of the first token to be sampled."""
    drafts: list[list[int]]
    """Per sequence, which has one row of logits more than it has drafts."""
    forced: dict[int, int]
    """By row of logits: take this token whatever the logits say."""
    masks: dict[int, bytes]
    """By row of logits: a bit per token id, lowest first."""


class Sampled:
    """A step's tokens, on the device and on their way to the host."""

    def __init__(self, outputs: Tensor, jobs: np.ndarray, sequences: int) -> None:
        self._outputs, self._on_host = outputs, to_host(outputs)
        self._jobs, self._sequences = jobs, sequences

    @property
    def tokens(self) -> Tensor:
        """Per row of logits; `NOT_FINITE` where they are not finite."""
        return self._outputs[: len(self._jobs)]

    @property
    def num_accepted(self) -> Tensor:
        """Per sequence: how many of its leading drafts equal the sampled tokens."""
        return self._outputs[len(self._jobs) : len(self._jobs) + self._sequences]

    def read(self) -> tuple[list[list[int]], dict[int, list[Logprob]]]:
        """Once the device has run the step: each sequence's accepted drafts and the token after
        them, and their log-probabilities by the index of each sequence that asked."""
        jobs, outputs = self._jobs, self._on_host.numpy()
        count, end = len(jobs), len(jobs) + self._sequences
        flat, accepted = outputs[:count].tolist(), outputs[count:end].tolist()
        starts = np.flatnonzero(jobs[:, Column.DEPTH] == 0).tolist()
        tokens = [flat[start : start + n + 1] for start, n in zip(starts, accepted, strict=True)]
        logprobs: dict[int, list[Logprob]] = {}
        if len(records := outputs[end:].reshape(-1, RECORD_WORDS)):
            asking = np.flatnonzero(jobs[:, Column.RECORD])
            columns = jobs[asking][:, [Column.SEQUENCE, Column.DEPTH, Column.ALTERNATIVES]].tolist()
            for record, (sequence, depth, alternatives) in zip(records, columns, strict=True):
                own = logprobs.setdefault(sequence, [])
                if depth <= accepted[sequence] and tokens[sequence][depth] != NOT_FINITE:
                    own.append(_logprob(record, alternatives))
        return tokens, logprobs


class Sampler:
    def __init__(self, rows: int, vocab_size: int, device: torch.device, fused: bool) -> None:
        """`fused` takes the Triton kernels, which are for 16-bit logits."""
        self._vocab_size, self._device, self._fused = vocab_size, device, fused
        self._settings = np.zeros(rows, SETTINGS)
        self._alternatives = np.full(rows, _NO_LOGPROBS, np.int32)
        self.last_tokens = torch.zeros(rows, dtype=torch.int32, device=device)
        """Each row's newest token, or 0 for `NOT_FINITE`."""
        self._tables = SamplerTables(
            settings=torch.zeros(rows, SETTINGS.itemsize // 4, dtype=torch.int32, device=device),
            # A CPU commits only the pages of the rows that use them.
            entries=torch.empty(rows, vocab_size, dtype=torch.int32, device=device),
            biases=torch.zeros(rows, 1 + MAX_TOKEN_IDS, dtype=torch.float32, device=device),
            last_tokens=self.last_tokens,
        )
        self._kernels: SamplerKernels
        if fused:
            from raysharded.kernels.cuda.sampling import TritonSampler

            self._kernels = TritonSampler(self._tables)
        else:
            upload = partial(to_device, device=device)
            self._kernels = TorchSampler(self._tables, self._settings, upload)

    def add(self, request: NewRequest) -> None:
        """Its row starts afresh. Tokens after the prompt count as its answer so far."""
        row, params = request.row, request.sampling or SamplingParams()
        penalties = (params.repetition_penalty, params.presence_penalty, params.frequency_penalty)
        banned = params.banned if params.banned_until > request.prompt_length else ()
        has_entries = bool(penalties != (1, 0, 0) or params.bias or banned)
        self._settings[row] = (
            signed(params.seed),
            0 if params.temperature < GREEDY_BELOW else min(params.temperature, 1e30),
            params.top_k if 0 < params.top_k < self._vocab_size else 0,
            params.top_p,
            params.min_p,
            *penalties,
            min(params.banned_until, 2**31 - 1),
            has_entries,
            bool(params.bias),
        )
        self._write(self._tables.settings[row], self._settings[row : row + 1].view(np.int32))
        asked = params.logprobs
        self._alternatives[row] = _NO_LOGPROBS if asked is None else min(asked, self._vocab_size)
        if has_entries:
            self._fill_entries(request, params)

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Sampled:
        """Each row of logits is penalized as if the drafts before it had been generated. The
        accepted drafts and the token after them are then committed."""
        jobs, records = self._jobs(batch)
        size = len(jobs) + len(batch.rows) + records * RECORD_WORDS
        outputs = torch.empty(size, dtype=torch.int32, device=self._device)
        if len(jobs):
            self._kernels.sample(logits, jobs, self._upload(jobs, batch.masks), outputs)
        return Sampled(outputs, jobs, len(batch.rows))

    def draft(self, logits: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        """What `sample` would choose after the committed tokens, but always a valid id. It changes
        nothing, and a CUDA graph can capture it. `logits` may cover only the first token ids."""
        zeros = [torch.zeros_like(rows)] * (len(Column) - 2)
        return self._kernels.draft(logits, torch.stack((rows, positions, *zeros), dim=1))

    def warm_up(self, dtype: torch.dtype) -> None:
        """Compile and load every kernel that a request may need."""
        if self._device.type != "cuda":
            return
        spare = Sampler(1, self._vocab_size, self._device, self._fused)
        params = SamplingParams(
            temperature=1, top_p=0.5, logprobs=1, repetition_penalty=2, bias={0: 1}
        )
        spare.add(NewRequest(0, np.zeros(2, np.int32), prompt_length=1, sampling=params))
        logits = torch.zeros(2, self._vocab_size, dtype=dtype, device=self._device)
        spare.sample(logits, SamplingBatch([0], [2], [[0]], forced={}, masks={0: b"\1"}))
        row = torch.zeros_like(spare.last_tokens)
        for size in (16, 17):  # Triton tells a shortened head's sizes apart by their alignment.
            spare.draft(logits[:1, :size], rows=row, positions=row)

    def _write(self, target: Tensor, array: np.ndarray) -> None:
        target.copy_(staged(array, self._device), non_blocking=True)

    def _upload(self, jobs: np.ndarray, masks: dict[int, bytes]) -> Tensor:
        """Masks are large, so they are copied straight into the staging buffer."""
        width, pinned = 4 * mask_words(self._vocab_size), self._device.type == "cuda"
        size = jobs.size + len(masks) * width // 4
        inputs = torch.empty(size, dtype=torch.int32, pin_memory=pinned)
        target, start = inputs.numpy().data.cast("B"), jobs.nbytes
        target[:start] = jobs.tobytes()
        for mask in masks.values():
            target[start : start + width] = memoryview(mask.ljust(width, b"\0"))[:width]
            start += width
        return inputs.to(self._device, non_blocking=True)

    def _fill_entries(self, request: NewRequest, params: SamplingParams) -> None:
        entries, bias = self._tables.entries[request.row].zero_(), params.bias or {}
        prompt, answer = np.split(request.tokens, [request.prompt_length])
        if params.repetition_penalty != 1:
            entries.index_fill_(0, to_device(prompt.astype(np.int64), self._device), IN_PROMPT)
        if bias:
            values = np.array([0, *bias.values()], np.float32)
            self._write(self._tables.biases[request.row, : len(values)], values)
        banned = set(params.banned)
        if len(tokens := np.concatenate((answer, [*banned, *bias]))):
            counts = np.full(len(answer), 1 << COUNT_SHIFT)
            bits = np.concatenate((counts, [BANNED] * len(banned), np.arange(len(bias)) + 1))
            entries.index_add_(0, *to_device(np.array((tokens, bits), np.int32), self._device))

    def _jobs(self, batch: SamplingBatch) -> tuple[np.ndarray, int]:
        """And how many of them ask for log-probabilities."""
        jobs = np.zeros((len(batch.rows), len(Column)), np.int32)
        jobs[:, Column.ROW], jobs[:, Column.POSITION] = batch.rows, batch.positions
        jobs[:, Column.SEQUENCE], jobs[:, Column.LENGTH] = np.arange(len(jobs)), 1
        if any(batch.drafts):
            jobs[:, Column.LENGTH] = lengths = np.array([1 + len(each) for each in batch.drafts])
            jobs = jobs.repeat(lengths, axis=0)
            depth = np.arange(len(jobs)) - (lengths.cumsum() - lengths).repeat(lengths)
            jobs[:, Column.DEPTH] = depth
            jobs[:, Column.POSITION] += depth
            jobs[depth > 0, Column.DRAFT] = list(chain.from_iterable(batch.drafts))
        for job, token in batch.forced.items():
            jobs[job, Column.FORCED] = token + 1
        if batch.masks:
            jobs[list(batch.masks), Column.MASK] = np.arange(len(batch.masks)) + 1
        alternatives = self._alternatives[jobs[:, Column.ROW]]
        [asking] = (alternatives != _NO_LOGPROBS).nonzero()
        if len(asking):
            jobs[asking, Column.RECORD] = np.arange(len(asking)) + 1
            jobs[asking, Column.ALTERNATIVES] = alternatives[asking]
        return jobs, len(asking)


def table_bytes(rows: int, vocab_size: int, fused: bool) -> int:
    """What a sampler holds."""
    tables = rows * (4 * vocab_size + 4 * (1 + MAX_TOKEN_IDS) + SETTINGS.itemsize + 4)
    return tables + fused * FusedScratch.of(rows, vocab_size).nbytes


def scratch_bytes(logit_rows: int, vocab_size: int, fused: bool) -> int:
    """The most that `sample`, `draft` and `score` take for a while."""
    # Two steps may be under way.
    messages = 2 * 4 * logit_rows * (len(Column) + mask_words(vocab_size) + 2 + RECORD_WORDS)
    per_logit = BYTES_PER_SCORED_LOGIT if fused else BYTES_PER_LOGIT
    return messages + ROWS_AT_ONCE * per_logit * vocab_size


def score(logits: Tensor, tokens: list[int], alternatives: list[int]) -> list[Logprob]:
    """For at most ROWS_AT_ONCE rows, each with its token and its number of alternatives. It waits
    for the device."""
    targets = torch.tensor(tokens, device=logits.device)
    records = logprob_records(logits, targets, max(alternatives)).cpu().numpy()
    counts = [min(count, logits.shape[1]) for count in alternatives]
    return [_logprob(record, count) for record, count in zip(records, counts, strict=True)]


def _logprob(record: np.ndarray, alternatives: int) -> Logprob:
    own, *values = record[: 1 + alternatives].view(np.float32).tolist()
    ids = record[1 + MAX_LOGPROBS :][:alternatives].tolist()
    return Logprob(own, dict(zip(ids, values, strict=True)))
