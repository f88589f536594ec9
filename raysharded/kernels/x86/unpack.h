// Reads a packed matrix, whose layout is described in quantized.py. Each lane of a vector is one
// output, so scales load as they are stored and sums never cross lanes.

#include <stddef.h>
#include <string.h>

#include "vector.h"

enum { STRIP = 32, HALF = STRIP / 2, CACHE_LINE = 64 };

// These enums and structs are filled in by packed.py.
typedef enum { INTEGERS, CODEBOOK, FLOAT8S, GRID } Codes;
typedef enum { FLOAT32, BFLOAT16, FLOAT16, EXPONENT, FLOAT8, INT8, UINT4, UINT8 } Type;

typedef struct {
    const int *grid;
    float codebook[16], zero, scale_step;
    int codes, bits, high_index_bits, group_size, super_size, scale_type, zero_type, super_type;
} Encoding;

typedef struct {
    const void *data;  // Null if the encoding has no such table.
    size_t stride;     // In elements, from one group or strip to the next.
} Table;

// It has whole strips, groups of 16 or of whole strips, and at least `LANES` outputs.
typedef struct {
    const Encoding *encoding;
    size_t outputs, inputs;
    Table codes, scales, zeros, mins, super_scales, super_mins, high_codes, high_indices;
} Weight;

// Neighbouring outputs that are read together, a strip at a time.
enum { BLOCK_VECTORS = 256 / LANES };
typedef struct {
    size_t first, vectors;
} Block;

// Also prefetches the same outputs of a later group or strip, which the hardware cannot guess.
INLINE const void *locate(Table table, size_t size, size_t group, size_t element, size_t count) {
    const char *at = (const char *)table.data + (group * table.stride + element) * size;
    for (size_t i = 0; i < count * size; i += CACHE_LINE)
        __builtin_prefetch(at + 2 * table.stride * size + i);
    return at;
}

INLINE Floats load_floats(Table table, Type type, size_t group, size_t output) {
    const size_t size = type == FLOAT32 ? 4 : type == BFLOAT16 || type == FLOAT16 ? 2 : 1;
    const void *at = locate(table, size, type == UINT4 ? group / 2 : group, output, LANES);
    if (type == FLOAT32) return *(const Floats *)at;
    if (type == BFLOAT16) return (Floats)((Words)SIMD(cvtepu16_epi32)(load_shorts(at)) << 16);
    if (type == FLOAT16) return SIMD(cvtph_ps)(load_shorts(at));
    if (type == INT8) return to_floats((Words)SIMD(cvtepi8_epi32)(load_bytes(at)));
    const Words bytes = (Words)SIMD(cvtepu8_epi32)(load_bytes(at));
    if (type == EXPONENT) return (Floats)(bytes << 23 | (Words)(bytes == 0) & 1 << 22);
    if (type == FLOAT8) return from_float8(bytes);
    if (type == UINT4) return to_floats(bytes >> (int)(group % 2 * 4) & 15);
    return to_floats(bytes);
}

// One group of a table, times any `factors`.
OUTLINE void load_group(const Table *stored, Type type, size_t group, Block block,
                        const Floats *factors, Floats *out) {
    const Table table = *stored;
#define CASE(TYPE)                                                                    \
    case TYPE:                                                                        \
        for (size_t i = 0; i < block.vectors; i++) {                                  \
            Floats values = load_floats(table, TYPE, group, block.first + i * LANES); \
            if (factors) values *= factors[i];                                        \
            out[i] = values;                                                          \
        }                                                                             \
        return;
    switch (type) {
        CASE(FLOAT32) CASE(BFLOAT16) CASE(FLOAT16) CASE(EXPONENT)
        CASE(FLOAT8) CASE(INT8) CASE(UINT4) CASE(UINT8)
    }
#undef CASE
}

// A block's tables as floats, for one strip. Only groups of 16 use the second entries.
typedef struct {
    Floats zeros[2][BLOCK_VECTORS], scales[2][BLOCK_VECTORS], mins[2][BLOCK_VECTORS];
    Floats super_scales[BLOCK_VECTORS], super_mins[BLOCK_VECTORS];
} __attribute__((aligned(CACHE_LINE))) Groups;

// It must be called for each strip in turn.
OUTLINE void advance_groups(const Weight *w, Block block, unsigned strip, Groups *g) {
    const Encoding *e = w->encoding;
    const unsigned input = strip * STRIP;
    if (input % e->group_size) return;
    if (e->super_size && input % e->super_size == 0) {
        const size_t super = input / e->super_size;
        load_group(&w->super_scales, e->super_type, super, block, NULL, g->super_scales);
        if (w->mins.data)
            load_group(&w->super_mins, e->super_type, super, block, NULL, g->super_mins);
    }
    const Floats *super_scales = e->super_size && !e->grid ? g->super_scales : NULL;
    const Floats *super_mins = e->super_size ? g->super_mins : NULL;
    for (int half = 0; half <= (e->group_size == HALF); half++) {
        const size_t group = input / e->group_size + half;
        Floats *zeros = g->zeros[half], *scales = g->scales[half], *mins = g->mins[half];
        for (size_t i = 0; strip == 0 && i < block.vectors; i++)
            zeros[i] = splat(e->zero), mins[i] = splat(0);
        if (w->zeros.data) load_group(&w->zeros, e->zero_type, group, block, NULL, zeros);
        if (w->mins.data) load_group(&w->mins, e->scale_type, group, block, super_mins, mins);
        load_group(&w->scales, e->scale_type, group, block, super_scales, scales);
        for (size_t i = 0; e->grid && i < block.vectors; i++) {
            scales[i] = (scales[i] + 0.5f) * e->scale_step;
            if (e->super_size) scales[i] *= g->super_scales[i];
        }
    }
}

