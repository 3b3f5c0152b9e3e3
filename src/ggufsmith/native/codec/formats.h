/* The block formats, as data. Encoding and decoding both read this one table.
 *
 * A block is one or more groups, and a weight is its group's  scale * level - min.  In a block of
 * one group, the scale and -min are f16 numbers. In a block of several, they are the f16 numbers
 * d and dmin times small integers, the group's "multiples". The IQ1, IQ2 and IQ3 formats are
 * otherwise: see `codebooks.h`. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "codebooks.h"

enum type {
    F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11,
    Q4_K = 12, Q5_K = 13, Q6_K = 14, IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19,
    IQ4_NL = 20, IQ3_S = 21, IQ2_S = 22, IQ4_XS = 23, IQ1_M = 29, BF16 = 30, MXFP4 = 39,
};

#define MOST_WEIGHTS 256
#define MOST_GROUPS 16
#define MOST_PANEL_BYTES 272 /* 256 weights of Q8_0 */

/* Some bits of each integer of a list. From byte `at` on, a run of `span` bytes takes `span`
 * integers in its lowest `bits` bits, the next `span` in the bits above, and so on until it is
 * full. Then the next run starts. */
struct plane {
    int at, bits, span;
};

/* Integers from `low` to `high`. They are stored less `low`, or as signed bytes if they have eight
 * bits, with the low bits in the first plane and any others in the second. */
struct integers {
    int low, high;
    struct plane planes[2];
};

struct format {
    int weights, group, bytes;
    int d_at, min_at; /* where the f16 numbers are; min_at is 0 if there is no min */
    struct integers codes;
    struct integers multiples; /* the groups' scales, then their mins */
    bool curved;               /* a code's level is CURVE[code], and otherwise the code itself */
    bool folded;               /* the multiples are in the order of `FOLDED` */
    const struct codebook *book; /* then only the sizes above apply */
};

/* Integers read {low, high, {{at, bits, span}, ...}}. */
static const struct format FORMATS[] = {
    [Q4_0] = {.weights = 32, .group = 32, .bytes = 18, .codes = {-8, 7, {{2, 4, 16}}}},
    [Q4_1] = {.weights = 32, .group = 32, .bytes = 20, .min_at = 2, .codes = {0, 15, {{4, 4, 16}}}},
    [Q5_0] = {.weights = 32, .group = 32, .bytes = 22, .codes = {-16, 15, {{6, 4, 16}, {2, 1, 1}}}},
    [Q5_1] = {.weights = 32, .group = 32, .bytes = 24, .min_at = 2, .codes = {0, 31, {{8, 4, 16}, {4, 1, 1}}}},
    /* No -128: ggml's kernels negate codes. */
    [Q8_0] = {.weights = 32, .group = 32, .bytes = 34, .codes = {-127, 127, {{2, 8, 32}}}},
    [Q2_K] = {.weights = 256, .group = 16, .bytes = 84, .d_at = 80, .min_at = 82,
              .codes = {0, 3, {{16, 2, 32}}}, .multiples = {0, 15, {{0, 4, 16}}}},
    [Q3_K] = {.weights = 256, .group = 16, .bytes = 110, .d_at = 108,
              .codes = {-4, 3, {{32, 2, 32}, {0, 1, 32}}}, .multiples = {-32, 31, {{96, 4, 8}, {104, 2, 4}}}},
    [Q4_K] = {.weights = 256, .group = 32, .bytes = 144, .min_at = 2, .codes = {0, 15, {{16, 4, 32}}},
              .multiples = {.high = 63}, .folded = true},
    [Q5_K] = {.weights = 256, .group = 32, .bytes = 176, .min_at = 2,
              .codes = {0, 31, {{48, 4, 32}, {16, 1, 32}}}, .multiples = {.high = 63}, .folded = true},
    [Q6_K] = {.weights = 256, .group = 16, .bytes = 210, .d_at = 208,
              .codes = {-32, 31, {{0, 4, 64}, {128, 2, 32}}}, .multiples = {-128, 127, {{192, 8, 16}}}},
    [IQ4_NL] = {.weights = 32, .group = 32, .bytes = 18, .codes = {0, 15, {{2, 4, 16}}}, .curved = true},
    [IQ4_XS] = {.weights = 256, .group = 32, .bytes = 136, .codes = {0, 15, {{8, 4, 16}}},
                .multiples = {-32, 31, {{4, 4, 1}, {2, 2, 1}}}, .curved = true},
    [MXFP4] = {.weights = 32, .group = 32, .bytes = 17, .codes = {0, 15, {{1, 4, 16}}}},
    [IQ1_S] = {.weights = 256, .group = 32, .bytes = 50, .book = &IQ1_S_BOOK},
    [IQ1_M] = {.weights = 256, .group = 16, .bytes = 56, .book = &IQ1_M_BOOK},
    [IQ2_XXS] = {.weights = 256, .group = 32, .bytes = 66, .book = &IQ2_XXS_BOOK},
    [IQ2_XS] = {.weights = 256, .group = 16, .bytes = 74, .book = &IQ2_XS_BOOK},
    [IQ2_S] = {.weights = 256, .group = 16, .bytes = 82, .book = &IQ2_S_BOOK},
    [IQ3_XXS] = {.weights = 256, .group = 32, .bytes = 98, .book = &IQ3_XXS_BOOK},
    [IQ3_S] = {.weights = 256, .group = 32, .bytes = 110, .book = &IQ3_S_BOOK},
};

