/* Up to LANES rows by CODEC_PANEL columns, one column to a vector, and error feedback within. */
#pragma once

#include "codec.h"
#include "decode.h"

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

/* Two bf16 numbers cross as one word. */
INLINE void load_bf16_panel(struct panel *panel, const uint8_t *stored, size_t row_bytes) {
    const int width = panel->width;
    for (int i = 0; i < width; i += 2 * LANES) {
        words pairs[LANES];
        transpose(stored + 2 * i, row_bytes, pairs, sizeof(words));
#pragma GCC unroll 16
        for (int j = 0; j < LANES; j++) {
            panel->x[i + 2 * j] = (floats)(pairs[j] << 16);
            panel->x[i + 2 * j + 1] = (floats)(pairs[j] & 0xffff0000);
        }
    }
}

static void load_panel(struct panel *panel, const struct codec_rows *source, size_t row,
                       size_t column) {
    const size_t row_bytes = bytes_of(source->type, source->width);
    const uint8_t *stored = source->stored + row * row_bytes + bytes_of(source->type, column);
    if (source->type == BF16 && panel->rows == LANES) {
        load_bf16_panel(panel, stored, row_bytes);
        return;
    }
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

/* Column i is rounded to `value`: those up to `end` make up for that. The error, over upper[i][i],
 * takes the place of the weight. */
INLINE void settle(struct panel *panel, int i, int end, floats value) {
    const float *upper = panel->upper + i * panel->width;
    floats *x = panel->x;
    x[i] = (x[i] - value) / upper[i];
    for (int j = i + 1; j < end; j++) x[j] -= x[i] * upper[j];
}

/* The errors of the settled columns [first, end) reach all later ones. */
static void pass_on(struct panel *panel, int first, int end) {
    floats *x = panel->x;
    const int width = panel->width;
    /* Eight later columns at a time stay in registers while all the errors reach them. */
    for (int j = end; j < width; j += 8) {
        floats later[8];
        for (int k = 0; k < 8; k++) later[k] = x[j + k];
        for (int i = first; i < end; i++)
            for (int k = 0; k < 8; k++) later[k] -= x[i] * panel->upper[i * width + j + k];
        for (int k = 0; k < 8; k++) x[j + k] = later[k];
    }
}
