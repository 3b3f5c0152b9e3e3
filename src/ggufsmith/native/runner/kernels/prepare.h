// Activations in the form that the kernels of one weight type read.
//
// Rows are cut into records, and the rows of a tile are interleaved record by record, so that a
// kernel reads one stream. Only a batch's last tile may be short. For a float type, a record is
// PANEL floats. For a quantized type it is one block: 8-bit codes, a 32-bit term for each group, and
// the float scales. The term is the sum of the group's codes: as a float that multiplies the weights'
// minimum, or else times minus the weights' offset, as an integer that the dot product starts from.
// With `whole_sums`, the terms for a minimum are 16-bit integers, side by side.
#pragma once

#include "formats.h"

// `whole_sums` wait in memory, which leaves registers for one more row.
INLINE int tile_rows(int type) { return quantized(type) ? CODE_TILE + whole_sums(type) : FLOAT_TILE; }

enum { MOST_CODE_ROWS = CODE_TILE + HALF_SUMS };

INLINE int record_width(int type) { return quantized(type) ? FORMATS[type].block : PANEL; }

// Sums of levels of 5 to 7 bits overflow 16 bits within a group, but with the offset taken off they end
// within range. So here the term is two 16-bit sums to start from, one for each half of a lane.
INLINE bool term_in_halves(int type) {
    return HALF_SUMS && FORMATS[type].offset && (level_bits(type) > 4 || whole_sums(type));
}

// Of the activations. Eight of IQ2's levels, times 95, just fit those sums, and weights of two bits
// lose far more than this does. It is the same for every instruction set.
INLINE float largest_code(int type) { return level_bits(type) == 7 ? 95 : 127; }

// Activations that share a scale.
INLINE int scale_span(int type) { return short_blocks(type) ? FORMATS[type].group : FORMATS[type].block; }

INLINE int scales_start(int type) { return FORMATS[type].block + FORMATS[type].block / FORMATS[type].group * 4; }

INLINE int record_bytes(int type) {
    return quantized(type) ? scales_start(type) + FORMATS[type].block / scale_span(type) * 4 : PANEL * 4;
}

static size_t prepared_row_bytes(int type, int width) {
    return (size_t)ceil_div(width, record_width(type)) * record_bytes(type);
}

// 16 codes, from the order of their columns into that of the steps.
INLINE void reorder(int type, int8_t *codes) {
    words order = {0};
    UNROLLED (int i = 0; i < 16; i++) order[i / 4] |= column_of(type, i / 4, i % 4) << i % 4 * 8;
    words ordered = look_up(codes, order);
    memcpy(codes, &ordered, 16);
}

// A NaN can hide the largest of its span, whose codes are then of any size. Its row is poisoned anyway.
INLINE int16_t sum_of_codes(float sum) { return __builtin_fabsf(sum) <= INT16_MAX ? sum : 0; }

// The columns from `first` of a block that share a scale, which is returned.
INLINE float quantize_span(int type, const float *x, int first, uint8_t *record, floats *poison) {
    struct format format = FORMATS[type];
    floats largest = {0}, sum = {0};
    UNROLLED (int i = 0; i < scale_span(type); i += LANES) {
        largest = larger(largest, (floats)((words)load(x + first + i) & 0x7fffffff));
        sum += load(x + first + i) * 0;
    }
    *poison += sum;
    float extreme = lane_max(largest), inverse = largest_code(type) / MAX(extreme, 1e-30f);
    LOOP (int group = first; group < first + scale_span(type); group += format.group) {
        floats codes = {0}, upper = {0};  // the latter: of those that meet the upper half of a lane
        UNROLLED (int i = 0; i < format.group; i += LANES) {
            floats shifted = multiply_add(load(x + group + i), splat(inverse), splat(ROUNDER));
            store_bytes((int8_t *)record + group + i, (ints)((words)shifted - (words)splat(ROUNDER)));
            codes += shifted - ROUNDER;
            upper += choose(((lane_numbers() + i) & column_of(type, 0, 2)) != 0, shifted - ROUNDER, splat(0));
        }
        if (format.book)
            UNROLLED (int i = 0; i < format.group; i += 16) reorder(type, (int8_t *)record + group + i);
        if (!format.has_minimum && !format.offset) continue;  // no kernel reads the term
        float total = lane_sum(codes);
        int16_t whole = sum_of_codes(total);
        int32_t start = -format.offset * whole;
        if (term_in_halves(type)) {
            int32_t high = -format.offset * sum_of_codes(lane_sum(upper));
            start = (int32_t)((uint32_t)high << 16 | (uint16_t)(start - high));
        }
        uint8_t *terms = record + format.block;
        if (format.has_minimum && whole_sums(type)) memcpy(terms + group / format.group * 2, &whole, 2);
        else memcpy(terms + group / format.group * 4, format.has_minimum ? (void *)&total : &start, 4);
    }
    return extreme * (1 / largest_code(type));
}

INLINE void quantize(int type, const float *x, int width, uint8_t *record, int stride) {
    int block = FORMATS[type].block, span = scale_span(type);
    floats poison = {0};  // NaN once a value is not finite, which must not vanish
    for (; width > 0; width -= block, x += block, record += stride) {
        UNROLLED (int first = 0; first < block; first += span) {
            float scale = quantize_span(type, x, first, record, &poison);
            if (first + span == width) scale += lane_sum(poison);
            memcpy(record + scales_start(type) + first / span * 4, &scale, 4);
        }
    }
}

// One row's: the first, and the bytes from each to the next.
struct records {
    uint8_t *at;
    int stride;
};

// Of row `row` among `rows` that lie at `prepared`.
INLINE struct records records_of(int type, int width, int row, int rows, uint8_t *prepared) {
    int first = row - row % tile_rows(type);
    return (struct records){prepared + first * prepared_row_bytes(type, width) + (row - first) * record_bytes(type),
                            MIN(tile_rows(type), rows - first) * record_bytes(type)};
}

static void prepare(int type, const float *x, int width, struct records to) {
    switch (type) {
#define QUANTIZE(name, ...) \
    case name:              \
        return quantize(name, x, width, to.at, to.stride);
        QUANTIZED_TYPES(QUANTIZE)
    default:
        for (int i = 0; i < width; i += LANES)
            store(to.at + i / PANEL * to.stride + i % PANEL * 4, load_first(x + i, width - i));
    }
}
