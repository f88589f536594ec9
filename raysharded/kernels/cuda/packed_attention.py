"""Flash attention over packed examples, with its backward pass.

Tiles are cut without regard to examples, so the grid depends only on the number of tokens. The
backward pass computes the scores twice, for the queries and for the keys, and so needs no atomics.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd import Function

from raysharded.kernels.cuda.packing import first_seen, seen_until, token_bounds
from raysharded.kernels.interface import TRAINED_HEAD_SIZE, GpuTraits, Packing, ScoreOptions
from raysharded.kernels.reference import training as reference

# The backward pass of PyTorch's kernel pads each example by so many float32 rows. The plan has
# slack for only some of that.
_FLASH_PADDING_ROWS, _MOST_FLASH_PADDING_BYTES = 128, 2**27
# Scores are in base 2, for exp2.
_LOG2_E = tl.constexpr(math.log2(math.e))


class _Tiling(NamedTuple):
    held: int
    """Tokens whose results a program sums up."""
    step: int
    """Tokens of the other side that it takes at a time."""
    warps: int
    stages: int


class _Tilings(NamedTuple):
    forward: _Tiling
    queries: _Tiling
    keys: _Tiling
    values: _Tiling | None = None
    """If the registers cannot hold their gradient beside the keys'."""


def _tilings(size: int, value_size: int, gpu: GpuTraits) -> _Tilings:
    """The fastest on an H100, and for other GPUs, tiles that fit their shared memory."""
    widest = max(size, value_size)
    if widest <= 64:
        return _Tilings(_Tiling(64, 64, 4, 3), _Tiling(64, 64, 4, 3), _Tiling(64, 32, 4, 3))
    if not gpu.is_roomy:
        if widest <= 128:
            return _Tilings(_Tiling(64, 64, 4, 2), _Tiling(64, 32, 4, 2), _Tiling(64, 32, 4, 2))
        if widest <= 256:
            return _Tilings(_Tiling(64, 32, 4, 2), *[_Tiling(64, 16, 4, 2)] * 3)
        return _Tilings(_Tiling(32, 16, 4, 2), *[_Tiling(16, 16, 4, 2)] * 3)
    if widest <= 128:
        return _Tilings(_Tiling(64, 64, 4, 3), _Tiling(64, 64, 4, 2), _Tiling(64, 32, 4, 3))
    if widest > 256:
        both, one = _Tiling(64, 32, 8, 1), _Tiling(64, 32, 8, 2)
        return _Tilings(forward=one, queries=both, keys=both, values=one)
    narrow, wide = _Tiling(128, 32, 8, 3), _Tiling(128, 64, 8, 2)
    if value_size <= 128:
        return _Tilings(forward=wide._replace(stages=3), queries=narrow, keys=narrow)
    return _Tilings(forward=wide, queries=narrow, keys=narrow, values=wide)


@triton.constexpr_function
def _padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def _tile(
    head: tl.tensor,
    first: tl.tensor,
    tokens: int,
    ROWS: tl.constexpr,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
) -> tuple:
    """Pointers to some tokens' values of one head, and which of them exist."""
    row, lane = tl.arange(0, ROWS)[:, None], tl.arange(0, _padded(SIZE))[None, :]
    at = head + tl.cast(first, tl.int64) * STRIDE + (row * STRIDE + lane)
    return at, (row < tokens - first) & (lane < SIZE)


