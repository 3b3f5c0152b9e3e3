// OP_CONVOLVE. A task is a band of one run's columns, for all its rows, so no other touches that
// part of the state.
#pragma once

#include "rows.h"
#include "tiles.h"

// From position 1 - taps on.
static float *kept_row(const struct instruction *op, const struct run *run, int position) {
    int ring = op->taps - 1 + SPARE_ROWS;
    return run->states + op->state + (size_t)((position + ring) % ring) * op->width;
}

// Of x, or from before the run, of the state.
static float *row_at(const struct launch *launch, const struct run *run, int position) {
    const struct instruction *op = launch->stage->instructions;
    if (position >= run->start) return row_of(launch, op->x, run->first + position - run->start);
    return kept_row(op, run, position);
}

// `rows` and `weights` have one for each tap.
static void convolve_row(int taps, const float **rows, const float *weights, size_t stride, float *out, int width) {
    int whole = width / PANEL * PANEL;
    for (int i = 0; i < whole; i += PANEL) {
        floats sums[STRIPS] = {0};
        for (int tap = 0; tap < taps; tap++)
            EACH_STRIP sums[s] = multiply_add(load(rows[tap] + i + s * LANES), load(weights + tap * stride + i + s * LANES), sums[s]);
        EACH_STRIP store(out + i + s * LANES, sums[s]);
    }
    for (int i = whole; i < width; i += LANES) {
        floats sum = {0};
        for (int tap = 0; tap < taps; tap++) sum = multiply_add(AT(rows[tap]), AT(weights + tap * stride), sum);
        store_first(out + i, sum, width - i);
    }
    MAP(out, activated(SILU, AT(out)));  // apart, so that more of its long chains overlap
}

static void run_convolve(const struct launch *launch, int task, void *scratch) {
    const struct instruction *op = launch->stage->instructions;
    int bands = ceil_div(op->width, launch->grain), kept = op->taps - 1;
    const struct run *run = &launch->runs[task / bands];
    int first = task % bands * launch->grain, width = MIN(launch->grain, op->width - first);
    int stop = run->start + run->count;
    const float **rows = scratch;
    for (int i = -kept; run->start == 0 && i < 0; i++) memset(kept_row(op, run, i) + first, 0, width * sizeof(float));
    for (int position = run->start; position < stop; position++) {
        for (int tap = 0; tap <= kept; tap++) rows[tap] = row_at(launch, run, position - kept + tap) + first;
        float *out = (float *)row_of(launch, op->out, run->first + position - run->start) + first;
        // A band's rows are too far apart for the processor's own prefetcher.
        for (int i = 0; position + 1 < stop && i < width; i += 16) {
            __builtin_prefetch((uint8_t *)(rows[kept] + i) + op->x.row_bytes);
            __builtin_prefetch((uint8_t *)(out + i) + op->out.row_bytes, 1);
        }
        convolve_row(op->taps, rows, op->weight + first, op->width, out, width);
    }
    for (int position = MAX(run->start, stop - kept - SPARE_ROWS); position < stop; position++)
        memcpy(kept_row(op, run, position) + first, row_at(launch, run, position) + first, width * sizeof(float));
}

static void divide_convolve(struct launch *launch) {
    const struct instruction *op = launch->stage->instructions;
    // Whole cache lines; and few enough that a row is still in the nearest cache for its last tap.
    launch->grain = 16 * MIN(32, ceil_div(op->width, 16 * launch->threads));
    launch->tasks = launch->run_count * ceil_div(op->width, launch->grain);
    launch->scratch_bytes = op->taps * sizeof(float *);
    launch->run = run_convolve;
}
