/* The nearest of all a codebook's points, for each lane.
 *
 * A point's loss is that of its low half plus that of its high half, and there are at most 81
 * halves. So the halves' losses are tabled, and a point then costs one `lesser`. */
#pragma once

#include "grid.h"

/* The losses of every half that starts at x, by its digits. */
INLINE void table_halves(const struct codebook *book, const floats *x, const floats *cost,
                         floats *table) {
    const int bits = digit_bits(book), levels = book->level_count, half = book->dimensions / 2;
    floats single[4][8], pairs[2][64];
    for (int i = 0; i < half; i++)
#pragma GCC unroll 8
        for (int digit = 0; digit < levels; digit++) {
            floats error = x[i] - book->levels[digit];
            single[i][digit] = cost[i] * error * error;
            if (i == 0) single[i][digit] += 1e-30f; /* never subnormal, which is slow to add */
        }
    for (int p = 0; p < half / 2; p++)
#pragma GCC unroll 64
        for (int i = 0; i < levels * levels; i++)
            (half == 2 ? table : pairs[p])[i % levels | i / levels << bits] =
                single[2 * p][i % levels] + single[2 * p + 1][i / levels];
    if (half == 2) return;
#pragma GCC unroll 81
    for (int i = 0; i < 81; i++) {
        const int low = i % 3 | i / 3 % 3 << 2, high = i / 9 % 3 | i / 27 << 2;
        table[low | high << 4] = pairs[0][low] + pairs[1][high];
    }
}

/* Returns the point. `x` is in levels. */
INLINE words search_points(const struct codebook *book, const floats *x, const floats *cost) {
    const int half = book->dimensions / 2, half_bits = half * digit_bits(book);
    const int half_count = half == 2 ? 64 : 81;
    const uint32_t mask = (1u << half_bits) - 1;
    floats lows[256], highs[256];
    table_halves(book, x, cost, lows);
    table_halves(book, x + half, cost + half, highs);
    /* A low half's digits take the place of its loss's last bits, and so survive `lesser`. */
#pragma GCC unroll 81
    for (int i = 0; i < half_count; i++) {
        const uint32_t digits = half == 2 ? i : i % 3 | i / 3 % 3 << 2 | i / 9 % 3 << 4 | i / 27 << 6;
        lows[digits] = (floats)(((words)lows[digits] & ~mask) | digits);
    }
    floats least = all(INFINITY), low = least, found = ZERO;
    /* Unrolled, this has neither an index nor a branch left. */
#pragma GCC unroll 2048
    for (int i = 0; i < book->count; i++) {
        const uint32_t point = point_at(book, i), high = point >> half_bits;
        const bool opens = i == 0 || point_at(book, i - 1) >> half_bits != high;
        low = opens ? lows[point & mask] : lesser(low, lows[point & mask]);
        if (i + 1 < book->count && point_at(book, i + 1) >> half_bits == high) continue;
        floats loss = low + highs[high];
        found = pick(loss < least, (floats)(((words)low & mask) | high << half_bits), found);
        least = lesser(least, loss);
    }
    return (words)found;
}

#define DEFINE_SEARCH(type)                                                                 \
    __attribute__((noinline)) static words search_##type(const floats *x, const floats *cost) { \
        return search_points(&type##_BOOK, x, cost);                                        \
    }
DEFINE_SEARCH(IQ1_S)
DEFINE_SEARCH(IQ2_XXS)
DEFINE_SEARCH(IQ2_XS)
DEFINE_SEARCH(IQ2_S)
DEFINE_SEARCH(IQ3_XXS)
DEFINE_SEARCH(IQ3_S)

static words (*const NEAREST_POINT[])(const floats *x, const floats *cost) = {
    [IQ1_S] = search_IQ1_S,     [IQ1_M] = search_IQ1_S, [IQ2_XXS] = search_IQ2_XXS,
    [IQ2_XS] = search_IQ2_XS,   [IQ2_S] = search_IQ2_S, [IQ3_XXS] = search_IQ3_XXS,
    [IQ3_S] = search_IQ3_S,
};
