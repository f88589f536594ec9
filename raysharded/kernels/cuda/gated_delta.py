"""The gated delta rule: token by token for decoding, and on the tensor cores for prompts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.causal_conv import accept_drafts as accept_conv_drafts
from raysharded.kernels.cuda.causal_conv import causal_conv
from raysharded.kernels.cuda.overlap import OVERLAP, await_predecessor
from raysharded.kernels.gated_delta import (
    CHUNK,
    L2_EPSILON,
    DeltaInputs,
    DeltaState,
    DeltaWeights,
)
from raysharded.kernels.recurrent import StateMetadata

_L2_EPSILON = tl.constexpr(L2_EPSILON)
_BLOCK_VALUES, _NORM_ROWS = 32, 4


@triton.jit
def log_decay_of(time_step: tl.tensor, bias: tl.tensor, rate: tl.tensor) -> tl.tensor:
    x = time_step.to(tl.float32) + bias
    small = tl.exp(-tl.abs(x))
    # log(1 + small) would round to 0 where the rate, which may be large, still counts.
    rest = tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return rate * (tl.maximum(x, 0.0) + rest)


@triton.jit
def _unit_length(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, len(x.shape) - 1, keep_dims=True) + _L2_EPSILON)


@triton.jit
def _delta_steps(
    qkv: tl.tensor,
    betas: tl.tensor,
    time_steps: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    matrices: tl.tensor,
    draft_keys: tl.tensor,
    draft_deltas: tl.tensor,
    draft_log_decays: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    rows: tl.tensor,
    first_positions: tl.tensor,
    num_drafts: tl.tensor,
    BETA_STRIDE: tl.constexpr,
    MATRIX_STRIDE: tl.constexpr,
    ROW_DRAFTS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
) -> None:
    """A program holds some columns of one head's state in registers."""
    head, sequence = tl.program_id(1), tl.program_id(2)
    key_head = head // (HEADS // KEY_HEADS)
    i, j = tl.arange(0, KEY_SIZE), tl.program_id(0) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)
    rate, bias = tl.load(rates + head), tl.load(biases + head)
    first, stop = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    row, settled = tl.load(rows + sequence).to(tl.int64), stop - tl.load(num_drafts + sequence)
    matrix = matrices + row * MATRIX_STRIDE + head * KEY_SIZE * VALUE_SIZE
    at = i[:, None] * VALUE_SIZE + j
    stored_rows = tl.where(tl.load(first_positions + sequence) > 0, KEY_SIZE, 0)
    state = tl.load(matrix + at, i[:, None] < stored_rows, 0.0)
    await_predecessor()
    if first >= stop and sequence >= first:  # Padding has as many sequences as tokens, or more.
        tl.store(out + (sequence * HEADS + head) * VALUE_SIZE + j, 0.0)

    for token in range(first, stop):
        own = qkv + token * (2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE)
        q = _unit_length(tl.load(own + key_head * KEY_SIZE + i))
        k = _unit_length(tl.load(own + (KEY_HEADS + key_head) * KEY_SIZE + i))
        v = tl.load(own + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + j).to(tl.float32)
        beta = tl.sigmoid(tl.load(betas + token * BETA_STRIDE + head).to(tl.float32))
        log_decay = log_decay_of(tl.load(time_steps + token * BETA_STRIDE + head), bias, rate)

        state *= tl.exp(log_decay)
        delta = beta * (v - tl.sum(state * k[:, None], 0))
        state += k[:, None] * delta[None, :]
        if token == settled - 1:
            tl.store(matrix + at, state)
        if token >= settled:
            draft = row * ROW_DRAFTS + token - settled
            tl.store(draft_keys + (draft * KEY_HEADS + key_head) * KEY_SIZE + i, k)
            tl.store(draft_deltas + (draft * HEADS + head) * VALUE_SIZE + j, delta)
            tl.store(draft_log_decays + draft * HEADS + head, log_decay)
        tl.store(out + (token * HEADS + head) * VALUE_SIZE + j, tl.sum(state * q[:, None], 0))


