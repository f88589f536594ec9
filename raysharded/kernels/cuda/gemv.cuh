// Quantized matmul for a few rows. Weights go from memory to registers to the tensor cores, as the
// 16-row operand. A block owns 16 * TILES outputs, and its warps share out the inputs in steps of
// four strips. Each thread of a quad takes one of those strips whole, for two outputs of each tile.
//
// The tensor cores add up a quad's four strips, but scales are best applied to float32 sums:
// - If a step lies within one group, nothing stands in the way.
// - With one or two rows, the strips stay apart: each gets two of the product's eight columns, whose
//   inputs are zero for the other strips. A thread then receives the sums of its own strip.
// - Otherwise the weights are scaled, and rounded to the activations' dtype as in a prefill.

constexpr int STRIPS = INPUTS / 32, BLOCK_OUTPUTS = 16 * TILES, THREADS = 32 * WARPS, STEPS = ceil_div(STRIPS, 4);
// With GATED, half of a block's outputs are gates, and the other half are their partners.
constexpr int COLUMNS = GATED ? BLOCK_OUTPUTS / 2 : BLOCK_OUTPUTS;
constexpr bool ONE_GROUP_A_STEP = GROUP % 128 == 0 || GROUP >= INPUTS;
constexpr int SUM_WORDS = THREADS * TILES * 4;
constexpr int SHARED_WORDS = LOOKUP_WORDS > SUM_WORDS ? LOOKUP_WORDS : SUM_WORDS;
constexpr u32 EVERY_LANE = 0xffffffff;

typedef Strip Weights[TILES][2];
typedef u32 Inputs[OCTETS][16];
typedef float Totals[OCTETS][TILES][4];

template <Number TYPE> __device__ inline u32 load_number(const char *table, u32 at, int further) {
    if (size_of(TYPE) == 4) return __ldg((const u32 *)table + at + further);
    if (size_of(TYPE) == 2) return __ldg((const unsigned short *)table + at + further);
    if (TYPE == INT8) return __ldg((const signed char *)table + at + further);
    return __ldg((const unsigned char *)table + at + further);
}

// Of output `output + further`. The latter is a constant, and so costs no address arithmetic.
__device__ inline Strip load_strip(const Tables &w, u32 strip, u32 output, int further) {
    auto at = [&](int span) { return (span >= 32 ? strip / (span / 32) : 2 * strip) * OUTPUTS + output; };
    Strip s;
    load_once(s.low, (const u32 *)w.codes + (size_t)at(32) * LOW_BITS + further * LOW_BITS);
    if (HIGH_BITS) load_once(s.high, (const u32 *)w.high_codes + (size_t)at(32) * HIGH_BITS + further * HIGH_BITS);
    if (INDEX_HIGH_BITS) s.high_indices = load_number<UINT8>(w.high_indices, at(INDEX_SPAN), further);
#pragma unroll
    for (int i = 0; i < HALVES; i++) {
        const int own = further + i * OUTPUTS;
        if (i < SCALE_LOADS) s.scales[i % SCALE_LOADS] = load_number<SCALES>(w.scales, at(SCALE_SPAN), own);
        if (i < SCALE_LOADS && HAS_MINS) s.mins[i % SCALE_LOADS] = load_number<SCALES>(w.mins, at(SCALE_SPAN), own);
        if (ZEROS) s.zeros[i] = load_number<ZEROS>(w.zeros, at(GROUP), own);
    }
    if (SUPERS) s.super_scale = load_number<SUPERS>(w.super_scales, at(SUPER), further);
    if (SUPERS && HAS_MINS) s.super_min = load_number<SUPERS>(w.super_mins, at(SUPER), further);
    return s;
}

// Puts a strip's inputs into the order of `decode`'s pairs.
__device__ inline void match_inputs(u32 (&x)[16]) {
    if (ELEMENT != LOOKED_UP) return;
#pragma unroll
    for (int i = 0; i < 8; i++) swap_halves(x[i / 4 * 8 + i % 4], x[i / 4 * 8 + i % 4 + 4]);
}

__device__ inline void add_scaled_sums(Totals &totals, const Weights &w, u32 strip, const Inputs &x, const u32 *lookup) {
    // float16's bias is large enough to cost the sums digits, and so is taken off the weights.
    constexpr bool CENTRE = ELEMENT == INTEGER && !BFLOAT16;
    constexpr bool NEEDS_INPUT_SUMS = ELEMENT == INTEGER && (ZEROS || HAS_MINS || (CENTRE ? ZERO != MIDDLE : ZERO != -BIAS));
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
        const int first = 8 * half, last = first + 16 / HALVES;
        float input_sums[OCTETS][4] = {};
#pragma unroll
        for (int i = first; i < last; i += 2)
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet++)
                if (NEEDS_INPUT_SUMS) mma(input_sums[octet], {ONES, ONES, ONES, ONES}, x[octet] + i);
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            float sums[OCTETS][4] = {};
#pragma unroll
            for (int i = first; i < last; i += 2) {
                u32 pairs[4];
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    pairs[j] = decode(w[tile][j % 2], strip, i + j / 2, lookup);
                    if (CENTRE) pairs[j] = fma_pair(pairs[j], ONES, (MAGIC | SIGNS) + MIDDLE * 0x10001);
                    if (LIFT != 1) pairs[j] = fma_pair(pairs[j], pair_of(LIFT), SIGNS);
                }
#pragma unroll
                for (int octet = 0; octet < OCTETS; octet++) mma(sums[octet], pairs, x[octet] + i);
            }
