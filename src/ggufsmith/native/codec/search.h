/* Choosing a block's grids.
 *
 * 1. Each group tries grids that put its extremes on or near the end levels. Each try rounds the
 *    weights, and is then corrected by least squares.
 * 2. In a block of several groups, d and dmin follow from the largest of these. Each group then
 *    tries the multiples around its own grid, rounding its weights afresh for each.
 * 3. Least squares corrects d and dmin for the multiples and codes so found. */
#pragma once

#include <math.h>

#include "grid.h"

struct effort {
    /* Step 1 puts an extreme at `tries` places, from `first` levels past the end level on. */
    int tries;
    float first, step;
    int mirrored_tries; /* without a min: as many again, with the extreme at the shorter end */
    int reach;          /* step 2 tries multiples this far to either side */
};

/* Without importance, then with it: uneven costs repay a wider search. Tuned on trained weights,
 * to where more tries would take off less than a hundredth or two of the squared error. */
static const struct effort EFFORTS[][2] = {
    [Q4_0] = {{6, -1.0f, 0.45f, 0, 0}, {10, -1.6f, 0.45f, 5, 0}},
    [Q4_1] = {{3, -0.25f, 0.4f, 0, 0}, {5, -0.75f, 0.4f, 0, 0}},
    [Q5_0] = {{6, -1.6f, 0.45f, 0, 0}, {16, -4.0f, 0.45f, 0, 0}},
    [Q5_1] = {{3, -0.75f, 0.5f, 0, 0}, {5, -1.0f, 0.4f, 0, 0}},
    /* Short on purpose: running Q8_0 rounds the inputs to eight bits too, which loses as much. */
    [Q8_0] = {{3, -1.2f, 0.6f, 0, 0}, {16, -6.0f, 0.45f, 0, 0}},
    [Q2_K] = {{3, 0.0f, 0.5f, 0, 1}, {4, -0.5f, 0.5f, 0, 1}},
    [Q3_K] = {{6, -1.0f, 0.45f, 0, 1}, {10, -1.6f, 0.45f, 5, 1}},
    [Q4_K] = {{3, -0.5f, 0.5f, 0, 1}, {5, -0.75f, 0.4f, 0, 1}},
    [Q5_K] = {{3, -0.75f, 0.5f, 0, 1}, {4, -0.75f, 0.4f, 0, 2}},
    [Q6_K] = {{10, -4.0f, 0.45f, 0, 2}, {16, -6.0f, 0.45f, 0, 2}},
    [IQ4_NL] = {{4, -16.0f, 9.0f, 4, 0}, {10, -24.0f, 6.0f, 10, 0}},
    [IQ4_XS] = {{4, -16.0f, 9.0f, 4, 1}, {7, -24.0f, 9.0f, 7, 1}},
};

struct block {
    floats d, dmin;
    floats multiples[2 * MOST_GROUPS];
};

struct best {
    struct grid grid;
    floats loss;
};

INLINE void keep_better(struct best *best, struct grid grid, floats loss) {
    ints better = loss < best->loss;
    best->grid.scale = pick(better, grid.scale, best->grid.scale);
    best->grid.min = pick(better, grid.min, best->grid.min);
    best->loss = pick(better, loss, best->loss);
}

INLINE struct group group_of(const struct format *f, struct group block, int g) {
    return (struct group){block.x + g * f->group, block.cost + g * f->group};
}

INLINE struct grid grid_of(const struct format *f, const struct block *block, int g) {
    const int groups = group_count(f);
    if (groups == 1) return (struct grid){block->d, -block->dmin};
    return (struct grid){block->d * block->multiples[g],
                         f->min_at ? block->dmin * block->multiples[groups + g] : ZERO};
}

INLINE void find_range(const floats *x, int count, floats *low, floats *high) {
    *low = *high = x[0];
    for (int i = 1; i < count; i++) *low = lesser(*low, x[i]), *high = greater(*high, x[i]);
}

/* The value of the largest magnitude, with its sign. */
INLINE floats extreme_of(const floats *x, int count) {
    floats low, high;
    find_range(x, count, &low, &high);
    return pick(high > -low, high, low);
}

static struct grid search_scale(const struct format *f, const struct effort *effort,
                                struct group group) {
    floats extreme = extreme_of(group.x, f->group);
    struct best best = {.loss = all(INFINITY)};
    for (int i = 0; i < effort->tries + effort->mirrored_tries; i++) {
        /* The mirrored tries take the last places, which clip the most. */
        int place = i < effort->tries ? i : i - effort->mirrored_tries;
        float past = effort->first + effort->step * place;
        float level = i < effort->tries ? lowest_level(f) - past : highest_level(f) + past;
        struct grid grid = {extreme * (1 / level), ZERO};
        struct sums sums = measure(f, group, grid, ZERO);
        floats change = ratio(sums.el, sums.ll);
        grid.scale += change;
        keep_better(&best, grid, sums.ee - change * sums.el);
    }
    return best.grid;
}

