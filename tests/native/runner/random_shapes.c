// random_shapes FIRST_SEED END_SEED ID,BLOCK_WEIGHTS,BLOCK_BYTES...
//
// For each seed and table, runs one kernel of a random shape on random bytes, twice: token by token
// in cleared memory, and in random batches in memory full of noise. No bit may differ. Prints, for
// each kind of case, how many results were compared and how many of those were finite.
//
// Every buffer has its exact size, for the sake of the sanitizers. So has the scratch, since this
// file takes the place of pool.c, which keeps room to spare.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

enum { F16 = 1, Q8_0 = 8, MOST_OPS = 8, MOST_SEQUENCES = 3, MOST_TYPES = 64 };
enum { INPUT = 1 };  // the buffer of x; instruction i writes the buffer INPUT + 1 + i

static struct type {
    int id, block, bytes;
} types[MOST_TYPES];
static int type_count;

// Chance.

static uint64_t state;
static bool wild;   // any bits, where other cases have numbers of a sane size
static bool noisy;  // the second of a case's two runs

static uint32_t draw(void) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(state >> 32 ^ state >> 47);
}

static int between(int least, int most) { return least + draw() % (most - least + 1); }

static bool one_in(int count) { return draw() % count == 0; }

static int mostly_small(int most) { return between(1, one_in(4) ? most : (most + 5) / 6); }

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

static void *allocate(size_t bytes) {
    void *memory;
    if (posix_memalign(&memory, 64, bytes)) abort();
    return memory;
}

// Memory that a kernel must write before it reads. The bytes 0xff are NaN in every float type.
static void *unwritten(size_t bytes) {
    return memset(allocate(bytes), !noisy ? 0 : one_in(2) ? 0xff : draw(), bytes);
}

static void *owned[64];
static int owned_count;

static void *own(void *memory) { return owned[owned_count++] = memory; }

static float *random_floats(size_t count) {
    static const float odd[] = {0, -0.f, 1e-44f, 1e-30f, 65520, 1e19f, 3e38f, -3e38f, INFINITY, -INFINITY, NAN};
    float *x = own(allocate(4 * count));
    int rarity = one_in(3) ? 1 : between(2, 2000);
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = draw();
        x[i] = (int32_t)bits * 0x1p-30f;
        if (!wild || !one_in(rarity)) continue;
        if (one_in(2)) memcpy(x + i, &bits, 4);
        else x[i] = odd[draw() % (sizeof odd / sizeof *odd)];
    }
    return x;
}

static float *maybe_floats(size_t count) { return one_in(2) ? random_floats(count) : NULL; }

// The pool: any number of threads, whose tasks run from a random one on, forwards or backwards.

static size_t scratch_bytes;

int pool_start(struct pool *pool) { return noisy ? between(1, 5) : 1; }

bool pool_reserve(struct pool *pool, size_t bytes) {
    scratch_bytes = bytes;
    return true;
}

void pool_run(struct pool *pool, pool_function *function, const void *context, int tasks) {
    void *scratch = unwritten(scratch_bytes);
    int task = draw() % tasks, step = one_in(2) ? 1 : tasks - 1;
    for (int i = 0; i < tasks; i++, task = (task + step) % tasks) function(context, task, scratch);
    free(scratch);
}

// Programs, in which each instruction is a stage, and the last writes the result.

static struct program {
    const struct kernels *kernels;
    struct instruction ops[MOST_OPS];
    int count, visits[MOST_OPS];  // rows of each result for a token
    int input_width, longest;     // the latter: of a sequence
    size_t state_floats, slot_bytes;  // the latter: of one position of the cache
    bool looks_ahead;  // a row that is not finite may spoil earlier ones of its batch
    struct matrix unpacked[MOST_OPS][2];  // which may stand in for those of `ops`
} program;

static struct place input(void) { return (struct place){INPUT, 0, 4 * program.input_width}; }

static struct place emit(struct instruction op, size_t row_bytes, int visits) {
    op.out = (struct place){INPUT + 1 + program.count, 0, row_bytes};
    program.visits[program.count] = visits;
    return (program.ops[program.count++] = op).out;
}

