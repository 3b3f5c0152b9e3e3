// Activations in the form that the kernels of one weight type read.
//
// Rows are cut into records, and the rows of a tile are interleaved record by record, so that a
// kernel reads one stream. Only a batch's last tile may be short. For a float type, a record is
// PANEL floats. For a quantized type it is one block: 8-bit codes, a 32-bit term for each group, and
// a float scale. The term is the sum of the group's codes: as a float that multiplies the weights'
// minimum, or else times minus the weights' offset, as an integer that the dot product starts from.
#pragma once

#include "formats.h"

INLINE int tile_rows(int type) { return quantized(type) ? CODE_TILE : FLOAT_TILE; }

INLINE int record_width(int type) { return quantized(type) ? FORMATS[type].block : PANEL; }

INLINE int record_bytes(int type) {
    struct format format = FORMATS[type];
    return quantized(type) ? format.block + format.block / format.group * 4 + 4 : PANEL * 4;
}

static size_t prepared_row_bytes(int type, int width) {
    return (size_t)ceil_div(width, record_width(type)) * record_bytes(type);
}

INLINE void quantize(int type, const float *x, int width, uint8_t *record, int stride) {
    struct format format = FORMATS[type];
    floats poison = {0};  // NaN once a value is not finite, which must not vanish
    for (; width > 0; width -= format.block, x += format.block, record += stride) {
        floats largest = {0}, sum = {0};
        UNROLLED (int i = 0; i < format.block; i += LANES) {
            largest = larger(largest, (floats)((words)load(x + i) & 0x7fffffff));
            sum += load(x + i) * 0;
        }
        poison += sum;
        float extreme = lane_max(largest), inverse = 127 / MAX(extreme, 1e-30f);
        uint8_t *term = record + format.block;
        LOOP (int group = 0; group < format.block; group += format.group, term += 4) {
            floats codes = {0};
            UNROLLED (int i = 0; i < format.group; i += LANES) {
                floats shifted = multiply_add(load(x + group + i), splat(inverse), splat(ROUNDER));
                store_bytes((int8_t *)record + group + i, (ints)((words)shifted - (words)splat(ROUNDER)));
                codes += shifted - ROUNDER;
            }
            float total = lane_sum(codes);
            int32_t start = total == total ? -format.offset * (int32_t)total : 0;
            memcpy(term, format.has_minimum ? (void *)&total : &start, 4);
        }
        float scale = extreme * (1 / 127.f) + (width == format.block ? lane_sum(poison) : 0);
        memcpy(term, &scale, 4);
    }
}

// Row `row` of `rows`, into its place among them at `prepared`.
static void prepare(int type, const float *x, int width, int row, int rows, uint8_t *prepared) {
    int first = row - row % tile_rows(type);
    uint8_t *record = prepared + first * prepared_row_bytes(type, width) + (row - first) * record_bytes(type);
    int stride = MIN(tile_rows(type), rows - first) * record_bytes(type);
    switch (type) {
#define QUANTIZE(name, ...) \
    case name:              \
        return quantize(name, x, width, record, stride);
        QUANTIZED_TYPES(QUANTIZE)
    default:
        for (int i = 0; i < width; i += LANES)
            store(record + i / PANEL * stride + i % PANEL * 4, load_first(x + i, width - i));
    }
}
