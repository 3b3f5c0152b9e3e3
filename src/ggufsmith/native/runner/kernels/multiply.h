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

// One panel's part of an instruction.
struct task {
    const struct job *job;
    const struct instruction *op;
    int first, count;  // rows of the matrices, which are columns of the result
    floats *sums[2];   // for each matrix, [row][strip]
    uint8_t *wide, *packed;
};

INLINE floats biased_sum(const struct task *task, int which, int row, int i) {
    const float *bias = task->op->matrices[which].bias;
    floats sum = task->sums[which][row * STRIPS + i / LANES];
    return bias ? sum + load_first(bias + task->first + i, task->count - i) : sum;
}

INLINE float *result_of(const struct task *task, int row) {
    return (float *)row_of(task->job, task->op->out, row) + task->first;
}

static void finish_rows(const struct task *task, int from, int to) {
    for (int row = from; row < to; row++) {
        float *out = result_of(task, row);
        for (int i = 0; i < task->count; i += LANES) {
            floats v = activated(task->op->function, biased_sum(task, 0, row, i));
            if (task->op->gated) v *= biased_sum(task, 1, row, i);
            store_first(out + i, v, task->count - i);
        }
    }
}

static void multiply_panel(const struct task *task, int which) {
    const struct matrix *matrix = &task->op->matrices[which];
    int type = matrix->type, tile = tile_rows(type), all_rows = task->job->rows;
    const struct tile_kernels *kernels = &TILES[type];
    const uint8_t *panel = matrix->data + task->first * stored_bytes(type, matrix->width);
    if (!matrix->packed) {
        pack(type, matrix->width, task->count, panel, task->packed);
        panel = task->packed;
    }
    bool wide = kernels->widen && all_rows >= WIDEN_FROM_TILES * tile;
    const uint8_t *prepared = row_of(task->job, matrix->x, 0);
    size_t row_bytes = prepared_row_bytes(type, matrix->width);
    for (int column = 0; column < matrix->width; column += CHUNK) {
        int width = MIN(CHUNK, matrix->width - column);
        bool last = which == task->op->gated && column + width == matrix->width;
        const uint8_t *weights = panel + stored_bytes(type, column) * PANEL;
        size_t skipped = prepared_row_bytes(type, column);
        if (wide) kernels->widen(weights, width, (floats *)task->wide);
        for (int row = 0; row < all_rows; row += tile) {
            int rows = MIN(tile, all_rows - row);
            floats *sums = task->sums[which] + row * STRIPS;
            if (column == 0) clear_sums(sums, rows);
            // The result's lines are far apart, so only software can fetch them in time.
            for (int r = 0; last && r < rows; r++)
                for (int i = 0; i < PANEL; i += 16) __builtin_prefetch(result_of(task, row + r) + i, 1);
            const uint8_t *x = prepared + row * row_bytes + rows * skipped;
            if (wide && rows == tile) kernels->wide_tile(task->wide, x, width, sums);
            else kernels->tile(rows, weights, x, width, sums);
            if (last) finish_rows(task, row, row + rows);
        }
    }
}

static void run_multiply(const struct job *job, int index, void *scratch) {
    const struct instruction *op = job->stage->instructions;
    for (; index >= ceil_div(op->width, PANEL); op++) index -= ceil_div(op->width, PANEL);
    struct task task = {.job = job, .op = op, .first = index * PANEL};
    task.count = MIN(PANEL, op->width - task.first);
    task.sums[0] = scratch;
    task.sums[1] = task.sums[0] + job->rows * STRIPS;
    task.wide = (uint8_t *)(task.sums[1] + job->rows * STRIPS);
    task.packed = task.wide + WIDE_BYTES;
    for (int which = 0; which <= op->gated; which++) multiply_panel(&task, which);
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
