// Quantized matmul for a few rows. Weights go from memory to registers to the tensor cores, as the
// 16-row operand. A block owns 16 * TILES outputs, and its warps share out the inputs in steps of
// four strips. Each thread of a quad takes one of those strips whole, for two outputs of each tile.
//
// The tensor cores add up a quad's four strips, but scales are best applied to float32 sums:
// - If a step lies within one group, nothing stands in the way.
// - With one or two rows, the strips stay apart: each gets two of the product's eight columns, whose
//   inputs are zero for the other strips. A thread then receives the sums of its own strip.
// - Otherwise the weights are scaled, and rounded to the activations' dtype as in a prefill.

constexpr int BLOCK_OUTPUTS = 16 * TILES, THREADS = 32 * WARPS, STEPS = ceil_div(STRIPS, 4);
// With GATED, half of a block's outputs are gates, and the other half are their partners.
constexpr int COLUMNS = GATED ? BLOCK_OUTPUTS / 2 : BLOCK_OUTPUTS;
constexpr bool ONE_GROUP_A_STEP = GROUP % 128 == 0 || GROUP >= INPUTS;
constexpr int SUM_WORDS = THREADS * TILES * 4;
constexpr int SHARED_WORDS = LOOKUP_WORDS > SUM_WORDS ? LOOKUP_WORDS : SUM_WORDS;
constexpr u32 EVERY_LANE = 0xffffffff;

typedef Strip Weights[TILES][2];
typedef u32 Inputs[OCTETS][16];
typedef float Totals[OCTETS][TILES][4];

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
    constexpr bool SCALE_LIFTS = BFLOAT16 || BITS == 8;  // In float16, a 4-bit float's scale would overflow.
#pragma unroll
    for (int half = 0; half < HALVES; half++)
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            u32 shifts[2], scales[2], offsets[2];
#pragma unroll
            for (int j = 0; j < 2; j++) {
                const Group group = group_of(w[tile][j], strip, half);
                // Codes are centred first, which keeps the scale's rounding error small.
                shifts[j] = pair_of(-BIAS - (HAS_MINS ? MIDDLE : group.zero));
                scales[j] = pair_of(SCALE_LIFTS ? group.scale * LIFT : group.scale);
                offsets[j] = HAS_MINS ? pair_of(MIDDLE * group.scale - group.min) : SIGNS;
            }
#pragma unroll
            for (int i = 8 * half; i < 8 * half + 16 / HALVES; i += 2) {
                u32 pairs[4];
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    pairs[j] = decode(w[tile][j % 2], strip, i + j / 2, lookup);
                    if (ELEMENT == INTEGER) pairs[j] = fma_pair(pairs[j], ONES, shifts[j % 2]);
                    if (LIFT != 1 && !SCALE_LIFTS) pairs[j] = fma_pair(pairs[j], pair_of(LIFT), SIGNS);
                    pairs[j] = fma_pair(pairs[j], scales[j % 2], offsets[j % 2]);
                }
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
