// The innermost kernels: one panel times one tile of prepared rows.
//
// Each is one template, compiled for every type and number of rows. All of them do the same
// arithmetic in the same order for a row, so its result never depends on the rest of the batch.
#pragma once

#include "prepare.h"
#include "unpack.h"

#define EACH_SUM UNROLLED (int r = 0; r < rows; r++) EACH_STRIP

// A tile's records are read across their rows, an order that the processor's prefetcher cannot follow.
// Only a batch of whole tiles can be too large for the cache.
INLINE void fetch_activations(int type, int rows, const uint8_t *x, int column, int columns) {
    if (rows < tile_rows(type)) return;
    int bytes = ceil_div(rows * record_bytes(type), record_width(type) / columns);
    prefetch((uintptr_t)x + 3072 + (unsigned)column / columns * bytes, bytes);
}

INLINE void clear_sums(floats *sums, int rows) {
    for (int r = 0; r < rows; r++) {
        EACH_STRIP sums[r * STRIPS + s] = splat(0);
        __asm__("" ::: "memory");  // or else this becomes a call to memset, which costs more
    }
}

INLINE void float_tile(int type, int rows, const uint8_t *panel, const uint8_t *x, int width, floats *sums) {
    floats total[FLOAT_TILE][STRIPS];
    EACH_SUM total[r][s] = sums[r * STRIPS + s];
    for (; width > 0; width -= PANEL, x += rows * record_bytes(type)) {
        int end = MIN(width, PANEL);
        LOOP (int column = 0; column < end; column++) {
            fetch_activations(type, rows, x, column, 1);
            floats weights[STRIPS];
            fetch_ahead(panel, FORMATS[type].bytes * PANEL, rows);
            EACH_STRIP weights[s] = floats_at(type, (struct strip){panel, s});
            EACH_SUM {
                floats value = (floats)load_repeated(x + 4 * column + r * record_bytes(type));
                total[r][s] = multiply_add(weights[s], value, total[r][s]);
            }
            panel += FORMATS[type].bytes * PANEL;
        }
    }
    EACH_SUM sums[r * STRIPS + s] = total[r][s];
}

// The exact sums of (level - offset) * x over the group that starts at step `first` of a slice. With
// `whole_sums` they are added to `dots`, times the group's `multiples`.
INLINE void group_dots(int type, int rows, bool wide, struct slice *slices, const uint8_t *x, int first,
                       const uint8_t *terms, const floats *multiples, ints dots[][STRIPS]) {
    struct format format = FORMATS[type];
    int bits = level_bits(type);
    int steps = format.group / 4, span = term_in_halves(type) ? steps : MIN(steps, dot_steps(bits));
    ints partial[MOST_CODE_ROWS][STRIPS];
    EACH_SUM {
        ints term = format.offset ? load_repeated(terms + r * record_bytes(type)) : (ints){0};
        partial[r][s] = term;
        if (!whole_sums(type)) dots[r][s] = term_in_halves(type) ? (ints){0} : term;
    }
    UNROLLED (int i = 0; i < steps; i++) {
        int step = first + i, column = 4 * step;
        bool ends = (i + 1) % span == 0;
        words codes[STRIPS];
        EACH_STRIP codes[s] = wide ? word_at(slices[s].strip, column) : levels_at(type, slices + s, step);
        EACH_SUM {
            ints values = load_repeated(x + r * record_bytes(type) + column);
            if (i % span == 0 && !term_in_halves(type)) partial[r][s] = dot_begin(dots[r][s]);
            partial[r][s] = dot_step(partial[r][s], codes[s], values, bits);
            if (ends && !whole_sums(type)) dots[r][s] = dot_end(dots[r][s], partial[r][s]);
            if (span == 1 && whole_sums(type)) dots[r][s] = dot_scaled(dots[r][s], partial[r][s], (ints)multiples[s]);
        }
        if (!ends || span == 1 || !whole_sums(type)) continue;
        if (rows > 2) __asm__("" : "+r"(dots));  // keeps them in memory, since the partial sums need the registers
        EACH_SUM dots[r][s] = dot_scaled(dots[r][s], partial[r][s], (ints)multiples[s]);
    }
}

// With `whole_sums`: a block's products, but for the activations' scale.
INLINE void block_totals(int type, int rows, ints dots[][STRIPS], const floats *factors, const uint8_t *terms,
                         floats totals[][STRIPS]) {
    int pairs = FORMATS[type].has_minimum * group_count(type) / 2;
    ints minimums[MOST_CODE_ROWS][STRIPS];
    factors += group_count(type) * STRIPS;
    EACH_SUM minimums[r][s] = (ints){0};
    UNROLLED (int i = 0; i < pairs; i++, factors += STRIPS, terms += 4)
        EACH_SUM minimums[r][s] = dot_scaled(minimums[r][s], load_repeated(terms + r * record_bytes(type)), (ints)factors[s]);
    EACH_SUM {
        totals[r][s] = to_floats(dots[r][s]) * factors[s];
        if (pairs) totals[r][s] = multiply_add(to_floats(minimums[r][s]), factors[STRIPS + s], totals[r][s]);
    }
}

