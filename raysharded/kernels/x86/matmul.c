// Quantized matmul for a few rows, and dequantizing for more.
// A weight has whole strips, groups of 16 or of whole strips, and at least `LANES` outputs.

#include <omp.h>
#include <string.h>

#include "unpack.h"

enum { MAX_ROWS = 32 };

static const float INTEGERS[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

typedef struct {
    const float *x, *half_sums;  // Null to dequantize.
    int rows;
    Floats *out;
    size_t stride;
} Job;

// Inlined for each decoder and each use.
INLINE void walk(const Weight *weight, Block block, Decoder decoder, Job job, int multiplies) {
    const Weight w = *weight;
    const Encoding e = *w.encoding;
    Floats codebook[16 / LANES];
    memcpy(codebook, e.codebook ? e.codebook : INTEGERS, sizeof codebook);
    Group groups[2][BLOCK_VECTORS] __attribute__((aligned(64)));
    const Group *halves[2] = {groups[0], groups[e.group_size == HALF]};
    for (unsigned input = 0; input < w.inputs; input += STRIP) {
        if (input % e.group_size == 0) load_groups(weight, block, input, groups[0]);
        if (e.group_size == HALF) load_groups(weight, block, input + HALF, groups[1]);
        for (int vector = 0; vector < block.vectors; vector++) {
            Strip strip;
            load_strip(&w, &e, decoder, input / STRIP, output_of(&w, block, vector), &strip);
#pragma GCC unroll 2
            for (int half = 0; half < 2; half++) {
                const Group g = halves[half][vector];
                const size_t start = input + half * HALF;
                Floats values[HALF];
#pragma GCC unroll 16
                for (int i = 0; i < HALF; i++) values[i] = decode(&strip, decoder, codebook, half * HALF + i);
                if (!multiplies) {
                    float *to = (float *)job.out + start * job.stride + output_of(&w, block, vector) - block.first;
                    for (int i = 0; i < HALF; i++) *(Floats *)(to + i * job.stride) = (values[i] - g.zero) * g.scale - g.min;
                    continue;
                }
                const Floats offset = g.zero * g.scale + g.min;
                for (int row = 0; row < job.rows; row++) {
                    const float *x = job.x + start * job.rows + row * HALF;
                    Floats even = values[0] * x[0], odd = values[1] * x[1];
                    for (int i = 2; i < HALF; i += 2) even += values[i] * x[i], odd += values[i + 1] * x[i + 1];
                    Floats *sum = job.out + vector * job.rows + row;
                    *sum = *sum + (even + odd) * g.scale - offset * job.half_sums[start / HALF * job.rows + row];
                }
            }
        }
    }
}

INLINE void walk_any(const Weight *w, Block block, Job job, int multiplies) {
    switch (decoder_for(w->encoding)) {
    case LOOKUP: return walk(w, block, LOOKUP, job, multiplies);
    case INTEGER: return walk(w, block, INTEGER, job, multiplies);
    case MINIFLOAT: return walk(w, block, MINIFLOAT, job, multiplies);
    case GRID: return walk(w, block, GRID, job, multiplies);
    }
}

// Outputs are cut into equal blocks, the same number for each thread.
static int count_blocks(size_t outputs, int threads) {
    const int vectors = (outputs + LANES - 1) / LANES, round = BLOCK_VECTORS * threads;
    return (vectors + round - 1) / round * threads;
}

static Block block_at(size_t outputs, size_t index, int blocks) {
    const size_t vectors = (outputs + LANES - 1) / LANES, start = vectors * index / blocks;
    return (Block){start * LANES, vectors * (index + 1) / blocks - start};
}

// out[rows, outputs] = x[rows, inputs] times the weight's transpose.
void quantized_linear(const Weight *w, const float *x, float *scratch, float *out, int rows, int threads) {
    float *halves = scratch, *half_sums = scratch + rows * w->inputs;
    for (size_t half = 0, at = 0; half < w->inputs / HALF; half++)
        for (int row = 0; row < rows; row++, at++) {
            const float *from = memcpy(halves + at * HALF, x + row * w->inputs + half * HALF, HALF * sizeof *x);
            float sum = 0;
#pragma omp simd reduction(+ : sum)
            for (int i = 0; i < HALF; i++) sum += from[i];
            half_sums[at] = sum;
        }
    const int blocks = count_blocks(w->outputs, threads);
#pragma omp parallel for num_threads(threads)
    for (int index = 0; index < blocks; index++) {
        const Block block = block_at(w->outputs, index, blocks);
        Floats sums[BLOCK_VECTORS * MAX_ROWS] __attribute__((aligned(64)));
        memset(sums, 0, block.vectors * rows * sizeof *sums);
        if (rows == 1) walk_any(w, block, (Job){halves, half_sums, 1, sums}, 1);
        else walk_any(w, block, (Job){halves, half_sums, rows, sums}, 1);
        for (int vector = 0; vector < block.vectors; vector++)
            for (int row = 0; row < rows; row++)
                *(Floats *)(out + row * w->outputs + output_of(w, block, vector)) = sums[vector * rows + row];
    }
}

static __attribute__((noinline)) void dequantize_block(const Weight *w, Block block, float *out, size_t stride) {
    walk_any(w, block, (Job){.out = (Floats *)out, .stride = stride}, 0);
}

// out[inputs, outputs] = the weight's transpose.
void dequantize(const Weight *w, float *out, int threads) {
    const int blocks = count_blocks(w->outputs, threads);
#pragma omp parallel for num_threads(threads)
    for (int index = 0; index < blocks; index++) {
        const Block block = block_at(w->outputs, index, blocks);
        dequantize_block(w, block, out + block.first, w->outputs);
    }
}

// out[count, inputs] = these rows of the weight. `scratch` is [inputs, LANES].
void dequantize_rows(const Weight *w, const int64_t *ids, float *scratch, float *out, int count) {
    for (int row = 0; row < count; row++) {
        const Block block = {output_of(w, (Block){ids[row] / LANES * LANES}, 0), 1};
        dequantize_block(w, block, scratch, LANES);
        for (size_t i = 0; i < w->inputs; i++) *out++ = scratch[i * LANES + ids[row] - block.first];
    }
}
