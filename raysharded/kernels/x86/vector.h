// The widest vectors that the CPU has, and what C's operators cannot do with them.

#include <immintrin.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

#ifdef __AVX512F__
#define SIMD(name) _mm512_##name
typedef __m512i Raw;
enum { LANES = 16 };
#else
#define SIMD(name) _mm256_##name
typedef __m256i Raw;
enum { LANES = 8 };
#endif

#define VECTOR(type) type __attribute__((vector_size(LANES * sizeof(type)), aligned(1), may_alias))
typedef VECTOR(float) Floats;
typedef VECTOR(int32_t) Ints;
typedef VECTOR(uint32_t) Words;

#ifdef __AVX512F__
INLINE __m128i load_bytes(const void *at) { return _mm_loadu_si128(at); }
INLINE __m256i load_shorts(const void *at) { return _mm256_loadu_si256(at); }
INLINE __m256i low_shorts(Words words) { return _mm512_cvtepi32_epi16((Raw)words); }
INLINE Words gather(const int *table, Words at) { return (Words)_mm512_i32gather_epi32((Raw)at, table, 4); }

// By the low four bits of each word.
INLINE Floats look_up(const Floats *table, Words at) { return _mm512_permutexvar_ps((Raw)at, *table); }

// The even words of `a` and `b`, or the odd ones.
INLINE Words alternate(Words a, Words b, int odd) {
    const Words even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return (Words)_mm512_permutex2var_epi32((Raw)a, (Raw)(even + odd), (Raw)b);
}
#else
INLINE __m128i load_bytes(const void *at) { return _mm_loadl_epi64(at); }
INLINE __m128i load_shorts(const void *at) { return _mm_loadu_si128(at); }
INLINE Words gather(const int *table, Words at) { return (Words)_mm256_i32gather_epi32(table, (Raw)at, 4); }

INLINE __m128i low_shorts(Words words) {
    return _mm_packus_epi32(_mm256_castsi256_si128((Raw)words), _mm256_extracti128_si256((Raw)words, 1));
}

INLINE Floats look_up(const Floats *table, Words at) {
    // The permutes read three bits, and the fourth picks one of them.
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table[0], (Raw)at),
                            _mm256_permutevar8x32_ps(table[1], (Raw)at), (Floats)(at << 28));
}

INLINE Words alternate(Words a, Words b, int odd) {
    const Floats pairs = odd ? _mm256_shuffle_ps((Floats)a, (Floats)b, 0xdd)
                             : _mm256_shuffle_ps((Floats)a, (Floats)b, 0x88);
    return (Words)_mm256_permute4x64_epi64((Raw)pairs, 0xd8);
}
#endif

INLINE Floats splat(float value) { return SIMD(set1_ps)(value); }
INLINE Floats to_floats(Words words) { return SIMD(cvtepi32_ps)((Raw)words); }

// One byte of each word.
INLINE Words byte_of(Words words, int byte) {
    if (byte == 0) return words & 255;
    if (byte == 3) return words >> 24;
    const Raw from = SIMD(set1_epi32)(0x80808000 + byte);
#ifdef __AVX512F__
    const Words starts = {0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12};
#else
    const Words starts = {0, 4, 8, 12, 0, 4, 8, 12};
#endif
    return (Words)SIMD(shuffle_epi8)((Raw)words, (Raw)((Words)from + starts));
}
