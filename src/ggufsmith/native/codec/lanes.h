/* Vectors as wide as the instruction set's registers.
 *
 * The encoders give each lane a row of its own and use only correctly rounded operations, never
 * across lanes. That is why the bytes do not depend on the number of lanes. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define X86(operation) _mm512_##operation
#define ZIP_FROM(i) ZIP4(i), ZIP4(i + 2), ZIP4(i + 4), ZIP4(i + 6)
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define X86(operation) _mm256_##operation
#else
#ifdef __SSE2__
#include <emmintrin.h>
#define X86(operation) _mm_##operation
#endif
#define LANES 4
#define ZIP_FROM(i) ZIP4(i)
#endif
#define ZIP4(i) i, i + LANES, i + 1, i + 1 + LANES

#define INLINE static inline __attribute__((always_inline))

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES))); /* also masks: 0 or -1 */
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

#define SIGN_BIT 0x80000000u
#define ZERO ((floats){0})

INLINE floats all(float value) { return value - ZERO; }

INLINE floats pick(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

INLINE bool any(ints mask) {
    int32_t found = 0;
    for (int lane = 0; lane < LANES; lane++) found |= mask[lane];
    return found;
}

#ifdef X86
INLINE floats lesser(floats a, floats b) { return X86(min_ps)(a, b); }
INLINE floats greater(floats a, floats b) { return X86(max_ps)(a, b); }
#else
/* NEON's own minimum treats -0 and NaN otherwise than x86's. */
INLINE floats lesser(floats a, floats b) { return pick(a < b, a, b); }
INLINE floats greater(floats a, floats b) { return pick(a > b, a, b); }
#endif

INLINE floats magnitude(floats x) { return (floats)((words)x & ~SIGN_BIT); }

INLINE floats clamp(floats x, float low, float high) {
    return lesser(greater(x, all(low)), all(high));
}

/* From 2^23 up, a float has no fraction bits, so adding this rounds anything within 2^22. */
#define NO_FRACTION 0x1.8p23f

/* The nearest integer in [low, high]. */
INLINE floats nearest(floats x, float low, float high) {
    return (clamp(x, low, high) + NO_FRACTION) - NO_FRACTION;
}

/* For x within 2^22. A zero may have either sign. */
INLINE floats nearest_integer(floats x) {
#if LANES == 16
    return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif LANES == 8
    return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
    return (x + NO_FRACTION) - NO_FRACTION;
#endif
}

/* a / b, and 0 where b is too small to divide by. */
INLINE floats ratio(floats a, floats b) {
    ints usable = magnitude(b) > 1e-20f;
    return pick(usable, a / pick(usable, b, all(1)), ZERO);
}

INLINE floats look_up(const float table[16], ints index) {
#if LANES == 16
    return _mm512_permutexvar_ps((__m512i)index, _mm512_loadu_ps(table));
#elif LANES == 8
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)index),
                            _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), (__m256i)index),
                            (floats)(index << 28));
#else
    return (floats){table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
#endif
}

#ifdef __clang__
#define ZIP(a, b, i) __builtin_shufflevector(a, b, ZIP_FROM(i))
#else
#define ZIP(a, b, i) __builtin_shuffle(a, b, (ints){ZIP_FROM(i)})
#endif

/* Vector i of `to` becomes lane i of every vector of `from`, which it must not overlap. Strides
 * are in bytes. */
INLINE void transpose(const void *from, size_t from_stride, void *to, size_t to_stride) {
#if LANES == 8
    /* AVX2 shuffles fastest within its 128-bit halves, so the loads do the crossing. */
#pragma GCC unroll 2
    for (int first = 0; first < LANES; first += 4) {
        __m256 rows[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) {
            const char *row = (const char *)from + i * from_stride + 4 * first;
            rows[i] = (__m256)_mm256_loadu2_m128i((const __m128i *)(row + 4 * from_stride),
                                                  (const __m128i *)row);
        }
        __m256 a = _mm256_unpacklo_ps(rows[0], rows[1]), b = _mm256_unpacklo_ps(rows[2], rows[3]);
        __m256 c = _mm256_unpackhi_ps(rows[0], rows[1]), d = _mm256_unpackhi_ps(rows[2], rows[3]);
        __m256 columns[4] = {_mm256_shuffle_ps(a, b, 0x44), _mm256_shuffle_ps(a, b, 0xee),
                             _mm256_shuffle_ps(c, d, 0x44), _mm256_shuffle_ps(c, d, 0xee)};
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++)
            memcpy((char *)to + (first + i) * to_stride, &columns[i], sizeof(words));
    }
#else
    words square[LANES], zipped[LANES];
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++)
        memcpy(&square[i], (const char *)from + i * from_stride, sizeof(words));
#pragma GCC unroll 4
    for (int round = 1; round < LANES; round *= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = ZIP(square[i], square[i + LANES / 2], 0);
            zipped[2 * i + 1] = ZIP(square[i], square[i + LANES / 2], LANES / 2);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) square[i] = zipped[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) memcpy((char *)to + i * to_stride, &square[i], sizeof(words));
#endif
}

/* From here up, a float rounds to f16's infinity. */
#define HALF_LIMIT 65520.0f
#define LEAST_HALF 0x1p-24f

/* Lanes that are NaN, or at least `limit` in magnitude. */
INLINE ints beyond(floats x, float limit) { return (ints)magnitude(x) >= (ints)all(limit); }

/* The bits of the nearest f16, ties to even, for x inside HALF_LIMIT. */
INLINE words half_bits(floats x) {
    floats size = magnitude(x);
    words bits = (words)size;
    words normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    words subnormal = (words)(size + 0.5f) - (words)all(0.5f); /* 0.5's last bit is LEAST_HALF */
    words half = (words)pick(size < 0x1p-14f, (floats)subnormal, (floats)normal);
    return half | ((words)x & SIGN_BIT) >> 16;
}

INLINE floats from_half_bits(words half) {
    ints rest = (ints)(half & 0x7fff);
    ints bits = (rest << 13) + (112 << 23);
    bits += (rest >= 0x7c00) & (112 << 23); /* infinity and NaN */
    floats subnormal = __builtin_convertvector(rest, floats) * LEAST_HALF;
    return (floats)((words)pick(rest < 0x400, subnormal, (floats)bits) | (half & 0x8000) << 16);
}

/* The nearest f16. A value past the range stays as it is, for `beyond` to find. */
INLINE floats as_half(floats x) {
    return pick(beyond(x, HALF_LIMIT), x, from_half_bits(half_bits(x)));
}
