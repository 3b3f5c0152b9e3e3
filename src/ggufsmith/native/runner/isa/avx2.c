// AVX2 with FMA and F16C: Haswell, Zen and later.
#include <immintrin.h>

#define LANES 8
#define STRIPS 2
#define CODE_TILE 4
#define FLOAT_TILE 6
#define BYTE_BIAS 0
#define HALF_SUMS 1
#include "../kernels/vector.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE floats smaller(floats a, floats b) { return _mm256_min_ps(a, b); }
INLINE floats from_f16(halves v) { return _mm256_cvtph_ps((__m128i)v); }
INLINE halves to_f16(floats v) { return (halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
INLINE words from_halves(halves v) { return (words)_mm256_cvtepu16_epi32((__m128i)v); }
INLINE words from_bytes(const uint8_t *at) { return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)at)); }

INLINE float lane_sum(floats v) {
    __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE float lane_max(floats v) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return MAX(two[0], two[1]);
}

INLINE void store_bytes(int8_t *out, ints v) {
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v),
                                     _mm256_extracti128_si256((__m256i)v, 1));
    _mm_storeu_si64(out, _mm_packs_epi16(shorts, shorts));
}

INLINE words look_up(const int8_t table[16], words bytes) {
    __m256i repeated = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
    return (words)_mm256_shuffle_epi8(repeated, (__m256i)bytes);
}

INLINE words look_up_halves(const uint16_t *table, int count, const words *indices) {
    __m128i low = (__m128i)look_up_eight(table, indices, 0), high = (__m128i)look_up_eight(table, indices, 4);
    return (words)_mm256_set_m128i(high, low);
}

// The partial sums are 16-bit, and a step adds up to 2 * (2^bits - 1) * 127 to each.
INLINE int dot_steps(int bits) { return bits <= 4 ? 8 : bits == 5 ? 4 : bits == 6 ? 2 : 1; }
INLINE ints dot_begin(ints sum) { return (ints){0}; }

INLINE ints dot_step(ints partial, words codes, ints x, int bits) {
    __m256i left = (__m256i)codes, right = (__m256i)x;
    if (bits == 8) {  // the instruction wants one side unsigned, so the sign changes sides
        right = _mm256_sign_epi8(right, left);
        left = _mm256_abs_epi8(left);
    }
    partial = (ints)_mm256_add_epi16((__m256i)partial, _mm256_maddubs_epi16(left, right));
    __asm__("" : "+x"(partial));  // or else the sums are reordered until they spill
    return partial;
}

INLINE ints dot_scaled(ints sum, ints partial, ints multiples) {
    sum += (ints)_mm256_madd_epi16((__m256i)partial, (__m256i)multiples);
    __asm__("" : "+x"(sum));
    return sum;
}

INLINE ints dot_end(ints sum, ints partial) { return dot_scaled(sum, partial, 0x10001 + (ints){0}); }

INLINE ints load_pairs(const int8_t *at) { return (ints)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)at)); }

INLINE ints dot_pairs(ints sum, ints pairs, const void *x) {
    sum += (ints)_mm256_madd_epi16((__m256i)pairs, (__m256i)load_repeated(x));
    __asm__("" : "+x"(sum));
    return sum;
}

#include "../kernels/table.h"

const struct kernels kernels_avx2 = KERNELS("avx2");
