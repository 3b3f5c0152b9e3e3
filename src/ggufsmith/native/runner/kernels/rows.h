// The instructions that work on one row at a time. A task takes a few rows through a whole chain of
// them, so that what one writes is still in the cache for the next.
#pragma once

#include <math.h>

#include "../program.h"
#include "activations.h"
#include "prepare.h"
#include "routing.h"
#include "squares.h"

INLINE void *row_of(const struct launch *launch, struct place place, int row) {
    uint8_t *buffer = launch->batch->buffers[place.buffer];
    return buffer + place.offset * launch->batch->tokens + row * place.row_bytes;
}

static const struct run *run_of(const struct launch *launch, int row) {
    int low = 0, high = launch->run_count - 1;
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (launch->runs[middle].first <= row) low = middle;
        else high = middle - 1;
    }
    return &launch->runs[low];
}

INLINE struct routes routes_of(const struct launch *launch, const struct instruction *op) {
    return routes_at(row_of(launch, op->y, 0), launch->rows * op->chosen);
}

// Both are laid out as F16 panels. A panel of keys is PANEL positions; one of values is PANEL
// columns of the head, at every position.
INLINE uint16_t *keys_of(const struct instruction *op, struct cache cache, int head) {
    return (uint16_t *)cache.data + head * cache.capacity * op->head_width;
}

INLINE uint16_t *values_of(const struct instruction *op, struct cache cache, int head, int panel) {
    size_t index = head * ceil_div(op->head_width, PANEL) + panel;
    return keys_of(op, cache, op->kv_heads) + index * cache.capacity * PANEL;
}

// out[i] = expression for each i below `width`, where AT(row) stands for row[i].
#define AT(row) load_first((row) + i, width - i)
#define MAP(out, expression) \
    for (int i = 0; i < width; i += LANES) store_first((out) + i, expression, width - i)

static void normalize(const struct instruction *op, const float *x, float *out) {
    int width = op->group;
    floats sums = {0}, squares = {0};
    if (op->centered) {
        for (int i = 0; i < width; i += LANES) sums += AT(x);
        float mean = lane_sum(sums) / width;
        MAP(out, AT(x) - mean);
        x = out;
    }
    for (int i = 0; i < width; i += LANES) squares = multiply_add(AT(x), AT(x), squares);
    float scale = 1 / sqrtf(lane_sum(squares) / width + op->epsilon);
    MAP(out, op->weight ? AT(x) * scale * AT(op->weight) : AT(x) * scale);
    if (op->bias) MAP(out, AT(out) + AT(op->bias));
}

// For each rotated column of a head, what it and its partner are multiplied by.
static void find_angles(const struct instruction *op, int position, float *out) {
    float *cosines = out, *sines = out + 2 * op->pairs;
    for (int i = 0; i < op->pairs; i++) {
        int first = op->interleaved ? 2 * i : i, second = first + (op->interleaved ? 1 : op->pairs);
        float angle = position * op->weight[i];
        cosines[first] = cosines[second] = op->factor * cosf(angle);
        sines[second] = op->factor * sinf(angle);
        sines[first] = -sines[second];
    }
}

INLINE floats neighbours_swapped(floats v) {
    typedef uint64_t pairs __attribute__((vector_size(sizeof v)));
    return (floats)((pairs)v << 32 | (pairs)v >> 32);
}

static void rotate(const struct instruction *op, const float *x, const float *angles, float *out) {
    int rotated = 2 * op->pairs, width = op->interleaved ? rotated : op->pairs;
    const float *cosines = angles, *sines = angles + rotated;
    if (op->interleaved) {
        MAP(out, AT(x) * AT(cosines) + neighbours_swapped(AT(x)) * AT(sines));
    } else {
        MAP(out, AT(x) * AT(cosines) + AT(x + width) * AT(sines));
        MAP(out + width, AT(x + width) * AT(cosines) - AT(x) * AT(sines));
    }
    width = op->head_width - rotated;
    MAP(out + rotated, AT(x + rotated));
}

