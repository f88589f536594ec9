// 4-bit matmul with AVX-512, where one instruction looks up 16 codes. A vector holds a strip's
// words for two neighbouring outputs.

#ifdef __AVX512F__
#include <immintrin.h>
#include <stddef.h>
#include <stdint.h>

enum { STRIP = 32, TILE = 16, MIDDLE = 8 };
enum { FLOAT32, BFLOAT16, FLOAT16, EXPONENT };

typedef struct {
    const float *x, *group_sums;
    const uint8_t *codes, *zeros;
    const void *scales;
    float *out;
    int outputs, strips, strips_per_group, groups, scale_kind;
} Problem;

static inline __m512 load_scales(const Problem *p, size_t at) {
    if (p->scale_kind == FLOAT32) return _mm512_loadu_ps((const float *)p->scales + at);
    if (p->scale_kind == EXPONENT) {
        const __m128i bytes = _mm_loadu_si128((const __m128i *)((const uint8_t *)p->scales + at));
        return (__m512)_mm512_slli_epi32(_mm512_cvtepu8_epi32(bytes), 23);
    }
    const __m256i halves = _mm256_loadu_si256((const __m256i *)((const uint16_t *)p->scales + at));
    if (p->scale_kind == FLOAT16) return _mm512_cvtph_ps(halves);
    return (__m512)_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16);
}

// Inlined for each count of rows, so that the sums stay in registers.
static inline __attribute__((always_inline)) void multiply_tile(const Problem *p, __m512 table,
                                                                int first, int first_row, int rows) {
    const __m512i halves = _mm512_setr_epi32(0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1);
    const int scale_bytes = p->scale_kind == FLOAT32 ? 4 : p->scale_kind == EXPONENT ? 1 : 2;
    __m512 sums[3][TILE / 2] = {}, offsets[3] = {};
    for (int group = 0, strip = 0; group < p->groups; group++) {
        const size_t at = (size_t)group * p->outputs + first;
        const __m512 scales = load_scales(p, at);
        __builtin_prefetch((const char *)p->scales + (at + 2 * TILE) * scale_bytes);
        if (p->zeros) {  // They are the same all along a group, and so are taken off its sum.
            const __m128i bytes = _mm_loadu_si128((const __m128i *)(p->zeros + at));
            const __m512 zeros = (_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(bytes)) - (float)MIDDLE) * scales;
            for (int row = 0; row < rows; row++)
                offsets[row] += zeros * p->group_sums[(first_row + row) * p->groups + group];
        }
        for (; strip < (group + 1) * p->strips_per_group && strip < p->strips; strip++) {
            const __m256i *packed = (const __m256i *)(p->codes + ((size_t)strip * p->outputs + first) * 16);
            const float *x = p->x + ((size_t)first_row * p->strips + strip) * STRIP;
#pragma GCC unroll 8
            for (int pair = 0; pair < TILE / 2; pair++) {
                if (pair % 2 == 0) __builtin_prefetch(packed + TILE + pair, 0, 2);
                const __m512i words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(packed + pair));
                const __m512i own = _mm512_add_epi32(halves, _mm512_set1_epi32(2 * pair));
                __m512 values[4];
                for (int i = 0; i < 4; i++)
                    values[i] = _mm512_permutexvar_ps(_mm512_srli_epi32(words, 4 * i), table);
                for (int row = 0; row < rows; row++) {
                    const float *inputs = x + (size_t)row * p->strips * STRIP;
                    __m512 dot = values[0] * _mm512_broadcast_f32x8(_mm256_loadu_ps(inputs));
                    for (int i = 1; i < 4; i++)
                        dot += values[i] * _mm512_broadcast_f32x8(_mm256_loadu_ps(inputs + 8 * i));
                    sums[row][pair] += dot * _mm512_permutexvar_ps(own, scales);
                }
            }
        }
    }
    for (int row = 0; row < rows; row++) {
        __m512 *s = sums[row];
        // Three rounds of adding neighbours leave each output's sum in its own lane.
        const __m512i even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
        const __m512i odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
#pragma GCC unroll 3
        for (int left = 4; left; left /= 2)
            for (int i = 0; i < left; i++)
                s[i] = _mm512_permutex2var_ps(s[2 * i], even, s[2 * i + 1]) +
                       _mm512_permutex2var_ps(s[2 * i], odd, s[2 * i + 1]);
        _mm512_storeu_ps(p->out + (size_t)(first_row + row) * p->outputs + first, s[0] - offsets[row]);
    }
}

// As `quantized_linear`, for whole tiles, and with either a codebook or whole zero points.
void wide_linear(const float *x, const uint8_t *codes, const void *scales, const uint8_t *zeros,
                 const float *codebook, float *out, int rows, int outputs, int strips,
                 int strips_per_group, int scale_kind, int threads) {
    const int groups = (strips + strips_per_group - 1) / strips_per_group;
    float group_sums[rows * groups];
    for (int i = 0; zeros && i < rows * groups; i++) {
        const int start = i % groups * strips_per_group, left = strips - start;
        const float *inputs = x + ((size_t)(i / groups) * strips + start) * STRIP;
        __m512 sum = {};
        for (int k = 0; k < (left < strips_per_group ? left : strips_per_group) * STRIP; k += 16)
            sum += _mm512_loadu_ps(inputs + k);
        group_sums[i] = _mm512_reduce_add_ps(sum);
    }
    const Problem p = {x,       group_sums, codes,            zeros,  scales,    out,
                       outputs, strips,     strips_per_group, groups, scale_kind};
    const __m512 whole = _mm512_setr_ps(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    __m512 table = whole - (float)MIDDLE;
    if (codebook) table = _mm512_loadu_ps(codebook);
#pragma omp parallel for num_threads(threads)
    for (int first = 0; first < outputs; first += TILE)
        for (int row = 0; row < rows; row += 3) {
            if (rows - row == 1) multiply_tile(&p, table, first, row, 1);
            else if (rows - row == 2) multiply_tile(&p, table, first, row, 2);
            else multiply_tile(&p, table, first, row, 3);
        }
}
#endif
