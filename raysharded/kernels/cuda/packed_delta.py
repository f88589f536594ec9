"""The gated delta rule over packed examples, with its backward pass.

Chunks are cut without regard to examples: at an example's first token, the state decays to zero.
For one head and one chunk, with the state S before it:

    deltas = solver @ (values - entering * keys @ S)
    output = entering * queries @ S + scores @ deltas
    next S = entering[-1] * S + keys.T @ (leaving * deltas)

`entering` is the decay from the chunk's start to each token, and `leaving` from there to its end.
The backward pass computes each chunk's S again, so that none is held between the passes. States
are [value size, key size] here.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd import Function

from raysharded.kernels.cuda.gated_delta import gated_norm, log_decay_of, unit_lower_inverse
from raysharded.kernels.cuda.packed_conv import UnitHeads, convolve, convolve_backward
from raysharded.kernels.cuda.packing import first_seen, token_bounds
from raysharded.kernels.gated_delta import CHUNK, DeltaInputs, DeltaWeights
from raysharded.kernels.interface import Packing

_CHUNK = tl.constexpr(CHUNK)
_BLOCK_VALUES, _BLOCK_KEYS, _NORM_ROWS = 32, 32, 4


@triton.jit
def _rows(
    matrix: tl.tensor, chunk: tl.tensor, tokens: int, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple:
    """Pointers to the leading columns of a chunk's rows, and which of those rows exist."""
    lane, first = tl.arange(0, _CHUNK)[:, None], tl.cast(chunk, tl.int64) * _CHUNK
    at = matrix + first * WIDTH + (lane * WIDTH + tl.arange(0, COLUMNS)[None, :])
    return at, lane < tokens - chunk * _CHUNK


