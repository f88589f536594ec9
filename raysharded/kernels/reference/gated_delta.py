"""The gated delta rule in plain PyTorch, which autograd can differentiate."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm, silu, softplus

from raysharded.kernels.gated_delta import (
    CHUNK,
    L2_EPSILON,
    DeltaInputs,
    DeltaState,
    DeltaWeights,
)
from raysharded.kernels.interface import Packing
from raysharded.kernels.recurrent import StateMetadata
from raysharded.kernels.reference import causal_conv


def gated_delta(
    inputs: DeltaInputs, weights: DeltaWeights, state: DeltaState, batch: StateMetadata
) -> Tensor:
    out = inputs.gate.new_empty(inputs.gate.shape)
    for tokens, row, position, drafts in batch.sequences():
        history, matrix, settled = state.history[row], state.matrix[row], tokens.stop - drafts
        if position == 0:
            history.zero_()
            matrix.zero_()
        # A chunk at a time, so that the temporary tensors stay small.
        for start in range(tokens.start, settled, CHUNK):
            chunk = slice(start, min(start + CHUNK, settled))
            out[chunk], updated, _ = advance(inputs.select(chunk), weights, history, matrix)
            causal_conv.remember(inputs.qkv[chunk], weights.conv, history, drafts=0)
            matrix.copy_(updated)
        if drafts:
            chunk = slice(settled, tokens.stop)
            out[chunk], _, updates = advance(inputs.select(chunk), weights, history, matrix)
            causal_conv.remember(inputs.qkv[chunk], weights.conv, history, drafts)
            for target, update in zip(state[2:], updates, strict=True):
                target[row, :drafts] = update
    return out


def packed_gated_delta(qkvz: Tensor, ba: Tensor, weights: DeltaWeights, packing: Packing) -> Tensor:
    inputs, lengths = DeltaInputs.of(qkvz, ba, weights), [*filter(None, packing.lengths)]
    history = qkvz.new_zeros(weights.conv.reach, inputs.qkv.shape[1])
    matrix = qkvz.new_zeros(weights.sizes[1:], dtype=torch.float32)
    examples = zip(*(each.split(lengths) for each in inputs), strict=True)
    return torch.cat([advance(DeltaInputs(*own), weights, history, matrix)[0] for own in examples])


def advance(
    inputs: DeltaInputs, weights: DeltaWeights, history: Tensor, matrix: Tensor
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor, Tensor]]:
    """Some tokens of one sequence. Gives their output, the state after them, and each token's
    key, delta and log of the decay."""
    tokens, (heads, key_size, value_size) = len(inputs.qkv), matrix.shape
    mixed = causal_conv.convolve(inputs.qkv, weights.conv, history)
    qk, values = mixed.split([2 * weights.num_key_heads * key_size, heads * value_size], 1)
    qk = qk.view(tokens, 2, -1, key_size)
    qk = qk * (qk.square().sum(-1, keepdim=True) + L2_EPSILON).rsqrt()
    queries, keys = qk.repeat_interleave(heads // weights.num_key_heads, 2).unbind(1)
    log_decays = weights.decay_rates * softplus(inputs.time_step.float() + weights.time_step_bias)
    betas = inputs.beta.float().sigmoid()
    solve = _one_token if tokens == 1 else _in_chunks
    q, k, v = (x.transpose(0, 1) for x in (queries, keys, values.view(tokens, heads, -1)))
    out, deltas, matrix = solve(q, k, v, betas.T[..., None], log_decays.T[..., None], matrix)

    out = rms_norm(out.transpose(0, 1) * key_size**-0.5, (value_size,), eps=weights.eps)
    gate = inputs.gate.float()
    out = (out * weights.norm).flatten(1) * (silu(gate) if weights.gate_is_silu else gate.sigmoid())
    return out.to(inputs.gate.dtype), matrix, (qk[:, 1], deltas.transpose(0, 1), log_decays)


def _one_token(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    state = state * log_decay.exp()
    delta = beta * (v - k @ state)
    state = state.addcmul(k.mT, delta)
    return q @ state, delta, state


def _in_chunks(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Operands are [heads, tokens, size]. A delta depends linearly on the earlier ones of its
    chunk, so a triangular solve gives them all, apart from the share of the state before it."""
    tokens = q.shape[1]
    size = min(CHUNK, tokens)
    q, k, v, beta, log_decay = (
        pad(x, (0, 0, 0, -tokens % size)).unflatten(1, (-1, size)).transpose(0, 1)
        for x in (q, k, v, beta, log_decay)
    )
    totals = log_decay.cumsum(2)
    later = q.new_ones(size, size, dtype=torch.bool).triu(1)
    between = (totals - totals.mT).masked_fill(later, -torch.inf).exp()
    solved = torch.linalg.solve_triangular(
        k @ k.mT * between * beta,
        torch.cat((v, k * totals.exp()), -1) * beta,
        upper=False,
        unitriangular=True,
    )
    chunks = zip(
        *solved.split([v.shape[-1], k.shape[-1]], -1),
        q * totals.exp(),
        k * between[:, :, -1:].mT,
        totals[:, :, -1:].exp(),
        strict=True,
    )
    read, deltas = [], []
    for own, erasing, reading, writing, decay in chunks:
        read.append(reading @ state)
        deltas.append(own.baddbmm(erasing, state, alpha=-1))
        state = (state * decay).baddbmm(writing.mT, deltas[-1])
    out = torch.stack(read) + q @ k.mT * between @ (stacked := torch.stack(deltas))
    out, stacked = (x.transpose(0, 1).flatten(1, 2)[:, :tokens] for x in (out, stacked))
    return out, stacked, state


def accept_drafts(state: DeltaState, accepted: Tensor) -> None:
    causal_conv.accept_drafts(state.history, accepted)
    for row, count in accepted.tolist():
        _apply_updates(DeltaState(*(each[row] for each in state)), count)


def _apply_updates(state: DeltaState, count: int) -> None:
    """For one row of several layers, which are the leading dimension."""
    heads = state.matrix.shape[1]
    totals = state.draft_log_decays[:, :count].cumsum(1)
    keys = state.draft_keys[:, :count].repeat_interleave(heads // state.draft_keys.shape[2], 2)
    deltas = state.draft_deltas[:, :count] * (totals[:, -1:] - totals).exp()[..., None]
    matrices = state.matrix.flatten(0, 1).mul_(totals[:, -1].exp().view(-1, 1, 1))
    matrices.baddbmm_(keys.permute(0, 2, 3, 1).flatten(0, 1), deltas.transpose(1, 2).flatten(0, 1))
