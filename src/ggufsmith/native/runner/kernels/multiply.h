// OP_MULTIPLY. A task is a band of neighbouring panels of one instruction, for all rows; or of one
// expert, for its visits.
#pragma once

#include "pack.h"
#include "rows.h"
#include "tiles.h"

enum {
    // Columns of a band that all tiles meet before the next ones, so that they stay in the cache.
    CHUNK = 2048,
    // A long prompt's activations outgrow the core's own cache, so a tile that has been fetched
    // meets up to this many panels.
    MOST_PANELS = 4,
    WIDE_BYTES = CHUNK * PANEL * 3 / 2,  // Q2_K's is the largest
    WIDEN_FROM_TILES = 4,
};

// One panel's part of an instruction.
struct part {
    const struct launch *launch;
    const struct instruction *op;
    struct group group;  // of a plain matrix: expert 0, and all rows
    int first, count;  // rows of the matrices, which are columns of the result
    floats *sums[2];   // for each matrix, [row][strip]
    uint8_t *wide, *packed;
    const uint8_t *panel;  // of the matrix at hand
};

INLINE floats biased_sum(const struct part *part, int which, int row, int i) {
    const float *bias = part->op->matrices[which].bias;
    floats sum = part->sums[which][row * STRIPS + i / LANES];
    size_t first = (size_t)part->group.expert * part->op->width + part->first;
    return bias ? sum + load_first(bias + first + i, part->count - i) : sum;
}

INLINE float *result_of(const struct part *part, int row) {
    return (float *)row_of(part->launch, part->op->out, part->group.first + row) + part->first;
}

// The usual case, a whole panel without biases, in a loop with no branch.
INLINE void finish_plain_rows(const struct part *part, enum function function, bool gated, int from, int to) {
    const floats *sums = part->sums[0], *factors = part->sums[1];
    uint8_t *out = (uint8_t *)result_of(part, from);
    for (size_t row = from, stride = part->op->out.row_bytes; row < (size_t)to; row++, out += stride) {
        EACH_STRIP {
            floats v = activated(function, sums[row * STRIPS + s]);
            store(out + s * sizeof v, gated ? v * factors[row * STRIPS + s] : v);
        }
    }
}

// Likewise with a bias and no gate, as in BERT.
INLINE void finish_biased_rows(const struct part *part, enum function function, int from, int to) {
    const float *bias = part->op->matrices[0].bias + (size_t)part->group.expert * part->op->width + part->first;
    const floats *sums = part->sums[0];
    uint8_t *out = (uint8_t *)result_of(part, from);
    for (size_t row = from, stride = part->op->out.row_bytes; row < (size_t)to; row++, out += stride)
        EACH_STRIP store(out + s * sizeof(floats), activated(function, sums[row * STRIPS + s] + load(bias + s * LANES)));
}

static void finish_rows(const struct part *part, int from, int to) {
    const struct instruction *op = part->op;
    if (part->count == PANEL && !op->matrices[0].bias && !op->matrices[1].bias) {
        if (op->function == IDENTITY && !op->gated) return finish_plain_rows(part, IDENTITY, false, from, to);
        if (op->function == SILU && op->gated) return finish_plain_rows(part, SILU, true, from, to);
        if (op->function == GELU && op->gated) return finish_plain_rows(part, GELU, true, from, to);
    }
    if (part->count == PANEL && op->matrices[0].bias && !op->gated) {
        if (op->function == IDENTITY) return finish_biased_rows(part, IDENTITY, from, to);
        if (op->function == GELU_ERF) return finish_biased_rows(part, GELU_ERF, from, to);
    }
    for (int row = from; row < to; row++) {
        float *out = result_of(part, row);
        for (int i = 0; i < part->count; i += LANES) {
            floats v = activated(part->op->function, biased_sum(part, 0, row, i));
            if (part->op->gated) v *= factor_of(part->op->function, biased_sum(part, 1, row, i));
            store_first(out + i, v, part->count - i);
        }
    }
}

INLINE const uint8_t *panel_of(const struct part *part, const struct matrix *matrix) {
    const uint8_t *data = matrix->data + part->group.expert * matrix->stride;
    if (matrix->packed) return data + part->first * packed_bytes(matrix->type, matrix->width);
    const uint8_t *stored = data + part->first * stored_bytes(matrix->type, matrix->width);
    pack(matrix->type, matrix->width, part->count, stored, part->packed);
    return part->packed;
}

#define EACH_PART for (struct part *part = band; part < end; part++)

