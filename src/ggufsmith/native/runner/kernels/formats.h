// The weight types, and how a panel of each is read.
//
// A panel is PANEL rows of a matrix, interleaved so that a lane is a row and no product ever needs
// a sum across lanes. It keeps GGUF's blocks, bit for bit and at their size: the field at byte
// `at` of a block becomes PANEL such fields from byte `at * PANEL` on. A field is a 32-bit word,
// except for the 16-bit ones at either end of a block.
#pragma once

#include "vector.h"

// A quantized weight is scale * (code - offset) + minimum, with one scale and minimum to a group.
//    name  id  block bytes group bits offset minimum, and the bytes that are words
#define QUANTIZED_TYPES(X)                                \
    X(Q4_0, 2, 32, 18, 32, 4, 8, false, 2, 18)            \
    X(Q4_1, 3, 32, 20, 32, 4, 0, true, 4, 20)             \
    X(Q5_0, 6, 32, 22, 32, 5, 16, false, 2, 22)           \
    X(Q5_1, 7, 32, 24, 32, 5, 0, true, 4, 24)             \
    X(Q8_0, 8, 32, 34, 32, 8, BYTE_BIAS, false, 2, 34)    \
    X(Q2_K, 10, 256, 84, 16, 2, 0, true, 0, 80)           \
    X(Q3_K, 11, 256, 110, 16, 3, 4, false, 0, 108)        \
    X(Q4_K, 12, 256, 144, 32, 4, 0, true, 4, 144)         \
    X(Q5_K, 13, 256, 176, 32, 5, 0, true, 4, 176)         \
    X(Q6_K, 14, 256, 210, 16, 6, 32, false, 0, 208)       \
    X(IQ4_NL, 20, 32, 18, 32, 8, BYTE_BIAS, false, 2, 18) \
    X(IQ4_XS, 23, 256, 136, 32, 8, BYTE_BIAS, false, 4, 136)
#define FLOAT_TYPES(X)                    \
    X(F32, 0, 1, 4, 1, 32, 0, false, 0, 4) \
    X(F16, 1, 1, 2, 1, 16, 0, false, 2, 2) \
    X(BF16, 30, 1, 2, 1, 16, 0, false, 2, 2)
#define ALL_TYPES(X) FLOAT_TYPES(X) QUANTIZED_TYPES(X)

#define ENUMERATOR(name, id, ...) name = id,
enum { ALL_TYPES(ENUMERATOR) };

struct format {
    int block, bytes;  // weights in a block, and its size
    int group, bits, offset;
    bool has_minimum;
    int words_from, words_to;
};

#define FORMAT(name, id, ...) [id] = {__VA_ARGS__},
static const struct format FORMATS[] = {ALL_TYPES(FORMAT)};

enum {
    SLICE = 32,  // weights that the kernels take in one turn of their loop
    STEPS = 8,   // of four weights each, in a slice
    MOST_GROUPS = 16,
};

INLINE bool quantized(int type) { return FORMATS[type].block > 1; }

INLINE size_t stored_bytes(int type, int weights) {
    return (size_t)(weights / FORMATS[type].block) * FORMATS[type].bytes;
}

// One vector's worth of a panel's block.
struct strip {
    const uint8_t *block;
    int index;
};

INLINE words word_at(struct strip strip, int at) {
    return (words)load(strip.block + at * PANEL + strip.index * sizeof(words));
}

INLINE halves half_at(struct strip strip, int at) {
    return load_halves(strip.block + at * PANEL + strip.index * sizeof(halves));
}

// In each byte, the `count` bits from bit `from`, moved to bit `to`.
INLINE words bits_of(words v, int from, int count, int to) {
    uint32_t mask = 0x01010101u * (((1u << count) - 1) << to);
    return (from >= to ? v >> (from - to) : v << (to - from)) & mask;
}

// Byte j of the 16 from `at` holds weights j and j + 16.
INLINE words nibbles(struct strip strip, int at, int step) {
    return bits_of(word_at(strip, at + step % 4 * 4), step / 4 * 4, 4, 0);
}

INLINE words nonlinear(words nibbles) {
#define B(level) (int8_t)(level + BYTE_BIAS)
    static const int8_t levels[16] = {B(-127), B(-104), B(-83), B(-65), B(-49), B(-35), B(-22), B(-10),
                                      B(1),    B(13),   B(25),  B(38),  B(53),  B(69),  B(89),  B(113)};
#undef B
    return look_up(levels, nibbles);
}