#pragma unroll
            for (int j = 0; j < 4; j++) {
                const Group group = group_of(w[tile][j / 2], strip, half);
                const float shift = group.zero + (CENTRE ? -MIDDLE : BIAS);
#pragma unroll
                for (int octet = 0; octet < OCTETS; octet++) {
                    const float inputs = input_sums[octet][j % 2];
                    float &total = totals[octet][tile][j];
                    total += (NEEDS_INPUT_SUMS ? sums[octet][j] - shift * inputs : sums[octet][j]) * group.scale;
                    if (HAS_MINS) total -= group.min * inputs;
                }
            }
        }
    }
}

__device__ inline void add_scaled_weights(Totals &totals, const Weights &w, u32 strip, const Inputs &x, const u32 *lookup) {
#pragma unroll
    for (int half = 0; half < HALVES; half++)
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            const Scaling scalings[2] = {scaling_of(group_of(w[tile][0], strip, half)), scaling_of(group_of(w[tile][1], strip, half))};
#pragma unroll
            for (int i = 8 * half; i < 8 * half + 16 / HALVES; i += 2) {
                u32 pairs[4];
#pragma unroll
                for (int j = 0; j < 4; j++) pairs[j] = scaled(decode(w[tile][j % 2], strip, i + j / 2, lookup), scalings[j % 2]);
#pragma unroll
                for (int octet = 0; octet < OCTETS; octet++) mma(totals[octet][tile], pairs, x[octet] + i);
            }
        }
}

// `input_row` gives the address of a row. `store` gets a row, a column and its sum, and with GATED the
// partner's too. Up to the wait, this overlaps the kernel before it.
template <typename InputRow, typename Store>
__device__ inline void multiply_block(const Tables &w, const uint4 *grid, int rows, InputRow input_row, Store store) {
    __shared__ __align__(16) u32 shared[SHARED_WORDS];
    const u32 lane = threadIdx.x % 32, quad = lane / 4, member = lane % 4, first = blockIdx.x * COLUMNS;
    const int warp = __shfl_sync(EVERY_LANE, threadIdx.x / 32, 0);  // So that it counts as uniform.
    const bool apart = !ONE_GROUP_A_STEP && OCTETS == 1 && rows <= 2;

    // Past the row's end, a thread takes the last strip again, with inputs of zero.
    auto strip_of = [&](int step) { return STRIPS % 4 ? min(4 * step + member, STRIPS - 1u) : 4 * step + member; };
    auto load_weights = [&](Weights &weights, int step) {
#pragma unroll
        for (int i = 0; i < BLOCK_OUTPUTS; i += 8)
            weights[i / 16][i / 8 % 2] = load_strip(w, strip_of(step), first + quad, i % COLUMNS + i / COLUMNS * (OUTPUTS / 2));
    };
    Weights weights = {};
    if (warp < STEPS) load_weights(weights, warp);

    const u32 *x[OCTETS];
    bool reads[OCTETS];
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
        const int row = apart ? quad % 2 : 8 * octet + quad;
        reads[octet] = row < rows && (!apart || quad / 2 == member);
        x[octet] = input_row(row) + 16 * member;
    }
    fill_lookup(shared, grid, THREADS);
    await_predecessor();

    // Other warps hide the wait for memory.
    Totals totals = {};
    auto take_steps = [&](auto add_step) {
        Inputs inputs = {};
#pragma unroll 1
        for (int step = warp; step < STEPS; step += WARPS) {
            if (step > warp) load_weights(weights, step);
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet++) {
                if (STRIPS % 4 && 4 * step + member >= STRIPS) {
#pragma unroll
                    for (u32 &pair : inputs[octet]) pair = 0;
                } else if (reads[octet]) {
#pragma unroll
                    for (int i = 0; i < 16; i += 4) load_fresh(inputs[octet] + i, x[octet] + 64 * step + i);
                }
                match_inputs(inputs[octet]);
            }
            add_step(strip_of(step), inputs);
        }
    };
    if (ONE_GROUP_A_STEP || apart)
        take_steps([&](u32 strip, const Inputs &inputs) { add_scaled_sums(totals, weights, strip, inputs, shared); });
    else
        take_steps([&](u32 strip, const Inputs &inputs) { add_scaled_weights(totals, weights, strip, inputs, shared); });
    launch_successor();

    if (apart)
#pragma unroll
        for (int i = 0; i < 4 * TILES; i++) {
            float &total = totals[0][i / 4][i % 4];
            total += __shfl_xor_sync(EVERY_LANE, total, 1);
            total += __shfl_xor_sync(EVERY_LANE, total, 2);
        }

    // The warps' sums are added in a fixed order, so that results repeat.
    float *sums = (float *)shared;
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
        if (octet || LOOKUP_WORDS) __syncthreads();
#pragma unroll
        for (int i = 0; i < 4 * TILES; i++) {
            const u32 row = member * 2 + i % 2, output = i / 2 * 8 + quad;
            sums[(warp * 8 + row) * BLOCK_OUTPUTS + output] = totals[octet][i / 4][i % 4];
        }
        __syncthreads();
        for (int i = threadIdx.x; i < min(rows - 8 * octet, 8) * COLUMNS; i += THREADS) {
            const float *own = sums + i / COLUMNS * BLOCK_OUTPUTS + i % COLUMNS;
            float total = 0, partner = 0;
#pragma unroll
            for (int part = 0; part < WARPS; part++) {
                total += own[part * 8 * BLOCK_OUTPUTS];
                if (GATED) partner += own[part * 8 * BLOCK_OUTPUTS + COLUMNS];
            }
            store(8 * octet + i / COLUMNS, first + i % COLUMNS, total * DEFERRED_FACTOR, partner * DEFERRED_FACTOR);
        }
    }
}
