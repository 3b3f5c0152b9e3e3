/* Encodes the formats that have a codebook.
 *
 * 1. The size of a group's weights suggests its scale. The largest of these sets d.
 * 2. Each group tries the multiples around its own scale, and keeps the best one's points.
 * 3. Least squares corrects d for those points. With feedback, each span is rounded once more
 *    instead, after the errors before it have reached it (block LDLQ: Tseng and others, 2024). */
#pragma once

#include "nearest_point.h"
#include "panel.h"
#include "search.h"

struct point_effort {
    float level;      /* the root mean square of a group's levels, at a good scale */
    float top;        /* the level that a lone large weight is put at, which may clip it */
    int multiples[2]; /* that step 2 tries: without feedback, and with it */
};

/* Tuned on trained weights. */
static const struct point_effort POINT_EFFORTS[] = {
    [IQ1_S] = {0.85f, 2.0f, {2, 3}},   [IQ1_M] = {0.85f, 2.0f, {2, 3}},
    [IQ2_XXS] = {3.0f, 5.5f, {6, 7}},  [IQ2_XS] = {3.0f, 5.5f, {7, 7}},
    [IQ2_S] = {3.1f, 5.5f, {5, 7}},    [IQ3_XXS] = {6.85f, 15.0f, {8, 8}},
    [IQ3_S] = {6.6f, 15.0f, {8, 8}},
};

struct span {
    words points[2], signs;
    floats levels[SPAN], loss; /* the loss is in levels */
};

struct rounded_group {
    struct span spans[4];
    floats multiple, loss;
    floats xl, ll; /* cost-weighted sums of weights x and levels l, for least squares */
};

/* Takes a struct of vectors from `other`, in the lanes where that is `better`. */
INLINE void take_where(ints better, void *kept, const void *other, size_t bytes) {
    for (size_t i = 0; i < bytes; i += sizeof(floats)) {
        floats old, new;
        memcpy(&old, (char *)kept + i, sizeof old);
        memcpy(&new, (const char *)other + i, sizeof new);
        new = pick(better, new, old);
        memcpy((char *)kept + i, &new, sizeof new);
    }
}

/* The best span that has these sign bits. `x` is in levels. */
static void round_to_signs(enum type type, const floats *x, const floats *cost, words signs,
                           struct span *span) {
    const struct codebook *book = FORMATS[type].book;
    const int bits = digit_bits(book), dimensions = book->dimensions;
    const bool shifted = book->signs >= SPAN_SHIFT;
    floats shift = shifted ? (floats)((words)all(SHIFT) | signs << 31) : ZERO, aims[SPAN];
    words flips[SPAN];
    for (int i = 0; i < SPAN; i++) {
        flips[i] = shifted ? (words){0} : signs >> i << 31;
        aims[i] = (floats)((words)x[i] ^ flips[i]) - shift;
    }
    *span = (struct span){.signs = signs};
    for (int p = 0, i = 0; i < SPAN; p++) {
        words digits = span->points[p] = NEAREST_POINT[type](aims + i, cost + i);
        for (int end = i + dimensions; i < end; i++, digits >>= bits) {
            floats level = look_up(book->levels, (ints)(digits & ((1 << bits) - 1)));
            span->loss += cost[i] * (aims[i] - level) * (aims[i] - level);
            span->levels[i] = (floats)((words)(level + shift) ^ flips[i]);
        }
    }
}

/* `shift` is the group's sign bit, in the format that has one. */
static void round_span(enum type type, const floats *weights, const floats *cost, floats scale,
                       words shift, struct span *span) {
    const enum signs kind = FORMATS[type].book->signs;
    floats x[SPAN], inverse = ratio(all(1), scale), least = all(INFINITY), cheapest = ZERO;
    words signs = {0}, odd = {0};
    for (int i = 0; i < SPAN; i++) {
        x[i] = clamp(weights[i] * inverse, -1e4f, 1e4f);
        signs |= (words)x[i] >> 31 << i, odd ^= (words)x[i] >> 31;
        floats price = cost[i] * magnitude(x[i]); /* of a wrong sign */
        cheapest = pick(price < least, (floats)((words){0} + (1u << i)), cheapest);
        least = lesser(least, price);
    }
    if (kind == EVEN_SIGNS) signs ^= -odd & (words)cheapest;
    if (kind >= SPAN_SHIFT) signs = kind == GROUP_SHIFT ? shift : (words){0};
    round_to_signs(type, x, cost, signs, span);
    if (kind != SPAN_SHIFT) return;
    struct span other;
    round_to_signs(type, x, cost, signs + 1, &other);
    take_where(other.loss < span->loss, span, &other, sizeof other);
}

