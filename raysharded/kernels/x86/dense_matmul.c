// Float32 matmul for a few rows. BLAS repacks the weights, which then takes longer than the sums.

#include <immintrin.h>
#include <stddef.h>

#ifdef __AVX512F__
typedef __m512_u Vector;
enum { LANES = 16, ROWS = 4 };
#define TOTAL _mm512_reduce_add_ps
#else
typedef __m256_u Vector;
enum { LANES = 8, ROWS = 2 };
static inline float TOTAL(__m256 sums) {
    const __m128 four = _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1);
    const __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}
#endif
enum { TILE = 4 };

// Inlined for each count of rows, so that the sums stay in registers.
static inline __attribute__((always_inline)) void multiply_tile(const float *x, const float *weights,
                                                                float *out, int rows, size_t outputs,
                                                                size_t inputs, const float *ahead) {
    Vector sums[ROWS][TILE] = {};
    for (size_t k = 0; k < inputs; k += LANES)
        for (int n = 0; n < TILE; n++) {
            __builtin_prefetch(ahead + k * TILE + n * LANES, 0, 2);
            const Vector values = *(const Vector *)(weights + n * inputs + k);
            for (int row = 0; row < rows; row++)
                sums[row][n] += values * *(const Vector *)(x + row * inputs + k);
        }
    for (int row = 0; row < rows; row++)
        for (int n = 0; n < TILE; n++) out[row * outputs + n] = TOTAL(sums[row][n]);
}

// out[rows, outputs] = x[rows, inputs] times the weight's transpose. Widths are multiples of 16.
void dense_linear(const float *x, const float *weight, float *out, int rows, int outputs, int inputs,
                  int threads) {
#pragma omp parallel for num_threads(threads)
    for (int first = 0; first < outputs; first += TILE) {
        const float *own = weight + (size_t)first * inputs, *ahead = own + (size_t)TILE * inputs;
        for (int row = 0; row < rows;) {
            const float *from = x + (size_t)row * inputs;
            float *to = out + (size_t)row * outputs + first;
            if (rows - row >= ROWS) multiply_tile(from, own, to, ROWS, outputs, inputs, ahead), row += ROWS;
            else multiply_tile(from, own, to, 1, outputs, inputs, ahead), row++;
        }
    }
}
