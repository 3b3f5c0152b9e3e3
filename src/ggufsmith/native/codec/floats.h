/* F32, F16 and BF16. `widen` and `narrow` take `count` <= LANES values. */
#pragma once

#include <math.h>

#include "formats.h"
#include "lanes.h"

/* From here up, a float rounds to bf16's infinity. */
#define BF16_LIMIT 0x1.ffp127f

/* Where the processor converts f16 itself, it rounds as `half_bits` does. */
#if LANES == 16
typedef __m256i native_halves;
#define NATIVE_HALVES
#elif LANES == 8 && defined(__F16C__)
typedef __m128i native_halves;
#define NATIVE_HALVES
#endif

INLINE floats widen(enum type type, const uint8_t *stored, size_t count) {
    if (type == F32) {
        floats x = ZERO;
        memcpy(&x, stored, 4 * count);
        return x;
    }
    halves narrowed = {0};
    memcpy(&narrowed, stored, 2 * count);
#ifdef NATIVE_HALVES
    if (type == F16) return X86(cvtph_ps)((native_halves)narrowed);
    return (floats)((words)X86(cvtepu16_epi32)((native_halves)narrowed) << 16);
#else
    words bits = __builtin_convertvector(narrowed, words);
    return type == F16 ? from_half_bits(bits) : (floats)(bits << 16);
#endif
}

INLINE halves rounded(enum type type, floats x) {
#ifdef NATIVE_HALVES
    if (type == F16) return (halves)X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT);
#endif
    words bits = (words)x;
    bits = type == F16 ? half_bits(x) : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(bits, halves);
}

/* Returns the lanes that the type cannot hold. */
INLINE ints narrow(enum type type, floats x, size_t count, uint8_t *stored) {
    if (type == F32) {
        memcpy(stored, &x, 4 * count);
        return beyond(x, INFINITY);
    }
    halves narrowed = rounded(type, x);
    memcpy(stored, &narrowed, 2 * count);
    return beyond(x, type == F16 ? HALF_LIMIT : BF16_LIMIT);
}

/* Any number of values, from one of these types to another. False if that cannot hold them. */
INLINE bool recode_floats(enum type from, const uint8_t *source, size_t count, enum type to,
                          uint8_t *stored) {
    ints bad = {0};
#pragma GCC unroll 4
    for (; count >= LANES; count -= LANES) {
        bad |= narrow(to, widen(from, source, LANES), LANES, stored);
        source += bytes_of(from, LANES), stored += bytes_of(to, LANES);
    }
    if (count) bad |= narrow(to, widen(from, source, count), count, stored);
    return !any(bad);
}

INLINE void decode_floats(enum type type, const uint8_t *stored, size_t count, float *values) {
    recode_floats(type, stored, count, F32, (uint8_t *)values);
}
