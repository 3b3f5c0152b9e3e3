// OP_DELTA, the gated delta rule, a chunk of positions at a time. A task is one head of one run.
//
// S is kept as it was at the chunk's start. With w[j] the product of the decays after the chunk's
// token j up to token t, and g that of all of them up to t, the state at t would be
//
//   g S + the sum over j <= t of w[j] outer(k[j], u[j])
//
// so x @ state is g (x @ S) + the sum of w[j] (x . k[j]) u[j]. The chunk's keys lie beside S as more
// columns, and one product gives both terms' factors for all keys and queries. S is written only when
// a chunk is full. Chunks are aligned to positions, so no way to cut a text into steps changes a bit.
#pragma once

#include "rows.h"
#include "tiles.h"

enum { KEY_PANELS = (DELTA_CHUNK + PANEL - 1) / PANEL };

// A smaller product of decays counts as zero, and so does what falls below its square in S. Either
// would go on shrinking until it is denormal, which is slow.
#define NEGLIGIBLE 0x1p-40f

// One head's part of a sequence's states, as program.h lays it out.
struct memory {
    int width, panels;
    floats *matrix, *keys, *updates;
    float *decays;
};

// What is left by now of S, and of each token of the chunk so far: g and w above.
struct fading {
    float matrix, tokens[DELTA_CHUNK];
};

INLINE struct memory memory_of(const struct instruction *op, const struct run *run, int head) {
    size_t width = op->head_width, panels = ceil_div(width, PANEL);
    size_t head_floats = ((panels + KEY_PANELS) * width + panels * DELTA_CHUNK) * PANEL + DELTA_CHUNK;
    struct memory memory = {.width = width, .panels = panels};
    memory.matrix = (floats *)(run->states + op->state + head * head_floats);
    memory.keys = memory.matrix + panels * width * STRIPS;
    memory.updates = memory.keys + KEY_PANELS * width * STRIPS;
    memory.decays = (float *)(memory.updates + panels * DELTA_CHUNK * STRIPS);
    return memory;
}

INLINE floats zero_below(floats v, float least) {
    return choose((floats)((words)v & 0x7fffffff) < least, splat(0), v);
}

// Moves on to the chunk's token `slot`.
static void fade(struct fading *left, int slot, float decay) {
    if (slot == 0) *left = (struct fading){.matrix = 1};
    left->matrix = left->matrix * decay < NEGLIGIBLE ? 0 : left->matrix * decay;
    UNROLLED (int j = 0; j < DELTA_CHUNK; j += LANES) {
        floats faded = zero_below(load(left->tokens + j) * decay, NEGLIGIBLE);
        store(left->tokens + j, choose(lane_numbers() + j == slot, splat(1), faded));
    }
}

INLINE float decay_of(const struct instruction *op, int head, float step) {
    step += op->bias[head];
    float exponent = op->weight[head] * (step > 20 ? step : log1pf(expf(step)));
    return exponent < -60 ? 0 : expf(exponent);
}

// x scaled to this length, as a row of the F32 tile kernel's input.
static void prepare_unit(const float *x, int width, float epsilon, float length, struct records to) {
    floats squares = {0};
    for (int i = 0; i < width; i += LANES) squares = multiply_add(AT(x), AT(x), squares);
    float factor = length / sqrtf(lane_sum(squares) + epsilon);
    for (int i = 0; i < width; i += LANES) store(to.at + i / PANEL * to.stride + i % PANEL * 4, AT(x) * factor);
}

// From its prepared row to its column.
INLINE void keep_key(struct memory memory, int slot, struct records from) {
    float *key = (float *)(memory.keys + (size_t)slot / PANEL * memory.width * STRIPS) + slot % PANEL;
    for (int left = memory.width; left > 0; left -= PANEL, from.at += from.stride, key += PANEL * PANEL)
        for (int i = 0; i < MIN(left, PANEL); i++) memcpy(key + i * PANEL, from.at + 4 * i, 4);
}

// Finds the update of the chunk's token `slot`, and its result. `sums` has the products of its key
// and then of its query, with `stride` vectors from one panel's to the next.
static void recall(struct memory memory, const struct fading *left, int slot, const floats *sums,
                   size_t stride, const float *v, float strength, float *out) {
    float shares[2][DELTA_CHUNK];  // of each update, for the key and for the query
    UNROLLED (int r = 0; r < 2; r++)
        UNROLLED (int j = 0; j < DELTA_CHUNK; j += LANES) {
            floats dots = sums[(memory.panels + j / PANEL) * stride + r * STRIPS + j % PANEL / LANES];
            store(shares[r] + j, dots * load(left->tokens + j));
        }
    floats *updates = memory.updates;
    for (int first = 0, rows = 2; first < memory.width; first += PANEL, sums += stride, updates += DELTA_CHUNK * STRIPS) {
        floats total[2][STRIPS];
        EACH_SUM total[r][s] = sums[r * STRIPS + s] * left->matrix;
        for (int j = 0; j < slot; j++)
            EACH_SUM total[r][s] = multiply_add(updates[j * STRIPS + s], splat(shares[r][j]), total[r][s]);
        EACH_STRIP {
            int i = first + s * LANES, count = memory.width - i;
            floats update = count > 0 ? (load_first(v + i, count) - total[0][s]) * strength : splat(0);
            updates[slot * STRIPS + s] = update;
            if (count > 0) store_first(out + i, multiply_add(update, splat(shares[1][slot]), total[1][s]), count);
        }
    }
}

