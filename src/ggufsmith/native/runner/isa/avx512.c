// AVX-512 with VNNI: Ice Lake, Zen 4 and later.
#include <immintrin.h>

#define LANES 16
#define STRIPS 2
#define CODE_TILE 6
#define FLOAT_TILE 12
#define BYTE_BIAS 128
#define FETCH_AHEAD 8192  // measured on Zen 5
#include "../kernels/vector.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE floats smaller(floats a, floats b) { return _mm512_min_ps(a, b); }
INLINE float lane_sum(floats v) { return _mm512_reduce_add_ps(v); }
INLINE float lane_max(floats v) { return _mm512_reduce_max_ps(v); }
INLINE floats from_f16(halves v) { return _mm512_cvtph_ps((__m256i)v); }
INLINE halves to_f16(floats v) { return (halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
INLINE words from_halves(halves v) { return (words)_mm512_cvtepu16_epi32((__m256i)v); }
INLINE words from_bytes(const uint8_t *at) { return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)at)); }

INLINE void store_bytes(int8_t *out, ints v) {
    _mm_storeu_si128((__m128i *)out, _mm512_cvtepi32_epi8((__m512i)v));
}

INLINE words look_up(const int8_t table[16], words bytes) {
    __m512i repeated = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table));
    return (words)_mm512_shuffle_epi8(repeated, (__m512i)bytes);
}

// A permutation reads 64 entries. Past eight of them, it costs more than an entry at a time.
INLINE words look_up_halves(const uint16_t *table, int count, const words *indices) {
    __m512i at = (__m512i)*indices, found[8];
    if (count > 512) {
        __m512i all = _mm512_castsi128_si512((__m128i)look_up_eight(table, indices, 0));
        all = _mm512_inserti32x4(all, (__m128i)look_up_eight(table, indices, 4), 1);
        all = _mm512_inserti32x4(all, (__m128i)look_up_eight(table, indices, 8), 2);
        return (words)_mm512_inserti32x4(all, (__m128i)look_up_eight(table, indices, 12), 3);
    }
    UNROLLED (int i = 0; i < count / 64; i++)
        found[i] = _mm512_permutex2var_epi16((__m512i)load(table + 64 * i), at, (__m512i)load(table + 64 * i + 32));
    UNROLLED (int bit = 6; bit < 9; bit++) {
        __mmask32 upper = _mm512_test_epi16_mask(at, (__m512i)((0x10001 << bit) + (words){0}));
        UNROLLED (int i = 0; i < count >> (bit + 1); i++)
            found[i] = _mm512_mask_blend_epi16(upper, found[2 * i], found[2 * i + 1]);
    }
    return (words)found[0];
}

INLINE int dot_steps(int bits) { return 8; }
INLINE ints dot_begin(ints sum) { return sum; }
INLINE ints dot_end(ints sum, ints partial) { return partial; }

INLINE ints dot_step(ints partial, words codes, ints x, int bits) {
    // With the intrinsic, GCC 12 copies the accumulator before and after every step.
    __asm__("vpdpbusd %2, %1, %0" : "+v"(partial) : "v"(codes), "v"(x));
    return partial;
}

INLINE ints load_pairs(const int8_t *at) { return (ints)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)at)); }

INLINE ints dot_pairs(ints sum, ints pairs, const void *x) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(pairs), "v"(load_repeated(x)));
    return sum;
}

#include "../kernels/table.h"

const struct kernels kernels_avx512 = KERNELS("avx512");
