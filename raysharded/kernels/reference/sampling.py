"""The sampler in PyTorch, which defines what the Triton kernels compute.

Sampling is Gumbel-max with noise that depends only on (seed, position, token id). A request's
tokens therefore do not depend on its batch, and the last-bit differences of a replay change a token
only where the two best candidates tie to within them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raysharded.config.sampling import MAX_LOGPROBS
from raysharded.kernels.sampling import (
    BANNED,
    BIAS_MASK,
    COUNT_MASK,
    COUNT_SHIFT,
    IN_PROMPT,
    NOT_FINITE,
    RECORD_WORDS,
    SETTINGS,
    Column,
    SamplerTables,
    mask_words,
)

ROWS_AT_ONCE = 16
BYTES_PER_LOGIT = 56
"""Of scratch memory, for the rows that are sampled at once."""
BYTES_PER_SCORED_LOGIT = 12
"""Likewise for `logprob_records`."""


class _Work(NamedTuple):
    """What some jobs need, so that the other steps can be left out."""

    entries: bool
    depth: int
    mask: bool
    noise: bool
    sort: bool


class TorchSampler:
    def __init__(
        self, tables: SamplerTables, settings: np.ndarray, upload: Callable[[np.ndarray], Tensor]
    ) -> None:
        """`settings` is the host's copy of the table."""
        self._tables, self._settings, self._upload = tables, settings, upload

    def sample(self, logits: Tensor, jobs: np.ndarray, inputs: Tensor, outputs: Tensor) -> None:
        count, sequences = len(jobs), int(jobs[-1, Column.SEQUENCE]) + 1
        on_device = inputs[: jobs.size].view(jobs.shape).long()
        masks = inputs[jobs.size :].view(-1, mask_words(logits.shape[1]))
        peaks, tokens = logits.max(dim=-1)
        self._choose(logits, on_device, masks, self._work(jobs), tokens)
        forced = on_device[:, Column.FORCED] - 1
        tokens = torch.where(peaks.isfinite(), forced.where(forced >= 0, tokens), NOT_FINITE)
        outputs[:count] = tokens
        outputs[count : count + sequences] = self._commit(jobs, on_device, tokens)
        records = outputs[count + sequences :].view(-1, RECORD_WORDS)
        for index in self._slices(np.flatnonzero(jobs[:, Column.RECORD]).tolist()):
            alternatives = int(jobs[:, Column.ALTERNATIVES].max())
            own = logprob_records(logits[index], tokens[index].clamp(min=0), alternatives)
            records[on_device[index, Column.RECORD] - 1] = own

    def draft(self, logits: Tensor, jobs: Tensor) -> Tensor:
        tokens, jobs = logits.argmax(dim=-1), jobs.long()
        if jobs.is_cpu:
            self._choose(logits, jobs, None, self._work(jobs.numpy()), tokens)
        else:  # The host does not know the rows.
            work = _Work(entries=True, depth=0, mask=False, noise=True, sort=True)
            for index in torch.arange(len(jobs), device=jobs.device).split(ROWS_AT_ONCE):
                tokens[index] = self._choose_alike(logits, jobs, None, index, work)
        return tokens.int()

    def _work(self, jobs: np.ndarray) -> dict[_Work, list[int]]:
        """The jobs that need more than an arg-max."""
        settings = self._settings[jobs[:, Column.ROW]]
        entries, noise = settings["has_entries"], settings["temperature"] > 0
        sort = noise & ((settings["top_k"] > 0) | (settings["top_p"] < 1))
        columns = (entries, entries * jobs[:, Column.DEPTH], jobs[:, Column.MASK] > 0, noise, sort)
        alike = defaultdict(list)
        for job, work in enumerate(np.stack(columns, axis=1).tolist()):
            if any(work):
                alike[_Work(*work)].append(job)
        return alike

    def _slices(self, jobs: list[int]) -> Iterator[Tensor]:
        if jobs:
            yield from self._upload(np.array(jobs, np.int64)).split(ROWS_AT_ONCE)

    def _choose(
        self,
        logits: Tensor,
        jobs: Tensor,
        masks: Tensor | None,
        alike: dict[_Work, list[int]],
        tokens: Tensor,
    ) -> None:
        for work, members in alike.items():
            for index in self._slices(members):
                tokens[index] = self._choose_alike(logits, jobs, masks, index, work)

    def _choose_alike(
        self, logits: Tensor, jobs: Tensor, masks: Tensor | None, index: Tensor, work: _Work
    ) -> Tensor:
        logits, own = logits[index].float(), jobs[index]
        settings = _fields(self._tables.settings[own[:, Column.ROW]])
        positions = own[:, Column.POSITION, None]
        if work.entries:
            drafts = [jobs[index - back, Column.DRAFT, None] for back in range(work.depth)]
            logits = self._penalize(logits, own[:, Column.ROW], settings, positions, drafts)
        if work.mask and masks is not None:
            shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
            bits = masks[own[:, Column.MASK] - 1, :, None] >> shifts & 1
            logits.masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
        greedy = logits.argmax(dim=-1)
        if not work.noise:
            return greedy

        logits.sub_(logits.amax(dim=-1, keepdim=True)).div_(settings["temperature"])
        floor = settings["min_p"].log()
        if work.sort:
            floor = torch.maximum(floor, _lowest_kept(logits, settings["top_k"], settings["top_p"]))
        logits.masked_fill_(logits < floor, -torch.inf)
        logits.add_(_gumbel_noise(settings["seed"], positions, logits.shape[1]))
        return torch.where(settings["temperature"][:, 0] > 0, logits.argmax(dim=-1), greedy)

    def _penalize(
        self,
        logits: Tensor,
        rows: Tensor,
        settings: dict[str, Tensor],
        positions: Tensor,
        drafts: list[Tensor],
    ) -> Tensor:
        """Penalties, then biases, then bans."""
        entries = self._tables.entries[rows, : logits.shape[1]].mul_(settings["has_entries"])
        counts = (entries >> COUNT_SHIFT & COUNT_MASK).float()
        for draft in drafts:
            counts.scatter_add_(1, draft, counts.new_ones(draft.shape))
        repetition = settings["repetition"].where((counts > 0) | (entries & IN_PROMPT > 0), 1)
        logits = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits.sub_(counts * settings["frequency"]).sub_(counts.sign_().mul_(settings["presence"]))
        logits.add_(self._tables.biases[rows].gather(1, (entries & BIAS_MASK).long()))
        banned = (entries & BANNED > 0) & (positions < settings["banned_until"])
        return logits.masked_fill_(banned, -torch.inf)

    def _commit(self, jobs: np.ndarray, on_device: Tensor, tokens: Tensor) -> Tensor:
        """Returns how many drafts each sequence accepts."""
        rows, sequence, depth = (
            on_device[:, column] for column in (Column.ROW, Column.SEQUENCE, Column.DEPTH)
        )
        first = self._upload(np.flatnonzero(jobs[:, Column.DEPTH] == 0))
        is_last = depth == on_device[:, Column.LENGTH] - 1
        stops = is_last | (tokens != on_device[:, Column.DRAFT].roll(-1))
        accepted = torch.full_like(first, len(jobs))
        accepted.scatter_reduce_(0, sequence, depth.where(stops, len(jobs)), "amin")
        self._tables.last_tokens[rows[first]] = tokens[first + accepted].clamp(min=0).int()

        if len(counted := np.flatnonzero(self._settings["has_entries"][jobs[:, Column.ROW]])):
            index, entries = self._upload(counted), self._tables.entries
            places = rows * entries.shape[1] + tokens.clamp(min=0)
            kept = (depth <= accepted[sequence]) & (tokens != NOT_FINITE)
            entries.view(-1).index_add_(0, places[index], kept[index].int() << COUNT_SHIFT)
        return accepted


