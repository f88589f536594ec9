"""Choose tokens from logits.

Sampling is Gumbel-max with noise that depends only on (seed, position, token id). A request's
tokens therefore do not depend on its batch, and the last-bit differences of a replay change a token
only where the two best candidates tie to within them.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from raysharded.protocol import NOT_FINITE, Logprob, Penalties, SamplingMetadata

ROWS_AT_ONCE = 16
BYTES_PER_LOGIT = 56
"""Of scratch memory, for the rows that are sampled at once."""

GREEDY_BELOW = 1e-5


def sample(
    logits: Tensor, sampling: list[SamplingMetadata]
) -> tuple[list[int], dict[int, Logprob]]:
    """One row of `logits` per entry of `sampling`."""
    best, tokens = logits.max(dim=-1)
    for rows in _batches([row for row, metadata in enumerate(sampling) if _is_shaped(metadata)]):
        index = torch.tensor(rows, device=logits.device)
        tokens[index] = _choose(logits[index].float(), [sampling[row] for row in rows])
    chosen: list[int] = torch.where(best.isfinite(), tokens, NOT_FINITE).tolist()
    for row, metadata in enumerate(sampling):
        if metadata.forced is not None and chosen[row] != NOT_FINITE:
            chosen[row] = metadata.forced
    logprobs: dict[int, Logprob] = {}
    asking = [row for row, metadata in enumerate(sampling) if metadata.logprobs is not None]
    for rows in _batches([row for row in asking if chosen[row] != NOT_FINITE]):
        counts = [sampling[row].logprobs or 0 for row in rows]
        scores = score(logits[rows], [chosen[row] for row in rows], counts)
        logprobs.update(zip(rows, scores, strict=True))
    return chosen, logprobs


def score(logits: Tensor, tokens: list[int], alternatives: list[int]) -> list[Logprob]:
    """For at most ROWS_AT_ONCE rows, each with its token and its number of alternatives."""
    table = logits.float().log_softmax(dim=-1).clamp_(min=torch.finfo(torch.float32).min)
    own = table.gather(1, torch.tensor(tokens, device=table.device)[:, None])[:, 0].tolist()
    values, ids = (x.tolist() for x in table.topk(min(max(alternatives), table.shape[1])))
    return [
        Logprob(own[row], dict(zip(ids[row][:count], values[row], strict=False)))
        for row, count in enumerate(alternatives)
    ]


def _batches(rows: list[int]) -> list[list[int]]:
    return [rows[start : start + ROWS_AT_ONCE] for start in range(0, len(rows), ROWS_AT_ONCE)]


def is_reshaped(metadata: SamplingMetadata) -> bool:
    return bool(metadata.penalties or metadata.bias or metadata.banned or metadata.allowed)


def _is_shaped(metadata: SamplingMetadata) -> bool:
    return is_reshaped(metadata) or metadata.temperature >= GREEDY_BELOW


def _choose(logits: Tensor, sampling: list[SamplingMetadata]) -> Tensor:
    for row, metadata in zip(logits, sampling, strict=True):
        if metadata.penalties:
            _penalize(row, metadata.penalties)
        if metadata.bias:
            row[list(metadata.bias)] += row.new_tensor(list(metadata.bias.values()))
        if metadata.banned:
            row[list(metadata.banned)] = -torch.inf
        if metadata.allowed:
            bits = np.unpackbits(np.frombuffer(metadata.allowed, np.uint8), bitorder="little")
            row.masked_fill_(torch.from_numpy(bits[: len(row)] == 0).to(row.device), -torch.inf)
    greedy = logits.argmax(dim=-1)
    if all(metadata.temperature < GREEDY_BELOW for metadata in sampling):
        return greedy

    size = logits.shape[1]
    settings = [
        (d.temperature, d.top_k if 0 < d.top_k < size else size, d.top_p, d.min_p) for d in sampling
    ]
    temperature, top_k, top_p, min_p = logits.new_tensor(settings).T[:, :, None]
    logits.sub_(logits.amax(dim=-1, keepdim=True)).div_(temperature.clamp(GREEDY_BELOW, 1e30))
    floor = min_p.log()
    if any(d.top_k > 0 or d.top_p < 1 for d in sampling):
        floor = torch.maximum(floor, _lowest_kept(logits, top_k.long(), top_p))
    logits.masked_fill_(logits < floor, -torch.inf).add_(
        _gumbel_noise(sampling, size, logits.device)
    )
    return torch.where(temperature[:, 0] < GREEDY_BELOW, greedy, logits.argmax(dim=-1))


def _penalize(row: Tensor, penalties: Penalties) -> None:
    history = torch.tensor(penalties.history, dtype=torch.long, device=row.device)
    seen = row[history]
    row[history] = torch.where(seen > 0, seen / penalties.repetition, seen * penalties.repetition)
    output = history[penalties.prompt_length :]
    counts = torch.zeros_like(row).index_add_(0, output, row.new_ones(len(output)))
    row.sub_(counts, alpha=penalties.frequency).sub_(counts.sign(), alpha=penalties.presence)


def _lowest_kept(logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Top-k, then top-p over what is left, as transformers orders them."""
    ranked = logits.sort(dim=-1, descending=True).values
    kth = ranked.gather(1, top_k - 1)
    mass = ranked.masked_fill(ranked < kth, -torch.inf).softmax(dim=-1).cumsum(dim=-1)
    last = (mass < top_p).sum(dim=-1, keepdim=True).clamp_(max=logits.shape[1] - 1)
    return torch.where(top_p < 1, torch.maximum(kth, ranked.gather(1, last)), kth)


def _gumbel_noise(sampling: list[SamplingMetadata], size: int, device: torch.device) -> Tensor:
    keys = torch.tensor([(_signed(d.seed), d.position) for d in sampling])
    streams = _mix(_mix(keys[:, 0].clone()) + keys[:, 1] * _GOLDEN).to(device)
    bits = _mix(streams[:, None] + torch.arange(1, size + 1, device=device) * _GOLDEN)
    # Counted up from zero, where float32 is finest: the small values make the rare winners.
    uniform = bits.bitwise_and_(2**48 - 1).float().add_(0.5).mul_(2.0**-48).clamp_(max=1 - 2**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


_GOLDEN = _signed(0x9E3779B97F4A7C15)


def _mix(state: Tensor) -> Tensor:
    """SplitMix64's output function, in place."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state ^= (state >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        state *= _signed(factor)
    return state