static struct place emit_columns(int first, int width) {
    struct instruction copy = {OP_COPY, width, .x = input(), .first = first, .group = width};
    return emit(copy, 4 * width, 1);
}

static struct place emit_prepared(enum opcode opcode, struct type type, int width, struct place x, struct place routing, int chosen) {
    struct instruction op = {opcode, width, .x = x, .y = routing, .type = type.id, .chosen = chosen};
    return emit(op, program.kernels->prepared_row_bytes(type.id, width), chosen ?: 1);
}

// One or two stacks of random bytes. Bit 6 of a byte is the top of an exponent, in every float type.
static struct place emit_product(struct type type, int width, int rows, int experts, struct place x, struct place routing, int chosen) {
    struct instruction op = {OP_MULTIPLY, rows, .y = routing, .chosen = chosen, .gated = one_in(2)};
    op.function = one_in(2) ? IDENTITY : between(IDENTITY, SIGMOID);
    size_t bytes = (size_t)rows * width / type.block * type.bytes;
    size_t stride = round_up(round_up(rows, program.kernels->panel) * program.kernels->packed_row_bytes(type.id, width), 64);
    for (int which = 0; which <= op.gated; which++) {
        uint8_t *stored = own(allocate(experts * bytes)), *packed = own(allocate(experts * stride));
        int kept = wild ? 0xff : 0xbf, extremes = one_in(4);  // the largest codes give the largest sums
        for (size_t i = 0; i < experts * bytes; i++) stored[i] = (extremes && !one_in(30) ? -(i / 512 % 2) : draw()) & kept;
        for (int e = 0; e < experts; e++) program.kernels->pack(type.id, width, rows, stored + e * bytes, packed + e * stride);
        op.matrices[which] = (struct matrix){packed, type.id, width, true, maybe_floats(experts * rows), x, stride};
        program.unpacked[program.count][which] = (struct matrix){stored, type.id, width, false, op.matrices[which].bias, x, bytes};
    }
    return emit(op, 4 * rows, chosen ?: 1);
}

static int random_width(struct type type, int most) { return type.block * mostly_small(most / type.block); }

static void build_product(struct type type) {
    int width = program.input_width = random_width(type, 4608);  // over two chunks of columns
    bool is_large = width <= 512 && one_in(4);                   // enough for bands of several panels
    program.longest = is_large ? 70 : mostly_small(30);
    struct place x = emit_prepared(OP_PREPARE, type, width, input(), (struct place){0}, 0);
    emit_product(type, width, mostly_small(is_large ? 400 : 70), 1, x, (struct place){0}, 0);
}

static void build_experts(struct type type) {
    struct type down = types[draw() % type_count];
    int width = random_width(type, 512), hidden = random_width(down, 256), out = mostly_small(50);
    int experts = mostly_small(hidden * width < 10000 ? 40 : 4), chosen = between(1, experts < 4 ? experts : 4);
    program.input_width = width > experts ? width : experts, program.longest = mostly_small(30);
    struct instruction route = {OP_ROUTE, experts, .x = input(), .chosen = chosen, .normalized = one_in(2)};
    route.weight = maybe_floats(experts);
    struct place routing = emit(route, chosen * VISIT_BYTES, 1);
    struct place x = emit_prepared(OP_PREPARE, type, width, input(), routing, 0);
    x = emit_prepared(OP_GATHER, type, width, x, routing, chosen);
    x = emit_product(type, width, hidden, experts, x, routing, chosen);
    x = emit_prepared(OP_REGROUP, down, hidden, x, routing, chosen);
    x = emit_product(down, hidden, out, experts, x, routing, chosen);
    emit((struct instruction){OP_MIX, out, .x = x, .y = routing, .chosen = chosen}, 4 * out, 1);
}

static void build_convolution(struct type unused) {
    int width = program.input_width = mostly_small(1200), taps = between(2, one_in(4) ? 20 : 5);
    program.longest = between(1, 40), program.state_floats = (size_t)(taps - 1 + SPARE_ROWS) * width;
    struct instruction op = {OP_CONVOLVE, width, .x = input(), .taps = taps};
    op.weight = random_floats(taps * width);
    emit(op, 4 * width, 1);
}

