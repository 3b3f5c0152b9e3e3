// OP_ATTEND. The cache is laid out as F16 panels, so both products are the F16 tile kernel's.
//
// A run's queries of one KV head are numbered token by token, and a task is one tile of them: the
// heads of a group share each key and value that is read, even when there is only one token.
#pragma once

#include "rows.h"
#include "tiles.h"

INLINE int group_size(const struct instruction *op) {
    return op->width / op->head_width / op->kv_heads;
}

// The first position that a query sees.
INLINE int window_start(const struct instruction *op, int position) {
    return op->window ? MAX(0, position - op->window + 1) : 0;
}

// One past the last.
INLINE int sight_end(const struct instruction *op, const struct run *run, int position) {
    return op->bidirectional ? run->start + run->count : position + 1;
}

// Turns one query's scores into unnormalised shares, and returns their sum with the sink's.
// `scores` has a record every `stride` vectors, and only [from, to) of its positions are visible. A
// position always falls in the same lane and the others add exactly zero, so the tile's extent
// changes nothing.
static float softmax_numerators(floats *scores, int stride, int records, int from, int to, float cap,
                                float sink) {
    floats largest = splat(sink), sum = {0};
    for (int record = 0; record < records; record++) {
        bool edge = record * PANEL < from || (record + 1) * PANEL > to;
        EACH_STRIP {
            floats *score = &scores[record * stride + s];
            ints positions = lane_numbers() + (record * PANEL + s * LANES);
            if (cap) *score = capped(*score, cap);
            if (edge) *score = choose((positions >= from) & (positions < to), *score, splat(-INFINITY));
            largest = larger(*score, largest);
        }
    }
    float most = lane_max(largest);
    for (int record = 0; record < records; record++) {
        EACH_STRIP {
            floats *score = &scores[record * stride + s], lower = *score - most;
            // Shares below e^-60 are dropped: their products could be denormal, which is slow.
            *score = choose(lower < -60, splat(0), exponential(lower));
            sum += *score;
        }
    }
    return lane_sum(sum) + (sink > -INFINITY ? expf(sink - most) : 0);
}

static void attend(const struct launch *launch, const struct run *run, int head, int first, int rows,
                   floats *scratch) {
    const struct instruction *op = launch->stage->instructions;
    int group = group_size(op), width = op->head_width, panels = ceil_div(width, PANEL);
    int stride = rows * STRIPS;  // vectors from one record of a row to its next
    floats *queries = scratch, *scores = queries + panels * stride;
    int positions[FLOAT_TILE];
    float *outs[FLOAT_TILE], sums[FLOAT_TILE];
    for (int r = 0; r < rows; r++) {
        int token = (first + r) / group, column = (head * group + (first + r) % group) * width;
        const float *q = (float *)row_of(launch, op->x, run->first + token) + column;
        for (int i = 0; i < width; i += LANES)
            queries[i / PANEL * stride + r * STRIPS + i % PANEL / LANES] = AT(q) * op->factor;
        outs[r] = (float *)row_of(launch, op->out, run->first + token) + column;
        positions[r] = run->start + token;
    }

    int start = window_start(op, run->start + first / group) / PANEL * PANEL;
    int length = sight_end(op, run, run->start + (first + rows - 1) / group) - start;
    int records = ceil_div(length, PANEL);
    struct cache cache = run->caches[op->cache];
    size_t first_slot = start % cache.capacity;
    for (size_t record = 0, slot = first_slot; record < (size_t)records; record++, slot += PANEL) {
        if (slot == cache.capacity) slot = 0;
        floats *out = scores + record * stride;
        clear_sums(out, rows);
        tile_F16(rows, (const uint8_t *)(keys_of(op, cache, head) + slot * width), (uint8_t *)queries, width, out);
    }
    for (int r = 0; r < rows; r++) {
        int from = window_start(op, positions[r]) - start, to = sight_end(op, run, positions[r]) - start;
        float sink = op->bias ? op->bias[head * group + (first + r) % group] : -INFINITY;
        sums[r] = softmax_numerators(scores + r * STRIPS, stride, records, from, to, op->cap, sink);
    }
    for (int panel = 0; panel < panels; panel++) {
        floats mixed[FLOAT_TILE * STRIPS];
        clear_sums(mixed, rows);
        // Up to the ring's end, and on from its start.
        for (int done = 0, slot = first_slot; done < length; done += cache.capacity - slot, slot = 0) {
            const uint16_t *values = values_of(op, cache, head, panel) + (size_t)slot * PANEL;
            int count = MIN(length - done, (int)cache.capacity - slot);
            tile_F16(rows, (const uint8_t *)values, (uint8_t *)(scores + done / PANEL * stride), count, mixed);
        }
        for (int r = 0; r < rows; r++)
            for (int s = 0, i = panel * PANEL; s < STRIPS && i < width; s++, i += LANES)
                store_first(outs[r] + i, mixed[r * STRIPS + s] / sums[r], width - i);
    }
}

INLINE int tiles_of(const struct launch *launch, const struct run *run) {
    return ceil_div(run->count * group_size(launch->stage->instructions), launch->grain);
}

static void run_attend(const struct launch *launch, int task, void *scratch) {
    const struct instruction *op = launch->stage->instructions;
    const struct run *run = launch->runs;
    for (; task >= op->kv_heads * tiles_of(launch, run); run++) task -= op->kv_heads * tiles_of(launch, run);
    // Tiles of even sizes, since one of very few rows waits for its own sums.
    int64_t tiles = tiles_of(launch, run), tile = task % tiles, queries = run->count * group_size(op);
    int first = tile * queries / tiles;
    attend(launch, run, task / tiles, first, (tile + 1) * queries / tiles - first, scratch);
}

static void divide_attend(struct launch *launch) {
    const struct instruction *op = launch->stage->instructions;
    const struct run *runs = launch->runs, *end = runs + launch->run_count;
    // Smaller tiles read the cache more often, which is still better than idle threads.
    int queries = launch->rows * op->kv_heads * group_size(op), longest = 0;
    launch->grain = MAX(1, MIN(FLOAT_TILE, queries / launch->threads));
    for (const struct run *run = runs; run < end; run++) {
        launch->tasks += op->kv_heads * tiles_of(launch, run);
        longest = MAX(longest, run->start + run->count);
    }
    size_t records = ceil_div(op->head_width, PANEL) + ceil_div(longest, PANEL);
    launch->scratch_bytes = records * sizeof(floats[FLOAT_TILE][STRIPS]);
    launch->run = run_attend;
}