@triton.jit
def _load_rows(
    matrix: tl.tensor, chunk: tl.tensor, tokens: int, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    at, live = _rows(matrix, chunk, tokens, WIDTH, COLUMNS)
    return tl.load(at, live, 0.0)


@triton.jit
def _store_rows(
    matrix: tl.tensor, chunk: tl.tensor, tokens: int, WIDTH: tl.constexpr, values: tl.tensor
) -> None:
    at, live = _rows(matrix, chunk, tokens, WIDTH, values.shape[1])
    tl.store(at, values, live)


@triton.jit
def _square(squares: tl.tensor, place: tl.tensor) -> tl.tensor:
    lane = tl.arange(0, _CHUNK)
    return squares + place * _CHUNK * _CHUNK + (lane[:, None] * _CHUNK + lane[None, :])


@triton.jit
def _decays_between(totals: tl.tensor, firsts: tl.tensor) -> tl.tensor:
    """From each column's token to each row's. `firsts` count from the chunk's start."""
    lane = tl.arange(0, _CHUNK)
    seen = (lane[None, :] <= lane[:, None]) & (lane[None, :] >= firsts[:, None])
    return tl.where(seen, tl.exp(tl.minimum(totals[:, None] - totals[None, :], 0.0)), 0.0)


@triton.jit(do_not_specialize=["tokens"])
def _solve_packed(
    qkv: tl.tensor,
    ba: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    bounds: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    decays: tl.tensor,
    tokens: int,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    head, chunk, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, _CHUNK)
    token, place = chunk * _CHUNK + lane, chunk.to(tl.int64) * HEADS + head
    live, own = token < tokens, ba + token * 2 * HEADS + head
    beta = tl.sigmoid(tl.load(own, live, 0.0).to(tl.float32))
    time_step = tl.load(own + HEADS, live, 0.0)
    log_decay = log_decay_of(time_step, tl.load(biases + head), tl.load(rates + head))
    totals = tl.cumsum(tl.where(live, log_decay, 0.0), 0)
    whole = tl.sum(tl.where(lane == _CHUNK - 1, totals, 0.0))
    firsts = first_seen(bounds, token, tokens) - chunk * _CHUNK
    own = decays + place * 3 * _CHUNK + lane
    tl.store(own, tl.where(firsts < 0, tl.exp(totals), 0.0))
    leaving = tl.exp(tl.minimum(whole - totals, 0.0))
    tl.store(own + _CHUNK, tl.where(lane >= tl.max(firsts), leaving, 0.0))
    tl.store(own + 2 * _CHUNK, totals)

    queries = qkv + head // (HEADS // KEY_HEADS) * KEY_SIZE
    q = _load_rows(queries, chunk, tokens, WIDTH, KEY_SIZE)
    k = _load_rows(queries + KEY_HEADS * KEY_SIZE, chunk, tokens, WIDTH, KEY_SIZE)
    between = _decays_between(totals, firsts)
    tl.store(_square(scores, place), tl.dot(q, tl.trans(k)) * between)
    lower = tl.where(lane[:, None] > lane, tl.dot(k, tl.trans(k)) * between * beta[:, None], 0.0)
    tl.store(_square(solvers, place), unit_lower_inverse(lower, _CHUNK) * beta[None, :])


@triton.jit(do_not_specialize=["tokens"])
def _scan_packed(
    qkv: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    decays: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    deltas: tl.tensor,
    tokens: int,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Carries some values of one head's state through the chunks. `states` and `deltas` are only
    for the backward pass."""
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    dtype: tl.constexpr = qkv.dtype.element_ty
    head, lane = tl.program_id(1), tl.arange(0, _CHUNK)
    queries = qkv + head // (HEADS // KEY_HEADS) * KEY_SIZE
    column = head * VALUE_SIZE + tl.program_id(0) * BLOCK
    in_state = (column + tl.arange(0, BLOCK))[:, None] * KEY_SIZE + tl.arange(0, KEY_SIZE)
    state = tl.zeros((BLOCK, KEY_SIZE), tl.float32)
    for chunk in range(tl.cdiv(tokens, _CHUNK)):
        place = tl.cast(chunk, tl.int64) * HEADS + head
        q = _load_rows(queries, chunk, tokens, WIDTH, KEY_SIZE)
        k = _load_rows(queries + KEY_HEADS * KEY_SIZE, chunk, tokens, WIDTH, KEY_SIZE)
        v = _load_rows(qkv + 2 * KEY_HEADS * KEY_SIZE + column, chunk, tokens, WIDTH, BLOCK)
        own = decays + place * 3 * _CHUNK
        entering, leaving = tl.load(own + lane)[None, :], tl.load(own + _CHUNK + lane)[None, :]
        rounded = state.to(dtype)
        unknown = (tl.trans(v) - tl.dot(rounded, tl.trans(k)) * entering).to(dtype)
        delta = tl.dot(unknown, tl.trans(tl.load(_square(solvers, place))))
        read = tl.dot(rounded, tl.trans(q)) * entering
        read = tl.dot(delta.to(dtype), tl.trans(tl.load(_square(scores, place))), read)
        state = tl.dot((delta * leaving).to(dtype), k, state * tl.load(own + _CHUNK - 1))
        _store_rows(out + column, chunk, tokens, HEADS * VALUE_SIZE, tl.trans(read))
        if states is not None:
            tl.store(states + (place - head) * VALUE_SIZE * KEY_SIZE + in_state, rounded)
            _store_rows(deltas + column, chunk, tokens, HEADS * VALUE_SIZE, tl.trans(delta))


@triton.jit
def _gated_norm_backward(
    gradient: tl.tensor,
    out: tl.tensor,
    gates: tl.tensor,
    gains: tl.tensor,
    of_gates: tl.tensor,
    eps: float,
    scale: float,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """It replaces `out`, the norm's input, by its gradient."""
    token, j = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)[None, :]
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    at, live = (token * HEADS + head) * SIZE + j, head < HEADS
    gate_at = token * GATE_STRIDE + head * SIZE + j
    gate = tl.load(gates + gate_at, live, 0.0).to(tl.float32)
    passed = tl.load(gradient + at, live, 0.0).to(tl.float32) * tl.load(gains + j).to(tl.float32)
    x = tl.load(out + at, live, 0.0).to(tl.float32) * scale
    shrink = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps)
    x *= shrink
    opening = tl.sigmoid(gate)
    passed *= opening
    slope = 1 + gate * (1 - opening) if SILU else 1 - opening
    tl.store(of_gates + gate_at, passed * x * slope, live)
    if SILU:
        passed *= gate
    along = tl.sum(x * passed, 1, keep_dims=True) / SIZE
    tl.store(out + at, (passed - x * along) * (shrink * scale), live)