static void build_delta_rule(struct type unused) {
    int width = mostly_small(140), key_heads = between(1, 2), heads = key_heads * between(1, 3);
    size_t panel = program.kernels->panel, padded = round_up(width, panel);
    program.input_width = (2 * key_heads + heads) * width, program.longest = between(1, 50);
    program.state_floats = heads * ((padded + round_up(DELTA_CHUNK, panel)) * width + (padded + 1) * DELTA_CHUNK);
    float *rates = random_floats(heads);
    for (int i = 0; i < heads && !wild; i++) rates[i] = -expf(3 * rates[i]);
    struct instruction op = {OP_DELTA, heads * width, .x = input(), .weight = rates, .kv_heads = key_heads,
                             .head_width = width, .epsilon = 1e-6, .factor = 1 / sqrtf(width)};
    op.y = emit_columns(1, heads), op.z = emit_columns(2, heads), op.bias = random_floats(heads);
    emit(op, 4 * op.width, 1);
}

static void build_attention(int cache_type) {
    int width = mostly_small(150), kv_heads = between(1, 3), heads = kv_heads * mostly_small(14);
    program.input_width = heads * width + 2, program.longest = between(1, heads * width > 300 ? 40 : 130);
    program.slot_bytes = kv_heads * 2 * (cache_type == Q8_0 ? round_up(width, SIDE) / SIDE * sizeof(struct square) / SIDE
                                                            : width + round_up(width, program.kernels->panel));
    program.looks_ahead = true;
    struct instruction op = {OP_STORE, kv_heads * width, .type = cache_type, .kv_heads = kv_heads, .head_width = width};
    op.x = emit_columns(1, op.width), op.y = emit_columns(2, op.width);
    emit(op, 0, 1);
    op.opcode = OP_ATTEND, op.width = heads * width, op.x = emit_columns(0, op.width);
    op.factor = between(1, 40) / 20.f, op.cap = one_in(3) ? 3 : 0, op.bias = maybe_floats(heads);
    op.bidirectional = one_in(6), op.window = op.bidirectional || one_in(3) ? 0 : mostly_small(100);
    emit(op, 4 * op.width, 1);
}

static void build_f16_attention(struct type unused) { build_attention(F16); }

static void build_q8_0_attention(struct type unused) { build_attention(Q8_0); }

static struct kind {
    const char *name;
    void (*build)(struct type);
    long results, finite;
} kinds[] = {{"product", build_product}, {"experts", build_experts}, {"convolution", build_convolution},
             {"delta", build_delta_rule}, {"f16", build_f16_attention}, {"q8_0", build_q8_0_attention}};
enum { KINDS = sizeof kinds / sizeof *kinds };

// Running.

struct sequence {
    int length, done;
    const float *x;
    float *results, *states;
    struct cache cache;
};

// Each sequence goes on by its number of `counts`.
static void step(struct sequence *sequences, const int *counts) {
    struct run runs[MOST_SEQUENCES];
    struct sequence *owners[MOST_SEQUENCES];
    uint8_t *buffers[INPUT + 1 + MOST_OPS];
    struct batch batch = {.runs = runs, .buffers = buffers};
    for (int i = 0; i < MOST_SEQUENCES; batch.tokens += counts[i++]) {
        if (!counts[i]) continue;
        struct sequence *s = owners[batch.run_count] = &sequences[i];
        runs[batch.run_count++] = (struct run){batch.tokens, s->done, counts[i], &s->cache, s->states};
    }
    size_t in = 4 * program.input_width, out = program.ops[program.count - 1].out.row_bytes;
    buffers[0] = allocate(1), buffers[INPUT] = allocate(batch.tokens * in);
    for (int i = 0; i < batch.run_count; i++)
        memcpy(buffers[INPUT] + runs[i].first * in, (uint8_t *)owners[i]->x + runs[i].start * in, runs[i].count * in);
    for (int i = 0; i < program.count; i++) {
        struct instruction op = program.ops[i];
        for (int which = 0; which < 2; which++)
            if (noisy && one_in(3)) op.matrices[which] = program.unpacked[i][which];
        buffers[op.out.buffer] = unwritten(batch.tokens * program.visits[i] * op.out.row_bytes);
        run_stages(program.kernels, NULL, &(struct stage){&op, 1}, 1, &batch);
    }
    for (int i = 0; i < batch.run_count; i++) {
        memcpy((uint8_t *)owners[i]->results + runs[i].start * out, buffers[INPUT + program.count] + runs[i].first * out,
               runs[i].count * out);
        owners[i]->done += runs[i].count;
    }
    for (int i = 0; i <= INPUT + program.count; i++) free(buffers[i]);
}

