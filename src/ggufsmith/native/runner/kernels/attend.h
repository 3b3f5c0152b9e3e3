// OP_ATTEND. An F16 cache is laid out as panels, so both products are the F16 tile kernel's. A Q8_0
// cache has the kernels of squares.h.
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
// `scores` has a record of `span` positions every `stride` vectors, and only [from, to) of them are
// visible. A position always falls in the same lane and the others add exactly zero, so the tile's
// extent changes nothing.
INLINE float softmax_numerators(floats *scores, int span, int stride, int records, int from, int to, float cap,
                                float sink) {
    floats largest = splat(sink), sum = {0};
    for (int record = 0; record < records; record++) {
        bool edge = record * span < from || (record + 1) * span > to;
        UNROLLED (int s = 0; s < span / LANES; s++) {
            floats *score = &scores[record * stride + s];
            ints positions = lane_numbers() + (record * span + s * LANES);
            if (cap) *score = capped(*score, cap);
            if (edge) *score = choose((positions >= from) & (positions < to), *score, splat(-INFINITY));
            largest = larger(*score, largest);
        }
    }
    float most = lane_max(largest);
    for (int record = 0; record < records; record++) {
        UNROLLED (int s = 0; s < span / LANES; s++) {
            floats *score = &scores[record * stride + s], lower = *score - most;
            // Shares below e^-60 are dropped: their products could be denormal, which is slow.
            *score = choose(lower < -60, splat(0), exponential(lower));
            sum += *score;
        }
    }
    return lane_sum(sum) + (sink > -INFINITY ? expf(sink - most) : 0);
}

// The queries of one task.
struct queries {
    const struct instruction *op;
    const struct run *run;
    int head, rows;  // the KV head
    const float *x[FLOAT_TILE];
    float *outs[FLOAT_TILE], sinks[FLOAT_TILE];
    int positions[FLOAT_TILE];
};

// What they see together, in records of `span` positions.
struct sight {
    int span, start, length, records;
};

INLINE struct sight sight_of(const struct queries *q, int span) {
    int start = window_start(q->op, q->positions[0]) / span * span;
    int length = sight_end(q->op, q->run, q->positions[q->rows - 1]) - start;
    return (struct sight){span, start, length, ceil_div(length, span)};
}

// `scores` is [records][rows][span].
INLINE void find_shares(const struct queries *q, struct sight sight, floats *scores, float *sums) {
    for (int r = 0, strips = sight.span / LANES; r < q->rows; r++) {
        int from = window_start(q->op, q->positions[r]) - sight.start;
        int to = sight_end(q->op, q->run, q->positions[r]) - sight.start;
        sums[r] = softmax_numerators(scores + r * strips, sight.span, q->rows * strips, sight.records, from, to,
                                     q->op->cap, q->sinks[r]);
    }
}

static void attend_to_panels(const struct queries *q, floats *scratch) {
    const struct instruction *op = q->op;
    int rows = q->rows, width = op->head_width, panels = ceil_div(width, PANEL);
    int stride = rows * STRIPS;  // vectors from one record of a row to its next
    floats *queries = scratch, *scores = queries + panels * stride;
    for (int r = 0; r < rows; r++)
        for (int i = 0; i < width; i += LANES)
            queries[i / PANEL * stride + r * STRIPS + i % PANEL / LANES] = AT(q->x[r]) * op->factor;

    struct sight sight = sight_of(q, PANEL);
    struct cache cache = q->run->caches[op->cache];
    size_t first_slot = sight.start % cache.capacity;
    for (size_t record = 0, slot = first_slot; record < (size_t)sight.records; record++, slot += PANEL) {
        if (slot == cache.capacity) slot = 0;
        floats *out = scores + record * stride;
        clear_sums(out, rows);
        tile_F16(rows, (const uint8_t *)(keys_of(op, cache, q->head) + slot * width), (uint8_t *)queries, width, out);
    }
    float sums[FLOAT_TILE];
    find_shares(q, sight, scores, sums);
    for (int panel = 0; panel < panels; panel++) {
        floats mixed[FLOAT_TILE * STRIPS];
        clear_sums(mixed, rows);
        // Up to the ring's end, and on from its start.
        for (int done = 0, slot = first_slot; done < sight.length; done += cache.capacity - slot, slot = 0) {
            const uint16_t *values = values_of(op, cache, q->head, panel) + (size_t)slot * PANEL;
            int count = MIN(sight.length - done, (int)cache.capacity - slot);
            tile_F16(rows, (const uint8_t *)values, (uint8_t *)(scores + done / PANEL * stride), count, mixed);
        }
        for (int r = 0; r < rows; r++)
            for (int s = 0, i = panel * PANEL; s < STRIPS && i < width; s++, i += LANES)
                store_first(q->outs[r] + i, mixed[r * STRIPS + s] / sums[r], width - i);
    }
}

