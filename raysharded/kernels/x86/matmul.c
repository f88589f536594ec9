// Quantized matmul for a few rows, and dequantizing for more.

#include "unpack.h"

enum { MAX_ROWS = 32, PASS_ROWS = 4 };

// One strip of one row of inputs. A group has one zero point and one min, so they are multiplied
// by its inputs' sum. Only groups of 16 use the second.
typedef struct {
    float values[STRIP], sums[2];
} Inputs;

// One strip of a block.
typedef struct {
    const Weight *weight;
    const Groups *groups;
    Block block;
    size_t strip;
} Slice;

// Adds to `totals` [rows, BLOCK_VECTORS].
INLINE void multiply_slice(const Slice *slice, const Inputs *x, Floats *totals, Codes codes,
                           int bits, int rows) {
    const Slice s = *slice;
    const Weight w = *s.weight;
    Floats codebook[16 / LANES];
    memcpy(codebook, w.encoding->codebook, sizeof codebook);
    // One row needs more partial sums, to hide the latency of each addition.
    const int has_halves = w.encoding->group_size == HALF, chains = rows == 1 ? 4 : 2;
    Strip next = load_strip(&w, codes, bits, s.strip, s.block.first);
    for (size_t v = 0; v < s.block.vectors; v++) {
        const Strip strip = next;  // Loaded one turn early, so that the sums never wait for it.
        if (v + 1 < s.block.vectors)
            next = load_strip(&w, codes, bits, s.strip, s.block.first + (v + 1) * LANES);
        Floats dots[PASS_ROWS][4] = {};
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
#pragma GCC unroll 16
            for (int i = half * HALF; i < (half + 1) * HALF; i++) {
                const Floats value = decode(&strip, codes, bits, codebook, i);
                for (int row = 0; row < rows; row++)
                    dots[row][i % chains] += value * x[row].values[i];
            }
            if (half == 0 && !has_halves) continue;
            const int group = half & has_halves;
            const Floats scale = s.groups->scales[group][v];
            const Floats offset = s.groups->zeros[group][v] * scale + s.groups->mins[group][v];
            for (int row = 0; row < rows; row++) {
                Floats dot = dots[row][0] + dots[row][1], *total = totals + row * BLOCK_VECTORS + v;
                if (chains == 4) dot += dots[row][2] + dots[row][3];
                *total = *total - offset * x[row].sums[group] + dot * scale;
                for (int i = 0; i < chains; i++) dots[row][i] = splat(0);
            }
        }
    }
}

// Writes `out` [STRIP, stride], with the rounding of `QuantizedWeight.dequantize`.
INLINE void dequantize_slice(const Slice *slice, float *out, size_t stride, Codes codes, int bits) {
    const Slice s = *slice;
    const Weight w = *s.weight;
    Floats codebook[16 / LANES];
    memcpy(codebook, w.encoding->codebook, sizeof codebook);
    const int has_halves = w.encoding->group_size == HALF;
    for (size_t v = 0; v < s.block.vectors; v++) {
        const Strip strip = load_strip(&w, codes, bits, s.strip, s.block.first + v * LANES);
        float *to = out + v * LANES;
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
            const int group = half & has_halves;
            const Floats zero = s.groups->zeros[group][v], scale = s.groups->scales[group][v];
            const Floats min = s.groups->mins[group][v];
#pragma GCC unroll 16
            for (int i = half * HALF; i < (half + 1) * HALF; i++, to += stride)
                *(Floats *)to = (decode(&strip, codes, bits, codebook, i) - zero) * scale - min;
        }
    }
}

// Those two are compiled for each of these, so that codes and sums stay in registers.
#define EACH_FORMAT(DO)                                                             \
    DO(INTEGERS, 2) DO(INTEGERS, 3) DO(INTEGERS, 4) DO(INTEGERS, 5) DO(INTEGERS, 6) \
    DO(INTEGERS, 8) DO(CODEBOOK, 4) DO(FLOAT8S, 8) DO(GRID, 2) DO(GRID, 3)

#define DEFINE(CODES, BITS)                                                                       \
    static void multiply_##CODES##BITS(const Slice *s, const Inputs *x, Floats *to, int rows) {   \
        if (rows == 1) multiply_slice(s, x, to, CODES, BITS, 1);                                  \
        else if (rows == 2) multiply_slice(s, x, to, CODES, BITS, 2);                             \
        else if (rows == 3) multiply_slice(s, x, to, CODES, BITS, 3);                             \
        else multiply_slice(s, x, to, CODES, BITS, PASS_ROWS);                                    \
    }                                                                                             \
    static void dequantize_##CODES##BITS(const Slice *s, float *out, size_t stride) {             \
        dequantize_slice(s, out, stride, CODES, BITS);                                            \
    }
