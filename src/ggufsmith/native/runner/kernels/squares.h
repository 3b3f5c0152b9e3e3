// A Q8_0 cache: storing a position in its squares, and the two products that attention takes of one.
//
// Queries and shares are rounded to 16 bits, which loses 250 times less than the cache's 8 do, and
// lets one instruction multiply twice as many as in floats.
#pragma once

#include <math.h>

#include "../program.h"
#include "tiles.h"

enum { SIDE_STRIPS = SIDE / LANES };
#define EACH_OF_SIDE UNROLLED (int s = 0; s < SIDE_STRIPS; s++)

// A head's keys, or its values: [capacity / SIDE][ceil(head_width / SIDE)].
INLINE struct square *squares_of(const struct instruction *op, struct cache cache, bool values, int head) {
    size_t count = cache.capacity / SIDE * ceil_div(op->head_width, SIDE);
    return (struct square *)cache.data + (values * op->kv_heads + head) * count;
}

// A block of `count` floats and then zeros, times `factor` and the orthonormal Hadamard matrix.
static void rotate_block(const float *x, int count, float factor, floats *out) {
    float padded[SIDE] = {0};
    if (count < SIDE) x = memcpy(padded, x, count * sizeof(float));
    floats sums[SIDE_STRIPS] = {0};
    UNROLLED (int lane = 0; lane < LANES; lane++) {  // within a vector by products: C has no portable shuffle
        ints parity = lane_numbers() & lane;
        parity ^= parity >> 2;
        parity ^= parity >> 1;
        EACH_OF_SIDE sums[s] = multiply_add(splat(x[s * LANES + lane]), to_floats(1 - 2 * (parity & 1)), sums[s]);
    }
    UNROLLED (int apart = 1; apart < SIDE_STRIPS; apart *= 2) {
        EACH_OF_SIDE {
            if (s & apart) continue;
            floats low = sums[s], high = sums[s | apart];
            sums[s] = low + high;
            sums[s | apart] = low - high;
        }
    }
    EACH_OF_SIDE out[s] = sums[s] * (factor / sqrtf(SIDE));
}

// An infinity in the cache would turn the zero share of a masked position into NaN.
INLINE floats within_f16(floats v) { return smaller(splat(65504), larger(splat(-65504), v)); }

INLINE floats magnitude_of(floats v) { return (floats)((words)v & 0x7fffffff); }

// Returns the scale. A rotation spreads a NaN over the whole block, so the scale is then NaN too.
INLINE uint16_t round_block(const floats *x, int8_t *codes) {
    floats largest = {0};
    EACH_OF_SIDE largest = larger(largest, magnitude_of(within_f16(x[s])));
    float extreme = lane_max(largest), inverse = 127 / MAX(extreme, 1e-30f);
    EACH_OF_SIDE
        store_bytes(codes + s * LANES, (ints)((words)(within_f16(x[s]) * inverse + ROUNDER) - (words)splat(ROUNDER)));
    return to_f16(splat(extreme / 127))[0];
}

INLINE void store_in_squares(const struct instruction *op, struct cache cache, bool values, int slot, const float *x) {
    int place = slot % SIDE;
    for (int head = 0; head < op->kv_heads; head++, x += op->head_width) {
        struct square *square = squares_of(op, cache, values, head) + (size_t)(slot / SIDE) * ceil_div(op->head_width, SIDE);
        for (int i = 0; i < op->head_width; i += SIDE, square++) {
            floats rotated[SIDE_STRIPS];
            int8_t codes[SIDE];
            rotate_block(x + i, op->head_width - i, 1, rotated);
            square->scales[place] = round_block(rotated, codes);
            UNROLLED (int pair = 0; pair < PAIRS; pair++) {
                UNROLLED (int half = 0; half < 2; half++) {
                    int column = half * PAIRS + pair;
                    if (values) square->codes[place % PAIRS][column][place / PAIRS] = codes[column];
                    else square->codes[pair][place][half] = codes[column];
                }
            }
        }
    }
}

