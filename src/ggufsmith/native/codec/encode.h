/* Encodes a panel at a time: up to LANES rows by CODEC_PANEL columns, one column to a vector.
 * For each block: search for its grids, round to them, and pack. */
#pragma once

#include "codec.h"
#include "decode.h"
#include "pack.h"

/* No block holds a weight this large, and below it no sum in a search can overflow. */
#define WEIGHT_LIMIT 1e9f
/* The least importance, as a share of the panel's greatest: no weight is ever free to drift. */
#define LEAST_IMPORTANCE 1e-8f
/* Models lean on their large weights: an error in a weight of its block's mean magnitude costs
 * this much more than one at zero. Chosen by the KL divergence of trained models. */
#define MAGNITUDE_COST 0.4f

struct panel {
    int rows, width;
    floats x[CODEC_PANEL];
    float importance[CODEC_PANEL];
    const float *upper; /* [width, width], or NULL */
};

static void load_panel(struct panel *panel, const struct codec_rows *source, size_t row,
                       size_t column) {
    const size_t row_bytes = bytes_of(source->type, source->width);
    const uint8_t *stored = source->stored + row * row_bytes + bytes_of(source->type, column);
    _Alignas(floats) float rows[LANES][CODEC_PANEL];
    for (int i = 0; i < panel->rows; i++)
        decode(source->type, stored + i * row_bytes, panel->width, rows[i]);
    for (int i = panel->rows; i < LANES; i++) memset(rows[i], 0, sizeof rows[i]);
    for (int i = 0; i < panel->width; i += LANES)
        transpose(&rows[0][i], sizeof rows[0], panel->x + i, sizeof(floats));
}

static void load_importance(struct panel *panel, const float *importance) {
    float most = 0;
    for (int i = 0; i < panel->width; i++) most = importance[i] > most ? importance[i] : most;
    for (int i = 0; i < panel->width; i++)
        panel->importance[i] = most > 0 ? importance[i] / most + LEAST_IMPORTANCE : 1;
}

static bool in_range(const floats *x, int count) {
    ints bad = {0};
    for (int i = 0; i < count; i++) bad |= beyond(x[i], WEIGHT_LIMIT);
    return !any(bad);
}

static void find_costs(const floats *x, const float *importance, int count, floats *cost) {
    floats total = ZERO;
    for (int i = 0; i < count; i++) total += magnitude(x[i]);
    floats slope = ratio(all(MAGNITUDE_COST * count), total);
    for (int i = 0; i < count; i++) cost[i] = importance[i] * (1 + slope * magnitude(x[i]));
}

INLINE void round_group(const struct format *f, const floats *x, struct grid grid, words *codes) {
    floats inverse = ratio(all(1), grid.scale);
    for (int i = 0; i < f->group; i++)
        codes[i] = (words)(nearest_code(f, (x[i] + grid.min) * inverse) - bias(&f->codes));
}

/* Rounds the group at column `first` a column at a time, and passes each error on to the columns
 * after it. The errors, over upper[i][i], take the place of the weights. */
static void round_with_feedback(const struct format *f, struct panel *panel, int first,
                                struct grid grid, words *codes) {
    floats *x = panel->x, inverse = ratio(all(1), grid.scale);
    const int end = first + f->group, width = panel->width;
    for (int i = first; i < end; i++) {
        const float *upper = panel->upper + i * width;
        floats level = (x[i] + grid.min) * inverse;
        codes[i - first] = (words)(nearest_code(f, level) - bias(&f->codes));
        x[i] = (x[i] + grid.min - grid.scale * nearest_level(f, f->curved, level)) / upper[i];
        for (int j = i + 1; j < end; j++) x[j] -= x[i] * upper[j];
    }
    /* Eight later columns at a time stay in registers while the whole group reaches them. */
    for (int j = end; j < width; j += 8) {
        floats later[8];
        for (int k = 0; k < 8; k++) later[k] = x[j + k];
        for (int i = first; i < end; i++)
            for (int k = 0; k < 8; k++) later[k] -= x[i] * panel->upper[i * width + j + k];
        for (int k = 0; k < 8; k++) x[j + k] = later[k];
    }
}

/* Encodes the block at column `first`. */
static bool encode_block(enum type type, const struct effort *effort, struct panel *panel,
                         int first, words *bytes) {
    const struct format *f = &FORMATS[type];
    floats cost[MOST_WEIGHTS];
    words codes[MOST_WEIGHTS];
    struct group weights = {panel->x + first, cost};
    struct block block;

    if (!in_range(weights.x, f->weights)) return false;
    find_costs(weights.x, panel->importance + first, f->weights, cost);
    search_block(f, effort, weights, &block);
    if (any(beyond(block.d, HALF_LIMIT) | beyond(block.dmin, HALF_LIMIT))) return false;

    for (int g = 0, at = 0; at < f->weights; g++, at += f->group) {
        struct group group = group_of(f, weights, g);
        if (!panel->upper) {
            round_group(f, group.x, grid_of(f, &block, g), codes + at);
            continue;
        }
        if (g > 0) /* feedback has moved this group's weights since the block's search */
            search_multiples(f, effort, group, search_group(f, effort, group), &block, g);
        round_with_feedback(f, panel, first + at, grid_of(f, &block, g), codes + at);
    }
    WITH_FORMAT((int)type, pack_block, &block, codes, bytes)
    return true;
}

static bool encode_blocks(enum type type, const struct codec_rows *source, uint8_t *stored) {
    const struct format *f = &FORMATS[type];
    const size_t width = source->width, row_bytes = bytes_of(type, width);
    const struct effort *effort = &EFFORTS[type][source->importance || source->upper];
    struct panel panel;
    words bytes[MOST_PANEL_BYTES + 3];
    panel.upper = source->upper;
    for (int i = 0; i < CODEC_PANEL; i++) panel.importance[i] = 1;

    for (size_t row = 0; row < source->rows; row += LANES) {
        panel.rows = source->rows - row < LANES ? source->rows - row : LANES;
        for (size_t column = 0; column < width; column += CODEC_PANEL) {
            panel.width = width - column < CODEC_PANEL ? width - column : CODEC_PANEL;
            load_panel(&panel, source, row, column);
            if (source->importance) load_importance(&panel, source->importance + column);
            int count = 0;
            for (int first = 0; first < panel.width; first += f->weights, count += f->bytes)
                if (!encode_block(type, effort, &panel, first, bytes + count)) return false;
            uint8_t *to = stored + row * row_bytes + bytes_of(type, column);
            store_rows(bytes, count, panel.rows, to, row_bytes);
        }
        if (!source->upper) continue;
        for (int lane = 0; lane < panel.rows; lane++)
            for (size_t i = 0; i < width; i++)
                source->errors[(row + lane) * width + i] = panel.x[i][lane];
    }
    return true;
}
