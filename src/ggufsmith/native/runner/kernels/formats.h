// The weight types, and how a panel of each is read.
//
// A panel is PANEL rows of a matrix, interleaved field by field, so that a lane is a row and no
// product needs a sum across lanes. The field at byte `at` of a row's block becomes PANEL such
// fields from byte `at * PANEL` on. Here are rows a to d of Q4_0, if PANEL were 4. A letter is a byte:
//
//   file    aa aaaa aaaa aaaa aaaa | a's next block ...   bb bbbb bbbb bbbb bbbb | ...
//   panel   aa bb cc dd  aaaa bbbb cccc dddd  aaaa bbbb cccc dddd  (two more words) | next blocks ...
//           F16 scales   word 0 of the codes  word 1
//                        '-strip-' '-strip-'  (a vector each, if LANES were 2)
//
// A block keeps its size, but its fields come in the order in which a kernel wants them, because
// the processor's prefetcher loses half of the bandwidth on any other: the 16-bit units, the words
// of GGUF's packed group scales, and then the codes, a slice of 32 at a time.
#pragma once

#include "vector.h"

// A quantized weight is scale * (code - offset) + minimum, with a scale and minimum for each group.
// Q8_0 counts as two groups with one scale, which gives its activations two scales: with one, they
// would lose more than its weights do.
// A row is a name, GGUF's id, and a `struct format`.
#define QUANTIZED_TYPES(X)                                                                                  \
    X(Q4_0, 2, .block = 32, .bytes = 18, .group = 32, .bits = 4, .unit_bytes = 2, .offset = 8)              \
    X(Q4_1, 3, .block = 32, .bytes = 20, .group = 32, .bits = 4, .unit_bytes = 4, .has_minimum = true)      \
    X(Q5_0, 6, .block = 32, .bytes = 22, .group = 32, .bits = 5, .unit_bytes = 2, .offset = 16)             \
    X(Q5_1, 7, .block = 32, .bytes = 24, .group = 32, .bits = 5, .unit_bytes = 4, .has_minimum = true)      \
    X(Q8_0, 8, .block = 32, .bytes = 34, .group = 16, .bits = 8, .unit_bytes = 2, .offset = BYTE_BIAS)      \
    X(Q2_K, 10, .block = 256, .bytes = 84, .group = 16, .bits = 2, .unit_bytes = 4, .has_minimum = true)    \
    X(Q3_K, 11, .block = 256, .bytes = 110, .group = 16, .bits = 3, .unit_bytes = 2, .offset = 4)           \
    X(Q4_K, 12, .block = 256, .bytes = 144, .group = 32, .bits = 4, .unit_bytes = 4, .has_minimum = true)   \
    X(Q5_K, 13, .block = 256, .bytes = 176, .group = 32, .bits = 5, .unit_bytes = 4, .has_minimum = true)   \
    X(Q6_K, 14, .block = 256, .bytes = 210, .group = 16, .bits = 6, .unit_bytes = 2, .offset = 32)          \
    X(IQ4_NL, 20, .block = 32, .bytes = 18, .group = 32, .bits = 4, .unit_bytes = 2, .offset = BYTE_BIAS)   \
    X(IQ4_XS, 23, .block = 256, .bytes = 136, .group = 32, .bits = 4, .unit_bytes = 4, .offset = BYTE_BIAS) \
    X(MXFP4, 39, .block = 32, .bytes = 17, .group = 32, .bits = 4, .offset = BYTE_BIAS)
#define FLOAT_TYPES(X)                                          \
    X(F32, 0, .block = 1, .bytes = 4, .group = 1, .bits = 32)   \
    X(F16, 1, .block = 1, .bytes = 2, .group = 1, .bits = 16)   \
    X(BF16, 30, .block = 1, .bytes = 2, .group = 1, .bits = 16)

#define ENUMERATOR(name, id, ...) name = id,
enum { FLOAT_TYPES(ENUMERATOR) QUANTIZED_TYPES(ENUMERATOR) };

struct format {
    int block, bytes;  // weights in a block, and its size
    int group, bits;   // weights that share a scale, and the size of a code
    int offset;
    bool has_minimum;
    int unit_bytes;  // of the 16-bit fields that a block starts with
};

#define FORMAT(name, id, ...) [id] = {__VA_ARGS__},
static const struct format FORMATS[] = {FLOAT_TYPES(FORMAT) QUANTIZED_TYPES(FORMAT)};

enum {
    SLICE = 32,  // weights that the kernels take in one turn of their loop
    STEPS = 8,   // of four weights each, in a slice
    MOST_GROUPS = 16,
};

INLINE bool quantized(int type) { return FORMATS[type].block > 1; }

// Its codes are indices into a table of 8-bit levels.
INLINE bool nonlinear(int type) { return type == IQ4_NL || type == IQ4_XS || type == MXFP4; }

// In a block of one slice, each group of activations has its own scale. In a longer one all share it.
INLINE bool short_blocks(int type) { return FORMATS[type].block == SLICE; }

INLINE size_t stored_bytes(int type, int weights) {
    return (size_t)(weights / FORMATS[type].block) * FORMATS[type].bytes;
}

INLINE int header_bytes(int type) {
    return FORMATS[type].bytes - FORMATS[type].block * FORMATS[type].bits / 8;
}

// One vector's worth of a panel, from some field on.
struct strip {
    const uint8_t *start;
    int index;
};

INLINE words word_at(struct strip strip, int at) {
    return (words)load(strip.start + at * PANEL + strip.index * sizeof(words));
}

INLINE halves half_at(struct strip strip, int at) {
    return load_halves(strip.start + at * PANEL + strip.index * sizeof(halves));
}

