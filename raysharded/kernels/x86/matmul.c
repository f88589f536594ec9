// On x86-64: quantized matmul for a few rows, and dequantizing for more.
// The layout is described in quantized.py.

#include <immintrin.h>
#include <stddef.h>
#include <stdint.h>

enum { STRIP = 32, TILE = 64, MAX_ROWS = 32 };

// A strip of up to 4 bits as eight words of four nibbles, a word in each lane.
static inline __m256i nibble_words(const uint8_t *strip, int bits) {
    if (bits == 4) return _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)strip));
    __m256i low = _mm256_cvtepu16_epi32(_mm_broadcastq_epi64(_mm_loadu_si64(strip)));
    low = _mm256_srlv_epi32(low, _mm256_setr_epi32(0, 0, 0, 0, 2, 2, 2, 2));
    low = _mm256_and_si256(low, _mm256_set1_epi32(0x3333));
    if (bits == 2) return low;
    __m256i top = _mm256_cvtepu16_epi32(_mm_broadcastd_epi32(_mm_loadu_si32(strip + 8)));
    top = _mm256_srlv_epi32(top, _mm256_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3));
    top = _mm256_and_si256(top, _mm256_set1_epi32(0x1111));
    return _mm256_or_si256(low, _mm256_slli_epi32(top, 2));
}

// The 32 values of one strip, before the zero point and the scale.
static inline void decode(const uint8_t *strip, int bits, const float *codebook, __m256 values[4]) {
    if (bits == 8) {
        for (int i = 0; i < 4; i++)
            values[i] = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(strip + 8 * i)));
        return;
    }
    __m256i words = nibble_words(strip, bits);
    for (int i = 0; i < 4; i++, words = _mm256_srli_epi32(words, 4)) {
        if (codebook) {
            // The permutes read a code's low three bits; its top bit picks one of them.
            __m256 low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(codebook), words);
            __m256 high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(codebook + 8), words);
            values[i] = _mm256_blendv_ps(low, high, (__m256)_mm256_slli_epi32(words, 28));
        } else {
            values[i] = _mm256_cvtepi32_ps(_mm256_and_si256(words, _mm256_set1_epi32(15)));
        }
    }
}

typedef struct {
    const float *x, *scales, *codebook;
    const uint8_t *codes;
    const void *zeros;
    int rows, outputs, strips, strips_per_group, float_zeros;
} Problem;

// Inlined for each width, so that the inner loop does not ask for it.
static inline __attribute__((always_inline)) void add_tile(Problem p, int first, int count, int bits,
                                                           __m256 *sums) {
    const size_t strip_bytes = STRIP * bits / 8;
    float zeros[TILE];
    for (int strip = 0; strip < p.strips; strip++) {
        const size_t group = (size_t)(strip / p.strips_per_group) * p.outputs + first;
        if (p.zeros && strip % p.strips_per_group == 0)
            for (int n = 0; n < count; n++)
                zeros[n] = p.float_zeros ? ((const float *)p.zeros)[group + n]
                                         : ((const uint8_t *)p.zeros)[group + n];
        const uint8_t *packed = p.codes + ((size_t)strip * p.outputs + first) * strip_bytes;
        for (int n = 0; n < count; n++, packed += strip_bytes) {
            // The next strip is too far away for the hardware to guess.
            __builtin_prefetch(packed + p.outputs * strip_bytes);
            __m256 values[4], scale = _mm256_set1_ps(p.scales[group + n]);
            decode(packed, bits, p.codebook, values);
            if (p.zeros)
                for (int i = 0; i < 4; i++) values[i] -= _mm256_set1_ps(zeros[n]);
            for (int row = 0; row < p.rows; row++) {
                const float *inputs = p.x + ((size_t)row * p.strips + strip) * STRIP;
                __m256 dot = values[0] * _mm256_loadu_ps(inputs);
                for (int i = 1; i < 4; i++)
                    dot = _mm256_fmadd_ps(values[i], _mm256_loadu_ps(inputs + 8 * i), dot);
                sums[n * p.rows + row] = _mm256_fmadd_ps(dot, scale, sums[n * p.rows + row]);
            }
        }
    }
}

// out[rows, outputs] = x[rows, strips * 32] times the weight's transpose.
// `zeros` and `codebook` may be null.
void quantized_linear(const float *x, const uint8_t *codes, const float *scales, const void *zeros,
                      const float *codebook, float *out, int rows, int outputs, int strips,
                      int strips_per_group, int bits, int float_zeros, int threads) {
    const Problem p = {x,    scales,  codebook, codes,            zeros,
                       rows, outputs, strips,   strips_per_group, float_zeros};
#pragma omp parallel for num_threads(threads)
    for (int first = 0; first < outputs; first += TILE) {
        const int count = outputs - first < TILE ? outputs - first : TILE;
        __m256 sums[TILE * MAX_ROWS];
        for (int i = 0; i < count * rows; i++) sums[i] = _mm256_setzero_ps();

        if (bits == 4) add_tile(p, first, count, 4, sums);
        else if (bits == 8) add_tile(p, first, count, 8, sums);
        else add_tile(p, first, count, bits, sums);

        for (int n = 0; n < count; n++)
            for (int row = 0; row < rows; row++) {
                float total = 0;
                for (int lane = 0; lane < 8; lane++) total += sums[n * rows + row][lane];
                out[(size_t)row * outputs + first + n] = total;
            }
    }
}

// out[outputs, strips * 32] = the weight.
void dequantize(const uint8_t *codes, const float *scales, const void *zeros, const float *codebook,
                float *out, int outputs, int strips, int strips_per_group, int bits,
                int float_zeros, int threads) {
    enum { ROWS = 8 };  // Their codes fill cache lines, and they are few enough to write at once.
    const size_t strip_bytes = STRIP * bits / 8;
#pragma omp parallel for num_threads(threads)
    for (int first = 0; first < outputs; first += ROWS)
        for (int strip = 0; strip < strips; strip++) {
            const size_t group = (size_t)(strip / strips_per_group) * outputs;
            for (int n = first; n < first + ROWS && n < outputs; n++) {
                __m256 values[4];
                decode(codes + ((size_t)strip * outputs + n) * strip_bytes, bits, codebook, values);
                const float zero = !zeros        ? 0
                                   : float_zeros ? ((const float *)zeros)[group + n]
                                                 : ((const uint8_t *)zeros)[group + n];
                float *to = out + ((size_t)n * strips + strip) * STRIP;
                for (int i = 0; i < 4; i++)
                    _mm256_storeu_ps(to + 8 * i, (values[i] - zero) * scales[group + n]);
            }
        }
}
