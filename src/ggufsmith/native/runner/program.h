// A program: a graph lowered to stages of instructions, and what one step of it needs.
//
// Nothing here is checked. The Python side validates every shape, row and position first.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "pool.h"

// Where a value lives. Buffer 0 is the arena, whose offsets are multiplied by the batch's tokens;
// the others are a step's inputs and results.
struct place {
    int buffer;
    size_t offset, row_bytes;
};

struct matrix {
    const uint8_t *data;  // NULL where an instruction has no such matrix
    int type;             // GGUF's id
    int width;
    bool packed;        // in panels (see kernels/panels.h), or else in rows as a file stores them
    const float *bias;  // or NULL
    struct place x;     // the input, as PREPARE left it for `type`
    size_t stride;      // in a stack, bytes from one expert's matrix to the next
};

// Experts work on visits: each row of a batch makes `chosen` of them, and ROUTE sorts them by expert
// and then by row. A value of visits has `chosen` times the rows, and so lies in the arena.
struct group {
    int expert, first, count;  // its visits
};

struct visit {
    int row, group;
};

struct choice {
    int expert, visit;
    float share;
};

// ROUTE's result: this, then for every visit a `struct group` (of which `groups` are used), a `struct
// visit` and a `struct choice`, in three arrays. The choices are row by row, the best first.
struct routing {
    int groups;
};
enum { VISIT_BYTES = sizeof(struct routing) + sizeof(struct group) + sizeof(struct visit) + sizeof(struct choice) };

// Python names an opcode by its string. Down to STORE, a row of `out` comes from the same row of x
// and y; the others read across rows.
#define OPCODES(X)                                                                  \
    X(COPY)     /* `group` columns from `first` on, of each `head_width` of x */    \
    X(NORM)     /* group, centered, epsilon, weight, bias */                        \
    X(ANGLES)   /* `factor` times the cosines and sines of position * weight[i] */  \
    X(ROPE)     /* by the angles in y: head_width, pairs, interleaved */            \
    X(ACTIVATE) /* function(x), times y if `gated` */                               \
    X(ADD)                                                                          \
    X(SCALE)    /* by `factor` */                                                   \
    X(SCALE_BY) /* the first float of y */                                          \
    X(SOFTCAP)  /* at `cap` */                                                      \
    X(PREPARE)  /* quantize and tile x as the input of matrices of `type` */        \
    X(STORE)    /* keys x and values y into `cache`: kv_heads, head_width, type */  \
    X(SELECT)   /* the rows of x that the batch's `outputs` lists */                \
    X(MIX)      /* the row's visits in x, by their shares in the routing y */       \
    X(ROUTE)    /* by the `width` scores in x: chosen, normalized, and the */       \
                /* experts' scales in `weight` */                                   \
    X(GATHER)   /* for each visit of routing y, its row of x, prepared for `type` */ \
    X(REGROUP)  /* PREPARE for the visits x of routing y, each group by itself */   \
    X(MULTIPLY) /* function(matrices[0] @ x), times matrices[1] @ x if `gated`; */  \
                /* with `chosen`, each group of routing y by its own expert */      \
    X(CONVOLVE) /* silu of x by `weight`, [taps][width]: state */                   \
    X(DELTA)    /* q, k and v in x, steps y, strengths z, rates in `weight`: */     \
                /* bias, state, kv_heads, head_width, epsilon, factor */            \
    X(ATTEND)   /* queries x over `cache`: kv_heads, head_width, factor, cap, window, */ \
                /* type, bidirectional, and the sinks in `bias` */
#define OPCODE(name) OP_##name,
#define OPCODE_NAME(name) #name " "
#define OPCODE_NAMES OPCODES(OPCODE_NAME)
enum opcode { OPCODES(OPCODE) };

enum function { IDENTITY, SILU, GELU, RELU, GELU_ERF, CLAMPED_SILU, SIGMOID };