// The codes of weights 32 * slice + 4 * step and the next three, a byte each.
INLINE words codes_at(int type, struct strip strip, int slice, int step) {
    int column = 4 * step, half = slice >> 2, quarter = slice & 3;
    switch (type) {
    case Q4_0:
    case Q4_1:
        return nibbles(strip, FORMATS[type].words_from, step);
    case Q5_0:
    case Q5_1:  // packing has transposed the fifth bits
        return nibbles(strip, FORMATS[type].words_from + 4, step) |
               bits_of(word_at(strip, FORMATS[type].words_from), step, 1, 4);
    case Q8_0:
        return word_at(strip, 2 + column) ^ 0x01010101u * BYTE_BIAS;
    case IQ4_NL:
        return nonlinear(nibbles(strip, 2, step));
    case IQ4_XS:
        return nonlinear(nibbles(strip, 8 + 16 * slice, step));
    case Q2_K:
        return bits_of(word_at(strip, 16 + 32 * half + column), 2 * quarter, 2, 0);
    case Q3_K:
        return bits_of(word_at(strip, 32 + 32 * half + column), 2 * quarter, 2, 0) |
               bits_of(word_at(strip, column), slice, 1, 2);
    case Q4_K:
        return bits_of(word_at(strip, 16 + 32 * (slice >> 1) + column), 4 * (slice & 1), 4, 0);
    case Q5_K:
        return bits_of(word_at(strip, 48 + 32 * (slice >> 1) + column), 4 * (slice & 1), 4, 0) |
               bits_of(word_at(strip, 16 + column), slice, 1, 4);
    default:  // Q6_K
        return bits_of(word_at(strip, 64 * half + 32 * (slice & 1) + column), 2 * (slice & 2), 4, 0) |
               bits_of(word_at(strip, 128 + 32 * half + column), 2 * quarter, 2, 4);
    }
}

// Byte `index` of each lane, as a signed number.
INLINE ints byte_of(words v, int index) { return (ints)(v << (24 - 8 * index)) >> 24; }

struct factors {
    floats scale, minimum;
};

// Both are exact: an F16 times a number of at most 8 bits.
INLINE struct factors factors_at(int type, struct strip strip, int group) {
    int word = group / 4;
    ints scale, minimum = {0};  // in units of the block's own two
    switch (type) {
    case Q2_K: {
        words both = word_at(strip, 4 * word);
        scale = byte_of(bits_of(both, 0, 4, 0), group % 4);
        minimum = byte_of(bits_of(both, 4, 4, 0), group % 4);
        break;
    }
    case Q3_K: {
        words low = bits_of(word_at(strip, 96 + word % 2 * 4), word / 2 * 4, 4, 0);
        scale = byte_of(low | bits_of(word_at(strip, 104), 2 * word, 2, 4), group % 4) - 32;
        break;
    }
    case Q4_K:
    case Q5_K: {
        words a = word_at(strip, 4), b = word_at(strip, 8), c = word_at(strip, 12);
        scale = byte_of(word ? bits_of(c, 0, 4, 0) | bits_of(a, 6, 2, 4) : bits_of(a, 0, 6, 0), group % 4);
        minimum = byte_of(word ? bits_of(c, 4, 4, 0) | bits_of(b, 6, 2, 4) : bits_of(b, 0, 6, 0), group % 4);
        break;
    }
    case Q6_K:
        scale = byte_of(word_at(strip, 192 + 4 * word), group % 4);
        break;
    case IQ4_XS: {
        words high = from_halves(half_at(strip, 2)) >> 2 * group & 3;
        scale = (ints)((word_at(strip, 4) >> 4 * group & 15) | high << 4) - 32;
        break;
    }
    default:  // one group to a block
        return (struct factors){from_f16(half_at(strip, 0)),
                                FORMATS[type].has_minimum ? from_f16(half_at(strip, 2)) : splat(0)};
    }
    int units = FORMATS[type].words_from ? 0 : FORMATS[type].words_to;
    struct factors factors = {to_floats(scale) * from_f16(half_at(strip, units)), splat(0)};
    if (FORMATS[type].has_minimum)
        factors.minimum = to_floats(minimum) * -from_f16(half_at(strip, units + 2));
    return factors;
}

INLINE floats floats_at(int type, struct strip strip) {
    if (type == F32) return (floats)word_at(strip, 0);
    if (type == F16) return from_f16(half_at(strip, 0));
    return (floats)(from_halves(half_at(strip, 0)) << 16);
}