/* Q4_K and Q5_K keep their 16 multiples of six bits in bytes 4 to 15, four at a time: `bits` bits
 * from bit `from` of multiples [first, first + 4) go to bit `to` of bytes [at, at + 4). */
static const struct fold {
    int first, from, bits, at, to;
} FOLDED[6] = {
    {0, 0, 6, 4, 0}, {4, 0, 4, 12, 0}, {4, 4, 2, 4, 6},
    {8, 0, 6, 8, 0}, {12, 0, 4, 12, 4}, {12, 4, 2, 8, 6},
};

static const float CURVE[16] = {
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
};

/* An MXFP4 weight is one of these times 2^(e - 128), with e the block's first byte. */
static const float E2M1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

/* The bytes of `count` weights of any type. */
static inline size_t bytes_of(enum type type, size_t count) {
    if (type == F32 || type == F16 || type == BF16) return count * (type == F32 ? 4 : 2);
    return count / FORMATS[type].weights * FORMATS[type].bytes;
}

static inline int group_count(const struct format *f) { return f->weights / f->group; }

static inline int multiple_count(const struct format *f) {
    return group_count(f) * (f->min_at ? 2 : 1);
}

/* What is subtracted from one of these integers to store it. */
static inline int bias(const struct integers *kind) {
    return kind->planes[0].bits == 8 ? 0 : kind->low;
}

/* Calls function(format, ...) with a constant format, so that its loops are compiled for each. */
#define FORMAT_CASE(type, function, ...) \
    case type: function(&FORMATS[type], __VA_ARGS__); break;
#define WITH_FORMAT(type, ...)                                              \
    switch (type) {                                                         \
        FORMAT_CASE(Q4_0, __VA_ARGS__) FORMAT_CASE(Q4_1, __VA_ARGS__)       \
        FORMAT_CASE(Q5_0, __VA_ARGS__) FORMAT_CASE(Q5_1, __VA_ARGS__)       \
        FORMAT_CASE(Q8_0, __VA_ARGS__) FORMAT_CASE(Q2_K, __VA_ARGS__)       \
        FORMAT_CASE(Q3_K, __VA_ARGS__) FORMAT_CASE(Q4_K, __VA_ARGS__)       \
        FORMAT_CASE(Q5_K, __VA_ARGS__) FORMAT_CASE(Q6_K, __VA_ARGS__)       \
        FORMAT_CASE(IQ4_NL, __VA_ARGS__) FORMAT_CASE(IQ4_XS, __VA_ARGS__)   \
    }
#define WITH_CODEBOOK(type, ...)                                            \
    switch (type) {                                                         \
        FORMAT_CASE(IQ1_S, __VA_ARGS__) FORMAT_CASE(IQ1_M, __VA_ARGS__)     \
        FORMAT_CASE(IQ2_XXS, __VA_ARGS__) FORMAT_CASE(IQ2_XS, __VA_ARGS__)  \
        FORMAT_CASE(IQ2_S, __VA_ARGS__) FORMAT_CASE(IQ3_XXS, __VA_ARGS__)   \
        FORMAT_CASE(IQ3_S, __VA_ARGS__)                                     \
    }