// Folds a full chunk into S.
static void settle(struct memory memory, const struct fading *left) {
    size_t width = memory.width;
    for (int panel = 0; panel < memory.panels; panel++) {
        floats *updates = memory.updates + panel * DELTA_CHUNK * STRIPS, *matrix = memory.matrix + panel * width * STRIPS;
        for (int j = 0; j < DELTA_CHUNK; j++) EACH_STRIP updates[j * STRIPS + s] *= left->tokens[j];
        for (size_t i = 0; i < width * STRIPS; i++) matrix[i] = zero_below(matrix[i], NEGLIGIBLE * NEGLIGIBLE) * left->matrix;
        for (size_t row = 0; row < width; row += FLOAT_TILE)
            for (int j = 0; j < DELTA_CHUNK; j += PANEL)
                tile_F32(MIN(FLOAT_TILE, width - row), (uint8_t *)(updates + j * STRIPS),
                         (uint8_t *)(memory.keys + (j / PANEL * width + row) * STRIPS), DELTA_CHUNK / KEY_PANELS,
                         matrix + row * STRIPS);
    }
}

// One head's columns in a row of the batch.
struct token {
    const float *q, *k, *v;
    float *out;
};

static struct token token_at(const struct launch *launch, int head, int row) {
    const struct instruction *op = launch->stage->instructions;
    int width = op->head_width, key_columns = op->kv_heads * width;
    const float *x = row_of(launch, op->x, row), *q = x + head % op->kv_heads * width;
    return (struct token){q, q + key_columns, x + 2 * key_columns + head * width,
                          (float *)row_of(launch, op->out, row) + head * width};
}

// Rows are too far apart for the processor's own prefetcher.
INLINE void fetch_token(struct token token, int width) {
    for (int i = 0; i < width; i += 16) {
        __builtin_prefetch(token.q + i, 0, 2);
        __builtin_prefetch(token.k + i, 0, 2);
        __builtin_prefetch(token.v + i, 0, 2);
        __builtin_prefetch(token.out + i, 1, 2);
    }
}

// The `count` rows of the batch from `first` on, which are the chunk's tokens from `slot` on. Their run
// ends before row `stop`.
static void take_tokens(const struct launch *launch, int head, struct memory memory, struct fading *left,
                        int first, int stop, int slot, int count, floats *scratch) {
    const struct instruction *op = launch->stage->instructions;
    int width = memory.width, rows = 2 * count;  // each token's key, and then its query
    size_t stride = rows * STRIPS, row_bytes = prepared_row_bytes(F32, width);
    uint8_t *prepared = (uint8_t *)scratch;
    floats *sums = scratch + memory.panels * stride;
    for (int t = 0; t < count; t++) {
        struct token token = token_at(launch, head, first + t);
        prepare_unit(token.k, width, op->epsilon, 1, records_of(F32, width, 2 * t, rows, prepared));
        prepare_unit(token.q, width, op->epsilon, op->factor, records_of(F32, width, 2 * t + 1, rows, prepared));
    }
    for (int panel = 0, ahead = first + count; panel < memory.panels + KEY_PANELS; panel++) {
        // Only now, when reading S has begun to fetch their lines.
        for (int t = 0; panel == memory.panels && t < count; t++)
            keep_key(memory, slot + t, records_of(F32, width, 2 * t, rows, prepared));
        const uint8_t *columns = (uint8_t *)(memory.matrix + (size_t)panel * width * STRIPS);
        clear_sums(sums + panel * stride, rows);
        for (int row = 0; row < rows; row += FLOAT_TILE) {
            if (ahead < MIN(stop, first + count + DELTA_CHUNK)) fetch_token(token_at(launch, head, ahead++), width);
            tile_F32(MIN(FLOAT_TILE, rows - row), columns, prepared + row * row_bytes, width, sums + panel * stride + row * STRIPS);
        }
    }
    for (int t = 0; t < count; t++) {
        const float *steps = row_of(launch, op->y, first + t), *strengths = row_of(launch, op->z, first + t);
        struct token token = token_at(launch, head, first + t);
        fade(left, slot + t, memory.decays[slot + t] = decay_of(op, head, steps[head]));
        float strength = strengths[head] < -40 ? 0 : 1 / (1 + expf(-strengths[head]));
        recall(memory, left, slot + t, sums + 2 * t * STRIPS, stride, token.v, strength, token.out);
    }
}

static void run_delta(const struct launch *launch, int task, void *scratch) {
    const struct instruction *op = launch->stage->instructions;
    int heads = op->width / op->head_width, head = task % heads;
    const struct run *run = &launch->runs[task / heads];
    struct memory memory = memory_of(op, run, head);
    if (run->start == 0) memset(memory.matrix, 0, (memory.keys - memory.matrix) * sizeof(floats));
    struct fading left = {0};
    for (int slot = 0; slot < run->start % DELTA_CHUNK; slot++) fade(&left, slot, memory.decays[slot]);
    for (int done = 0, count; done < run->count; done += count) {
        int slot = (run->start + done) % DELTA_CHUNK;
        count = MIN(run->count - done, DELTA_CHUNK - slot);
        take_tokens(launch, head, memory, &left, run->first + done, run->first + run->count, slot, count, scratch);
        if (slot + count == DELTA_CHUNK) settle(memory, &left);
    }
}

static void divide_delta(struct launch *launch) {
    const struct instruction *op = launch->stage->instructions;
    launch->tasks = launch->run_count * (op->width / op->head_width);
    launch->scratch_bytes = (2 * ceil_div(op->head_width, PANEL) + KEY_PANELS) * sizeof(floats[2 * DELTA_CHUNK][STRIPS]);
    launch->run = run_delta;
}