// The rest is inlined for each kind and width of codes.

// An output has `bits` 32-bit words in a strip of a plane. Each becomes a vector.
INLINE void load_plane(Table plane, int bits, size_t strip, size_t output, Words words[4]) {
    const Words *stored = locate(plane, 2, strip, 2 * bits * output, 2 * bits * LANES);
    if (bits == 1) words[0] = stored[0];
    for (int i = 0; bits == 2 && i < 2; i++) words[i] = alternate(stored[0], stored[1], i);
    for (int i = 0; bits == 4 && i < 4; i++)
        words[i] = alternate(alternate(stored[0], stored[1], i % 2),
                             alternate(stored[2], stored[3], i % 2), i / 2);
}

// Any plane in the layout of a 4-bit one.
INLINE void load_nibbles(Table plane, int bits, size_t strip, size_t output, Words nibbles[4]) {
    Words words[4];
    load_plane(plane, bits, strip, output, words);
    for (int i = 0; i < 4; i++)
        nibbles[i] = words[i % bits] >> i / bits * bits & 0x11111111u * ((1 << bits) - 1);
}

// A vector of outputs' codes: four words of nibbles, or eight words of bytes.
typedef struct {
    Words words[8], signs;
} Strip;

// With AVX-512 one instruction looks up 16 values, which is also the fastest way to convert.
INLINE int is_looked_up(Codes codes, int bits) {
    return codes == CODEBOOK || (codes == INTEGERS && bits <= 4 && LANES == 16);
}

// The bytes are magnitudes, in the inputs' order.
INLINE Strip load_grid(const Weight *w, int bits, size_t strip, size_t output) {
    const int indices = 4 * (bits - 1), words = 8 / indices;
    const int high_bits = w->encoding->high_index_bits;
    Words low[4], signs[4];
    load_plane(w->codes, bits - 1, strip, output, low);
    load_plane(w->high_codes, 1, strip, output, signs);
    Strip s = {.signs = signs[0]};
#pragma GCC unroll 8
    for (int i = 0; i < indices; i++) {
        Words index = byte_of(low[i / 4], i % 4);
        if (high_bits) {
            const size_t bit = (strip * indices + i) * high_bits;
            const void *at = locate(w->high_indices, 1, bit / 8, output, LANES);
            const Words high = (Words)SIMD(cvtepu8_epi32)(load_bytes(at)) >> (int)(bit % 8);
            index |= (high & (1 << high_bits) - 1) << 8;
        }
        for (int j = 0; j < words; j++)
            s.words[i * words + j] = gather(w->encoding->grid + j, index * words);
    }
    return s;
}

INLINE Strip load_strip(const Weight *w, Codes codes, int bits, size_t strip, size_t output) {
    if (codes == GRID) return load_grid(w, bits, strip, output);
    const int low_bits = bits < 4 ? 2 : 4;
    Words low[4], high[4] = {};
    load_nibbles(w->codes, low_bits, strip, output, low);
    if (bits > low_bits) load_nibbles(w->high_codes, bits - low_bits, strip, output, high);
    Strip s = {};
    for (int i = 0; i < 4; i++) {
        if (bits == 3) low[i] |= high[i] << 2, high[i] = (Words){};
        if (is_looked_up(codes, bits)) {
            s.words[i] = low[i];
        } else {  // The even nibbles, and then the odd ones.
            s.words[i] = (low[i] & 0x0f0f0f0f) | (high[i] << 4 & 0xf0f0f0f0);
            s.words[4 + i] = (low[i] >> 4 & 0x0f0f0f0f) | (high[i] & 0xf0f0f0f0);
        }
    }
    return s;
}

// One input of a strip, before the zero point and the scale.
INLINE Floats decode(const Strip *s, Codes codes, int bits, const Floats *codebook, int input) {
    const int word = input % 8 / 2, nibble = input / 8 + input % 2 * 4;
    if (is_looked_up(codes, bits)) return look_up(codebook, s->words[word] >> 4 * nibble);
    if (codes == GRID) {
        const Words sign = s->signs << (31 - 4 * nibble - word) & 0x80000000;
        return (Floats)((Words)to_floats(byte_of(s->words[input / 4], input % 4)) ^ sign);
    }
    const Words code = byte_of(s->words[nibble % 2 * 4 + word], nibble / 2);
    return codes == FLOAT8S ? from_float8(code) : to_floats(code);
}
