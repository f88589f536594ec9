// 4-bit matmul for a few rows. Weights go from memory to registers to the tensor cores, as the
// 16-row operand. A block owns 16 * TILES outputs, and its warps share out the inputs in steps of
// 64. The layout is described in quantized.py, and gemv.py defines the names in capitals.

typedef unsigned int u32;

constexpr int OUTPUTS = 16 * TILES, THREADS = 32 * WARPS, HOLDINGS = (TILES + 1) / 2;
// With GATED, half of a block's outputs are gates, and the other half are their partners.
constexpr int COLUMNS = GATED ? OUTPUTS / 2 : OUTPUTS;
constexpr u32 EVERY_LANE = 0xffffffff;

#if BFLOAT16
#define KIND "bf16"
constexpr u32 MAGIC = 0x43004300, ONES = 0x3f803f80;  // OR-ing a nibble into 128 adds it exactly.
#else
#define KIND "f16"
constexpr u32 MAGIC = 0x64006400, ONES = 0x3c003c00;  // Or into 1,024.
#endif

#ifdef CODEBOOK
// Chosen among constants, since a table in memory would have to be waited for.
__device__ inline u32 value_of(u32 code) {
    constexpr unsigned long long fours[] = {CODEBOOK};
    const auto four = code & 8 ? (code & 4 ? fours[3] : fours[2]) : code & 4 ? fours[1] : fours[0];
    return four >> code % 4 * 16 & 0xffff;
}
constexpr int TABLE_WORDS = 256 * 32;  // Each byte's two values, once for every bank.
#else
constexpr int TABLE_WORDS = 0;
#endif
constexpr int SUM_WORDS = THREADS * TILES * 4;
constexpr int SHARED_WORDS = TABLE_WORDS > SUM_WORDS ? TABLE_WORDS : SUM_WORDS;

struct Matrix {
    const uint2 *codes;
    const SCALE *scales;
    const unsigned char *zeros;
    int outputs, steps;
};

// A thread's weights for one step. It takes half a strip of two outputs in each tile.
struct Weights {
    uint2 codes[TILES][2];
#if MXFP4
    u32 exponents[TILES][2];
#else
    u32 scales[HOLDINGS], zeros[HOLDINGS];  // Of output `lane`, and of the one 32 further.
#endif
};

__device__ inline void await_predecessor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void launch_successor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline uint2 load_once(const uint2 *address) {
    uint2 value;
    asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
                 : "=r"(value.x), "=r"(value.y) : "l"(address));
    return value;
}

// Volatile, so that it stays behind the wait for the kernel that wrote it.
__device__ inline uint2 load_fresh(const uint2 *address) {
    uint2 value;
    asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(value.x), "=r"(value.y) : "l"(address));
    return value;
}

__device__ inline unsigned short rounded(float value) {
    unsigned short bits;
    asm("cvt.rn." KIND ".f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

__device__ inline float as_scale(u32 bits) {
    if (sizeof(SCALE) == 4) return __uint_as_float(bits);
    if (SCALE_IS_BFLOAT16) return __uint_as_float(bits << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return value;
}

// Two nibbles of a word, less the zero point; `shift` is minus MAGIC and that zero point.
__device__ inline u32 whole_pair(u32 word, int nibble, u32 shift) {
    u32 pair;
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(pair) : "r"(word >> 4 * nibble), "r"(MAGIC));
    asm("fma.rn." KIND "x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(ONES), "r"(shift));
    return pair;
}

__device__ inline u32 looked_up_pair(u32 word, int byte, const u32 *table, u32 lane) {
    const u32 at = (byte ? word >> (8 * byte - 7) : word << 7) & 0x7f80 | 4 * lane;
    return *(const u32 *)((const char *)table + at);
}

__device__ inline void multiply(float (&sums)[4], const u32 (&a)[4], uint2 b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." KIND "." KIND ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y));
}

#if MXFP4
// An E2M1 code in a bfloat16's sign and lowest exponent bits is 2^-126 times its value. A factor of
// 2^126 times the scale could overflow, so 2^64 of it waits for the sums.
constexpr float DEFERRED_FACTOR = 0x1p64f;

__device__ inline u32 scaled_pair(u32 word, int nibble, u32 exponent) {
    const u32 bytes = nibble < 2 ? word : word >> 8;
    const u32 twice = nibble % 2 ? (bytes & 0x00f000f0) * 0x104 : (bytes & 0x000f000f) * 0x1040;
    u32 pair = twice & 0x81c081c0;
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"((exponent + 62) * 0x00800080), "r"(0));
    return pair;
}

// A step spans two groups, so the weights are scaled. That is exact for powers of two.
__device__ inline void add_step(float (&totals)[OCTETS][TILES][4], const Weights &o,
                                const uint2 (&inputs)[OCTETS][4], const u32 *, u32) {
#pragma unroll
    for (int k = 0; k < 4; k++)
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            u32 weights[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const u32 word = i < 2 ? o.codes[tile][i % 2].x : o.codes[tile][i % 2].y;
                weights[i] = scaled_pair(word, k, o.exponents[tile][i % 2]);
            }
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet++)
                multiply(totals[octet][tile], weights, inputs[octet][k]);
        }
}
#else
constexpr float DEFERRED_FACTOR = 1;

// A step stays within one group, so its scale is applied once, to the float32 result.
__device__ inline void add_step(float (&totals)[OCTETS][TILES][4], const Weights &o,
                                const uint2 (&loaded)[OCTETS][4], const u32 *table, u32 lane) {
    uint2 inputs[OCTETS][4];
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++)
#pragma unroll
        for (int k = 0; k < 4; k++) {
#ifdef CODEBOOK
            // A byte holds inputs that are 8 apart.
            const uint2 near = loaded[octet][k % 2 * 2], far = loaded[octet][k % 2 * 2 + 1];
            const u32 halves = k < 2 ? 0x5410 : 0x7632;
            inputs[octet][k] = {__byte_perm(near.x, far.x, halves), __byte_perm(near.y, far.y, halves)};
#else
            inputs[octet][k] = loaded[octet][k];
#endif
        }
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        float scales[2], sums[OCTETS][4] = {};
        u32 shifts[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const u32 holder = tile % 2 * 16 + 8 * half + lane / 4;
            scales[half] = __shfl_sync(EVERY_LANE, as_scale(o.scales[tile / 2]), holder);
#ifndef CODEBOOK
            const u32 shift = o.zeros[tile / 2] * 0x10001 + (MAGIC | 0x80008000);
            shifts[half] = __shfl_sync(EVERY_LANE, shift, holder);
#endif
        }
#pragma unroll
        for (int k = 0; k < 4; k++) {
            u32 weights[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const u32 word = i < 2 ? o.codes[tile][i % 2].x : o.codes[tile][i % 2].y;
                weights[i] = TABLE_WORDS ? looked_up_pair(word, k, table, lane)
                                         : whole_pair(word, k, shifts[i % 2]);
            }
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet++)
                multiply(sums[octet], weights, inputs[octet][k]);
        }
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++)
#pragma unroll
            for (int i = 0; i < 4; i++) totals[octet][tile][i] += sums[octet][i] * scales[i / 2];
    }
}
#endif