static void round_points(enum type type, struct group group, floats scale,
                         struct rounded_group *rounded) {
    const struct format *f = &FORMATS[type];
    for (int shift = 0; shift < (f->book->signs == GROUP_SHIFT ? 2 : 1); shift++) {
        struct rounded_group other, *own = shift ? &other : rounded;
        memset(own, 0, sizeof *own);
        for (int at = 0; at < f->group; at += SPAN) {
            struct span *span = &own->spans[at / SPAN];
            round_span(type, group.x + at, group.cost + at, scale, (words){0} + shift, span);
            for (int i = 0; i < SPAN; i++) {
                floats x = group.x[at + i], cost = group.cost[at + i], level = span->levels[i];
                own->loss += cost * (x - scale * level) * (x - scale * level);
                own->xl += cost * level * x;
                own->ll += cost * level * level;
            }
        }
        if (shift) take_where(other.loss < rounded->loss, rounded, &other, sizeof other);
    }
}

static floats suggested_scale(enum type type, struct group group) {
    const int count = FORMATS[type].group;
    const struct point_effort *effort = &POINT_EFFORTS[type];
    floats squares = ZERO, total = ZERO, largest = ZERO;
    for (int i = 0; i < count; i++)
        squares += group.cost[i] * group.x[i] * group.x[i], total += group.cost[i];
    /* A weight that costs less than most counts as a smaller one. */
    for (int i = 0; i < count; i++) {
        floats share = lesser(group.cost[i] * (float)count / total, all(1));
        largest = greater(largest, share * group.x[i] * group.x[i]);
    }
    floats square = greater(squares / total / (effort->level * effort->level),
                            largest / (effort->top * effort->top));
    for (int lane = 0; lane < LANES; lane++) square[lane] = __builtin_sqrtf(square[lane]);
    return square;
}

static void search_point_multiple(enum type type, struct group group, floats d, int count,
                                  struct rounded_group *best) {
    const int end = 1 << FORMATS[type].book->multiple.bits;
    floats wanted = suggested_scale(type, group);
    floats first = nearest(0.5f * (ratio(wanted, d) - (float)count), 0, end - count);
    for (int i = 0; i < count; i++) {
        struct rounded_group other, *own = i ? &other : best;
        round_points(type, group, d * (2 * (first + (float)i) + 1), own);
        own->multiple = first + (float)i;
        if (i) take_where(other.loss < best->loss, best, &other, sizeof other);
    }
}

INLINE void write_field(struct field field, int i, words integer, words *bytes) {
    const int bit = first_bit(field, i);
    words placed = (integer & ((1u << field.bits) - 1)) << bit % 8;
    bytes[bit / 8] |= placed & 0xff;
    if (bit % 8 + field.bits > 8) bytes[bit / 8 + 1] |= placed >> 8;
}

static void pack_span(const struct codebook *book, const struct span *span, int i, words *bytes) {
    const int points = SPAN / book->dimensions;
    write_field(book->sign, i, span->signs, bytes);
    for (int p = 0; p < points; p++) {
        words index = {0};
        for (int step = book->count / 2; step; step /= 2)
            for (int lane = 0; lane < LANES; lane++)
                index[lane] += step * (point_at(book, index[lane] + step) <= span->points[p][lane]);
        write_field(book->index[0], i * points + p, index, bytes);
        write_field(book->index[1], i * points + p, index >> 8, bytes);
    }
}

/* `weights` are those of the panel from column `first` on. */
static bool encode_points(enum type type, struct panel *panel, int first, struct group weights,
                          words *bytes) {
    const struct format *f = &FORMATS[type];
    const int groups = group_count(f);
    const struct point_effort *effort = &POINT_EFFORTS[type];
    floats d = ZERO, xl = ZERO, ll = ZERO;
    for (int g = 0; g < groups; g++) d = greater(d, suggested_scale(type, group_of(f, weights, g)));
    d = half_scale(d / (float)((2 << f->book->multiple.bits) - 1));

    memset(bytes, 0, f->bytes * sizeof(words));
    for (int g = 0; g < groups; g++) {
        struct group group = group_of(f, weights, g);
        struct rounded_group rounded;
        search_point_multiple(type, group, d, effort->multiples[panel->upper != NULL], &rounded);
        floats odd = 2 * rounded.multiple + 1;
        xl += odd * rounded.xl, ll += odd * odd * rounded.ll;
        write_field(f->book->multiple, g, (words)__builtin_convertvector(rounded.multiple, ints),
                    bytes);
        const int start = first + g * f->group, end = start + f->group;
        for (int at = 0; at < f->group; at += SPAN) {
            struct span *span = &rounded.spans[at / SPAN];
            if (panel->upper && at > 0)
                round_span(type, group.x + at, group.cost + at, d * odd, span->signs, span);
            for (int i = 0; panel->upper && i < SPAN; i++)
                settle(panel, start + at + i, end, d * odd * span->levels[i]);
            pack_span(f->book, span, (g * f->group + at) / SPAN, bytes);
        }
        if (panel->upper) pass_on(panel, start, end);
    }
    if (!panel->upper) d = as_half(ratio(xl, ll));
    for (int i = 0; i < 4; i++) write_field(f->book->d, i, half_bits(d) >> 4 * i, bytes);
    return !any(beyond(d, HALF_LIMIT));
}
