/* Encodes a panel at a time. For each block: search for its grids, round to them, and pack. */
#pragma once

#include "codebook_search.h"
#include "mxfp4.h"
#include "pack.h"
#include "panel.h"
#include "q8_0.h"

INLINE void round_group(const struct format *f, const floats *x, struct grid grid, words *codes) {
    floats inverse = ratio(all(1), grid.scale);
    for (int i = 0; i < f->group; i++)
        codes[i] = (words)(nearest_code(f, (x[i] + grid.min) * inverse) - bias(&f->codes));
}

/* Rounds the group at column `first` a column at a time, and passes each error on. */
static void round_with_feedback(const struct format *f, struct panel *panel, int first,
                                struct grid grid, words *codes) {
    floats inverse = ratio(all(1), grid.scale);
    const int end = first + f->group;
    for (int i = first; i < end; i++) {
        floats level = (panel->x[i] + grid.min) * inverse;
        codes[i - first] = (words)(nearest_code(f, level) - bias(&f->codes));
        settle(panel, i, end, grid.scale * nearest_level(f, f->curved, level) - grid.min);
    }
    pass_on(panel, first, end);
}

/* Encodes the block at column `first`. */
static bool encode_block(enum type type, bool guided, struct panel *panel, int first,
                         words *bytes) {
    const struct format *f = &FORMATS[type];
    floats cost[MOST_WEIGHTS];
    words codes[MOST_WEIGHTS];
    struct group weights = {panel->x + first, cost};
    struct block block;

    if (!in_range(weights.x, f->weights)) return false;
    find_costs(weights.x, panel->importance + first, f->weights, cost);
    if (f->book) return encode_points(type, panel, first, weights, bytes);
    if (type == MXFP4) return encode_mxfp4(panel, first, weights, bytes);
    const struct effort *effort = &EFFORTS[type][guided];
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
    const bool guided = source->importance || source->upper;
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
            uint8_t *to = stored + row * row_bytes + bytes_of(type, column);
            if (type == Q8_0 && !panel.upper && panel.rows == LANES) {
                if (!encode_q8_0_panel(&panel, guided, to, row_bytes)) return false;
                continue;
            }
            int count = 0;
            for (int first = 0; first < panel.width; first += f->weights, count += f->bytes)
                if (!encode_block(type, guided, &panel, first, bytes + count)) return false;
            store_rows(bytes, count, panel.rows, to, row_bytes);
        }
    }
    return true;
}