@triton.jit
def unit_lower_inverse(lower: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Of the identity plus a strictly lower triangle. Each round joins pairs of inverted blocks
    on the diagonal. Summing the triangle's powers would overflow where keys repeat. The inverse's
    entries are at most 1, so float16 holds them as exactly as TF32 would."""
    i, j = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -lower, 0.0))
    width = 2
    while width < SIZE:
        joining = tl.where((i // width) ^ (j // width) == 1, lower, 0.0).to(tl.float16)
        rounded = inverse.to(tl.float16)
        inverse -= tl.dot(tl.dot(rounded, joining).to(tl.float16), rounded)
        width *= 2
    return inverse


@triton.jit(do_not_specialize=["first_sequence"])
def _solve_chunks(
    qkv: tl.tensor,
    betas: tl.tensor,
    time_steps: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    factors: tl.tensor,
    scores: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    first_sequence: int,
    BETA_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Whatever does not depend on the state, for all chunks at once. `factors` get what erases
    from the state, what reads it and what writes to it; `out` gets the deltas of an empty state."""
    head, sequence = tl.program_id(0), first_sequence + tl.program_id(2)
    first = tl.load(query_starts + sequence) + tl.program_id(1) * CHUNK
    stop = tl.load(query_starts + sequence + 1)
    if first >= stop:
        return
    dtype: tl.constexpr = qkv.dtype.element_ty
    lane, i, j = tl.arange(0, CHUNK), tl.arange(0, KEY_SIZE), tl.arange(0, VALUE_SIZE)
    token = (first + lane).to(tl.int64)
    live, place = token < stop, (token * HEADS + head)[:, None]
    beta = tl.sigmoid(tl.load(betas + token * BETA_STRIDE + head, live, 0.0).to(tl.float32))
    time_step = tl.load(time_steps + token * BETA_STRIDE + head, live, 0.0)
    log_decay = log_decay_of(time_step, tl.load(biases + head), tl.load(rates + head))
    log_decay = tl.where(live, log_decay, 0.0)
    total, whole = tl.cumsum(log_decay, 0), tl.sum(log_decay)
    between = tl.exp(tl.minimum(total[:, None] - total[None, :], 0.0))
    tl.store(log_totals + first * HEADS + head, whole)

    own = qkv + token[:, None] * (2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE)
    of_head, inside = own + head // (HEADS // KEY_HEADS) * KEY_SIZE + i, live[:, None]
    k = _unit_length(tl.load(of_head + KEY_HEADS * KEY_SIZE, inside, 0.0)).to(dtype)
    q = _unit_length(tl.load(of_head, inside, 0.0)).to(dtype)
    attention = tl.where(lane[:, None] >= lane, tl.dot(q, tl.trans(k)) * between, 0.0)
    tl.store(scores + place * CHUNK + lane, attention, inside)
    factor = factors + place * 3 * KEY_SIZE + i
    tl.store(factor + KEY_SIZE, q * tl.exp(total)[:, None], inside)
    tl.store(factor + 2 * KEY_SIZE, k * tl.exp(tl.minimum(whole - total, 0.0))[:, None], inside)

    lower = tl.where(lane[:, None] > lane, tl.dot(k, tl.trans(k)) * between * beta[:, None], 0.0)
    solver = unit_lower_inverse(lower, CHUNK) * beta[None, :]
    tl.store(factor, tl.dot((solver * tl.exp(total)[None, :]).to(dtype), k), inside)
    v = tl.load(own + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + j, inside, 0.0)
    tl.store(out + place * VALUE_SIZE + j, tl.dot(solver.to(dtype), v), inside)


@triton.jit(do_not_specialize=["first_sequence"])
def _scan_chunks(
    factors: tl.tensor,
    scores: tl.tensor,
    log_totals: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    rows: tl.tensor,
    first_positions: tl.tensor,
    first_sequence: int,
    MATRIX_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
) -> None:
    """Carries some columns of one head's state through the chunks, and overwrites `out`."""
    head, sequence = tl.program_id(1), first_sequence + tl.program_id(2)
    dtype: tl.constexpr = factors.dtype.element_ty
    lane, i = tl.arange(0, CHUNK), tl.arange(0, KEY_SIZE)
    j = tl.program_id(0) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)
    row, stop = tl.load(rows + sequence).to(tl.int64), tl.load(query_starts + sequence + 1)
    if tl.load(query_starts + sequence) >= stop:  # Padding has no row of its own.
        return
    matrix = matrices + row * MATRIX_STRIDE + (head * KEY_SIZE + i[:, None]) * VALUE_SIZE + j
    state = tl.where(tl.load(first_positions + sequence) > 0, tl.load(matrix), 0.0)
    for first in range(tl.load(query_starts + sequence), stop, CHUNK):
        token = (first + lane).to(tl.int64)[:, None]
        live, place = token < stop, token * HEADS + head
        factor, own = factors + place * 3 * KEY_SIZE + i, out + place * VALUE_SIZE + j
        rounded = state.to(dtype)
        erased = tl.dot(tl.load(factor, live, 0.0), rounded)
        deltas = (tl.load(own, live, 0.0) - erased).to(dtype)
        read = tl.dot(tl.load(factor + KEY_SIZE, live, 0.0), rounded)
        read = tl.dot(tl.load(scores + place * CHUNK + lane, live, 0.0), deltas, read)
        tl.store(own, read, live)
        state *= tl.exp(tl.load(log_totals + first * HEADS + head))
        state = tl.dot(tl.trans(tl.load(factor + 2 * KEY_SIZE, live, 0.0)), deltas, state)
    tl.store(matrix, state)


