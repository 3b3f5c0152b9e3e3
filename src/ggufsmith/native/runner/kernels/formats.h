// The weight types that the kernels multiply.
#pragma once

#include "../../codec/codebooks.h"
#include "vector.h"

// A quantized weight is scale * (level - offset) + minimum, with a scale and minimum for each group.
// The level is the code itself, or else its entry in a table of 16.
#define B(level) (int8_t)(level + BYTE_BIAS)
static const int8_t CURVE_LEVELS[16] = {B(-127), B(-104), B(-83), B(-65), B(-49), B(-35), B(-22), B(-10),
                                        B(1),    B(13),   B(25),  B(38),  B(53),  B(69),  B(89),  B(113)};
#undef B
static const int8_t DOUBLED_E2M1[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
// With a codebook, a code is a digit of the point, with its sign bit above it.
static const int8_t IQ1_EIGHTHS[16] = {2, 10, 18, [4] = 0, 8, 16};
static const int8_t IQ2_EIGHTHS[16] = {51, 68, 86, [4] = 35, 18, 0};
static const int8_t IQ3_XXS_HALVES[16] = {33, 37, 41, 45, 49, 53, 57, 62, 29, 25, 21, 17, 13, 9, 5, 0};
static const int8_t IQ3_S_LEVELS[16] = {16, 18, 20, 22, 24, 26, 28, 30, 14, 12, 10, 8, 6, 4, 2, 0};

#define CURVE .bits = 4, .levels = CURVE_LEVELS, .level_bits = 8, .offset = BYTE_BIAS
#define E2M1 .bits = 4, .levels = DOUBLED_E2M1, .level_bits = 5, .offset = 12
#define ONE_SCALE .group = 32, .unit_bytes = 2, .offset = 1
#define BOOK(name) .block = 256, .unit_bytes = 2, .book = &name##_BOOK
#define IQ1 .bits = 1, .levels = IQ1_EIGHTHS, .level_bits = 5, .offset = 9, .level_unit = 0.125f
#define IQ2 .bits = 2, .levels = IQ2_EIGHTHS, .level_bits = 7, .offset = 43, .level_unit = 0.125f
#define IQ3_XXS_CODES .bits = 3, .levels = IQ3_XXS_HALVES, .level_bits = 6, .offset = 31, .level_unit = 0.5f
#define IQ3_S_CODES .bits = 3, .levels = IQ3_S_LEVELS, .level_bits = 5, .offset = 15, .level_unit = 1
// 16-bit sums do not hold 32 of these levels, so there a group counts as two with one scale.
#define SPLIT_GROUP .group = HALF_SUMS ? 16 : 32

// Q8_0 counts as two groups with one scale, which gives its activations two scales: with one, they
// would lose more than its weights do.
// A row is a name, GGUF's id, and a `struct format`.
#define QUANTIZED_TYPES(X)                                                                                \
    X(Q4_0, 2, .block = 32, .bytes = 18, .group = 32, .bits = 4, .unit_bytes = 2, .offset = 8)            \
    X(Q4_1, 3, .block = 32, .bytes = 20, .group = 32, .bits = 4, .unit_bytes = 4, .has_minimum = true)    \
    X(Q5_0, 6, .block = 32, .bytes = 22, .group = 32, .bits = 5, .unit_bytes = 2, .offset = 16)           \
    X(Q5_1, 7, .block = 32, .bytes = 24, .group = 32, .bits = 5, .unit_bytes = 4, .has_minimum = true)    \
    X(Q8_0, 8, .block = 32, .bytes = 34, .group = 16, .bits = 8, .unit_bytes = 2, .offset = BYTE_BIAS)    \
    X(Q2_K, 10, .block = 256, .bytes = 84, .group = 16, .bits = 2, .unit_bytes = 4, .has_minimum = true)  \
    X(Q3_K, 11, .block = 256, .bytes = 110, .group = 16, .bits = 3, .unit_bytes = 2, .offset = 4)         \
    X(Q4_K, 12, .block = 256, .bytes = 144, .group = 32, .bits = 4, .unit_bytes = 4, .has_minimum = true) \
    X(Q5_K, 13, .block = 256, .bytes = 176, .group = 32, .bits = 5, .unit_bytes = 4, .has_minimum = true) \
    X(Q6_K, 14, .block = 256, .bytes = 210, .group = 16, .bits = 6, .unit_bytes = 2, .offset = 32)        \
    X(IQ4_NL, 20, .block = 32, .bytes = 18, .group = 32, .unit_bytes = 2, CURVE)                          \
    X(IQ4_XS, 23, .block = 256, .bytes = 136, .group = 32, .unit_bytes = 4, CURVE)                        \
    X(MXFP4, 39, .block = 32, .bytes = 17, .group = 32, E2M1)                                             \
    X(NVFP4, 40, .block = 64, .bytes = 36, .group = 16, E2M1)                                             \
    X(TQ1_0, 34, .block = 256, .bytes = 54, .padding = 12, .bits = 2, ONE_SCALE)                          \
    X(TQ2_0, 35, .block = 256, .bytes = 66, .bits = 2, ONE_SCALE)                                         \
    X(Q1_0, 41, .block = 128, .bytes = 18, .bits = 1, .level_bits = 2, ONE_SCALE)                         \
    X(Q2_0, 42, .block = 64, .bytes = 18, .bits = 2, ONE_SCALE)                                           \
    X(IQ1_S, 19, BOOK(IQ1_S), .bytes = 50, .padding = 4, .group = 32, .multiples = 8, IQ1)                \
    X(IQ1_M, 29, BOOK(IQ1_M), .bytes = 56, .padding = 2, .group = 16, .multiples = 16, IQ1)               \
    X(IQ2_XXS, 16, BOOK(IQ2_XXS), .bytes = 66, .padding = 4, SPLIT_GROUP, .multiples = 8, IQ2)            \
    X(IQ2_XS, 17, BOOK(IQ2_XS), .bytes = 74, .padding = 4, .group = 16, .multiples = 16, IQ2)             \
    X(IQ2_S, 22, BOOK(IQ2_S), .bytes = 82, .group = 16, .multiples = 16, IQ2)                             \
    X(IQ3_XXS, 18, BOOK(IQ3_XXS), .bytes = 98, .padding = 4, SPLIT_GROUP, .multiples = 8, IQ3_XXS_CODES)  \
    X(IQ3_S, 21, BOOK(IQ3_S), .bytes = 110, .group = 32, .multiples = 8, IQ3_S_CODES)
#define FLOAT_TYPES(X)                                          \
    X(F32, 0, .block = 1, .bytes = 4, .group = 1, .bits = 32)   \
    X(F16, 1, .block = 1, .bytes = 2, .group = 1, .bits = 16)   \
    X(BF16, 30, .block = 1, .bytes = 2, .group = 1, .bits = 16)

#define ENUMERATOR(name, id, ...) name = id,
enum { FLOAT_TYPES(ENUMERATOR) QUANTIZED_TYPES(ENUMERATOR) };

struct format {
    int block, bytes;  // weights in a block, and its size in a file
    int padding;       // bytes that it gains in a panel, for a form that is quicker to read
    int group, bits;   // weights that share a scale, and what a slice takes for each weight
    const int8_t *levels;
    int level_bits;  // if not `bits`
    int offset;
    bool has_minimum;
    int unit_bytes;  // of the 16-bit fields that a block starts with
    const struct codebook *book;
    int multiples;     // with a codebook: how many scales a block has
    float level_unit;  // likewise: what 1 in `levels` is among the book's own levels
};

#define FORMAT(name, id, ...) [id] = {__VA_ARGS__},
static const struct format FORMATS[] = {FLOAT_TYPES(FORMAT) QUANTIZED_TYPES(FORMAT)};

enum {
    SLICE = 32,  // weights that the kernels take in one turn of their loop
    STEPS = 8,   // of four weights each, in a slice
    MOST_GROUPS = 16,
};

INLINE bool quantized(int type) { return FORMATS[type].block > 1; }

INLINE int level_bits(int type) { return FORMATS[type].level_bits ?: FORMATS[type].bits; }

// In a block of one slice, each group of activations has its own scale. In a longer one all share it.
INLINE bool short_blocks(int type) { return FORMATS[type].block == SLICE; }

// The instruction that widens 16-bit sums also multiplies them. So a group's multiple costs nothing
// there, and a whole block is summed in integers, of at most 256 * 127 * 4096.
INLINE bool whole_sums(int type) { return HALF_SUMS && !short_blocks(type) && type != NVFP4; }

INLINE size_t stored_bytes(int type, int weights) {
    return (size_t)(weights / FORMATS[type].block) * FORMATS[type].bytes;
}

// Of one row, in a panel.
static size_t packed_bytes(int type, int weights) {
    return (size_t)(weights / FORMATS[type].block) * (FORMATS[type].bytes + FORMATS[type].padding);
}

// What comes before the slices of a block in a panel.
INLINE int header_bytes(int type) {
    return FORMATS[type].bytes + FORMATS[type].padding - FORMATS[type].block * FORMATS[type].bits / 8;
}

// Which of a slice's weights a step has in a byte. A point's digits come out of a look-up in this
// order, and it is cheaper to put the activations into it than the weights out of it.
INLINE int column_of(int type, int step, int byte) {
    if (!FORMATS[type].book) return 4 * step + byte;
    if (FORMATS[type].book->dimensions == 4) return step / 2 * 8 + 2 * byte + step % 2;
    return step / 4 * 16 + 4 * byte + step % 2 * 2 + step / 2 % 2;
}
