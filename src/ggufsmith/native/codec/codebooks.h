/* The formats that round several weights together, to a point of a codebook.
 *
 * A weight is  d * (2 * multiple + 1) * level,  with a multiple for each group. A span of eight
 * weights takes its levels from one point of eight digits or from two of four, and then either a
 * sign for each weight or one shift for all. */
#pragma once

#include "points.h"

#define SPAN 8
#define SHIFT 0.125f /* added to each level, or taken off if the span's sign bit is set */

/* Some bits of each integer of a list: those of integer i start at bit
 * at + i % 4 * step + i / 4 * step_of_four  of the block. */
struct field {
    int at, bits, step, step_of_four;
};

enum signs {
    FREE_SIGNS,
    EVEN_SIGNS, /* the eighth is not stored, and makes the number of negative weights even */
    SPAN_SHIFT,
    GROUP_SHIFT, /* a group's spans share their bit */
};

struct codebook {
    const uint16_t *points;
    int count, dimensions;
    int level_count;
    float levels[16]; /* by digit */
    enum signs signs;
    struct field index[2]; /* of each point: its low bits, then any others */
    struct field sign, multiple;
    struct field d; /* the four nibbles of an f16 */
};

#define POINTS(list, dimensions) list, sizeof list / sizeof *list, dimensions
#define IQ1_LEVELS 3, {-1, 0, 1}
#define IQ2_LEVELS 3, {1, 3.125f, 5.375f}
#define D_FIRST {0, 4, 4, 0}

static const struct codebook IQ1_S_BOOK = {
    POINTS(IQ1_POINTS, 8), IQ1_LEVELS, GROUP_SHIFT,
    {{16, 8, 8, 32}, {272, 3, 3, 16}}, {287, 1, 0, 16}, {284, 3, 16, 64}, D_FIRST,
};
static const struct codebook IQ1_M_BOOK = {
    POINTS(IQ1_POINTS, 8), IQ1_LEVELS, SPAN_SHIFT,
    {{0, 8, 8, 32}, {256, 3, 4, 16}}, {259, 1, 4, 16}, {384, 3, 3, 16}, {396, 4, 16, 0},
};
static const struct codebook IQ2_XXS_BOOK = {
    POINTS(IQ2_XXS_POINTS, 8), IQ2_LEVELS, EVEN_SIGNS,
    {{16, 8, 8, 64}}, {48, 7, 7, 64}, {76, 4, 64, 256}, D_FIRST,
};
static const struct codebook IQ2_XS_BOOK = {
    POINTS(IQ2_XS_POINTS, 8), IQ2_LEVELS, EVEN_SIGNS,
    {{16, 9, 16, 64}}, {25, 7, 16, 64}, {528, 4, 4, 16}, D_FIRST,
};
static const struct codebook IQ2_S_BOOK = {
    POINTS(IQ2_S_POINTS, 8), IQ2_LEVELS, FREE_SIGNS,
    {{16, 8, 8, 32}, {528, 2, 2, 8}}, {272, 8, 8, 32}, {592, 4, 4, 16}, D_FIRST,
};
static const struct codebook IQ3_XXS_BOOK = {
    POINTS(IQ3_XXS_POINTS, 4), 8, {1, 3, 5, 7, 9, 11, 13, 15.5f}, EVEN_SIGNS,
    {{16, 8, 8, 32}}, {528, 7, 7, 32}, {556, 4, 32, 128}, D_FIRST,
};
static const struct codebook IQ3_S_BOOK = {
    POINTS(IQ3_S_POINTS, 4), 8, {1, 3, 5, 7, 9, 11, 13, 15}, FREE_SIGNS,
    {{16, 8, 8, 32}, {528, 1, 1, 4}}, {592, 8, 8, 32}, {848, 4, 4, 16}, D_FIRST,
};

static inline int digit_bits(const struct codebook *book) { return book->level_count > 4 ? 3 : 2; }

/* With digits of `digit_bits` bits. */
static inline __attribute__((always_inline)) unsigned point_at(const struct codebook *book, int index) {
    const unsigned point = book->points[index];
    if (book->dimensions == SPAN) return point;
    return (point & 07) | (point >> 1 & 070) | (point >> 2 & 0700) | (point >> 3 & 07000);
}

static inline int first_bit(struct field field, int i) {
    return field.at + i % 4 * field.step + i / 4 * field.step_of_four;
}