EACH_FORMAT(DEFINE)

#define LIST(CODES, BITS) [CODES][BITS] = {multiply_##CODES##BITS, dequantize_##CODES##BITS},
static const struct {
    void (*multiply)(const Slice *, const Inputs *, Floats *, int);
    void (*dequantize)(const Slice *, float *, size_t);
} KERNELS[GRID + 1][9] = {EACH_FORMAT(LIST)};

OUTLINE void multiply_block(const Weight *w, Block block, const Inputs *x, float *out, int rows) {
    const Encoding *e = w->encoding;
    Groups groups;
    Floats totals[MAX_ROWS][BLOCK_VECTORS] __attribute__((aligned(CACHE_LINE)));
    memset(totals, 0, rows * sizeof *totals);
    for (Slice s = {w, &groups, block}; s.strip < w->inputs / STRIP; s.strip++, x += rows) {
        advance_groups(w, block, s.strip, &groups);
        for (int row = 0; row < rows; row += PASS_ROWS)
            KERNELS[e->codes][e->bits].multiply(&s, x + row, totals[row], rows - row);
    }
    for (int row = 0; row < rows; row++)
        memcpy(out + row * w->outputs + block.first, totals[row], block.vectors * sizeof(Floats));
}

OUTLINE void dequantize_block(const Weight *w, Block block, float *out, size_t stride) {
    const Encoding *e = w->encoding;
    Groups groups;
    for (Slice s = {w, &groups, block}; s.strip < w->inputs / STRIP; s.strip++) {
        advance_groups(w, block, s.strip, &groups);
        KERNELS[e->codes][e->bits].dequantize(&s, out + s.strip * STRIP * stride, stride);
    }
}

// Whole vectors are cut into even blocks, the same number for each thread.
static int count_blocks(const Weight *w, int threads) {
    const int vectors = w->outputs / LANES, round = BLOCK_VECTORS * threads;
    const int blocks = (vectors + round - 1) / round * threads;
    return blocks < vectors ? blocks : vectors;
}

static Block block_at(const Weight *w, size_t index, int blocks) {
    const size_t vectors = w->outputs / LANES, start = vectors * index / blocks;
    return (Block){start * LANES, vectors * (index + 1) / blocks - start};
}

// For outputs that are left over. It overlaps the vector before it.
static Block last_vector(const Weight *w) { return (Block){w->outputs - LANES, 1}; }

// out[rows, outputs] = x[rows, inputs] times the weight's transpose. `strips` is scratch.
void quantized_linear(const Weight *w, const float *x, Inputs *strips, float *out, int rows,
                      int threads) {
    Inputs *to = strips;
    for (size_t start = 0; start < w->inputs; start += STRIP)
        for (int row = 0; row < rows; row++, to++) {
            const float *from = x + row * w->inputs + start;
            float first = 0, second = 0;
#pragma omp simd reduction(+ : first, second)
            for (int i = 0; i < HALF; i++) first += from[i], second += from[HALF + i];
            memcpy(to->values, from, sizeof to->values);
            to->sums[0] = w->encoding->group_size == HALF ? first : first + second;
            to->sums[1] = second;
        }
    const int blocks = count_blocks(w, threads);
#pragma omp parallel for num_threads(threads)
    for (int i = 0; i < blocks; i++) multiply_block(w, block_at(w, i, blocks), strips, out, rows);
    if (w->outputs % LANES) multiply_block(w, last_vector(w), strips, out, rows);
}

// out[inputs, outputs] = the weight's transpose.
void dequantize(const Weight *w, float *out, int threads) {
    const int blocks = count_blocks(w, threads);
#pragma omp parallel for num_threads(threads)
    for (int i = 0; i < blocks; i++) {
        const Block block = block_at(w, i, blocks);
        dequantize_block(w, block, out + block.first, w->outputs);
    }
    if (w->outputs % LANES)
        dequantize_block(w, last_vector(w), out + w->outputs - LANES, w->outputs);
}

// out[count, inputs] = these rows of the weight. `scratch` is [inputs, LANES].
void dequantize_rows(const Weight *w, const int64_t *ids, float *scratch, float *out, int count) {
    for (int row = 0; row < count; row++) {
        const size_t id = ids[row];
        const Block block = id + LANES > w->outputs ? last_vector(w) : (Block){id, 1};
        dequantize_block(w, block, scratch, LANES);
        for (size_t i = 0; i < w->inputs; i++) *out++ = scratch[i * LANES + id - block.first];
    }
}