def logprob_records(logits: Tensor, tokens: Tensor, alternatives: int) -> Tensor:
    """For at most ROWS_AT_ONCE rows."""
    table = logits.float().log_softmax(dim=-1).clamp_(min=torch.finfo(torch.float32).min)
    values, ids = table.topk(count := min(alternatives, table.shape[1]))
    records = table.new_zeros(len(table), RECORD_WORDS)
    records[:, :1], records[:, 1 : 1 + count] = table.gather(1, tokens[:, None]), values
    records = records.view(torch.int32)
    records[:, 1 + MAX_LOGPROBS :][:, :count] = ids
    return records


def _fields(settings: Tensor) -> dict[str, Tensor]:
    """Each as a column."""
    assert SETTINGS.fields
    return {
        name: settings.view(getattr(torch, dtype.name))[:, offset // dtype.itemsize, None]
        for name, (dtype, offset, *_) in SETTINGS.fields.items()
    }


def _lowest_kept(logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Top-k, then top-p over what is left, as transformers orders them."""
    size = logits.shape[1]
    ranked = logits.sort(dim=-1, descending=True).values
    kth = ranked.gather(1, top_k.where(top_k > 0, size).clamp_(max=size).long() - 1)
    mass = ranked.masked_fill(ranked < kth, -torch.inf).softmax(dim=-1).cumsum(dim=-1)
    last = (mass < top_p).sum(dim=-1, keepdim=True).clamp_(max=size - 1)
    return torch.where(top_p < 1, torch.maximum(kth, ranked.gather(1, last)), kth)


def _gumbel_noise(seeds: Tensor, positions: Tensor, size: int) -> Tensor:
    streams = _mix(_mix(seeds.clone()) + positions * _GOLDEN)
    bits = _mix(streams + torch.arange(1, size + 1, device=seeds.device) * _GOLDEN)
    # Counted up from zero, where float32 is finest: the small values make the rare winners.
    uniform = bits.bitwise_and_(2**48 - 1).float().add_(0.5).mul_(2.0**-48).clamp_(max=1 - 2**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


_GOLDEN = signed(0x9E3779B97F4A7C15)


def _mix(state: Tensor) -> Tensor:
    """SplitMix64's output function, in place."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state ^= (state >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        state *= signed(factor)
    return state
