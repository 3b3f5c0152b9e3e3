/* Stored blocks to floats, in loops that the compiler vectorizes. */
#pragma once

#include "floats.h"

INLINE float half_at(const uint8_t *bytes) {
    return from_half_bits((words){bytes[0] | bytes[1] << 8})[0];
}

INLINE void read_plane(struct plane plane, const uint8_t *restrict block, int count, int shift,
                       uint8_t *restrict integers) {
    const uint8_t *run = block + plane.at;
    for (int done = 0; done < count; run += plane.span)
#pragma GCC unroll 8
        for (int bit = 0; bit < 8; bit += plane.bits, done += plane.span)
#pragma GCC unroll 1
            for (int i = 0; i < plane.span; i++)
                integers[done + i] |= (run[i] >> bit & ((1 << plane.bits) - 1)) << shift;
}

INLINE void read_integers(const struct integers *kind, const uint8_t *block, int count,
                          uint8_t *integers) {
    memset(integers, 0, count);
    if (kind->planes[0].bits) read_plane(kind->planes[0], block, count, 0, integers);
    if (kind->planes[1].bits)
        read_plane(kind->planes[1], block, count, kind->planes[0].bits, integers);
}

INLINE void read_multiples(const struct format *f, const uint8_t *block, uint8_t *multiples) {
    read_integers(&f->multiples, block, multiple_count(f), multiples);
    if (!f->folded) return;
    for (const struct fold *fold = FOLDED; fold < FOLDED + 6; fold++)
        for (int i = 0; i < 4; i++)
            multiples[fold->first + i] |=
                (block[fold->at + i] >> fold->to & ((1 << fold->bits) - 1)) << fold->from;
}

INLINE void decode_blocks(const struct format *f, const uint8_t *restrict block, size_t count,
                          float *restrict values) {
    const int groups = group_count(f);
    for (; count; count -= f->weights, block += f->bytes) {
        uint8_t codes[MOST_WEIGHTS], multiples[2 * MOST_GROUPS];
        read_integers(&f->codes, block, f->weights, codes);
        if (groups > 1) read_multiples(f, block, multiples);
        float d = half_at(block + f->d_at), dmin = f->min_at ? half_at(block + f->min_at) : 0;
#pragma GCC unroll 1
        for (int g = 0; g < groups; g++, values += f->group) {
            float scale = d, min = -dmin;
            if (groups > 1) scale *= (int8_t)multiples[g] + bias(&f->multiples);
            if (groups > 1 && f->min_at) min = dmin * multiples[groups + g];
#pragma GCC unroll 1
            for (int i = 0; i < f->group; i++) {
                int code = (int8_t)codes[g * f->group + i] + bias(&f->codes);
                float value = scale * (f->curved ? CURVE[code] : (float)code);
                values[i] = f->min_at ? value - min : value;
            }
        }
    }
}

INLINE unsigned read_field(struct field field, const uint8_t *block, int i) {
    const int bit = first_bit(field, i), crosses = bit % 8 + field.bits > 8;
    unsigned pair = block[bit / 8] | block[bit / 8 + crosses] << 8;
    return pair >> bit % 8 & ((1u << field.bits) - 1);
}

INLINE void decode_span(const struct codebook *book, const uint8_t *block, int span, float scale,
                        float *values) {
    const int bits = digit_bits(book), points = SPAN / book->dimensions;
    unsigned signs = read_field(book->sign, block, span), digits = 0;
    if (book->signs == EVEN_SIGNS) signs |= __builtin_parity(signs) << 7;
    for (int p = 0; p < points; p++) {
        unsigned low = read_field(book->index[0], block, span * points + p);
        unsigned high = read_field(book->index[1], block, span * points + p);
        digits |= point_at(book, low | high << 8) << p * book->dimensions * bits;
    }
#pragma GCC unroll 8
    for (int i = 0; i < SPAN; i++) {
        float level = book->levels[digits >> i * bits & ((1 << bits) - 1)];
        if (book->signs >= SPAN_SHIFT) level += SHIFT - 2 * SHIFT * signs;
        else level *= (const float[]){1, -1}[signs >> i & 1];
        values[i] = scale * level;
    }
}

INLINE void decode_points(const struct format *f, const uint8_t *restrict block, size_t count,
                          float *restrict values) {
    for (; count; count -= f->weights, block += f->bytes) {
        unsigned half = 0;
        for (int i = 0; i < 4; i++) half |= read_field(f->book->d, block, i) << 4 * i;
        const float d = from_half_bits((words){half})[0];
        for (int at = 0; at < f->weights; at += SPAN, values += SPAN) {
            float scale = d * (2 * read_field(f->book->multiple, block, at / f->group) + 1);
            decode_span(f->book, block, at / SPAN, scale, values);
        }
    }
}

static void decode_mxfp4(const uint8_t *restrict block, size_t count, float *restrict values) {
    for (; count; count -= 32, block += 17, values += 32) {
        /* The two least scales are subnormal. */
        float scale = ((floats)(words){*block < 2 ? 0x200000u << *block : (*block - 1u) << 23})[0];
        for (int i = 0; i < 16; i++) {
            values[i] = scale * E2M1[block[1 + i] & 15];
            values[16 + i] = scale * E2M1[block[1 + i] >> 4];
        }
    }
}

static void decode(int type, const uint8_t *stored, size_t count, float *values) {
    if (type == F32) decode_floats(F32, stored, count, values);
    if (type == F16) decode_floats(F16, stored, count, values);
    if (type == BF16) decode_floats(BF16, stored, count, values);
    if (type == MXFP4) decode_mxfp4(stored, count, values);
    WITH_FORMAT(type, decode_blocks, stored, count, values)
    WITH_CODEBOOK(type, decode_points, stored, count, values)
}
