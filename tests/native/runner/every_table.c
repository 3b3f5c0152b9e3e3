// Runs one small program through each table of this processor, with three threads and for every
// type, and prints how far its result is from the scalar table's. Unlike the Python tests, this
// runs under an emulator. Every buffer has its exact size, for the sake of the sanitizers.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "pool.h"
#include "program.h"

enum { WIDTH = 2304, HEAD = 20, HEADS = 5, OUT = HEAD * HEADS, TOKENS = 35, CAPACITY = 64, CHOSEN = 2 };
enum { TAPS = 4, DELTA_HEADS = 3 };  // with one key head, so that q, k and v are OUT wide
enum { Q8_0 = 8, WIDE_HEAD = 50, BLOCKS = 2 };  // of the second cache
enum { X = 1, PREPARED, Q, NORMED, ANGLES, ROTATED, ATTENDED, CAPPED, ROUTING, MIXED, SCALED, SUM, MIXTURE,
       CONVOLVED, RECALLED, GATED, COLUMNS, RESULT, SELECTED, OWN_ANGLES, QUERIES, SHARED, FROM_BLOCKS,
       GATHERED, REGROUPED, VISITED, BUFFERS };  // the last three have a row for each visit

static void *owned[48];
static int owned_count;

static void *allocate(size_t bytes) {
    if (posix_memalign(&owned[owned_count], 64, bytes)) abort();
    return memset(owned[owned_count++], 0, bytes);
}

static float *run(const struct kernels *kernels, struct pool *pool, int type, size_t row_bytes,
                  const uint8_t *stored, const float *x, int tokens) {
    uint8_t *buffers[BUFFERS] = {allocate(1)};
    struct place at[BUFFERS];
    for (int i = X; i < BUFFERS; i++) {
        bool prepared = i == PREPARED || i == GATHERED || i == REGROUPED;
        size_t bytes = prepared ? kernels->prepared_row_bytes(type, WIDTH)
                       : i == ROUTING ? CHOSEN * VISIT_BYTES
                                      : 4 * (i == X ? WIDTH : i == VISITED ? HEAD : OUT);
        at[i] = (struct place){i, 0, bytes};
        buffers[i] = i == X ? (uint8_t *)x : allocate((i < GATHERED ? 1 : CHOSEN) * tokens * bytes);
    }
    int panel = kernels->panel, padded_head = (HEAD + panel - 1) / panel * panel;
    uint8_t *packed = allocate((OUT + panel - 1) / panel * panel * kernels->packed_row_bytes(type, WIDTH));
    kernels->pack(type, WIDTH, OUT, stored, packed);
    struct cache caches[] = {{allocate(2 * CAPACITY * (HEAD + padded_head)), CAPACITY},
                             {allocate(2 * CAPACITY / SIDE * BLOCKS * sizeof(struct square)), CAPACITY}};
    size_t ring = ((TAPS - 1 + SPARE_ROWS) * OUT + 15) / 16 * 16, padded_chunk = (DELTA_CHUNK + panel - 1) / panel * panel;
    size_t memory = (padded_head + padded_chunk) * HEAD + (padded_head + 1) * DELTA_CHUNK;
    float *states = allocate(4 * (ring + DELTA_HEADS * memory));
    static const float rates[DELTA_HEADS] = {-0.01, -1, -100};

    struct matrix gate = {packed, type, WIDTH, true, x, at[PREPARED]};
    struct matrix up = {stored, type, WIDTH, false, NULL, at[PREPARED]};
    // The same rows, as a stack with an expert for each head.
    struct matrix gates = {stored, type, WIDTH, false, x, at[GATHERED], HEAD * row_bytes};
    struct matrix ups = {stored, type, WIDTH, false, NULL, at[REGROUPED], HEAD * row_bytes};
    const struct instruction ops[] = {
        {OP_PREPARE, WIDTH, at[PREPARED], at[X], .type = type},
        {OP_MULTIPLY, OUT, at[Q], .matrices = {gate, up}, .function = GELU, .gated = true},
        {OP_NORM, OUT, at[NORMED], at[Q], .group = HEAD, .centered = true, .weight = x, .bias = x},
        {OP_ANGLES, 4 * 7, at[ANGLES], .weight = x, .factor = 1.1, .pairs = 7, .interleaved = type & 1},
        {OP_ROPE, OUT, at[ROTATED], at[NORMED], at[ANGLES], .head_width = HEAD, .pairs = 7, .interleaved = type & 1},
        {OP_STORE, HEAD, .x = at[ROTATED], .y = at[NORMED], .kv_heads = 1, .head_width = HEAD},
        {OP_ATTEND, OUT, at[ATTENDED], at[ROTATED], .kv_heads = 1, .head_width = HEAD, .factor = 1, .cap = 3, .window = 9, .bias = x},
        {OP_SOFTCAP, OUT, at[CAPPED], at[ATTENDED], .cap = 2},
        {OP_ROUTE, HEADS, at[ROUTING], at[X], .chosen = CHOSEN, .normalized = type & 1},
        {OP_GATHER, WIDTH, at[GATHERED], at[PREPARED], at[ROUTING], .type = type, .chosen = CHOSEN},
        {OP_REGROUP, WIDTH, at[REGROUPED], at[X], at[ROUTING], .type = type, .chosen = CHOSEN},
        {OP_MULTIPLY, HEAD, at[VISITED], .y = at[ROUTING], .matrices = {gates, ups}, .chosen = CHOSEN,
         .function = type & 1 ? GELU_ERF : CLAMPED_SILU, .gated = true},
        {OP_MIX, HEAD, at[MIXED], at[VISITED], at[ROUTING], .chosen = CHOSEN},
        {OP_SCALE_BY, OUT, at[SCALED], at[MIXED], at[X]},
        {OP_ADD, OUT, at[SUM], at[CAPPED], at[ROTATED]},
        {OP_ADD, OUT, at[MIXTURE], at[SUM], at[SCALED]},
        {OP_CONVOLVE, OUT, at[CONVOLVED], at[NORMED], .weight = x, .taps = TAPS},
        {OP_DELTA, DELTA_HEADS * HEAD, at[RECALLED], at[CONVOLVED], at[X], at[NORMED], .weight = rates, .bias = x,
         .state = ring, .kv_heads = 1, .head_width = HEAD, .epsilon = 1e-6, .factor = 4},
        {OP_COPY, OUT / 2, at[COLUMNS], at[CONVOLVED], .first = 7, .group = HEAD / 2, .head_width = HEAD},
        {OP_ACTIVATE, OUT, at[GATED], at[COLUMNS], at[RECALLED], .function = SIGMOID, .gated = true},
        {OP_ADD, OUT, at[RESULT], at[MIXTURE], at[GATED]},
        {OP_SELECT, OUT, at[SELECTED], at[NORMED]},
        {OP_ANGLES, 4 * 7, at[OWN_ANGLES], .weight = x, .factor = 1, .pairs = 7},
        {OP_ROPE, OUT, at[QUERIES], at[SELECTED], at[OWN_ANGLES], .head_width = HEAD, .pairs = 7},
        {OP_ATTEND, OUT, at[SHARED], at[QUERIES], .kv_heads = 1, .head_width = HEAD, .factor = 0.2, .window = 9},
        // Sums of X are exact, so every table stores the same codes.
        {OP_STORE, WIDE_HEAD, .x = at[X], .y = {X, 4, 4 * WIDTH}, .cache = 1, .type = Q8_0, .kv_heads = 1, .head_width = WIDE_HEAD},
        {OP_ATTEND, OUT, at[FROM_BLOCKS], at[X], .cache = 1, .type = Q8_0, .kv_heads = 1, .head_width = WIDE_HEAD,
         .factor = 0.1, .window = 21, .bias = x},
    };
    const struct stage stages[] = {{ops, 1}, {ops + 1, 1}, {ops + 2, 4}, {ops + 6, 1}, {ops + 7, 1},
                                   {ops + 8, 1}, {ops + 9, 1}, {ops + 10, 1}, {ops + 11, 1}, {ops + 12, 4},
                                   {ops + 16, 1}, {ops + 17, 1}, {ops + 18, 3}, {ops + 21, 3, true}, {ops + 24, 1, true},
                                   {ops + 25, 1}, {ops + 26, 1}};
    struct run sequence = {0, CAPACITY - 2, tokens, caches, states}, room[3];  // the ring wraps, and a chunk fills
    const int32_t outputs[] = {0, tokens - 2, tokens - 1};
    struct batch batch = {tokens, 1, tokens < 3 ? 1 : 3, &sequence, outputs, buffers};
    find_output_runs(&batch, room);
    for (int done = 0, count = sizeof stages / sizeof *stages; done < count;)
        done += run_stages(kernels, pool, stages + done, count - done, &batch);

    float *result = memcpy(calloc(TOKENS * OUT, 4), buffers[RESULT], tokens * OUT * 4);
    for (int i = 0; i < batch.output_count * OUT; i++) result[i] += ((float *)buffers[SHARED])[i];
    for (int i = 0; i < tokens * OUT; i++) result[i] += 4 * ((float *)buffers[FROM_BLOCKS])[i];
    while (owned_count) free(owned[--owned_count]);
    return result;
}

