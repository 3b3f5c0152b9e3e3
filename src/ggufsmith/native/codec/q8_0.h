/* Q8_0 without error feedback, for a panel with a row in every lane.
 *
 * This does the arithmetic of `encode_block` in the same order, and so writes the same bytes.
 * Q8_0's search is so short that latency and packing would take most of the time there. Here each
 * step covers the whole panel, and several tries share a pass over the weights. */
#pragma once

#include "panel.h"
#include "search.h"

#define Q8_WEIGHTS 32
#define Q8_BYTES 34
#define Q8_BLOCKS (CODEC_PANEL / Q8_WEIGHTS)
#define Q8_END 127.0f
/* Each takes three registers for its sums, and AVX2 has 16. */
#define TRIES_AT_ONCE 3

/* What the tries need to know of a block. */
struct q8_block {
    floats extreme, slope;
    struct best best;
};

/* Returns the lanes that are out of range. The total is NaN if any weight is. */
INLINE ints survey_q8_block(const floats *x, struct q8_block *block) {
    floats total = ZERO, low = x[0], high = x[0];
#pragma GCC unroll 8
    for (int i = 0; i < Q8_WEIGHTS; i++)
        total += magnitude(x[i]), low = lesser(low, x[i]), high = greater(high, x[i]);
    block->extreme = pick(high > -low, high, low);
    block->slope = ratio(all(MAGNITUDE_COST * Q8_WEIGHTS), total);
    block->best.grid.scale = block->best.grid.min = ZERO;
    block->best.loss = all(INFINITY);
    return beyond(total, INFINITY) | beyond(block->extreme, WEIGHT_LIMIT);
}

/* Tries [first, first + count) of `search_scale`. `importance` is NULL for all ones. */
INLINE void try_q8_scales(const struct effort *effort, int first, int count, const floats *x,
                          const float *importance, struct q8_block *block) {
    float end[TRIES_AT_ONCE];
    floats scale[TRIES_AT_ONCE], inverse[TRIES_AT_ONCE];
    struct sums sums[TRIES_AT_ONCE] = {0};
#pragma GCC unroll 4
    for (int t = 0; t < count; t++) {
        end[t] = -Q8_END - (effort->first + effort->step * (first + t));
        scale[t] = block->extreme * (1 / end[t]);
        inverse[t] = ratio(all(1), scale[t]);
    }
#pragma GCC unroll 1
    for (int i = 0; i < Q8_WEIGHTS; i++) {
        floats cost = 1 + block->slope * magnitude(x[i]);
        if (importance) cost *= importance[i];
#pragma GCC unroll 4
        for (int t = 0; t < count; t++) {
            floats level = x[i] * inverse[t];
            /* No weight lies further out than the extreme, so most tries cannot clip. */
            if (end[t] < -Q8_END - 0.4f) level = clamp(level, -Q8_END, Q8_END);
            level = nearest_integer(level);
            floats error = x[i] - scale[t] * level, costly_error = cost * error;
            sums[t].ee += costly_error * error;
            sums[t].el += costly_error * level;
            sums[t].ll += cost * level * level;
        }
    }
#pragma GCC unroll 4
    for (int t = 0; t < count; t++) {
        floats change = ratio(sums[t].el, sums[t].ll);
        keep_better(&block->best, (struct grid){scale[t] + change, ZERO},
                    sums[t].ee - change * sums[t].el);
    }
}

INLINE void search_q8_blocks(const struct panel *panel, bool guided, int count,
                             struct q8_block *blocks) {
    const struct effort *effort = &EFFORTS[Q8_0][guided];
#pragma GCC unroll 8
    for (int first = 0; first < effort->tries; first += TRIES_AT_ONCE) {
        const int left = effort->tries - first;
        for (int b = 0, at = 0; b < count; b++, at += Q8_WEIGHTS)
            try_q8_scales(effort, first, left < TRIES_AT_ONCE ? left : TRIES_AT_ONCE, panel->x + at,
                          guided ? panel->importance + at : NULL, &blocks[b]);
    }
}

/* Four codes to a word. */
INLINE void round_q8_block(const floats *x, floats inverse, words *codes) {
    for (int i = 0; i < Q8_WEIGHTS / 4; i++) {
        words word = {0};
#pragma GCC unroll 4
        for (int j = 0; j < 4; j++) {
            /* The sum's last byte is the nearest integer, in two's complement. */
            floats sum = clamp(x[4 * i + j] * inverse, -Q8_END, Q8_END) + NO_FRACTION;
            word |= ((words)sum & 0xff) << 8 * j;
        }
        codes[i] = word;
    }
}

static bool encode_q8_0_panel(const struct panel *panel, bool guided, uint8_t *stored,
                              size_t row_bytes) {
    const int count = panel->width / Q8_WEIGHTS, word_count = panel->width / 4;
    struct q8_block blocks[Q8_BLOCKS];
    ints bad = {0};
    for (int b = 0; b < count; b++) bad |= survey_q8_block(panel->x + b * Q8_WEIGHTS, &blocks[b]);
    if (any(bad)) return false;
    if (guided) search_q8_blocks(panel, true, count, blocks);
    else search_q8_blocks(panel, false, count, blocks);

    words d_bits[Q8_BLOCKS], codes[CODEC_PANEL / 4];
    floats inverse[Q8_BLOCKS];
    for (int b = 0; b < count; b++) {
        floats d = half_scale(blocks[b].best.grid.scale);
        bad |= beyond(d, HALF_LIMIT);
        d_bits[b] = half_bits(d), inverse[b] = ratio(all(1), d);
    }
    if (any(bad)) return false;
    for (int b = 0; b < count; b++)
        round_q8_block(panel->x + b * Q8_WEIGHTS, inverse[b], codes + b * Q8_WEIGHTS / 4);

    _Alignas(words) uint8_t by_row[LANES][CODEC_PANEL];
    for (int i = word_count; i % LANES; i++) codes[i] = (words){0};
    for (int i = 0; i < word_count; i += LANES)
        transpose(codes + i, sizeof(words), &by_row[0][4 * i], sizeof by_row[0]);
    for (int row = 0; row < LANES; row++, stored += row_bytes)
        for (int b = 0; b < count; b++) {
            const uint16_t d = d_bits[b][row];
            memcpy(stored + b * Q8_BYTES, &d, 2);
            memcpy(stored + b * Q8_BYTES + 2, &by_row[row][b * Q8_WEIGHTS], Q8_WEIGHTS);
        }
    return true;
}