@triton.jit(do_not_specialize=["tokens"])
def _scan_backward(
    qkv: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    decays: tl.tensor,
    of_out: tl.tensor,
    of_states: tl.tensor,
    of_qkv: tl.tensor,
    tokens: int,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """From the last chunk to the first: the gradients of the state after it, and of its values."""
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    dtype: tl.constexpr = qkv.dtype.element_ty
    head, lane, chunks = tl.program_id(1), tl.arange(0, _CHUNK), tl.cdiv(tokens, _CHUNK)
    queries = qkv + head // (HEADS // KEY_HEADS) * KEY_SIZE
    column = head * VALUE_SIZE + tl.program_id(0) * BLOCK
    in_state = (column + tl.arange(0, BLOCK))[:, None] * KEY_SIZE + tl.arange(0, KEY_SIZE)
    of_state = tl.zeros((BLOCK, KEY_SIZE), tl.float32)
    for done in range(chunks):
        chunk = chunks - 1 - done
        place = chunk.to(tl.int64) * HEADS + head
        q = _load_rows(queries, chunk, tokens, WIDTH, KEY_SIZE)
        k = _load_rows(queries + KEY_HEADS * KEY_SIZE, chunk, tokens, WIDTH, KEY_SIZE)
        of_read = tl.trans(_load_rows(of_out + column, chunk, tokens, HEADS * VALUE_SIZE, BLOCK))
        own = decays + place * 3 * _CHUNK
        entering, leaving = tl.load(own + lane)[None, :], tl.load(own + _CHUNK + lane)[None, :]
        rounded = of_state.to(dtype)
        of_delta = tl.dot(rounded, tl.trans(k)) * leaving
        of_delta = tl.dot(of_read, tl.load(_square(scores, place)), of_delta)
        of_v = tl.dot(of_delta.to(dtype), tl.load(_square(solvers, place)))
        of_state *= tl.load(own + _CHUNK - 1)
        of_state = tl.dot((of_read * entering).to(dtype), q, of_state)
        of_state = tl.dot((of_v * -entering).to(dtype), k, of_state)
        tl.store(of_states + (place - head) * VALUE_SIZE * KEY_SIZE + in_state, rounded)
        of_values = of_qkv + 2 * KEY_HEADS * KEY_SIZE + column
        _store_rows(of_values, chunk, tokens, WIDTH, tl.trans(of_v))


@triton.jit(do_not_specialize=["tokens"])
def _backward_across_chunks(
    qkv: tl.tensor,
    decays: tl.tensor,
    states: tl.tensor,
    deltas: tl.tensor,
    of_out: tl.tensor,
    of_states: tl.tensor,
    of_qkv: tl.tensor,
    of_totals: tl.tensor,
    tokens: int,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """What reaches some channels of a chunk's queries and keys, and the running totals of its log
    decays, by way of the states before and after it."""
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    VALUES: tl.constexpr = HEADS * VALUE_SIZE
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    block, key_head, chunk = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    lane, column = tl.arange(0, _CHUNK), key_head * KEY_SIZE + block * BLOCK
    q = _load_rows(qkv + column, chunk, tokens, WIDTH, BLOCK)
    k = _load_rows(qkv + KEY_HEADS * KEY_SIZE + column, chunk, tokens, WIDTH, BLOCK)
    in_state = tl.arange(0, VALUE_SIZE)[:, None] * KEY_SIZE + block * BLOCK + tl.arange(0, BLOCK)
    of_q, of_k = tl.zeros((_CHUNK, BLOCK), tl.float32), tl.zeros((_CHUNK, BLOCK), tl.float32)
    for member in range(GROUP):
        head = key_head * GROUP + member
        place, first = chunk.to(tl.int64) * HEADS + head, head * VALUE_SIZE
        own = decays + place * 3 * _CHUNK
        entering, leaving = tl.load(own + lane)[:, None], tl.load(own + _CHUNK + lane)[:, None]
        state = tl.load(states + place * VALUE_SIZE * KEY_SIZE + in_state)
        of_read = _load_rows(of_out + first, chunk, tokens, VALUES, VALUE_SIZE)
        reading = tl.dot(of_read, state) * entering
        of_values = of_qkv + 2 * KEY_HEADS * KEY_SIZE + first
        erasing = tl.dot(_load_rows(of_values, chunk, tokens, WIDTH, VALUE_SIZE), state) * entering
        of_q += reading
        of_k -= erasing
        of_total = tl.sum(reading * q - erasing * k, 1)

        of_state = tl.load(of_states + place * VALUE_SIZE * KEY_SIZE + in_state)
        delta = _load_rows(deltas + first, chunk, tokens, VALUES, VALUE_SIZE)
        writing = tl.dot(delta, of_state) * leaving
        of_k += writing
        written = tl.sum(writing * k, 1)
        carried = tl.sum(state.to(tl.float32) * of_state.to(tl.float32))
        of_whole = tl.sum(written) + carried * tl.load(own + _CHUNK - 1)
        of_total += tl.where(lane == _CHUNK - 1, of_whole, 0.0) - written
        tl.store(of_totals + (place * (KEY_SIZE // BLOCK) + block) * _CHUNK + lane, of_total)
    _store_rows(of_qkv + column, chunk, tokens, WIDTH, of_q)
    _store_rows(of_qkv + KEY_HEADS * KEY_SIZE + column, chunk, tokens, WIDTH, of_k)


@triton.jit(do_not_specialize=["tokens"])
def _backward_within_chunks(
    qkv: tl.tensor,
    ba: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    bounds: tl.tensor,
    decays: tl.tensor,
    deltas: tl.tensor,
    of_out: tl.tensor,
    of_totals: tl.tensor,
    of_qkv: tl.tensor,
    of_ba: tl.tensor,
    tokens: int,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_BLOCKS: tl.constexpr,
) -> None:
    """Adds what reaches queries, keys and decays by way of the scores and the solver."""
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    VALUES: tl.constexpr = HEADS * VALUE_SIZE
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    dtype: tl.constexpr = qkv.dtype.element_ty
    key_head, chunk, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, _CHUNK)
    token, earlier = chunk * _CHUNK + lane, lane[None, :] < lane[:, None]
    live, firsts = token < tokens, first_seen(bounds, token, tokens) - chunk * _CHUNK
    queries, keys = key_head * KEY_SIZE, (KEY_HEADS + key_head) * KEY_SIZE
    q = _load_rows(qkv + queries, chunk, tokens, WIDTH, KEY_SIZE)
    k = _load_rows(qkv + keys, chunk, tokens, WIDTH, KEY_SIZE)
    qk, kk = tl.dot(q, tl.trans(k)).to(dtype), tl.dot(k, tl.trans(k)).to(dtype)
    of_qk, of_kk = tl.zeros((_CHUNK, _CHUNK), tl.float32), tl.zeros((_CHUNK, _CHUNK), tl.float32)
    for member in range(GROUP):
        head = key_head * GROUP + member
        place, first = chunk.to(tl.int64) * HEADS + head, head * VALUE_SIZE
        between = _decays_between(tl.load(decays + (place * 3 + 2) * _CHUNK + lane), firsts)
        delta = tl.trans(_load_rows(deltas + first, chunk, tokens, VALUES, VALUE_SIZE))
        of_read = _load_rows(of_out + first, chunk, tokens, VALUES, VALUE_SIZE)
        reading = tl.dot(of_read, delta) * between
        of_values = of_qkv + 2 * KEY_HEADS * KEY_SIZE + first
        erasing = tl.dot(_load_rows(of_values, chunk, tokens, WIDTH, VALUE_SIZE), delta) * between
        of_qk += reading
        of_kk -= tl.where(earlier, erasing, 0.0)

        # A delta and its value's gradient both have beta as a factor, and (1 - beta) / beta is
        # the exponential of the negated logit.
        at = token * 2 * HEADS + head
        odds = tl.exp(tl.minimum(-tl.load(ba + at, live, 0.0).to(tl.float32), 60.0))
        diagonal = tl.sum(tl.where(lane[None, :] == lane[:, None], erasing, 0.0), 1)
        tl.store(of_ba + at, diagonal * odds, live)

        pairs = tl.where(earlier, reading * qk - erasing * kk, 0.0)
        of_total = tl.sum(pairs, 1) - tl.sum(pairs, 0)
        for block in tl.static_range(KEY_BLOCKS):
            of_total += tl.load(of_totals + (place * KEY_BLOCKS + block) * _CHUNK + lane)
        time_step = tl.load(ba + at + HEADS, live, 0.0).to(tl.float32) + tl.load(biases + head)
        slope = tl.load(rates + head) * tl.sigmoid(time_step)
        tl.store(of_ba + at + HEADS, tl.cumsum(of_total, 0, reverse=True) * slope, live)

    of_scores, of_lower = of_qk.to(dtype), (of_kk + tl.trans(of_kk)).to(dtype)
    k = _load_rows(qkv + keys, chunk, tokens, WIDTH, KEY_SIZE)
    of_q = tl.dot(of_scores, k) + _load_rows(of_qkv + queries, chunk, tokens, WIDTH, KEY_SIZE)
    _store_rows(of_qkv + queries, chunk, tokens, WIDTH, of_q)
    q = _load_rows(qkv + queries, chunk, tokens, WIDTH, KEY_SIZE)
    of_k = tl.dot(tl.trans(of_scores), q, tl.dot(of_lower, k))
    of_k += _load_rows(of_qkv + keys, chunk, tokens, WIDTH, KEY_SIZE)
    _store_rows(of_qkv + keys, chunk, tokens, WIDTH, of_k)


class _Solved(NamedTuple):
    """Whatever does not depend on the state."""

    qkv: Tensor
    """After the convolution, with queries and keys of unit length."""
    solvers: Tensor
    """[chunks, heads, `CHUNK`, `CHUNK`], like `scores`."""
    scores: Tensor
    decays: Tensor
    """float32 [chunks, heads, 3, `CHUNK`]: entering, leaving, and the log decays' running total."""


def _unit_heads(weights: DeltaWeights) -> UnitHeads:
    return UnitHeads(2 * weights.num_key_heads, weights.sizes.key_size)


def _solve(qkv: Tensor, ba: Tensor, weights: DeltaWeights, bounds: Tensor) -> _Solved:
    tokens, chunks, heads = len(qkv), triton.cdiv(len(qkv), CHUNK), weights.sizes.heads
    solved = _Solved(
        qkv=convolve(qkv, weights.conv, bounds, _unit_heads(weights)),
        solvers=qkv.new_empty(chunks, heads, CHUNK, CHUNK),
        scores=qkv.new_empty(chunks, heads, CHUNK, CHUNK),
        decays=qkv.new_empty(chunks, heads, 3, CHUNK, dtype=torch.float32),
    )
    _solve_packed[(heads, chunks)](
        *(solved.qkv, ba, weights.decay_rates, weights.time_step_bias, bounds, *solved[1:]),
        *(tokens, *weights.sizes),
    )
    return solved


def _scan(kernel: Any, solved: _Solved, *tensors: Tensor | None, weights: DeltaWeights) -> None:
    sizes = weights.sizes
    block = min(_BLOCK_VALUES, sizes.value_size)
    kernel[(sizes.value_size // block, sizes.heads)](
        *solved, *tensors, len(solved.qkv), *sizes, block, num_stages=2
    )


class _PackedDelta(Function):
    @staticmethod
    def forward(
        saved: Any, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, bounds: Tensor
    ) -> Tensor:
        inputs = DeltaInputs.of(qkvz, ba, weights)
        solved, out = _solve(inputs.qkv, ba, weights, bounds), qkvz.new_empty(inputs.gate.shape)
        _scan(_scan_packed, solved, out, None, None, weights=weights)
        gated_norm(out, inputs.gate, weights)
        saved.weights = weights
        saved.save_for_backward(qkvz, ba, bounds, *solved)
        return out

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> Any:
        weights, (qkvz, ba, bounds, *rest) = saved.weights, saved.saved_tensors
        solved, sizes, tokens = _Solved(*rest), weights.sizes, len(qkvz)
        chunks, (key_heads, heads, key_size, value_size) = len(solved.decays), sizes
        of_qkvz, of_ba = torch.empty_like(qkvz), torch.empty_like(ba)
        inputs, of_inputs = (DeltaInputs.of(x, ba, weights) for x in (qkvz, of_qkvz))

        of_out, deltas = qkvz.new_empty(2, *inputs.gate.shape)
        states, of_states = qkvz.new_empty(2, chunks, heads, value_size, key_size)
        _scan(_scan_packed, solved, of_out, states, deltas, weights=weights)
        _gated_norm_backward[(tokens, triton.cdiv(heads, _NORM_ROWS))](
            *(gradient.contiguous(), of_out, inputs.gate, weights.norm, of_inputs.gate),
            *(weights.eps, key_size**-0.5, qkvz.stride(0), heads, value_size),
            *(weights.gate_is_silu, _NORM_ROWS),
            num_warps=2,
        )
        of_qkv = torch.empty_like(solved.qkv)
        _scan(_scan_backward, solved, of_out, of_states, of_qkv, weights=weights)

        block = min(_BLOCK_KEYS, key_size)
        of_totals = solved.decays.new_empty(chunks, heads, key_size // block, CHUNK)
        _backward_across_chunks[(key_size // block, key_heads, chunks)](
            *(solved.qkv, solved.decays, states, deltas, of_out, of_states, of_qkv, of_totals),
            *(tokens, *sizes, block),
            num_stages=2,
        )
        _backward_within_chunks[(key_heads, chunks)](
            *(solved.qkv, ba, weights.decay_rates, weights.time_step_bias, bounds, solved.decays),
            *(deltas, of_out, of_totals, of_qkv, of_ba, tokens, *sizes, key_size // block),
            num_stages=2,
        )
        unit = _unit_heads(weights)
        convolve_backward(of_qkv, inputs.qkv, weights.conv, bounds, of_inputs.qkv, unit)
        return of_qkvz, of_ba, None, None


def packed_gated_delta(qkvz: Tensor, ba: Tensor, weights: DeltaWeights, packing: Packing) -> Tensor:
    bounds = token_bounds(packing.starts, len(qkvz))
    return _PackedDelta.apply(qkvz.contiguous(), ba.contiguous(), weights, bounds)
