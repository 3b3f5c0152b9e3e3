/* Rounding a group of weights to a grid, and measuring what that loses. */
#pragma once

#include "formats.h"
#include "lanes.h"

/* The values that a group can hold: scale * level - min. */
struct grid {
    floats scale, min;
};

/* A group of weights, and what a squared error in each of them costs. */
struct group {
    const floats *x, *cost;
};

static const float CURVE_MIDPOINTS[16] = {
    -115.5f, -93.5f, -74, -57, -42, -28.5f, -16, -4.5f, 7, 19, 31.5f, 45.5f, 61, 79, 101,
};

INLINE ints curve_code(floats level) {
    /* This line gives the nearest code or the one below it, everywhere. */
    ints code = __builtin_convertvector(clamp(level * 0.071f + 7.875f, 0, 14), ints);
    return code - (level > look_up(CURVE_MIDPOINTS, code));
}

INLINE float lowest_level(const struct format *f) { return f->curved ? CURVE[0] : f->codes.low; }
INLINE float highest_level(const struct format *f) { return f->curved ? CURVE[15] : f->codes.high; }

INLINE floats nearest_level(const struct format *f, bool curved, floats level) {
    return curved ? look_up(CURVE, curve_code(level)) : nearest(level, f->codes.low, f->codes.high);
}

INLINE ints nearest_code(const struct format *f, floats level) {
    if (f->curved) return curve_code(level);
    return __builtin_convertvector(nearest_level(f, false, level), ints);
}

/* Cost-weighted sums over a group of its rounding errors e and its levels l, less `centre`: all
 * that least squares needs to correct the grid. Sums of errors keep their precision in f32, where
 * sums of weights would cancel. A caller pays only for the sums that it reads. */
struct sums {
    floats ee, el, ll, e, l;
};

INLINE struct sums sum_up(const struct format *f, bool curved, bool has_min, struct group group,
                          struct grid grid, floats centre) {
    struct sums sums = {0};
    floats inverse = ratio(all(1), grid.scale);
    for (int i = 0; i < f->group; i++) {
        floats x = has_min ? group.x[i] + grid.min : group.x[i];
        floats level = nearest_level(f, curved, x * inverse);
        floats error = x - grid.scale * level;
        if (has_min) level -= centre;
        floats costly_error = group.cost[i] * error, costly_level = group.cost[i] * level;
        sums.ee += costly_error * error;
        sums.el += costly_error * level;
        sums.ll += costly_level * level;
        sums.e += costly_error;
        sums.l += costly_level;
    }
    return sums;
}

/* Chooses between the loops once a group, not once a weight. */
INLINE struct sums measure(const struct format *f, struct group group, struct grid grid,
                           floats centre) {
    if (f->min_at) return sum_up(f, false, true, group, grid, centre);
    if (f->curved) return sum_up(f, true, false, group, grid, centre);
    return sum_up(f, false, false, group, grid, centre);
}