static void multiply_band(struct part *band, struct part *end, int which) {
    const struct matrix *matrix = &band->op->matrices[which];
    int type = matrix->type, tile = tile_rows(type), all_rows = band->group.count;
    const struct tile_kernels *kernels = &TILES[type];
    bool wide = kernels->widen && all_rows >= WIDEN_FROM_TILES * tile;
    const uint8_t *prepared = row_of(band->launch, matrix->x, band->group.first);
    size_t row_bytes = prepared_row_bytes(type, matrix->width);
    const uint8_t *results = (uint8_t *)result_of(band, 0);
    size_t result_bytes = band->op->out.row_bytes;
    EACH_PART part->panel = panel_of(part, matrix);
    for (int column = 0; column < matrix->width; column += CHUNK) {
        int width = MIN(CHUNK, matrix->width - column);
        bool last = which == band->op->gated && column + width == matrix->width;
        size_t skipped = prepared_row_bytes(type, column), start = packed_bytes(type, column) * PANEL;
        if (wide) EACH_PART kernels->widen(part->panel + start, width, (floats *)part->wide);
        for (int row = 0; row < all_rows; row += tile) {
            int rows = MIN(tile, all_rows - row);
            const uint8_t *x = prepared + row * row_bytes + rows * skipped;
            EACH_PART {
                floats *sums = part->sums[which] + row * STRIPS;
                if (column == 0) clear_sums(sums, rows);
                // The result's lines are far apart, so only software can fetch them in time.
                const uint8_t *out = results + row * result_bytes + (part - band) * sizeof(float[PANEL]);
                for (int r = 0; last && r < rows; r++, out += result_bytes)
                    for (int i = 0; i < PANEL; i += 16) __builtin_prefetch(out + 4 * i, 1);
                if (wide && rows == tile) kernels->wide_tile(part->wide, x, width, sums);
                else kernels->tile(rows, part->panel + start, x, width, sums);
                if (last) finish_rows(part, row, row + rows);
            }
        }
    }
}

INLINE int bands_of(const struct launch *launch, const struct instruction *op) {
    return ceil_div(op->width, launch->grain * PANEL);
}

static void run_multiply(const struct launch *launch, int task, void *scratch) {
    const struct instruction *op = launch->stage->instructions;
    struct group group = {0, 0, launch->rows};
    if (op->chosen) {
        group = routes_of(launch, op).groups[task / bands_of(launch, op)];
        task %= bands_of(launch, op);
    }
    for (; task >= bands_of(launch, op); op++) task -= bands_of(launch, op);
    struct part band[MOST_PANELS], *end = band;
    int first = task * launch->grain * PANEL, stop = MIN(op->width, first + launch->grain * PANEL);
    for (; first < stop; first += PANEL, end++) {
        *end = (struct part){.launch = launch, .op = op, .group = group, .first = first, .count = MIN(PANEL, stop - first)};
        end->sums[0] = (floats *)((uint8_t *)scratch + (end - band) * (launch->scratch_bytes / launch->grain));
        end->sums[1] = end->sums[0] + group.count * STRIPS;
        end->wide = (uint8_t *)(end->sums[1] + group.count * STRIPS);
        end->packed = end->wide + WIDE_BYTES;
    }
    for (int which = 0; which <= op->gated; which++) multiply_band(band, end, which);
}

static void divide_multiply(struct launch *launch) {
    const struct instruction *ops = launch->stage->instructions, *end = ops + launch->stage->count;
    size_t packing_bytes = 0;
    // The experts' product is a stage's only one.
    int groups = ops->chosen ? routes_of(launch, ops).counts->groups : 1, panels = 0;
    int usual_rows = launch->rows * MAX(1, ops->chosen) / groups;
    for (const struct instruction *op = ops; op < end; op++) {
        panels += groups * ceil_div(op->width, PANEL);
        for (const struct matrix *matrix = op->matrices; matrix <= op->matrices + op->gated; matrix++)
            if (!matrix->packed)
                packing_bytes = MAX(packing_bytes, PANEL * packed_bytes(matrix->type, matrix->width));
    }
    // A few rows are quickest with one stream of weights, and threads need tasks to end together.
    launch->grain = MAX(1, MIN(MOST_PANELS, MIN(usual_rows / 32, panels / (6 * launch->threads))));
    for (const struct instruction *op = ops; op < end; op++) launch->tasks += groups * bands_of(launch, op);
    size_t part_bytes = launch->rows * sizeof(floats[2][STRIPS]) + WIDE_BYTES + packing_bytes;
    launch->scratch_bytes = launch->grain * ((part_bytes + 63) / 64 * 64);
    launch->run = run_multiply;
}
