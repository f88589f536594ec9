// A stack of experts. It follows gemv.cuh. A block takes one tile of pairs, as kernels/moe.py
// describes them. The first `shared_tiles` of the grid are a shared expert's, and take every token.

constexpr int HEIGHT = 8 * OCTETS;

__device__ inline float as_float(unsigned short bits) {
    if (BFLOAT16) return __uint_as_float(bits << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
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
gemv_experts(const uint2 *x, const uint2 *codes, const SCALE *scales, const unsigned char *zeros,
             const uint2 *shared_codes, const SCALE *shared_scales, const unsigned char *shared_zeros,
             const unsigned short *bias, const int2 *slots, const int *pairs, unsigned short *out,
             int outputs, int steps, int groups, int tokens, int top_k, int pairs_per_row,
             int shared_tiles) {
    __shared__ int tile_pairs[HEIGHT];
    const int slot = blockIdx.y - shared_tiles, quad = threadIdx.x % 32 / 4;
    Matrix w = {shared_codes, shared_scales, shared_zeros, outputs, steps};
    int rows, pair[OCTETS], source[OCTETS];
    if (slot < 0) {
        rows = min(tokens - (int)blockIdx.y * HEIGHT, HEIGHT), bias = nullptr;
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            const int token = blockIdx.y * HEIGHT + 8 * octet + quad;
            pair[octet] = tokens * top_k + token, source[octet] = FIRST_LINEAR ? token : pair[octet];
        }
    } else {
        // The second linear starts only after the first has waited for the routing. So it can
        // already load weights while the first is running.
        if (FIRST_LINEAR) await_predecessor();
        const int2 own = __ldcg(slots + slot);
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            pair[octet] = __ldcg(pairs + slot * HEIGHT + 8 * octet + quad);
            source[octet] = FIRST_LINEAR ? (u32)pair[octet] / pairs_per_row : pair[octet];
        }
        if (!(rows = own.y)) return;
        const size_t before = (size_t)own.x * outputs;
        w = {codes + before * steps * 4, scales + before * groups, zeros + before * groups, outputs, steps};
        if (bias) bias += before;
    }

    const uint2 *inputs[OCTETS];
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
        inputs[octet] = x + (size_t)source[octet] * steps * 16;
        if (threadIdx.x < 32 && threadIdx.x % 4 == 0) tile_pairs[8 * octet + quad] = pair[octet];
    }
    const int width = GATED ? outputs / 2 : outputs;
    multiply_block(w, inputs, rows, [&](int row, int column, float sum, float partner) {
        if (bias) sum += as_float(bias[column]);
        if (bias && GATED) partner += as_float(bias[width + column]);
        out[(size_t)tile_pairs[row] * width + column] = rounded(GATED ? activate(sum, partner) : sum);
    });
}