INLINE void code_tile(int type, int rows, bool wide, const uint8_t *panel, const uint8_t *x,
                      int width, floats *sums) {
    struct format format = FORMATS[type];
    int record = record_bytes(type);
    int header = wide ? factor_count(type) * (int)sizeof(floats) : header_bytes(type) * PANEL;
    int slice_bytes = 4 * (wide ? 8 : format.bits) * PANEL;
    // Registers hold the sums of the whole width if blocks are short, and else those of a block.
    bool single = short_blocks(type), whole = whole_sums(type);
    floats total[MOST_CODE_ROWS][STRIPS];
    EACH_SUM total[r][s] = single ? sums[r * STRIPS + s] : splat(0);
    for (; width > 0; width -= format.block, x += rows * record) {
        const uint8_t *block = panel;
        floats unpacked[2 * MOST_GROUPS * STRIPS];
        words indices[MOST_INDICES];
        if (!wide && format.book) unpack_indices(type, block, indices);
        if (!wide) unpack_factors(type, block, unpacked);
        const floats *all_factors = wide ? (const floats *)block : unpacked, *factors = all_factors;
        if (!wide) fetch_ahead(panel, header, rows);
        panel += header;
        const uint8_t *terms = x + format.block, *scales = x + scales_start(type);
        ints dots[MOST_CODE_ROWS][STRIPS];
        EACH_SUM dots[r][s] = (ints){0};
        LOOP (int column = 0; column < format.block; column += SLICE, panel += slice_bytes) {
            if (!wide) fetch_ahead(panel, slice_bytes, rows);
            else fetch_activations(type, rows, x, column, SLICE);
            struct slice slices[STRIPS];
            EACH_STRIP slices[s] = open_slice(type, (struct strip){block, s}, indices, column / SLICE, panel);
            UNROLLED (int first = 0; first < STEPS; first += format.group / 4) {
                group_dots(type, rows, wide, slices, x + column, first, terms, factors, dots);
                if (!whole) EACH_SUM {
                    floats dot = to_floats(dots[r][s]);
                    floats sum = single ? dot * factors[s] : multiply_add(dot, factors[s], total[r][s]);
                    if (format.has_minimum)
                        sum = multiply_add(factors[STRIPS + s], (floats)load_repeated(terms + r * record), sum);
                    total[r][s] = single ? multiply_add(sum, (floats)load_repeated(scales + r * record), total[r][s]) : sum;
                }
                factors += (1 + (format.has_minimum && !whole)) * STRIPS;
                terms += 4;
                scales += 4 * single;
            }
        }
        if (single) continue;
        __asm__("" ::: "memory");  // keeps `sums` out of the registers, which are all taken
        if (whole) block_totals(type, rows, dots, all_factors, x + format.block, total);
        EACH_SUM {
            floats scale = (floats)load_repeated(scales + r * record);
            sums[r * STRIPS + s] = multiply_add(total[r][s], scale, sums[r * STRIPS + s]);
            total[r][s] = splat(0);
        }
    }
    if (single) EACH_SUM sums[r * STRIPS + s] = total[r][s];
}

// The instances. A case for more rows than a tile has is dead code, and costs nothing.
#define ROW_CASE(n, most, call)  \
    case n: {                    \
        enum { ROWS = n };       \
        if (ROWS <= most) call;  \
        break;                   \
    }
#define FOR_ROWS(rows, most, call)                                                              \
    switch (rows) {                                                                             \
        ROW_CASE(1, most, call) ROW_CASE(2, most, call) ROW_CASE(3, most, call)                 \
        ROW_CASE(4, most, call) ROW_CASE(5, most, call) ROW_CASE(6, most, call)                 \
        ROW_CASE(7, most, call) ROW_CASE(8, most, call) ROW_CASE(9, most, call)                 \
        ROW_CASE(10, most, call) ROW_CASE(11, most, call) ROW_CASE(12, most, call)              \
    }
#define TILE_PARAMETERS const uint8_t *panel, const uint8_t *x, int width, floats *sums

#define FLOAT_KERNELS(type, ...)                                                  \
    static void tile_##type(int rows, TILE_PARAMETERS) {                          \
        FOR_ROWS(rows, FLOAT_TILE, float_tile(type, ROWS, panel, x, width, sums)) \
    }
FLOAT_TYPES(FLOAT_KERNELS)

#define CODE_KERNELS(type, ...)                                                             \
    static void tile_##type(int rows, TILE_PARAMETERS) {                                    \
        FOR_ROWS(rows, tile_rows(type), code_tile(type, ROWS, false, panel, x, width, sums))\
    }                                                                                       \
    static void wide_tile_##type(TILE_PARAMETERS) {                                         \
        code_tile(type, tile_rows(type), true, panel, x, width, sums);                      \
    }                                                                                       \
    static void widen_##type(const uint8_t *panel, int width, floats *out) {                \
        widen(type, panel, width, out);                                                     \
    }
QUANTIZED_TYPES(CODE_KERNELS)

// A tile adds its products over `width` columns to sums[row][strip].
static const struct tile_kernels {
    void (*tile)(int rows, TILE_PARAMETERS);
    void (*wide_tile)(TILE_PARAMETERS);  // always a whole tile
    void (*widen)(const uint8_t *panel, int width, floats *out);
} TILES[] = {
#define FLOAT_ENTRY(type, ...) [type] = {tile_##type, NULL, NULL},
#define CODE_ENTRY(type, ...) [type] = {tile_##type, wide_tile_##type, widen_##type},
    FLOAT_TYPES(FLOAT_ENTRY) QUANTIZED_TYPES(CODE_ENTRY)
};