@triton.jit
def _load(
    head: tl.tensor,
    first: tl.tensor,
    tokens: int,
    ROWS: tl.constexpr,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    at, live = _tile(head, first, tokens, ROWS, STRIDE, SIZE)
    return tl.load(at, live, 0.0)


@triton.jit
def _store(
    out: tl.tensor,
    first: tl.tensor,
    tokens: int,
    x: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    at, live = _tile(out + tl.program_id(0) * SIZE, first, tokens, x.shape[0], HEADS * SIZE, SIZE)
    tl.store(at, x, live)


@triton.jit
def _is_chosen(
    chosen: tl.tensor,
    token: tl.tensor,
    group: tl.tensor,
    visible: tl.tensor,
    tokens: int,
    groups: int,
) -> tl.tensor:
    at = chosen + token.to(tl.int64) * groups + group
    return visible & (tl.load(at, visible & (token < tokens), 1) != 0)


@triton.jit
def _scores(a: tl.tensor, b: tl.tensor, scale: float, SOFTCAP: tl.constexpr) -> tl.tensor:
    scores = tl.dot(a, tl.trans(b)) * (scale * _LOG2_E)
    if SOFTCAP is not None:
        scores = (2 * tl.sigmoid(scores * (2 / (SOFTCAP * _LOG2_E))) - 1) * (SOFTCAP * _LOG2_E)
    return scores


@triton.jit
def _before_cap(gradient: tl.tensor, scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP is not None:
        tanh = scores * (1 / (SOFTCAP * _LOG2_E))
        gradient *= 1 - tanh * tanh
    return gradient


@triton.jit(do_not_specialize=["tokens", "groups"])
def _attend_packed(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    bounds: tl.tensor,
    chosen: tl.tensor,
    log_totals: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    tokens: int,
    groups: int,
    scale: float,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    CHOSEN_SIZE: tl.constexpr,
    HELD: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # The last rows see the most keys, so they start first.
    head, first = tl.program_id(0), (tl.num_programs(1) - 1 - tl.program_id(1)) * HELD
    token = first + tl.arange(0, HELD)
    oldest = first_seen(bounds, token, tokens)
    seen_by_all = first_seen(bounds, first + HELD - 1, tokens)
    q = _load(queries + head * SIZE, first, tokens, HELD, QUERY_STRIDE, SIZE)
    keys, values = keys + head // GROUP * SIZE, values + head // GROUP * VALUE_SIZE

    peak, total = tl.full((HELD,), -1e30, tl.float32), tl.zeros((HELD,), tl.float32)
    if sinks is not None:
        peak, total = total + tl.load(sinks + head).to(tl.float32) * _LOG2_E, total + 1
    weighted = tl.zeros((HELD, _padded(VALUE_SIZE)), tl.float32)
    begin = first_seen(bounds, first, tokens) // STEP * STEP
    for start in range(begin, tl.minimum(first + HELD, tokens), STEP):
        k = _load(keys, start, tokens, STEP, KEY_STRIDE, SIZE)
        scores = _scores(q, k, scale, SOFTCAP)
        if chosen is not None or start < seen_by_all or start + STEP > first:
            key = start + tl.arange(0, STEP)[None, :]
            visible = (key >= oldest[:, None]) & (key <= token[:, None])
            if chosen is not None:
                place = (key - oldest[:, None]) // CHOSEN_SIZE
                visible = _is_chosen(chosen, token[:, None], place, visible, tokens, groups)
            scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total, peak = total * decay + tl.sum(weights, 1), new_peak
        v = _load(values, start, tokens, STEP, VALUE_STRIDE, VALUE_SIZE)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None])
    _store(out, first, tokens, weighted / total[:, None], HEADS, VALUE_SIZE)
    tl.store(log_totals + head * tokens + token, peak + tl.log2(total), token < tokens)


@triton.jit(do_not_specialize=["tokens", "groups"])
def _query_gradients(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    bounds: tl.tensor,
    chosen: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    of_out: tl.tensor,
    means: tl.tensor,
    of_queries: tl.tensor,
    tokens: int,
    groups: int,
    scale: float,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    CHOSEN_SIZE: tl.constexpr,
    HELD: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """`means` gets each row's weighted mean of the gradients of its weights. A sink is part of
    `log_totals`, and its value of zero adds nothing else."""
    head, first = tl.program_id(0), (tl.num_programs(1) - 1 - tl.program_id(1)) * HELD
    token = first + tl.arange(0, HELD)
    oldest = first_seen(bounds, token, tokens)
    seen_by_all = first_seen(bounds, first + HELD - 1, tokens)
    q = _load(queries + head * SIZE, first, tokens, HELD, QUERY_STRIDE, SIZE)
    keys, values = keys + head // GROUP * SIZE, values + head // GROUP * VALUE_SIZE
    of_o = _load(of_out + head * VALUE_SIZE, first, tokens, HELD, HEADS * VALUE_SIZE, VALUE_SIZE)
    o = _load(out + head * VALUE_SIZE, first, tokens, HELD, HEADS * VALUE_SIZE, VALUE_SIZE)
    mean = tl.sum(o.to(tl.float32) * of_o.to(tl.float32), 1)
    tl.store(means + head * tokens + token, mean, token < tokens)
    log_total = tl.load(log_totals + head * tokens + token, token < tokens, 0.0)

    of_q = tl.zeros((HELD, _padded(SIZE)), tl.float32)
    begin = first_seen(bounds, first, tokens) // STEP * STEP
    for start in range(begin, tl.minimum(first + HELD, tokens), STEP):
        k = _load(keys, start, tokens, STEP, KEY_STRIDE, SIZE)
        v = _load(values, start, tokens, STEP, VALUE_STRIDE, VALUE_SIZE)
        scores = _scores(q, k, scale, SOFTCAP)
        of_weights = tl.dot(of_o, tl.trans(v))
        weights = tl.exp2(scores - log_total[:, None])
        if chosen is not None or start < seen_by_all or start + STEP > first:
            key = start + tl.arange(0, STEP)[None, :]
            visible = (key >= oldest[:, None]) & (key <= token[:, None])
            if chosen is not None:
                place = (key - oldest[:, None]) // CHOSEN_SIZE
                visible = _is_chosen(chosen, token[:, None], place, visible, tokens, groups)
            weights = tl.where(visible, weights, 0.0)
        of_scores = _before_cap(weights * (of_weights - mean[:, None]), scores, SOFTCAP)
        of_q = tl.dot(of_scores.to(k.dtype), k, of_q)
    _store(of_queries, first, tokens, of_q * scale, HEADS, SIZE)


@triton.jit(do_not_specialize=["tokens", "groups"])
def _key_and_value_gradients(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    bounds: tl.tensor,
    chosen: tl.tensor,
    log_totals: tl.tensor,
    of_out: tl.tensor,
    means: tl.tensor,
    of_keys: tl.tensor,
    of_values: tl.tensor,
    tokens: int,
    groups: int,
    scale: float,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    CHOSEN_SIZE: tl.constexpr,
    HELD: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Either or both, for each query head apart: few KV heads would leave most of the GPU idle."""
    head, first = tl.program_id(0), tl.program_id(1) * HELD
    key = first + tl.arange(0, HELD)
    stops, seeing_all = seen_until(bounds, key, tokens), seen_until(bounds, first, tokens)
    k = _load(keys + head // GROUP * SIZE, first, tokens, HELD, KEY_STRIDE, SIZE)
    v = _load(values + head // GROUP * VALUE_SIZE, first, tokens, HELD, VALUE_STRIDE, VALUE_SIZE)
    queries, of_out = queries + head * SIZE, of_out + head * VALUE_SIZE

    of_k = tl.zeros((HELD, _padded(SIZE)), tl.float32)
    of_v = tl.zeros((HELD, _padded(VALUE_SIZE)), tl.float32)
    for start in range(first, seen_until(bounds, first + HELD - 1, tokens), STEP):
        token = start + tl.arange(0, STEP)
        q = _load(queries, start, tokens, STEP, QUERY_STRIDE, SIZE)
        of_o = _load(of_out, start, tokens, STEP, HEADS * VALUE_SIZE, VALUE_SIZE)
        scores = _scores(k, q, scale, SOFTCAP)
        log_total = tl.load(log_totals + head * tokens + token, token < tokens, 0.0)
        weights = tl.exp2(scores - log_total[None, :])
        if chosen is not None or start < first + HELD or start + STEP > seeing_all:
            visible = (token[None, :] >= key[:, None]) & (token[None, :] < stops[:, None])
            if chosen is not None:
                place = (key - first_seen(bounds, key, tokens))[:, None] // CHOSEN_SIZE
                visible = _is_chosen(chosen, token[None, :], place, visible, tokens, groups)
            weights = tl.where(visible, weights, 0.0)
        if of_values is not None:
            of_v = tl.dot(weights.to(q.dtype), of_o, of_v)
        if of_keys is not None:
            mean = tl.load(means + head * tokens + token, token < tokens, 0.0)[None, :]
            of_scores = _before_cap(weights * (tl.dot(v, tl.trans(of_o)) - mean), scores, SOFTCAP)
            of_k = tl.dot(of_scores.to(q.dtype), q, of_k)
    if of_keys is not None:
        _store(of_keys, first, tokens, of_k * scale, HEADS, SIZE)
    if of_values is not None:
        _store(of_values, first, tokens, of_v, HEADS, VALUE_SIZE)


class _Settings(NamedTuple):
    options: ScoreOptions
    chosen_size: int | None
    tilings: _Tilings


class _Operands(NamedTuple):
    queries: Tensor
    keys: Tensor
    values: Tensor
    bounds: Tensor
    chosen: Tensor | None
    log_totals: Tensor
    """float32 [heads, tokens], in base 2: of the weights before they are normalized."""

    def launch(
        self, kernel: Any, tiling: _Tiling, settings: _Settings, *tensors: Tensor | None
    ) -> None:
        (tokens, heads, size), (_, kv_heads, value_size) = self.queries.shape, self.values.shape
        options, groups = settings.options, 0 if self.chosen is None else self.chosen.shape[1]
        kernel[(heads, triton.cdiv(tokens, tiling.held))](
            *(*self, *tensors, tokens, groups, float(options.scale or size**-0.5)),
            *(self.queries.stride(0), self.keys.stride(0), self.values.stride(0)),
            *(heads, heads // kv_heads, size, value_size, options.softcap or None),
            *(settings.chosen_size, tiling.held, tiling.step),
            num_warps=tiling.warps,
            # Tiles of `chosen` take shared memory too.
            num_stages=tiling.stages if self.chosen is None else min(tiling.stages, 2),
        )


class _PackedAttention(Function):
    @staticmethod
    def forward(
        saved: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        bounds: Tensor,
        chosen: Tensor | None,
        settings: _Settings,
    ) -> Tensor:
        tokens, heads, _ = queries.shape
        log_totals = queries.new_empty(heads, tokens, dtype=torch.float32)
        operands = _Operands(queries, keys, values, bounds, chosen, log_totals)
        out = queries.new_empty(tokens, heads, values.shape[2])
        operands.launch(
            _attend_packed, settings.tilings.forward, settings, settings.options.sinks, out
        )
        saved.settings = settings
        saved.save_for_backward(out, *operands)
        return out

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> Any:
        settings, (out, *rest) = saved.settings, saved.saved_tensors
        operands, tilings, gradient = _Operands(*rest), settings.tilings, gradient.contiguous()
        means, shape = torch.empty_like(operands.log_totals), operands.queries.shape
        of_queries, of_keys, of_values = (out.new_empty(s) for s in (shape, shape, out.shape))
        operands.launch(
            _query_gradients, tilings.queries, settings, out, gradient, means, of_queries
        )
        passes: list[tuple[_Tiling, Tensor | None, Tensor | None]]
        if tilings.values is None:
            passes = [(tilings.keys, of_keys, of_values)]
        else:
            passes = [(tilings.keys, of_keys, None), (tilings.values, None, of_values)]
        for tiling, *results in passes:
            operands.launch(_key_and_value_gradients, tiling, settings, gradient, means, *results)
        if (kv_heads := operands.keys.shape[1]) < shape[1]:
            of_keys, of_values = (
                x.unflatten(1, (kv_heads, -1)).sum(2) for x in (of_keys, of_values)
            )
        return of_queries, of_keys, of_values, None, None, None


def flash_takes(queries: Tensor, values: Tensor, packing: Packing, options: ScoreOptions) -> bool:
    _, heads, size = queries.shape
    is_plain = reference.is_fusable(options) and size == values.shape[2] <= 256 and size % 8 == 0
    rows = _FLASH_PADDING_ROWS * len(packing.lengths) * heads
    padding = 4 * rows * triton.next_power_of_2(size)
    return is_plain and packing.chosen is None and padding <= _MOST_FLASH_PADDING_BYTES


def _flash_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    packing: Packing,
    window: int | None,
    scale: float | None,
) -> Tensor:
    """PyTorch's own. Its public wrapper for packed examples is still changing."""
    longest = max(packing.lengths)
    extent = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    return torch.ops.aten._flash_attention_forward(
        *(queries, keys, values, packing.starts, packing.starts, longest, longest),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        **extent,
    )[0]


def packed_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    packing: Packing,
    window: int | None,
    options: ScoreOptions,
    gpu: GpuTraits,
) -> Tensor:
    size, value_size = queries.shape[2], values.shape[2]
    if max(size, value_size) > TRAINED_HEAD_SIZE:
        return reference.packed_attention(queries, keys, values, packing, window, options)
    # Before Hopper, PyTorch's kernel suits the GPU, and does five products where these do seven.
    if queries.is_cuda and not gpu.is_roomy and flash_takes(queries, values, packing, options):
        return _flash_attention(queries, keys, values, packing, window, options.scale)
    operands = (x if x[0].is_contiguous() else x.contiguous() for x in (queries, keys, values))
    bounds = token_bounds(packing.starts, len(queries), window)
    chosen, chosen_size = packing.chosen or (None, None)
    settings = _Settings(options, chosen_size, _tilings(size, value_size, gpu))
    return _PackedAttention.apply(*operands, bounds, chosen, settings)