static void attend_to_squares(const struct queries *q, floats *scratch) {
    const struct instruction *op = q->op;
    int rows = q->rows, width = op->head_width, blocks = ceil_div(width, SIDE);
    int stride = rows * SIDE_STRIPS;  // vectors from one block or record of a row to its next
    // [blocks][rows], of the queries and then of each record's shares. None is larger than SIDE floats.
    struct multiplier *multipliers = (struct multiplier *)scratch;
    floats *mixed = scratch + blocks * stride, *scores = mixed + blocks * stride, rotated[SIDE_STRIPS];
    for (int r = 0; r < rows; r++) {
        for (int i = 0; i < width; i += SIDE) {
            rotate_block(q->x[r] + i, width - i, op->factor, rotated);
            round_multiplier(rotated, true, &multipliers[i / SIDE * rows + r]);
        }
    }

    struct sight sight = sight_of(q, SIDE);
    struct cache cache = q->run->caches[op->cache];
    size_t ring = cache.capacity / SIDE * blocks, first_square = sight.start % cache.capacity / SIDE * blocks;
    const struct square *keys = squares_of(op, cache, false, q->head), *values = squares_of(op, cache, true, q->head);
    for (size_t record = 0, at = first_square; record < (size_t)sight.records; record++) {
        if (at == ring) at = 0;
        clear_sums(scores + record * stride, stride / STRIPS);
        for (int block = 0; block < blocks; block++)
            score_square(rows, &keys[at++], multipliers + block * rows, scores + record * stride);
    }
    float sums[FLOAT_TILE];
    find_shares(q, sight, scores, sums);
    clear_sums(mixed, blocks * stride / STRIPS);
    for (size_t record = 0, at = first_square; record < (size_t)sight.records; record++) {
        if (at == ring) at = 0;
        int count = MIN(SIDE, sight.length - (int)record * SIDE);
        for (int block = 0; block < blocks; block++)  // all first, so that their latencies overlap
            scale_shares(rows, &values[at + block], scores + record * stride, count, multipliers + block * rows);
        for (int block = 0; block < blocks; block++)
            mix_square(rows, &values[at++], multipliers + block * rows, mixed + block * stride);
    }

    for (int r = 0; r < rows; r++) {
        for (int i = 0; i < width; i += SIDE) {
            rotate_block((float *)(mixed + i / SIDE * stride + r * SIDE_STRIPS), SIDE, 1 / sums[r], rotated);
            memcpy(q->outs[r] + i, rotated, MIN(SIDE, width - i) * sizeof(float));
        }
    }
}

static void attend(const struct launch *launch, const struct run *run, int head, int first, int rows,
                   floats *scratch) {
    const struct instruction *op = launch->stage->instructions;
    struct queries q = {.op = op, .run = run, .head = head, .rows = rows};
    for (int r = 0, group = group_size(op); r < rows; r++) {
        int token = (first + r) / group, own_head = head * group + (first + r) % group;
        q.x[r] = (float *)row_of(launch, op->x, run->first + token) + own_head * op->head_width;
        q.outs[r] = (float *)row_of(launch, op->out, run->first + token) + own_head * op->head_width;
        q.sinks[r] = op->bias ? op->bias[own_head] : -INFINITY;
        q.positions[r] = run->start + token;
    }
    (op->type == Q8_0 ? attend_to_squares : attend_to_panels)(&q, scratch);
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
    size_t records = 2 * ceil_div(op->head_width, SIDE) + ceil_div(longest, SIDE);  // a panel divides SIDE
    launch->scratch_bytes = records * sizeof(float[FLOAT_TILE][SIDE]);
    launch->run = run_attend;
}