@triton.jit
def _gated_norm(
    out: tl.tensor,
    gates: tl.tensor,
    gains: tl.tensor,
    eps: float,
    scale: float,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    token, j = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)[None, :]
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    own, live = out + (token * HEADS + head) * SIZE + j, head < HEADS
    gain = tl.load(gains + j).to(tl.float32)
    await_predecessor()
    gate = tl.load(gates + token * GATE_STRIDE + head * SIZE + j, live, 0.0).to(tl.float32)
    x = tl.load(own, live, 0.0).to(tl.float32) * scale
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps)
    tl.store(own, x * gain * tl.sigmoid(gate) * (gate if SILU else 1.0), live)


def gated_norm(out: Tensor, gates: Tensor, weights: DeltaWeights) -> None:
    """In place."""
    _, heads, key_size, value_size = weights.sizes
    _gated_norm[(len(out), -(-heads // _NORM_ROWS))](
        *(out, gates, weights.norm, weights.eps, key_size**-0.5),
        *(gates.stride(0), heads, value_size, weights.gate_is_silu, _NORM_ROWS),
        num_warps=1,
        launch_pdl=OVERLAP,
    )


def gated_delta(
    inputs: DeltaInputs, weights: DeltaWeights, state: DeltaState, batch: StateMetadata
) -> Tensor:
    _, heads, key_size, value_size = state.matrix.shape
    qkv = causal_conv(inputs.qkv, weights.conv, state.history, batch)
    out, tokens, stepwise = qkv.new_empty(inputs.gate.shape), len(qkv), batch.num_stepwise
    decay = (inputs.beta, inputs.time_step, weights.decay_rates, weights.time_step_bias)
    sizes, matrix_stride = (heads, key_size, value_size), state.matrix.stride(0)
    beta_stride, block = inputs.beta.stride(0), min(_BLOCK_VALUES, value_size)
    if stepwise:
        _delta_steps[(value_size // block, heads, stepwise)](
            *(qkv, *decay, *state[1:], out),
            *(batch.query_starts, batch.rows, batch.first_positions, batch.num_drafts),
            *(beta_stride, matrix_stride, state.draft_log_decays.stride(0) // heads),
            *(weights.num_key_heads, *sizes, block),
            num_stages=1,
            maxnreg=80,  # Six programs to a processor hide each other's waits for memory.
            launch_pdl=OVERLAP,
        )
    if prompts := len(batch.rows) - stepwise:
        factors = qkv.new_empty(tokens, heads, 3, key_size)
        scores = qkv.new_empty(tokens, heads, CHUNK)
        log_totals = qkv.new_empty(tokens, heads, dtype=torch.float32)
        _solve_chunks[(heads, -(-batch.longest_query // CHUNK), prompts)](
            *(qkv, *decay, factors, scores, log_totals, out, batch.query_starts, stepwise),
            *(beta_stride, weights.num_key_heads, *sizes, CHUNK),
            num_warps=8,
        )
        _scan_chunks[(value_size // block, heads, prompts)](
            *(factors, scores, log_totals, state.matrix, out),
            *(batch.query_starts, batch.rows, batch.first_positions, stepwise),
            *(matrix_stride, *sizes, CHUNK, block),
            num_stages=2,
        )
    gated_norm(out, inputs.gate, weights)
    return out


@triton.jit
def _apply_updates(
    matrices: tl.tensor,
    draft_keys: tl.tensor,
    draft_deltas: tl.tensor,
    draft_log_decays: tl.tensor,
    accepted: tl.tensor,
    DRAFTS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """A program repeats `_delta_steps`' updates on some rows of one head's state."""
    row, count = (
        tl.load(accepted + 2 * tl.program_id(2)),
        tl.load(accepted + 2 * tl.program_id(2) + 1),
    )
    matrix = row.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    stack, head = matrix // HEADS, matrix % HEADS
    i, j = tl.program_id(0) * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS), tl.arange(0, VALUE_SIZE)
    own = matrices + (matrix * KEY_SIZE + i[:, None]) * VALUE_SIZE + j
    state = tl.load(own)
    for index in range(count):
        draft = stack * DRAFTS + index
        k = tl.load(draft_keys + (draft * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_SIZE + i)
        delta = tl.load(draft_deltas + (draft * HEADS + head) * VALUE_SIZE + j)
        state *= tl.exp(tl.load(draft_log_decays + draft * HEADS + head))
        state += k[:, None] * delta[None, :]
    tl.store(own, state)


def accept_drafts(state: DeltaState, accepted: Tensor) -> None:
    accept_conv_drafts(state.history, accepted)
    _, layers, heads, key_size, value_size = state.matrix.shape
    (drafts, key_heads), block = state.draft_keys.shape[2:4], min(_BLOCK_VALUES, key_size)
    _apply_updates[(key_size // block, layers * heads, len(accepted))](
        *state[1:], accepted, drafts, key_heads, heads, key_size, value_size, block
    )
