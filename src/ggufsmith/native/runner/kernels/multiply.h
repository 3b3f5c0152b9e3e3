// OP_MULTIPLY. A task is one panel of one instruction, for all rows.
#pragma once

#include "pack.h"
#include "rows.h"
#include "tiles.h"

enum {
    // Columns of a panel that all tiles meet before the next ones, so that they stay in the cache.
    CHUNK = 2048,
    WIDE_BYTES = CHUNK * PANEL * 3 / 2,  // Q2_K's is the largest
    WIDEN_FROM_TILES = 4,
};

// sums[row][strip] = the panel that starts at the matrix's row `first`, times every row of x.
static void multiply_panel(const struct job *job, const struct matrix *matrix, int first, int count,
                           floats *sums, uint8_t *scratch) {
    int type = matrix->type, tile = tile_rows(type);
    const struct tile_kernels *kernels = &TILES[type];
    const uint8_t *panel = matrix->data + first * stored_bytes(type, matrix->width);
    if (!matrix->packed) {
        pack(type, matrix->width, count, panel, scratch + WIDE_BYTES);
        panel = scratch + WIDE_BYTES;
    }
    bool wide = kernels->widen && job->rows >= WIDEN_FROM_TILES * tile;
    const uint8_t *prepared = row_of(job, matrix->x, 0);
    size_t row_bytes = prepared_row_bytes(type, matrix->width);
    memset(sums, 0, job->rows * sizeof(floats[STRIPS]));
    for (int column = 0; column < matrix->width; column += CHUNK) {
        int width = MIN(CHUNK, matrix->width - column);
        const uint8_t *weights = panel + stored_bytes(type, column) * PANEL;
        size_t skipped = prepared_row_bytes(type, column);
        if (wide) kernels->widen(weights, width, (floats *)scratch);
        for (int row = 0; row < job->rows; row += tile) {
            int rows = MIN(tile, job->rows - row);
            const uint8_t *x = prepared + row * row_bytes + rows * skipped;
            if (wide && rows == tile) kernels->wide_tile(scratch, x, width, sums + row * STRIPS);
            else kernels->tile(rows, weights, x, width, sums + row * STRIPS);
        }
    }
}

INLINE floats biased(const struct matrix *matrix, floats sum, int column, int count) {
    return matrix->bias ? sum + load_first(matrix->bias + column, count) : sum;
}

static void run_multiply(const struct job *job, int task, void *scratch) {
    const struct instruction *op = job->stage->instructions;
    for (; task >= ceil_div(op->width, PANEL); op++) task -= ceil_div(op->width, PANEL);
    int first = task * PANEL, count = MIN(PANEL, op->width - first);
    floats *sums = scratch, *times = sums + job->rows * STRIPS;
    uint8_t *rest = (uint8_t *)(times + job->rows * STRIPS);
    multiply_panel(job, &op->matrices[0], first, count, sums, rest);
    if (op->gated) multiply_panel(job, &op->matrices[1], first, count, times, rest);
    for (int row = 0; row < job->rows; row++) {
        float *out = row_of(job, op->out, row);
        for (int i = 0; i < count; i += LANES) {
            int at = row * STRIPS + i / LANES, column = first + i;
            floats v = activated(op->function, biased(&op->matrices[0], sums[at], column, count - i));
            if (op->gated) v *= biased(&op->matrices[1], times[at], column, count - i);
            store_first(out + column, v, count - i);
        }
    }
}

static void divide_multiply(struct job *job) {
    size_t packing_bytes = 0;
    for (int i = 0; i < job->stage->count; i++) {
        const struct instruction *op = &job->stage->instructions[i];
        job->tasks += ceil_div(op->width, PANEL);
        for (const struct matrix *matrix = op->matrices; matrix <= op->matrices + op->gated; matrix++)
            if (!matrix->packed)
                packing_bytes = MAX(packing_bytes, PANEL * stored_bytes(matrix->type, matrix->width));
    }
    job->scratch_bytes = job->rows * sizeof(floats[2][STRIPS]) + WIDE_BYTES + packing_bytes;
    job->run = run_multiply;
}
