"""The sampler's first kernel: many programs per row apply penalties, biases, bans and the mask,
and summarize each group of 64 tokens, so that the second kernel can skip most groups."""

import triton
import triton.language as tl

from raysharded.config.sampling import MAX_TOKEN_IDS
from raysharded.kernels import sampling
from raysharded.kernels.cuda.overlap import await_predecessor
from raysharded.kernels.sampling import SETTINGS, Column

GROUP = tl.constexpr(sampling.GROUP_TOKENS)
TILE_GROUPS = tl.constexpr(sampling.TILE_GROUPS)
LOWEST = tl.constexpr(-3.4028234663852886e38)

# A group's summary. The first two are of the model's own logits, and masses and scores are relative
# to the group's peak. A score is a logit over the temperature, plus its noise.
RAW_PEAK, RAW_MASS, PEAK, PEAK_TOKEN, MASS, BEST_SCORE, BEST_LOGIT, SUMMARIES = map(
    tl.constexpr, range(sampling.GROUP_SUMMARIES + 1)
)

COLUMNS = tl.constexpr(len(Column))
ROW, POSITION, SEQUENCE, LENGTH, DEPTH, DRAFT, FORCED, MASK, RECORD, ALTERNATIVES, FINISHED = (
    tl.constexpr(int(column)) for column in Column
)
SETTINGS_WORDS = tl.constexpr(SETTINGS.itemsize // 4)
(
    SEED,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    MIN_P,
    REPETITION,
    PRESENCE,
    FREQUENCY,
    BANNED_UNTIL,
    HAS_ENTRIES,
    HAS_BIASES,
) = (tl.constexpr(field[1] // 4) for field in (SETTINGS.fields or {}).values())
_COUNT_SHIFT = tl.constexpr(sampling.COUNT_SHIFT)
_BANNED, _IN_PROMPT = tl.constexpr(sampling.BANNED), tl.constexpr(sampling.IN_PROMPT)
_BIAS_MASK, _BIASES = tl.constexpr(sampling.BIAS_MASK), tl.constexpr(1 + MAX_TOKEN_IDS)


@triton.jit
def load_float(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def _mix(state: tl.tensor) -> tl.tensor:
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)


@triton.jit
def noise_stream(job: tl.tensor, settings: tl.tensor) -> tl.tensor:
    seed = tl.load((settings + SEED).to(tl.pointer_type(tl.uint64)))
    return _mix(_mix(seed) + tl.load(job + POSITION).to(tl.uint64) * 0x9E3779B97F4A7C15)


@triton.jit
def gumbel(stream: tl.tensor, token: tl.tensor) -> tl.tensor:
    bits = _mix(stream + (token + 1).to(tl.uint64) * 0x9E3779B97F4A7C15) & 0xFFFFFFFFFFFF
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 3.552713678800501e-15, 0.99999994)  # 2 ** -48
    series = u * (1 + u * (0.5 + u * (1 / 3 + u * (0.25 + u * (0.2 + u / 6)))))
    return -tl.log(tl.where(u < 0.0625, series, -tl.log(1 - u)))


@triton.jit
def has_scores(top_k: tl.tensor) -> tl.tensor:
    """A small `top_k` leaves so few groups that noise for all the others would be a waste."""
    return (top_k == 0) | (top_k > 128)


@triton.jit
def _penalize(
    values: tl.tensor, token: tl.tensor, entry: tl.tensor, job: tl.tensor, settings: tl.tensor
) -> tl.tensor:
    count = (entry.to(tl.uint32, bitcast=True) >> _COUNT_SHIFT).to(tl.float32)
    for back in range(tl.load(job + DEPTH)):
        count += tl.where(token == tl.load(job - back * COLUMNS + DRAFT), 1.0, 0.0)
    repetition = load_float(settings + REPETITION)
    if repetition != 1:
        scaled = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
        values = tl.where((count > 0) | ((entry & _IN_PROMPT) != 0), scaled, values)
    values -= count * load_float(settings + FREQUENCY)
    values -= tl.where(count > 0, load_float(settings + PRESENCE), 0.0)
    ban = tl.where(tl.load(job + POSITION) < tl.load(settings + BANNED_UNTIL), _BANNED, 0)
    return tl.where((entry & ban) != 0, -float("inf"), values)


@triton.jit(do_not_specialize=["first", "num_jobs"])
def scan(
    logits: tl.tensor,
    inputs: tl.tensor,
    settings: tl.tensor,
    entries: tl.tensor,
    biases: tl.tensor,
    shaped: tl.tensor,
    summaries: tl.tensor,
    size: int,
    first: int,
    num_jobs: int,
    VOCABULARY: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    await_predecessor()
    slot = tl.program_id(1)
    group = tl.program_id(0) * TILE_GROUPS + tl.arange(0, TILE_GROUPS)
    lane = tl.arange(0, GROUP)[None, :]
    token = group[:, None] * GROUP + lane
    logits += (first + slot).to(tl.int64) * size
    values = tl.load(logits + token, token < size, -float("inf")).to(tl.float32)
    values = tl.where(values == values, values, float("inf"))
    job = inputs + (first + slot) * COLUMNS
    row, mask = tl.load(job + ROW), tl.load(job + MASK)
    settings += row * SETTINGS_WORDS
    shaped += slot * ((VOCABULARY + GROUP - 1) // GROUP * GROUP)
    summaries += slot * SUMMARIES * GROUPS + group

    peak = tl.max(values, 1)
    tl.store(summaries + RAW_PEAK * GROUPS, peak)
    if tl.load(job + RECORD) != 0:
        mass = tl.sum(tl.exp(values - tl.maximum(peak, LOWEST)[:, None]), 1)
        tl.store(summaries + RAW_MASS * GROUPS, mass)

    if tl.load(settings + HAS_ENTRIES) != 0:
        entries += row.to(tl.int64) * VOCABULARY
        values = _penalize(values, token, tl.load(entries + token, token < size, 0), job, settings)
        if tl.load(settings + HAS_BIASES) != 0:
            # Through memory, or Triton would give every request the gather's slow layout.
            flat = tl.program_id(0) * TILE_GROUPS * GROUP + tl.arange(0, TILE_GROUPS * GROUP)
            index = tl.load(entries + flat, flat < size, 0) & _BIAS_MASK
            tl.store(shaped + flat, tl.load(biases + row * _BIASES + index), flat < size)
            tl.debug_barrier()
            values += tl.load(shaped + token, token < size, 0.0)
            tl.debug_barrier()
    if mask != 0:
        words = inputs + num_jobs * COLUMNS + (mask - 1) * ((VOCABULARY + 31) // 32)
        low = tl.load(words + 2 * group, group * GROUP < size, 0)[:, None]
        high = tl.load(words + 2 * group + 1, group * GROUP + 32 < size, 0)[:, None]
        allowed = tl.where(lane < 32, low, high) >> (lane % 32) & 1
        values = tl.where(allowed != 0, values, -float("inf"))
    peak = tl.max(values, 1)
    peak_token = tl.min(tl.where(values == peak[:, None], token, VOCABULARY), 1)
    tl.store(summaries + PEAK * GROUPS, peak)
    tl.store(summaries + PEAK_TOKEN * GROUPS, peak_token.to(tl.float32, bitcast=True))

    temperature = load_float(settings + TEMPERATURE)
    if temperature > 0:
        tl.store(shaped + token, values, group[:, None] * GROUP < size)
        if has_scores(tl.load(settings + TOP_K)):
            scaled = (values - tl.maximum(peak, LOWEST)[:, None]) * (1 / temperature)
            score = scaled + gumbel(noise_stream(job, settings), token)
            best = tl.max(score, 1)
            best_logit = tl.max(tl.where(score == best[:, None], values, -float("inf")), 1)
            tl.store(summaries + MASS * GROUPS, tl.sum(tl.exp(scaled), 1))
            tl.store(summaries + BEST_SCORE * GROUPS, best)
            tl.store(summaries + BEST_LOGIT * GROUPS, best_logit)