static void store_position(const struct instruction *op, const struct run *run, int position,
                           const float *k, const float *v) {
    struct cache cache = run->caches[op->cache];
    int width = op->head_width;
    position %= cache.capacity;
    if (op->type == Q8_0) {
        store_in_squares(op, cache, false, position, k);
        store_in_squares(op, cache, true, position, v);
        return;
    }
    for (int head = 0; head < op->kv_heads; head++, k += width, v += width) {
        uint16_t *keys = keys_of(op, cache, head) + (size_t)(position / PANEL) * PANEL * width;
        for (int i = 0; i < width; i += LANES) {
            halves key = to_f16(within_f16(AT(k))), value = to_f16(within_f16(AT(v)));
            for (int lane = 0; lane < MIN(LANES, width - i); lane++)
                keys[(i + lane) * PANEL + position % PANEL] = key[lane];
            uint16_t *values = values_of(op, cache, head, i / PANEL) + (size_t)position * PANEL;
            memcpy(values + i % PANEL, &value, sizeof value);
        }
    }
}

static void execute_row(const struct launch *launch, const struct instruction *op, int row) {
    const struct batch *batch = launch->batch;
    const float *x = row_of(launch, op->x, op->opcode == OP_SELECT ? batch->outputs[row] : row);
    const float *y = row_of(launch, op->y, row);
    float *out = row_of(launch, op->out, row);
    int width = op->width;
    switch (op->opcode) {
    case OP_COPY:
        for (int i = 0; i < width; i += op->group, x += op->head_width)
            memcpy(out + i, x + op->first, op->group * sizeof(float));
        break;
    case OP_SELECT:
        memcpy(out, x, width * sizeof(float));
        break;
    case OP_NORM:
        for (int i = 0; i < width; i += op->group) normalize(op, x + i, out + i);
        break;
    case OP_ROPE:
        for (int i = 0; i < width; i += op->head_width) rotate(op, x + i, y, out + i);
        break;
    case OP_ACTIVATE:
        MAP(out, activated(op->function, AT(x)) * (op->gated ? factor_of(op->function, AT(y)) : splat(1)));
        break;
    case OP_ADD:
        MAP(out, AT(x) + AT(y));
        break;
    case OP_SCALE:
        MAP(out, AT(x) * op->factor);
        break;
    case OP_SCALE_BY:
        MAP(out, AT(x) * *y);
        break;
    case OP_MIX: {
        const struct choice *choices = routes_of(launch, op).choices + row * op->chosen;
        for (int k = 0; k < op->chosen; k++) {
            x = row_of(launch, op->x, choices[k].visit);
            MAP(out, multiply_add(AT(x), splat(choices[k].share), k ? AT(out) : splat(0)));
        }
        break;
    }
    case OP_SOFTCAP:
        MAP(out, capped(AT(x), op->cap));
        break;
    case OP_PREPARE:
        prepare(op->type, x, width, records_of(op->type, width, row, launch->rows, row_of(launch, op->out, 0)));
        break;
    case OP_ANGLES:
    case OP_STORE: {
        const struct run *run = run_of(launch, row);
        int position = run->start + row - run->first;
        if (op->opcode == OP_ANGLES) find_angles(op, position, out);
        else store_position(op, run, position, x, y);
        break;
    }
    case OP_ROUTE:
    case OP_GATHER:
    case OP_REGROUP:
    case OP_MULTIPLY:
    case OP_CONVOLVE:
    case OP_DELTA:
    case OP_ATTEND:  // stages of their own; with no default, the compiler names a missing case
        break;
    }
}

static void run_rows(const struct launch *launch, int task, void *scratch) {
    for (int row = task * launch->grain; row < MIN(launch->rows, (task + 1) * launch->grain); row++)
        for (int i = 0; i < launch->stage->count; i++) execute_row(launch, &launch->stage->instructions[i], row);
}

static void divide_rows(struct launch *launch) {
    // Whole tiles where there are enough, so that two threads do not write to the same lines.
    launch->grain = launch->rows >= 2 * FLOAT_TILE * launch->threads ? FLOAT_TILE : CODE_TILE;
    launch->tasks = ceil_div(launch->rows, launch->grain);
    launch->run = run_rows;
}
