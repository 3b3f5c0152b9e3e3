/* A block's numbers to its bytes. Each byte is a vector, with a row in each lane. */
#pragma once

#include "search.h"

INLINE void write_plane(struct plane plane, const words *restrict integers, int count, int shift,
                        words *restrict bytes) {
    const int per_byte = 8 / plane.bits;
    words *run = bytes + plane.at;
    for (int done = 0; done < count; done += per_byte * plane.span, run += plane.span)
#pragma GCC unroll 1
        for (int i = 0; i < plane.span; i++) {
            words byte = {0};
            for (int j = 0; j < per_byte; j++)
                byte |= (integers[done + j * plane.span + i] >> shift & ((1u << plane.bits) - 1))
                        << j * plane.bits;
            run[i] = byte;
        }
}

INLINE void write_integers(const struct integers *kind, const words *integers, int count,
                           words *bytes) {
    if (kind->planes[0].bits) write_plane(kind->planes[0], integers, count, 0, bytes);
    if (kind->planes[1].bits)
        write_plane(kind->planes[1], integers, count, kind->planes[0].bits, bytes);
}

INLINE void write_half(floats value, words *bytes) {
    words bits = half_bits(value);
    bytes[0] = bits & 0xff, bytes[1] = bits >> 8;
}

/* `codes` are as stored: less their bias. */
INLINE void pack_block(const struct format *f, const struct block *block, const words *codes,
                       words *bytes) {
    write_half(block->d, bytes + f->d_at);
    if (f->min_at) write_half(block->dmin, bytes + f->min_at);
    write_integers(&f->codes, codes, f->weights, bytes);
    if (group_count(f) == 1) return;

    words multiples[2 * MOST_GROUPS];
    for (int i = 0; i < multiple_count(f); i++)
        multiples[i] =
            (words)(__builtin_convertvector(block->multiples[i], ints) - bias(&f->multiples));
    write_integers(&f->multiples, multiples, multiple_count(f), bytes);
    if (!f->folded) return;
    memset(bytes + 4, 0, 12 * sizeof(words));
    for (const struct fold *fold = FOLDED; fold < FOLDED + 6; fold++)
        for (int i = 0; i < 4; i++)
            bytes[fold->at + i] |=
                (multiples[fold->first + i] >> fold->from & ((1u << fold->bits) - 1)) << fold->to;
}

/* Writes `count` bytes to each of `rows` rows. `bytes` has room for three more. */
INLINE void store_rows(words *bytes, int count, int rows, uint8_t *stored, size_t row_bytes) {
    words joined[MOST_PANEL_BYTES / 4 + LANES];
    uint8_t by_row[LANES][sizeof joined / LANES];
    const int word_count = (count + 3) / 4;
    memset(bytes + count, 0, 3 * sizeof(words));
    memset(joined + word_count, 0, (LANES - 1) * sizeof(words));
    for (int i = 0; i < word_count; i++, bytes += 4)
        joined[i] = bytes[0] | bytes[1] << 8 | bytes[2] << 16 | bytes[3] << 24;
    for (int i = 0; i < word_count; i += LANES)
        transpose(joined + i, sizeof(words), &by_row[0][4 * i], sizeof by_row[0]);
    for (int row = 0; row < rows; row++) memcpy(stored + row * row_bytes, by_row[row], count);
}
