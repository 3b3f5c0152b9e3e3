// Stands in for the compiler's header, with what isa/avx512.c uses of it written lane by lane, so
// that any x86-64 processor runs the kernels at that table's width and tile sizes. qemu cannot.
#pragma once

#include <stdint.h>
#include <string.h>

typedef float __m512 __attribute__((vector_size(64)));
typedef int32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef int8_t __m128i __attribute__((vector_size(16), aligned(1), may_alias));
typedef _Float16 halves_16 __attribute__((vector_size(32)));
typedef uint32_t __mmask32;
typedef uint8_t bytes_64 __attribute__((vector_size(64)));
typedef int8_t bytes_32 __attribute__((vector_size(32), aligned(1), may_alias));
typedef int16_t shorts_32 __attribute__((vector_size(64)));

#define _MM_FROUND_TO_NEAREST_INT 0
#define LANEWISE(type, count, value) \
    type out;                        \
    for (int i = 0; i < count; i++) out[i] = value;
#define CALLED static __attribute__((noinline))  // unrolled in place, these take minutes to compile

CALLED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
    LANEWISE(__m512, 16, __builtin_fmaf(a[i], b[i], c[i]))
    return out;
}

CALLED __m512 _mm512_max_ps(__m512 a, __m512 b) {
    LANEWISE(__m512, 16, a[i] > b[i] ? a[i] : b[i])
    return out;
}

CALLED __m512 _mm512_min_ps(__m512 a, __m512 b) {
    LANEWISE(__m512, 16, a[i] < b[i] ? a[i] : b[i])
    return out;
}

CALLED float _mm512_reduce_add_ps(__m512 v) {
    for (int i = 1; i < 16; i++) v[0] += v[i];
    return v[0];
}

CALLED float _mm512_reduce_max_ps(__m512 v) {
    for (int i = 1; i < 16; i++) v[0] = v[0] > v[i] ? v[0] : v[i];
    return v[0];
}

CALLED __m512 _mm512_cvtph_ps(__m256i v) { return __builtin_convertvector((halves_16)v, __m512); }

CALLED __m256i _mm512_cvtps_ph(__m512 v, int rounding) {
    return (__m256i) __builtin_convertvector(v, halves_16);
}

CALLED __m512i _mm512_broadcast_i32x4(__m128i v) {
    LANEWISE(bytes_64, 64, v[i % 16])
    return (__m512i)out;
}

CALLED __m512i _mm512_shuffle_epi8(__m512i table, __m512i indices) {
    bytes_64 from = (bytes_64)table, at = (bytes_64)indices;
    LANEWISE(bytes_64, 64, at[i] & 128 ? 0 : from[i / 16 * 16 + at[i] % 16])
    return (__m512i)out;
}

CALLED __m512i _mm512_inserti32x4(__m512i v, __m128i part, int quarter) {
    memcpy((char *)&v + 16 * quarter, &part, 16);
    return v;
}

CALLED __m512i _mm512_permutex2var_epi16(__m512i low, __m512i indices, __m512i high) {
    shorts_32 at = (shorts_32)indices;
    LANEWISE(shorts_32, 32, ((shorts_32)(at[i] & 32 ? high : low))[at[i] & 31])
    return (__m512i)out;
}

CALLED __mmask32 _mm512_test_epi16_mask(__m512i a, __m512i b) {
    __mmask32 mask = 0;
    for (int i = 0; i < 32; i++) mask |= (__mmask32)(((shorts_32)(a & b))[i] != 0) << i;
    return mask;
}

CALLED __m512i _mm512_mask_blend_epi16(__mmask32 mask, __m512i clear, __m512i set) {
    LANEWISE(shorts_32, 32, ((shorts_32)(mask >> i & 1 ? set : clear))[i])
    return (__m512i)out;
}

CALLED __m512i vpdpbusd(__m512i sums, __m512i unsigned_bytes, __m512i signed_bytes) {
    bytes_64 a = (bytes_64)unsigned_bytes, b = (bytes_64)signed_bytes;
    for (int i = 0; i < 64; i++) sums[i / 4] += a[i] * (int8_t)b[i];
    return sums;
}

CALLED __m512i vpdpwssd(__m512i sums, __m512i a, __m512i b) {
    for (int i = 0; i < 32; i++) sums[i / 2] += ((shorts_32)a)[i] * ((shorts_32)b)[i];
    return sums;
}

#define _mm512_castsi128_si512(v) _mm512_broadcast_i32x4(v)
#define _mm512_cvtepu16_epi32(v) __builtin_convertvector(v, __m512i)
#define _mm512_cvtepu8_epi32(v) (__builtin_convertvector(v, __m512i) & 0xff)
#define _mm512_cvtepi8_epi16(v) __builtin_convertvector(v, shorts_32)
#define _mm256_loadu_si256(from) (*(const bytes_32 *)(from))
#define _mm512_cvtepi32_epi8(v) __builtin_convertvector(v, __m128i)
#define _mm_loadu_si128(from) (*(from))
#define _mm_storeu_si128(to, v) (*(to) = (v))