// `x` has, for each octet, the row that this thread's quad reads. `store` gets a row, a column and
// its sum, and with GATED the partner's too. Up to the wait, this overlaps the kernel before it.
template <typename Store>
__device__ inline void multiply_block(Matrix w, const uint2 *const (&x)[OCTETS], int rows, Store store) {
    __shared__ __align__(16) u32 shared[SHARED_WORDS];
    const u32 lane = threadIdx.x % 32, quad = lane / 4, first = blockIdx.x * COLUMNS;
    const int warp = __shfl_sync(EVERY_LANE, threadIdx.x / 32, 0);  // So that it counts as uniform.
    const u32 strip = lane / 2 % 2, half = lane % 2;
    const uint2 *codes = w.codes + 2 * (strip * w.outputs + first + quad) + half;

    auto distance = [&](u32 output) { return output % COLUMNS + output / COLUMNS * (w.outputs / 2); };
    auto load_weights = [&](Weights &o, u32 step) {
        const uint2 *own = codes + (size_t)step * w.outputs * 4;
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) o.codes[i / 2][i % 2] = load_once(own + 2 * distance(8 * i));
#if MXFP4
        const SCALE *exponents = w.scales + ((2 * step + strip) * w.outputs + first + quad);
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) o.exponents[i / 2][i % 2] = __ldg(exponents + distance(8 * i));
#else
        const u32 at = step / GROUP_STEPS * w.outputs + first + distance(lane % OUTPUTS);
#pragma unroll
        for (int i = 0; i < HOLDINGS; i++) {
            o.scales[i] = __ldg(w.scales + at + distance(32 * i));
            if (!TABLE_WORDS) o.zeros[i] = __ldg(w.zeros + at + distance(32 * i));
        }
#endif
    };

    Weights weights = {};
    if (warp < w.steps) load_weights(weights, warp);
#ifdef CODEBOOK
    for (u32 i = threadIdx.x; i < TABLE_WORDS / 4; i += THREADS) {
        const u32 pair = value_of(i / 8 % 16) | value_of(i / 128) << 16;
        ((uint4 *)shared)[i] = {pair, pair, pair, pair};
    }
    __syncthreads();
#endif
    await_predecessor();

    // Other warps hide the wait for memory: loading further ahead was no faster.
    float totals[OCTETS][TILES][4] = {};
    uint2 inputs[OCTETS][4] = {};
#pragma unroll 1
    for (int step = warp; step < w.steps; step += WARPS) {
        if (step > warp) load_weights(weights, step);
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++)
            if (8 * octet + quad < rows)
#pragma unroll
                for (int k = 0; k < 4; k++)
                    inputs[octet][k] = load_fresh(x[octet] + (step * 16 + 8 * strip + half) + 2 * k);
        add_step(totals, weights, inputs, shared, lane);
    }
    launch_successor();

    // The warps' sums are added in a fixed order, so that results repeat.
    float *sums = (float *)shared;
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 4 * TILES; i++) {
            const u32 row = lane % 4 * 2 + i % 2, output = i / 2 * 8 + quad;
            sums[(warp * 8 + row) * OUTPUTS + output] = totals[octet][i / 4][i % 4];
        }
        __syncthreads();
        for (int i = threadIdx.x; i < min(rows - 8 * octet, 8) * COLUMNS; i += THREADS) {
            const float *own = sums + i / COLUMNS * OUTPUTS + i % COLUMNS;
            float total = 0, partner = 0;
#pragma unroll
            for (int part = 0; part < WARPS; part++) {
                total += own[part * 8 * OUTPUTS];
                if (GATED) partner += own[part * 8 * OUTPUTS + COLUMNS];
            }
            store(8 * octet + i / COLUMNS, first + i % COLUMNS, total * DEFERRED_FACTOR,
                  partner * DEFERRED_FACTOR);
        }
    }
}
