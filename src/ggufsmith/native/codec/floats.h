/* F32, F16 and BF16. Each function takes `count` <= LANES values. */
#pragma once

#include <math.h>

#include "formats.h"
#include "lanes.h"

/* From here up, a float rounds to bf16's infinity. */
#define BF16_LIMIT 0x1.ffp127f

/* Returns the lanes that the type cannot hold. */
INLINE ints narrow(enum type type, const float *values, size_t count, uint8_t *stored) {
    floats x = ZERO;
    memcpy(&x, values, 4 * count);
    if (type == F32) {
        memcpy(stored, &x, 4 * count);
        return beyond(x, INFINITY);
    }
    words bits = (words)x;
    bits = type == F16 ? half_bits(x) : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    halves narrowed = __builtin_convertvector(bits, halves);
    memcpy(stored, &narrowed, 2 * count);
    return beyond(x, type == F16 ? HALF_LIMIT : BF16_LIMIT);
}

INLINE void widen(enum type type, const uint8_t *stored, size_t count, float *values) {
    if (type == F32) {
        memcpy(values, stored, 4 * count);
        return;
    }
    halves narrowed = {0};
    memcpy(&narrowed, stored, 2 * count);
    words bits = __builtin_convertvector(narrowed, words);
    floats x = type == F16 ? from_half_bits(bits) : (floats)(bits << 16);
    memcpy(values, &x, 4 * count);
}

INLINE bool encode_floats(enum type type, const float *values, size_t count, uint8_t *stored) {
    const size_t size = bytes_of(type, 1);
    ints bad = {0};
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) bad |= narrow(type, values + i, LANES, stored + size * i);
    if (i < count) bad |= narrow(type, values + i, count - i, stored + size * i);
    return !any(bad);
}

INLINE void decode_floats(enum type type, const uint8_t *stored, size_t count, float *values) {
    const size_t size = bytes_of(type, 1);
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) widen(type, stored + size * i, LANES, values + i);
    if (i < count) widen(type, stored + size * i, count - i, values + i);
}
