// Reads a packed matrix, whose layout is described in quantized.py. Each lane of a vector is one
// output, so scales load as they are stored and sums never cross lanes. A branch on the encoding
// then serves hundreds of weights, and only the innermost step needs to be specialised.

#include <stddef.h>

#include "vector.h"

enum { STRIP = 32, HALF = STRIP / 2 };

// As in packed.py.
enum { FLOAT32, BFLOAT16, FLOAT16, EXPONENT, FLOAT8, INT8, UINT4, UINT8 };

typedef struct {
    const float *codebook;
    const int *grid;
    int low_bits, high_bits, group_size, super_size, scale_type, zero_type, super_type;
    int is_float8, grid_size, high_index_bits;
    float zero, scale_step;
} Encoding;

typedef struct {
    const void *data;  // Null if the encoding has no such table.
    size_t stride;     // In elements, from one group or strip to the next.
} Table;

typedef struct {
    const Encoding *encoding;
    size_t outputs, inputs;
    Table codes, scales, zeros, mins, super_scales, super_mins, high_codes, high_indices;
} Weight;

// Moved into a float16, an E4M3 is 256 times too small.
INLINE Floats from_float8(Words bytes) {
    return SIMD(cvtph_ps)(low_shorts((bytes + (bytes & 128)) << 7)) * 256;
}

// Entries one group further on are too far away for the hardware to prefetch.
INLINE const void *locate(Table table, size_t group, size_t element, size_t size) {
    const char *at = (const char *)table.data + (group * table.stride + element) * size;
    __builtin_prefetch(at + table.stride * size);
    return at;
}

INLINE Words unsigned_bytes(Table table, size_t group, size_t output) {
    return (Words)SIMD(cvtepu8_epi32)(load_bytes(locate(table, group, output, 1)));
}

INLINE Floats load_table(Table table, int type, size_t group, size_t output) {
    switch (type) {
    case FLOAT32: return *(const Floats *)locate(table, group, output, 4);
    case FLOAT16: return SIMD(cvtph_ps)(load_shorts(locate(table, group, output, 2)));
    case BFLOAT16:
        return (Floats)((Words)SIMD(cvtepu16_epi32)(load_shorts(locate(table, group, output, 2))) << 16);
    case EXPONENT:
        return (Floats)SIMD(max_epi32)((Raw)(unsigned_bytes(table, group, output) << 23), SIMD(set1_epi32)(1 << 22));
    case FLOAT8: return from_float8(unsigned_bytes(table, group, output));
    case INT8: return to_floats((Words)SIMD(cvtepi8_epi32)(load_bytes(locate(table, group, output, 1))));
    case UINT4: return to_floats(unsigned_bytes(table, group / 2, output) >> (int)(group % 2 * 4) & 15);
    default: return to_floats(unsigned_bytes(table, group, output));
    }
}

// Neighbouring outputs that are read together, a strip at a time.
enum { BLOCK_VECTORS = 256 / LANES };
typedef struct {
    size_t first;
    int vectors;
} Block;

// The first output of a vector. A last one that would not be full overlaps the one before it.
INLINE size_t output_of(const Weight *w, Block block, int vector) {
    const size_t output = block.first + (size_t)vector * LANES, last = w->outputs - LANES;
    return output < last ? output : last;
}

typedef struct {
    Floats zero, scale, min;
} Group;

// The group that holds `input`, for each vector of a block.
static void load_groups(const Weight *weight, Block block, unsigned input, Group *groups) {
    const Weight w = *weight;
    const Encoding e = *w.encoding;
    const size_t group = input / e.group_size, super = e.super_size ? input / e.super_size : 0;
    for (int vector = 0; vector < block.vectors; vector++) {
        const size_t output = output_of(&w, block, vector);
        Group g = {splat(e.zero), load_table(w.scales, e.scale_type, group, output)};
        if (e.grid) g.scale = (g.scale + 0.5f) * e.scale_step;
        if (w.zeros.data) g.zero = load_table(w.zeros, e.zero_type, group, output);
        if (w.mins.data) g.min = load_table(w.mins, e.scale_type, group, output);
        if (w.super_scales.data) g.scale *= load_table(w.super_scales, e.super_type, super, output);
        if (w.super_mins.data) g.min *= load_table(w.super_mins, e.super_type, super, output);
        groups[vector] = g;
    }
}

