// A stack of experts. It follows gemv.cuh. A block takes one tile of pairs, as kernels/moe.py
// describes them. The first `shared_tiles` of the grid are a shared expert's, and take every token.

constexpr int HEIGHT = 8 * OCTETS, WIDTH = GATED ? OUTPUTS / 2 : OUTPUTS;

// The bytes from one matrix of a stack to the next.
struct Strides {
    u32 codes, scales, zeros, mins, super_scales, super_mins, high_codes, high_indices;
};

__device__ inline Tables select(const Tables &w, const Strides &by, size_t index) {
    return {w.codes + index * by.codes, w.scales + index * by.scales,
            w.zeros + index * by.zeros, w.mins + index * by.mins,
            w.super_scales + index * by.super_scales, w.super_mins + index * by.super_mins,
            w.high_codes + index * by.high_codes, w.high_indices + index * by.high_indices};
}

__device__ inline float activate(float gate, float up) {
    if (CLAMPED) {  // Written so that a NaN stays one.
        gate = gate > LIMIT ? LIMIT : gate;
        up = (up > LIMIT ? LIMIT : up < -LIMIT ? -LIMIT : up) + 1;
    }
    const float inner = GELU ? 1.5957691216f * (gate + 0.044715f * gate * gate * gate) : ALPHA * gate;
    return gate * up / (1 + __expf(-inner));
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
gemv_experts(const Tables stack, const Strides strides, const Tables shared, const uint4 *grid, const u32 *x,
             const unsigned short *bias, const int2 *slots, const int *pairs, const int *matrices, unsigned short *out,
             int tokens, int top_k, int pairs_per_row, int shared_tiles) {
    __shared__ int tile_pairs[HEIGHT];
    const int slot = blockIdx.y - shared_tiles, own_row = threadIdx.x % HEIGHT;
    Tables w = shared;
    int rows, pair, source;  // Each lane has those of one row.
    if (slot < 0) {
        const int token = blockIdx.y * HEIGHT + own_row;
        rows = min(tokens - (int)blockIdx.y * HEIGHT, HEIGHT), bias = nullptr;
        pair = tokens * top_k + token, source = FIRST_LINEAR ? token : pair;
    } else {
        // The second linear starts only after the first has waited for the routing and for any fetch.
        // So it can already load weights while the first is running.
        if (FIRST_LINEAR) await_predecessor();
        const int2 own = __ldcg(slots + slot);
        pair = __ldcg(pairs + slot * HEIGHT + own_row), source = FIRST_LINEAR ? (u32)pair / pairs_per_row : pair;
        const u32 cached = matrices ? __ldcg(matrices + slot) : 0;
        if (!(rows = own.y)) return;
        w = select(stack, strides, matrices ? cached : (u32)own.x);
        if (bias) bias += (size_t)own.x * OUTPUTS;
    }
    if (threadIdx.x < HEIGHT) tile_pairs[own_row] = pair;

    constexpr Number ACTIVATIONS = BFLOAT16 ? BRAIN_FLOAT : FLOAT16;
    multiply_block(
        w, grid, rows, [&](int row) { return x + (size_t)__shfl_sync(EVERY_LANE, source, row) * (INPUTS / 2); },
        [&](int row, int column, float sum, float partner) {
            if (bias) sum += to_float<ACTIVATIONS>(bias[column]);
            if (bias && GATED) partner += to_float<ACTIVATIONS>(bias[WIDTH + column]);
            out[(size_t)tile_pairs[row] * WIDTH + column] = pair_of(GATED ? activate(sum, partner) : sum);
        });
}