static struct grid search_scale_and_min(const struct format *f, const struct effort *effort,
                                        struct group group) {
    floats low, high, total = ZERO, mean = ZERO;
    find_range(group.x, f->group, &low, &high);
    for (int i = 0; i < f->group; i++) total += group.cost[i], mean += group.cost[i] * group.x[i];
    floats share = 1 / total;
    mean *= share;
    /* Multiples have no sign, so with them a grid starts at or below zero. */
    floats least_min = all(group_count(f) > 1 ? 0 : -INFINITY);
    low = lesser(low, -least_min);

    struct best best = {.loss = all(INFINITY)};
    for (int i = 0; i < effort->tries * effort->tries; i++) {
        float below = effort->first + effort->step * (i / effort->tries);
        float above = effort->first + effort->step * (i % effort->tries);
        struct grid grid = {(high - low) * (1 / (f->codes.high + below + above)), ZERO};
        grid.min = greater(-low - below * grid.scale, least_min);
        /* Levels count from the mean's, or one costly weight would cancel their variance. */
        floats centre = nearest_level(f, false, ratio(mean + grid.min, grid.scale));
        struct sums sums = sum_up(f, false, true, group, grid, centre);

        floats mean_error = sums.e * share, mean_level = sums.l * share;
        floats covariance = sums.el - mean_level * sums.e;
        floats change = ratio(covariance, sums.ll - mean_level * sums.l);
        struct grid corrected = {grid.scale + change,
                                 grid.min - mean_error + change * (mean_level + centre)};
        floats loss = sums.ee - mean_error * sums.e - change * covariance;
        keep_better(&best, grid, sums.ee);
        keep_better(&best, corrected, pick(corrected.min >= least_min, loss, all(INFINITY)));
    }
    return best.grid;
}

INLINE struct grid search_group(const struct format *f, const struct effort *effort,
                                struct group group) {
    return (f->min_at ? search_scale_and_min : search_scale)(f, effort, group);
}

/* Sets group g's multiples to the best of those around `wanted`. */
static void search_multiples(const struct format *f, const struct effort *effort,
                             struct group group, struct grid wanted, struct block *block, int g) {
    const float low = f->multiples.low, high = f->multiples.high;
    const int min_reach = f->min_at ? effort->reach : 0;
    floats scale_near = nearest(ratio(wanted.scale, block->d), low, high);
    floats per_dmin = ratio(all(1), block->dmin);
    struct best best = {.loss = all(INFINITY)};
    for (int i = -effort->reach; i <= effort->reach; i++) {
        floats scale = clamp(scale_near + (float)i, low, high);
        /* Another scale stretches the grid about its middle, not about its lower end. */
        floats stretch = (block->d * scale - wanted.scale) * (0.5f * f->codes.high);
        floats min_near = nearest((wanted.min + stretch) * per_dmin, low, high);
        for (int j = -min_reach; j <= min_reach; j++) {
            floats min = clamp(min_near + (float)j, low, high);
            struct grid grid = {block->d * scale, block->dmin * min};
            keep_better(&best, (struct grid){scale, min}, measure(f, group, grid, ZERO).ee);
        }
    }
    block->multiples[g] = best.grid.scale;
    block->multiples[group_count(f) + g] = best.grid.min;
}

/* An f16 near `scale`. The smallest f16 numbers are far apart, and a scale that is too small clips
 * the largest weights, so those round away from zero. */
INLINE floats half_scale(floats scale) {
    const floats nudge = all(0.49f * LEAST_HALF);
    return as_half(scale + pick(scale < 0, -nudge, nudge));
}

static void correct_units(const struct format *f, struct group weights, struct block *block) {
    /* A weight is d * a - dmin * b; these are the cost-weighted sums of a, b and the error e. */
    floats aa = ZERO, ab = ZERO, bb = ZERO, ae = ZERO, be = ZERO;
    const int groups = group_count(f);
    for (int g = 0; g < groups; g++) {
        struct group group = group_of(f, weights, g);
        struct sums sums = measure(f, group, grid_of(f, block, g), ZERO);
        floats scale = block->multiples[g], min = block->multiples[groups + g], total = ZERO;
        aa += scale * scale * sums.ll;
        ae += scale * sums.el;
        if (!f->min_at) continue;
        for (int i = 0; i < f->group; i++) total += group.cost[i];
        ab += scale * min * sums.l;
        bb += min * min * total;
        be += min * sums.e;
    }
    /* The small share of aa keeps the change small where a and b are nearly in proportion. */
    floats slope = ratio(ab, bb);
    floats d = as_half(block->d + ratio(ae - slope * be, aa * 1.001f - slope * ab));
    block->dmin = as_half(block->dmin + slope * (d - block->d) - ratio(be, bb));
    block->d = d;
}

static void search_block(const struct format *f, const struct effort *effort, struct group weights,
                         struct block *block) {
    const int groups = group_count(f);
    if (groups == 1) {
        struct grid grid = search_group(f, effort, weights);
        block->d = half_scale(grid.scale);
        block->dmin = as_half(-grid.min);
        return;
    }
    floats scales[MOST_GROUPS] = {0}, mins[MOST_GROUPS] = {0};
    for (int g = 0; g < groups; g++) {
        struct grid grid = search_group(f, effort, group_of(f, weights, g));
        scales[g] = grid.scale, mins[g] = grid.min;
    }
    const float farthest = f->multiples.low ? f->multiples.low : f->multiples.high;
    block->d = half_scale(extreme_of(scales, groups) / farthest);
    block->dmin = half_scale(extreme_of(mins, groups) / farthest);
    for (int g = 0; g < groups; g++)
        search_multiples(f, effort, group_of(f, weights, g), (struct grid){scales[g], mins[g]},
                         block, g);
    correct_units(f, weights, block);
}