// An output has `bits` 32-bit words in a strip of a plane. Each becomes a vector.
INLINE void load_plane(Table plane, int bits, size_t strip, size_t output, Words words[4]) {
    Words stored[4];
    for (int i = 0; i < bits; i++) stored[i] = *(const Words *)locate(plane, strip, 2 * (bits * output + i * LANES), 2);
    if (bits == 1) words[0] = stored[0];
    for (int i = 0; i < 2 && bits == 2; i++) words[i] = alternate(stored[0], stored[1], i);
    for (int i = 0; i < 4 && bits == 4; i++)
        words[i] = alternate(alternate(stored[0], stored[1], i % 2), alternate(stored[2], stored[3], i % 2), i / 2);
}

INLINE void unfold_plane(Table plane, int bits, size_t strip, size_t output, Words nibbles[4]) {
    Words words[4];
    load_plane(plane, bits, strip, output, words);
    for (int i = 0; i < 4; i++) nibbles[i] = words[i % bits] >> i / bits * bits & 0x11111111u * ((1 << bits) - 1);
}

// Any plane in the layout of a 4-bit one.
INLINE void load_nibbles(Table plane, int bits, size_t strip, size_t output, Words nibbles[4]) {
    if (bits == 4) unfold_plane(plane, 4, strip, output, nibbles);
    else if (bits == 2) unfold_plane(plane, 2, strip, output, nibbles);
    else if (bits == 1) unfold_plane(plane, 1, strip, output, nibbles);
    else nibbles[0] = nibbles[1] = nibbles[2] = nibbles[3] = (Words){};
}

// How a code becomes a float. Each kernel is compiled once for each.
typedef enum { LOOKUP, INTEGER, MINIFLOAT, GRID } Decoder;

static inline Decoder decoder_for(const Encoding *e) {
    if (e->grid) return GRID;
    if (e->is_float8) return MINIFLOAT;
    return e->codebook || (LANES == 16 && e->low_bits + e->high_bits <= 4) ? LOOKUP : INTEGER;
}

typedef struct {
    Words words[8], signs;
} Strip;

// Each word gets the magnitudes of four inputs.
INLINE void load_grid(const Weight *w, const Encoding *e, int size, size_t strip, size_t output, Strip *s) {
    Words low[4];
    load_plane(w->codes, 8 / size, strip, output, low);
#pragma GCC unroll 8
    for (int i = 0; i < STRIP / size; i++) {
        Words index = byte_of(low[i / 4], i % 4);
        if (e->high_index_bits) {
            const size_t bit = (strip * (STRIP / size) + i) * e->high_index_bits;
            const Words high = unsigned_bytes(w->high_indices, bit / 8, output) >> (int)(bit % 8);
            index |= (high & (1 << e->high_index_bits) - 1) << 8;
        }
        for (int j = 0; j < size / 4; j++) s->words[i * size / 4 + j] = gather(e->grid + j, index * (size / 4));
    }
    load_plane(w->high_codes, 1, strip, output, low);
    s->signs = low[0];
}

INLINE void load_strip(const Weight *w, const Encoding *e, Decoder decoder, size_t strip, size_t output, Strip *s) {
    if (decoder == GRID)
        return e->grid_size == 8 ? load_grid(w, e, 8, strip, output, s) : load_grid(w, e, 4, strip, output, s);
    Words low[4], high[4];
    load_nibbles(w->codes, e->low_bits, strip, output, low);
    load_nibbles(w->high_codes, e->high_bits, strip, output, high);
    if (e->low_bits == 2)
        for (int i = 0; i < 4; i++) low[i] |= high[i] << 2, high[i] = (Words){};
    for (int i = 0; i < 4; i++) {
        if (decoder == LOOKUP) {
            s->words[i] = low[i];
        } else {  // Even nibbles and odd ones, each widened to bytes.
            s->words[i] = (low[i] & 0x0f0f0f0f) | (high[i] << 4 & 0xf0f0f0f0);
            s->words[4 + i] = (low[i] >> 4 & 0x0f0f0f0f) | (high[i] & 0xf0f0f0f0);
        }
    }
}

// One input of a strip, before the zero point and the scale.
INLINE Floats decode(const Strip *s, Decoder decoder, const Floats *codebook, int input) {
    const int word = input % 8 / 2, nibble = input / 8 + input % 2 * 4;
    if (decoder == LOOKUP) return look_up(codebook, s->words[word] >> 4 * nibble);
    if (decoder == GRID) {
        const Words sign = s->signs << (31 - 4 * nibble - word) & 0x80000000;
        return (Floats)((Words)to_floats(byte_of(s->words[input / 4], input % 4)) ^ sign);
    }
    const Words code = byte_of(s->words[nibble % 2 * 4 + word], nibble / 2);
    return decoder == INTEGER ? to_floats(code) : from_float8(code);
}