// every_table TYPE_ID WEIGHTS: the file holds OUT rows of WIDTH.
int main(int argc, char **argv) {
    int type = atoi(argv[1]), tables = 0;
    FILE *file = fopen(argv[2], "rb");
    fseek(file, 0, SEEK_END);
    size_t bytes = ftell(file);
    uint8_t *stored = malloc(bytes);
    rewind(file);
    if (fread(stored, 1, bytes, file) != bytes || fclose(file)) return 1;
    static float x[CHOSEN * TOKENS * WIDTH];  // on the 8-bit grid, so that no table rounds it otherwise
    for (int i = 0; i < CHOSEN * TOKENS * WIDTH; i++) x[i] = (i % 16 ? rand() % 255 - 127 : 127) / 128.f;

    struct pool *pool = pool_create(3);
    while (usable_kernels(tables)) tables++;
    double errors[8] = {0}, size = 0;
    for (int tokens = 1; tokens <= TOKENS; tokens += tokens < 3 ? 1 : TOKENS - 3) {
        float *scalar = run(usable_kernels(tables - 1), pool, type, bytes / OUT, stored, x, tokens);
        for (int i = 0; i < tokens * OUT; i++) size += pow(scalar[i], 2);
        for (int table = 0; table < tables - 1; table++) {
            float *result = run(usable_kernels(table), pool, type, bytes / OUT, stored, x, tokens);
            for (int i = 0; i < tokens * OUT; i++) errors[table] += pow(result[i] - scalar[i], 2);
            free(result);
        }
        free(scalar);
    }
    for (int table = 0; table < tables; table++) printf("%s %g\n", usable_kernels(table)->name, sqrt(errors[table] / size));
    pool_destroy(pool);
    free(stored);
    return 0;
}
