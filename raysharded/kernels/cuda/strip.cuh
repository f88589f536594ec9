// Decode one strip of one output, in any encoding, in registers, a pair at a time.
// quantized.py describes the layout, and strip.py defines the names in capitals.

enum Number { NONE, FLOAT32, FLOAT16, BRAIN_FLOAT, INT8, UINT8, UINT4, EXPONENT, FP8 };
enum Element { INTEGER, MINIFLOAT, LOOKED_UP, GRID };

constexpr int size_of(Number kind) { return kind == FLOAT32 ? 4 : kind == FLOAT16 || kind == BRAIN_FLOAT ? 2 : 1; }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

constexpr int BITS = LOW_BITS + HIGH_BITS, MIDDLE = 1 << (BITS - 1);
constexpr int HALVES = GROUP == 16 ? 2 : 1;  // Groups in a strip.
constexpr int SCALE_SPAN = SCALES == UINT4 ? 2 * GROUP : GROUP;  // Inputs per stored element.
constexpr int SCALE_LOADS = SCALE_SPAN == 16 ? 2 : 1;
constexpr int INDEX_SPAN = INDEX_HIGH_BITS ? 8 / (INDEX_HIGH_BITS + !INDEX_HIGH_BITS) * GRID_SIZE : 32;

constexpr u32 ONES = BFLOAT16 ? 0x3f803f80 : 0x3c003c00, SIGNS = 0x80008000;
// OR-ing a small integer into 128, or into 1,024, adds it exactly.
constexpr u32 MAGIC = BFLOAT16 ? 0x43004300 : 0x64006400;
// What `decode` adds to an integer code.
constexpr float BIAS = ELEMENT != INTEGER ? 0 : !BFLOAT16 ? 1024 : BITS < 8 ? 128 : -128;
// `decode` moves a minifloat's fields into place, and leaves the exponent's bias to a factor.
// In bfloat16, that factor times a scale could overflow, so a part of it waits for the sums.
constexpr float LIFT = ELEMENT != MINIFLOAT ? 1 : BFLOAT16 ? (BITS == 4 ? 0x1p62f : 0x1p56f) : BITS == 4 ? 0x1p14f : 0x1p8f;
constexpr float DEFERRED_FACTOR = ELEMENT == MINIFLOAT && BFLOAT16 ? 0x1p64f : 1;

// A codebook is held as each byte's two values, once for every bank.
constexpr int LOOKUP_WORDS = ELEMENT == LOOKED_UP ? 256 * 32 : (256 << INDEX_HIGH_BITS) * GRID_SIZE / 4;

struct Tables {
    const char *codes, *scales, *zeros, *mins, *super_scales, *super_mins, *high_codes, *high_indices;
};

// As it is stored, so that loading waits for nothing.
struct Strip {
    u32 low[LOW_BITS], high[HIGH_BITS + !HIGH_BITS], high_indices;
    u32 scales[SCALE_LOADS], mins[SCALE_LOADS], zeros[HALVES], super_scale, super_min;
};

template <Number TYPE> __device__ inline float to_float(u32 bits) {
    if (TYPE == FLOAT32) return __uint_as_float(bits);
    if (TYPE == FLOAT16) return half_to_float(bits);
    if (TYPE == BRAIN_FLOAT) return __uint_as_float(bits << 16);
    if (TYPE == EXPONENT) return __uint_as_float(bits << 23);
    if (TYPE == FP8) return half_to_float((bits + (bits & 128)) << 7) * 256;
    return __uint_as_float(0x4b400000 + bits) - 0x1.8p23f;  // Faster than a conversion.
}

struct Group {
    float scale, zero, min;
};

__device__ inline Group group_of(const Strip &s, u32 strip, int half) {
    auto factor = [&](const u32 (&stored)[SCALE_LOADS], u32 super) {
        const u32 nibble = stored[0] >> 4 * (HALVES == 2 ? half : strip % 2) & 15;
        float value = to_float<SCALES>(SCALES == UINT4 ? nibble : stored[half % SCALE_LOADS]);
        if (ELEMENT == GRID) value = value * SCALE_STEP + 0.5f * SCALE_STEP;
        return SUPERS ? value * to_float<SUPERS>(super) : value;
    };
    return {factor(s.scales, s.super_scale), ZEROS ? to_float<ZEROS>(s.zeros[half]) : ZERO,
            HAS_MINS ? factor(s.mins, s.super_min) : 0};
}

// Every thread of the block must call it.
__device__ inline void fill_lookup(u32 *lookup, const uint4 *grid, int threads) {
    if (!LOOKUP_WORDS) return;
    // Chosen among constants, since a table in memory would have to be waited for.
    auto value_of = [](u32 code) -> u32 {
        constexpr unsigned long long fours[4] = {CODEBOOK};
        const auto four = code & 8 ? (code & 4 ? fours[3] : fours[2]) : code & 4 ? fours[1] : fours[0];
        return four >> code % 4 * 16 & 0xffff;
    };
    const u32 first = value_of(threadIdx.x / 8 % 16);
#pragma unroll
    for (int start = 0; start < LOOKUP_WORDS / 4; start += threads) {
        const u32 i = start + threadIdx.x;
        const u32 pair = (threads % 128 ? value_of(i / 8 % 16) : first) | value_of(i / 128) << 16;
        if (i < LOOKUP_WORDS / 4) ((uint4 *)lookup)[i] = ELEMENT == GRID ? __ldg(grid + i) : uint4{pair, pair, pair, pair};
    }
    __syncthreads();
}

__device__ inline u32 shifted(u32 word, int left) { return left > 0 ? word << left : word >> -left; }

