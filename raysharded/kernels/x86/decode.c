// What lies between a decode step's matmuls, in float32. In PyTorch each of these is several
// operations, which for a few rows cost far more to call than to compute.

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { PAGE = 16 };

static inline float dot(const float *a, const float *b, int size) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < size; i++) sum += a[i] * b[i];
    return sum;
}

static inline void rms_norm(const float *x, const float *gain, float *out, int size, float eps) {
    const float shrink = 1 / sqrtf(dot(x, x, size) / size + eps);
    for (int i = 0; i < size; i++) out[i] = x[i] * shrink * gain[i];
}

// Without a `residual`, `total` is `x`.
void add_norm(const float *x, const float *residual, const float *gain, float *normed, float *total,
              int rows, int width, float eps) {
    for (size_t i = 0; residual && i < (size_t)rows * width; i++) total[i] = x[i] + residual[i];
    for (size_t row = 0; row < rows; row++)
        rms_norm(total + row * width, gain, normed + row * width, width, eps);
}

void rotate_and_store(float *qkv, const float *cos, const float *sin, float *cache,
                      const int32_t *slots, const float *gains, int tokens, int heads, int kv_heads,
                      int pool_slots, int size, float eps) {
    const int half = size / 2;
    for (int token = 0; token < tokens; token++, cos += half, sin += half)
        for (int head = 0; head < heads + 2 * kv_heads; head++, qkv += size) {
            if (head < heads + kv_heads) {
                if (gains) rms_norm(qkv, gains + (head >= heads) * size, qkv, size, eps);
                for (int i = 0; i < half; i++) {
                    const float first = qkv[i], second = qkv[half + i];
                    qkv[i] = first * cos[i] - second * sin[i];
                    qkv[half + i] = second * cos[i] + first * sin[i];
                }
            }
            if (head >= heads) {
                const size_t place = (size_t)(head - heads) * pool_slots + slots[token];
                memcpy(cache + place * size, qkv, size * sizeof(float));
            }
        }
}

// With a running softmax, a page of keys at a time. A `window` of 0 is none.
void attend(const float *queries, const float *cache, float *out, const int32_t *query_starts,
            const int32_t *context_lengths, const int32_t *table_starts, const int32_t *blocks,
            int tokens, int heads, int kv_heads, int pool_slots, int size, int query_stride,
            int window, int threads, float scale) {
#pragma omp parallel for num_threads(threads)
    for (int row = 0; row < tokens * heads; row++) {
        const int token = row / heads, head = row % heads, kv_head = head / (heads / kv_heads);
        int sequence = 0;
        while (query_starts[sequence + 1] <= token) sequence++;
        const int seen = context_lengths[sequence] - query_starts[sequence + 1] + token + 1;
        const float *query = queries + (size_t)token * query_stride + head * size;
        float *restrict mixed = memset(out + (size_t)row * size, 0, size * sizeof(float));
        float peak = -1e30f, total = 0, scores[PAGE];
        for (int key = window && seen > window ? seen - window : 0, count; key < seen; key += count) {
            count = seen - key < PAGE - key % PAGE ? seen - key : PAGE - key % PAGE;
            const size_t slot = (size_t)blocks[table_starts[sequence] + key / PAGE] * PAGE + key % PAGE;
            const float *keys = cache + ((size_t)kv_head * pool_slots + slot) * size;
            const float *values = keys + (size_t)kv_heads * pool_slots * size, before = peak;
            for (int k = 0; k < count; k++) {
                scores[k] = dot(query, keys + k * size, size) * scale;
                peak = scores[k] > peak ? scores[k] : peak;
            }
            if (peak > before) {
                const float decay = expf(before - peak);
                total *= decay;
                for (int i = 0; i < size; i++) mixed[i] *= decay;
            }
            for (int k = 0; k < count; k++) {
                const float weight = expf(scores[k] - peak);
                total += weight;
                for (int i = 0; i < size; i++) mixed[i] += weight * values[k * size + i];
            }
        }
        for (int i = 0; i < size; i++) mixed[i] /= total;
    }
}