static void run(struct sequence *sequences) {
    const struct instruction *last = &program.ops[program.count - 1];
    int most = last->bidirectional || (noisy && one_in(2)) ? program.longest : noisy ? mostly_small(program.longest) : 1;
    for (struct sequence *s = sequences; s < sequences + MOST_SEQUENCES; s++) {
        int seen = last->window && last->window - 1 + most < s->length ? last->window - 1 + most : s->length;
        s->cache.capacity = round_up(seen, SIDE);
        s->cache.data = own(unwritten(s->cache.capacity * program.slot_bytes));
        s->states = own(unwritten(4 * program.state_floats));
        s->results = own(allocate(s->length * last->out.row_bytes));
    }
    for (;;) {
        int counts[MOST_SEQUENCES], tokens = 0, left = 0;
        for (int i = 0; i < MOST_SEQUENCES; left += sequences[i].length - sequences[i].done, tokens += counts[i++]) {
            int count = tokens && (!noisy || one_in(4)) ? 0 : last->bidirectional || one_in(2) ? most : between(1, most);
            counts[i] = count < sequences[i].length - sequences[i].done ? count : sequences[i].length - sequences[i].done;
        }
        if (!left) return;
        step(sequences, counts);
    }
}

static bool runs_agree(const struct kernels *kernels, long seed) {
    struct kind *kind = &kinds[seed % KINDS];
    state = seed * 0x9e3779b97f4a7c15u, noisy = false, wild = one_in(3);
    program = (struct program){kernels};
    kind->build(types[seed / KINDS % type_count]);
    struct sequence alone[MOST_SEQUENCES] = {0}, together[MOST_SEQUENCES];
    for (int i = 0, count = between(1, MOST_SEQUENCES); i < count; i++) {
        alone[i].length = i ? between(1, program.longest) : program.longest;
        alone[i].x = random_floats(alone[i].length * program.input_width);
    }
    memcpy(together, alone, sizeof alone);
    run(alone);
    noisy = true;
    run(together);
    bool agree = true;
    for (int s = 0; s < MOST_SEQUENCES && !(wild && program.looks_ahead); s++) {
        for (int i = 0; i < alone[s].length * program.ops[program.count - 1].width; i++, kind->results++) {
            float a = alone[s].results[i], b = together[s].results[i];
            agree &= a == b || (isnan(a) && isnan(b));
            kind->finite += isfinite(a);
        }
    }
    while (owned_count) free(owned[--owned_count]);
    return agree;
}

int main(int argc, char **argv) {
    for (struct type *type = types; type_count < argc - 3; type++)
        sscanf(argv[3 + type_count++], "%d,%d,%d", &type->id, &type->block, &type->bytes);
    for (long seed = atol(argv[1]); seed < atol(argv[2]); seed++) {
        fprintf(stderr, "\rseed %ld ", seed);  // for a sanitizer's report to follow
        for (int table = 0; usable_kernels(table); table++) {
            if (runs_agree(usable_kernels(table), seed)) continue;
            fprintf(stderr, "differs: %s, %s%s\n", usable_kernels(table)->name, kinds[seed % KINDS].name, wild ? ", wild" : "");
            return 1;
        }
    }
    for (int i = 0; i < KINDS; i++) printf("%s %ld %ld\n", kinds[i].name, kinds[i].results, kinds[i].finite);
    return 0;
}