// In each byte, the `count` bits from bit `from`, moved to bit `to`.
INLINE words bits_of(words v, int from, int count, int to) {
    uint32_t mask = 0x01010101u * (((1u << count) - 1) << to);
    return (from >= to ? v >> (from - to) : v << (to - from)) & mask;
}

// A slice is `bits` words, and byte i of them holds the codes of weights 4 * step + i. Each word
// starts with as many whole codes as fit. Codes of 3, 5 or 6 bits are cut into pieces after that.
struct piece {
    int word, bit;  // where it is stored
    int count, to;  // its bits, and where they belong in the code
};

INLINE struct piece piece_of(int bits, int step, int index) {
    static const struct piece none = {0},
        three[2][2] = {{{0, 6, 2, 0}, {2, 6, 1, 2}}, {{1, 6, 2, 0}, {2, 7, 1, 2}}},
        five[3][3] = {{{0, 5, 3, 0}, {1, 5, 2, 3}},
                      {{2, 5, 3, 0}, {3, 5, 2, 3}},
                      {{4, 5, 3, 0}, {1, 7, 1, 3}, {3, 7, 1, 4}}};
    if (bits == 6) {  // three words for each group of 16
        int first = step / 4 * 3;
        if (step % 4 == 3) return (struct piece){first + index, 6, 2, 2 * index};
        return index ? none : (struct piece){first + step % 4, 0, 6, 0};
    }
    int per_word = 8 / bits, cut = step - per_word * bits;
    if (cut < 0) return index ? none : (struct piece){step / per_word, step % per_word * bits, bits, 0};
    return bits == 5 ? five[cut][index] : index < 2 ? three[cut][index] : none;
}

#define EACH_PIECE UNROLLED (int index = 0; index < 3; index++)

// The codes of weights 4 * step to 4 * step + 3 of the slice at `strip`, as `dot_step` takes them.
INLINE words codes_at(int type, struct strip strip, int step) {
#define B(level) (int8_t)(level + BYTE_BIAS)
    static const int8_t levels[16] = {B(-127), B(-104), B(-83), B(-65), B(-49), B(-35), B(-22), B(-10),
                                      B(1),    B(13),   B(25),  B(38),  B(53),  B(69),  B(89),  B(113)};
    static const int8_t doubled_e2m1[16] = {B(0), B(1),  B(2),  B(3),  B(4),  B(6),  B(8),  B(12),
                                            B(0), B(-1), B(-2), B(-3), B(-4), B(-6), B(-8), B(-12)};
    words codes = {0};
    EACH_PIECE {
        struct piece piece = piece_of(FORMATS[type].bits, step, index);
        if (piece.count) codes |= bits_of(word_at(strip, 4 * piece.word), piece.bit, piece.count, piece.to);
    }
    return nonlinear(type) ? look_up(type == MXFP4 ? doubled_e2m1 : levels, codes) : codes;
}

INLINE ints byte_of(words v, int index) { return (ints)(v >> 8 * index & 0xff); }

struct factors {
    floats scale, minimum;
};

// Of the block at `strip`. Both are exact: an F16 times a number of at most 8 bits.
INLINE struct factors factors_at(int type, struct strip strip, int group) {
    int word = group / 4, byte = group % 4;
    ints scale, minimum = {0};  // in the block's units
    switch (type) {
    case Q2_K: {
        words both = word_at(strip, 4 + 4 * word) >> 8 * byte;
        scale = (ints)(both & 15);
        minimum = (ints)(both >> 4 & 15);
        break;
    }
    case Q3_K: {
        words low = bits_of(word_at(strip, 2 + word % 2 * 4), word / 2 * 4, 4, 0);
        scale = byte_of(low | bits_of(word_at(strip, 10), 2 * word, 2, 4), byte) - 32;
        break;
    }
    case Q4_K:
    case Q5_K: {
        words a = word_at(strip, 4), b = word_at(strip, 8), c = word_at(strip, 12);
        scale = byte_of(word ? bits_of(c, 0, 4, 0) | bits_of(a, 6, 2, 4) : bits_of(a, 0, 6, 0), byte);
        minimum = byte_of(word ? bits_of(c, 4, 4, 0) | bits_of(b, 6, 2, 4) : bits_of(b, 0, 6, 0), byte);
        break;
    }
    case Q6_K:
        scale = (ints)(word_at(strip, 2 + 4 * word) << (24 - 8 * byte)) >> 24;
        break;
    case IQ4_XS: {
        words high = from_halves(half_at(strip, 2)) >> 2 * group & 3;
        scale = (ints)((word_at(strip, 4) >> 4 * group & 15) | high << 4) - 32;
        break;
    }
    case MXFP4: {  // 2^(e - 128), and 0 for the two that no normal float holds
        ints exponent = (ints)from_bytes(strip.start + strip.index * LANES) - 1;
        return (struct factors){(floats)((words)(exponent & (exponent > 0)) << 23), splat(0)};
    }
    default:  // one scale to a block
        return (struct factors){from_f16(half_at(strip, 0)),
                                FORMATS[type].has_minimum ? from_f16(half_at(strip, 2)) : splat(0)};
    }
    struct factors factors = {to_floats(scale) * from_f16(half_at(strip, 0)), splat(0)};
    if (FORMATS[type].has_minimum) factors.minimum = to_floats(minimum) * -from_f16(half_at(strip, 2));
    return factors;
}

INLINE floats floats_at(int type, struct strip strip) {
    if (type == F32) return (floats)word_at(strip, 0);
    if (type == F16) return from_f16(half_at(strip, 0));
    return (floats)(from_halves(half_at(strip, 0)) << 16);
}