// What multiplies a square: SIDE numbers in 16 bits, paired as its codes are.
struct multiplier {
    words pairs[SIDE_STRIPS / 2];
    floats scale;  // the same in every lane
};

INLINE void round_multiplier(const floats *x, bool is_signed, struct multiplier *out) {
    floats largest = is_signed ? magnitude_of(x[0]) : x[0];
    EACH_OF_SIDE if (s) largest = larger(largest, is_signed ? magnitude_of(x[s]) : x[s]);
    floats extreme = larger(splat(1e-30f), splat(lane_max(largest))), inverse = 32767 / extreme;
    UNROLLED (int s = 0; s < SIDE_STRIPS / 2; s++) {
        words low = (words)multiply_add(x[s], inverse, splat(ROUNDER));
        words high = (words)multiply_add(x[s + SIDE_STRIPS / 2], inverse, splat(ROUNDER));
        out->pairs[s] = (low & 0xffff) | high << 16;
    }
    out->scale = extreme * (1 / 32767.f);
}

INLINE floats scales_at(const struct square *square, int strip) { return from_f16(load_halves(square->scales + strip * LANES)); }

// Adds each row's product to sums[rows][SIDE], for keys times each position's scale. The sums within
// a square are exact integers, of at most SIDE * 128 * 32767.
INLINE void square_tile(bool keys, int rows, const struct square *square, const struct multiplier *x, floats *sums) {
    int strips = MIN(SIDE_STRIPS, 2 * rows < FLOAT_TILE ? 2 * STRIPS : STRIPS);
#define EACH_TOTAL UNROLLED (int r = 0; r < rows; r++) UNROLLED (int s = 0; s < strips; s++)
    prefetch((uintptr_t)square + FETCH_AHEAD, 1);
    LOOP (int first = 0; first < SIDE_STRIPS; first += strips) {
        ints total[FLOAT_TILE][2 * STRIPS], codes[2 * STRIPS];
        EACH_TOTAL total[r][s] = (ints){0};
        LOOP (int pair = 0; pair < PAIRS; pair++) {
            prefetch((uintptr_t)square->codes[pair] + FETCH_AHEAD, 1);
            UNROLLED (int s = 0; s < strips; s++) codes[s] = load_pairs(square->codes[pair][(first + s) * LANES]);
            EACH_TOTAL total[r][s] = dot_pairs(total[r][s], codes[s], (const uint32_t *)x[r].pairs + pair);
        }
        EACH_TOTAL {
            floats *sum = &sums[r * SIDE_STRIPS + first + s];
            *sum = multiply_add(to_floats(total[r][s]), keys ? x[r].scale * scales_at(square, first + s) : x[r].scale, *sum);
        }
    }
#undef EACH_TOTAL
}

// Inlined into its caller's loop, a tile has its sums copied to the stack and back.
static __attribute__((noinline)) void score_square(int rows, const struct square *keys, const struct multiplier *queries, floats *scores) {
    FOR_ROWS(rows, FLOAT_TILE, square_tile(true, ROWS, keys, queries, scores))
}

// A position's scale goes into its share. Those from `count` on may be anything, even NaN.
static void scale_shares(int rows, const struct square *values, const floats *shares, int count, struct multiplier *out) {
    floats scales[SIDE_STRIPS], all = {0};
    EACH_OF_SIDE all += scales[s] = choose(lane_numbers() + s * LANES < count, scales_at(values, s), splat(0));
    float poison = lane_sum(all) * 0;  // a NaN must not vanish in the rounding
    for (int r = 0; r < rows; r++) {
        floats scaled[SIDE_STRIPS];
        EACH_OF_SIDE scaled[s] = shares[r * SIDE_STRIPS + s] * scales[s];
        round_multiplier(scaled, false, &out[r]);
        out[r].scale += poison;
    }
}

static __attribute__((noinline)) void mix_square(int rows, const struct square *values, const struct multiplier *shares, floats *mixed) {
    FOR_ROWS(rows, FLOAT_TILE, square_tile(false, ROWS, values, shares, mixed))
}
