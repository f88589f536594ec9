// The widest vectors that the CPU has, and what C's operators cannot do with them.

#include <immintrin.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline, noclone))

#ifdef __AVX512F__
#define SIMD(name) _mm512_##name
typedef __m512i Raw;
enum { LANES = 16 };
#else
#define SIMD(name) _mm256_##name
typedef __m256i Raw;
enum { LANES = 8 };
#endif

#define VECTOR(type) type __attribute__((vector_size(4 * LANES), aligned(1), may_alias))
typedef VECTOR(float) Floats;
typedef VECTOR(uint32_t) Words;

#ifdef __AVX512F__
static const Words LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

INLINE __m128i load_bytes(const void *at) { return _mm_loadu_si128(at); }
INLINE __m256i load_shorts(const void *at) { return _mm256_loadu_si256(at); }
INLINE __m256i to_shorts(Words words) { return _mm512_cvtepi32_epi16((Raw)words); }

INLINE Words gather(const int *table, Words at) {
    return (Words)_mm512_i32gather_epi32((Raw)at, table, 4);
}

// In 16 values, by the low four bits of each word.
INLINE Floats look_up(const Floats *table, Words at) {
    return _mm512_permutexvar_ps((Raw)at, *table);
}

// The even words of `a` and then of `b`, or the odd ones.
INLINE Words alternate(Words a, Words b, int odd) {
    return (Words)_mm512_permutex2var_epi32((Raw)a, (Raw)(2 * LANE + odd), (Raw)b);
}
#else
static const Words LANE = {0, 1, 2, 3, 4, 5, 6, 7};

INLINE __m128i load_bytes(const void *at) { return _mm_loadl_epi64(at); }
INLINE __m128i load_shorts(const void *at) { return _mm_loadu_si128(at); }

INLINE __m128i to_shorts(Words words) {
    const __m128i upper = _mm256_extracti128_si256((Raw)words, 1);
    return _mm_packus_epi32(_mm256_castsi256_si128((Raw)words), upper);
}

INLINE Words gather(const int *table, Words at) {
    return (Words)_mm256_i32gather_epi32(table, (Raw)at, 4);
}

INLINE Floats look_up(const Floats *table, Words at) {
    // The permutes read three bits, and the fourth picks one of them.
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table[0], (Raw)at),
                            _mm256_permutevar8x32_ps(table[1], (Raw)at), (Floats)(at << 28));
}

INLINE Words alternate(Words a, Words b, int odd) {
    const __m256 pairs = odd ? _mm256_shuffle_ps((Floats)a, (Floats)b, 0xdd)
                             : _mm256_shuffle_ps((Floats)a, (Floats)b, 0x88);
    return (Words)_mm256_permute4x64_epi64((Raw)pairs, 0xd8);
}
#endif

INLINE Floats splat(float value) { return SIMD(set1_ps)(value); }
INLINE Floats to_floats(Words words) { return SIMD(cvtepi32_ps)((Raw)words); }

// One byte of each word, in one instruction.
INLINE Words byte_of(Words words, int byte) {
    if (byte == 0) return words & 255;
    if (byte == 3) return words >> 24;
    return (Words)SIMD(shuffle_epi8)((Raw)words, (Raw)(LANE % 4 * 4 + byte | 0x80808000));
}

// E4M3. Moved into a float16, subnormals included, it is 256 times too small.
INLINE Floats from_float8(Words bytes) {
    return SIMD(cvtph_ps)(to_shorts((bytes + (bytes & 128)) << 7)) * 256;
}