struct instruction {
    enum opcode opcode;
    int width;  // of the result, in floats
    struct place out, x, y, z;
    struct matrix matrices[2];
    const float *weight, *bias;  // or NULL
    enum function function;
    bool gated, centered, interleaved, normalized, bidirectional;
    int first, group, pairs, type, cache, kv_heads, head_width, taps;
    size_t state;        // floats before its own, among a sequence's states
    int window, chosen;  // 0 for none
    float epsilon, factor;
    float cap;  // 0 for none
};

// What runs between two barriers: some of one opcode from ROUTE on, or a chain of the others.
struct stage {
    const struct instruction *instructions;
    int count;
    bool selected;  // it works on the batch's outputs, not on all of its tokens
};

// One Q8_0 block of each of SIDE positions; runtime/backends/blocks.py says what a block holds.
enum { SIDE = 32, PAIRS = SIDE / 2 };
struct square {
    uint16_t scales[SIDE];  // F16, by position
    // A product sums over i: the columns of keys, or the positions of values. With j as the other of
    // the two, a code is at [i % PAIRS][j][i / PAIRS].
    int8_t codes[PAIRS][SIDE][2];
};

// One attention op's, for one sequence. If its `type` is Q8_0, these are squares of keys and then of
// values, each [kv_heads][capacity / SIDE][ceil(head_width / SIDE)]. Otherwise they are F16 keys
// [kv_heads][capacity / panel][head_width][panel], and then values
// [kv_heads][ceil(head_width / panel)][capacity][panel].
struct cache {
    void *data;
    size_t capacity;  // a multiple of SIDE and of the panel; a position lies at its remainder by this
};

enum { DELTA_CHUNK = 16 };  // positions; CHUNK in runtime/backends/recurrences.py
enum { SPARE_ROWS = 8 };    // positions that CONVOLVE can go back; as in runtime/backends/cpu/states.py

// Rows [first, first + count) of the batch are a sequence's positions from `start` on.
struct run {
    int first, start, count;
    const struct cache *caches;
    // Each starts on a cache line, and a run from position 0 clears it. CONVOLVE's is the last rows of
    // x, [taps - 1 + SPARE_ROWS][width], with a position at its remainder. DELTA's is, for each head: S
    // [head_width][head_width], the chunk's keys [head_width][DELTA_CHUNK] and its updates
    // [DELTA_CHUNK][head_width], each as [ceil(columns / panel)][rows][panel]; then the chunk's decays.
    float *states;
};

struct batch {
    int tokens, run_count, output_count;
    const struct run *runs;
    const int32_t *outputs;
    uint8_t *const *buffers;
    // The outputs as runs of their own, whose `first` counts outputs.
    const struct run *output_runs;
    int output_run_count;
};

// Sets the batch's `output_runs`, in `room` for one run an output.
void find_output_runs(struct batch *batch, struct run *room);

// One stage of one step, cut into tasks that may run in any order on any thread.
struct launch {
    const struct stage *stage;
    const struct batch *batch;
    const struct run *runs;  // of the stage's rows
    int run_count, rows, threads;
    // The rest is set by `struct kernels.divide`.
    void (*run)(const struct launch *launch, int task, void *scratch);
    int tasks;
    int grain;  // rows, columns, queries or panels in one task
    size_t scratch_bytes;
};

// Everything that is compiled once for each instruction set.
struct kernels {
    const char *name;
    int panel;  // rows of a matrix that are interleaved
    size_t (*prepared_row_bytes)(int type, int width);
    size_t (*packed_row_bytes)(int type, int width);
    // `out` has room for `rows` packed rows, rounded up to whole panels.
    void (*pack)(int type, int width, int rows, const uint8_t *stored, uint8_t *out);
    void (*divide)(struct launch *launch);
};

// The tables that this processor can run, best first; NULL after the last.
const struct kernels *usable_kernels(int index);

// Runs some of the stages, and returns how many: the caller gets a chance to handle signals about
// ten times a second. 0 if memory ran out.
int run_stages(const struct kernels *kernels, struct pool *pool, const struct stage *stages,
               int count, const struct batch *batch);