// Moves the bits that a plane has for inputs 8 * octet + 2 * word, and for the next one, to bit `to`.
template <int WORDS> __device__ inline u32 aligned(const u32 (&plane)[WORDS], int word, int octet, int to) {
    return shifted(plane[word % WORDS], to - 4 * octet - word / WORDS * WORDS);
}

// Inputs 2 * index and the next. A lookup gives two that are 8 apart: see `swap_halves`. What several
// pairs have in common is computed once, since `index` is a constant.
__device__ inline u32 decode(const Strip &s, u32 strip, int index, const u32 *lookup) {
    const int word = index % 4, octet = index / 4;
    if constexpr (ELEMENT == LOOKED_UP) {
        const u32 bytes = shifted(s.low[word % LOW_BITS], 7 - 8 * (octet % 2 * 2 + octet / 2));
        return *(const u32 *)((const char *)lookup + and_or(bytes, 0x7f80, threadIdx.x % 32 * 4));
    } else if constexpr (ELEMENT == GRID) {
        const int vector = GRID_SIZE == 8 ? octet : index / 2, align = GRID_SIZE == 8 ? 3 : 2;
        u32 at = shifted(s.low[vector / 4], align - vector % 4 * 8) & 255 << align;
        if (INDEX_HIGH_BITS) {
            const u32 high = INDEX_SPAN > 32 ? s.high_indices >> strip % 2 * 4 : s.high_indices;
            at |= shifted(high, 8 + align - vector * INDEX_HIGH_BITS) & ((1 << INDEX_HIGH_BITS) - 1) << (8 + align);
        }
        u32 bytes;
        if (GRID_SIZE == 8) {
            const uint2 both = *(const uint2 *)((const char *)lookup + at);
            bytes = word < 2 ? both.x : both.y;
        } else {
            bytes = *(const u32 *)((const char *)lookup + at);
        }
        const u32 magnitudes = fma_pair(__byte_perm(bytes, MAGIC, word % 2 ? 0x5352 : 0x5150), ONES, MAGIC | SIGNS);
        return and_or(aligned(s.high, word, 0, 15 - 4 * octet), SIGNS, magnitudes);
    } else if constexpr (BITS == 4 && ELEMENT == MINIFLOAT) {
        const u32 bytes = aligned(s.low, word, octet / 2 * 2, 0);
        const u32 nibbles = bytes & (octet % 2 ? 0x00f000f0 : 0x000f000f), to_sign = octet % 2 ? 0x100 : 0x1000;
        if (BFLOAT16) return nibbles * (to_sign + to_sign / 64) & 0x81c081c0;
        return (nibbles * to_sign | nibbles * (to_sign / 8)) & 0x8e008e00;
    } else if constexpr (BITS <= 4) {
        if (!HIGH_BITS) return and_or(aligned(s.low, word, octet, 0), (2 * MIDDLE - 1) * 0x10001, MAGIC);
        const u32 nibbles = and_or(aligned(s.high, word, 0, 2), 0x44444444, aligned(s.low, word, 0, 0) & 0x33333333);
        return and_or(nibbles >> 4 * octet, 0x00070007, MAGIC);
    } else {
        const u32 low = aligned(s.low, word, octet % 2, 0) & 0x0f0f0f0f;
        const u32 bytes = and_or(aligned(s.high, word, octet % 2, 4), (2 * MIDDLE - 16) * 0x01010101u, low);
        if (ELEMENT == MINIFLOAT) {
            const u32 tops = octet < 2 ? bytes << 8 : bytes;
            return and_or(tops, SIGNS, tops >> (BFLOAT16 ? 4 : 1) & (BFLOAT16 ? 0x07f007f0 : 0x3f803f80));
        }
        const u32 pair = __byte_perm(bytes, MAGIC, octet < 2 ? 0x5250 : 0x5351);
        // The eighth bit falls into bfloat16's exponent: take off 128 where it is set, else 256.
        return BIAS > 0 ? pair : fma_pair(pair & 0x437f437f, ONES, pair & 0x00800080 ^ 0xc380c380);
    }
}

// Turns the looked-up pairs of two neighbouring octets into natural ones, and back.
__device__ inline void swap_halves(u32 &near, u32 &far) {
    const u32 firsts = __byte_perm(near, far, 0x5410);
    far = __byte_perm(near, far, 0x7632), near = firsts;
}

// Pairs that take decoded codes to weights in the activations' dtype, which lack only DEFERRED_FACTOR.
struct Scaling {
    u32 shift, scale, offset;
};
constexpr bool SCALE_LIFTS = BFLOAT16 || BITS == 8;  // In float16, a 4-bit float's scale would overflow.

__device__ inline Scaling scaling_of(const Group &group) {
    // Codes are centred first, on a whole number, which keeps the scale's rounding error small.
    constexpr bool HAS_OFFSET = HAS_MINS || ZEROS == FLOAT32;
    return {pair_of(-BIAS - (HAS_OFFSET ? MIDDLE : group.zero)), pair_of(SCALE_LIFTS ? group.scale * LIFT : group.scale),
            HAS_OFFSET ? pair_of((MIDDLE - group.zero) * group.scale - group.min) : SIGNS};
}

__device__ inline u32 scaled(u32 pair, const Scaling &by) {
    if (ELEMENT == INTEGER) pair = fma_pair(pair, ONES, by.shift);
    if (LIFT != 1 && !SCALE_LIFTS) pair = fma_pair(pair, pair_of(LIFT), SIGNS);
    return fma_pair(pair, by.scale, by.offset);
}
