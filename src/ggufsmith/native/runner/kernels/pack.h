// From rows as GGUF stores them to panels.
#pragma once

#include "formats.h"

// Where the three parts of a block start in a file.
struct parts {
    int units, scales, codes;
};

INLINE struct parts parts_of(int type) {
    switch (type) {
    case Q2_K:
        return (struct parts){80, 0, 16};
    case Q3_K:
        return (struct parts){108, 96, 0};
    case Q6_K:
        return (struct parts){208, 192, 0};
    default:
        return (struct parts){0, FORMATS[type].unit_bytes, header_bytes(type)};
    }
}

// Byte j of the 16 from `at` holds weights j and j + 16.
INLINE words nibbles(struct strip strip, int at, int step) {
    return bits_of(word_at(strip, at + step % 4 * 4), step / 4 * 4, 4, 0);
}

// The codes of weights 32 * slice + 4 * step and the next three, from a block's interleaved codes.
INLINE words stored_codes(int type, struct strip strip, int slice, int step) {
    int column = 4 * step, half = slice >> 2, quarter = slice & 3;
    switch (type) {
    case Q5_0:
    case Q5_1: {  // bit j of the first word is weight j's fifth
        words four = word_at(strip, 0) >> column & 15;
        return nibbles(strip, 4, step) | bits_of(four | four << 7 | four << 14 | four << 21, 0, 1, 4);
    }
    case Q8_0:
        return word_at(strip, column) ^ 0x01010101u * BYTE_BIAS;
    case Q2_K:
        return bits_of(word_at(strip, 32 * half + column), 2 * quarter, 2, 0);
    case Q3_K:
        return bits_of(word_at(strip, 32 + 32 * half + column), 2 * quarter, 2, 0) |
               bits_of(word_at(strip, column), slice, 1, 0) << 2;
    case Q4_K:
        return bits_of(word_at(strip, 32 * (slice >> 1) + column), 4 * (slice & 1), 4, 0);
    case Q5_K:
        return bits_of(word_at(strip, 32 + 32 * (slice >> 1) + column), 4 * (slice & 1), 4, 0) |
               bits_of(word_at(strip, column), slice, 1, 0) << 4;
    case Q6_K:
        return bits_of(word_at(strip, 64 * half + 32 * (slice & 1) + column), 2 * (slice & 2), 4, 0) |
               bits_of(word_at(strip, 128 + 32 * half + column), 2 * quarter, 2, 0) << 4;
    default:
        return nibbles(strip, 16 * slice, step);
    }
}

// Bytes [at, at + count) of each row, in fields of `size` bytes.
INLINE void interleave(const uint8_t *const rows[PANEL], size_t at, size_t count, int size, uint8_t *out) {
    for (size_t end = at + count; at < end; at += size, out += PANEL * size)
        UNROLLED (int row = 0; row < PANEL; row++) memcpy(out + row * size, rows[row] + at, size);
}

static void interleave_halves(const uint8_t *const rows[PANEL], size_t at, size_t count, uint8_t *out) {
    interleave(rows, at, count, 2, out);
}

static void interleave_words(const uint8_t *const rows[PANEL], size_t at, size_t count, uint8_t *out) {
    interleave(rows, at, count, 4, out);
}

INLINE void pack_block(int type, const uint8_t *const rows[PANEL], size_t at, uint8_t *out) {
    struct format format = FORMATS[type];
    struct parts parts = parts_of(type);
    int header = header_bytes(type);
    words codes[256 / 4 * STRIPS];
    if (header == 1) {
        interleave(rows, at, 1, 1, out);
    } else {
        interleave_halves(rows, at + parts.units, format.unit_bytes, out);
        interleave_words(rows, at + parts.scales, header - format.unit_bytes, out + format.unit_bytes * PANEL);
    }
    interleave_words(rows, at + parts.codes, format.bytes - header, (uint8_t *)codes);
    LOOP (int i = 0; i < format.block / SLICE * STRIPS; i++) {
        int slice = i / STRIPS, s = i % STRIPS;
        words packed[8] = {0};
        UNROLLED (int step = 0; step < STEPS; step++) {
            words code = stored_codes(type, (struct strip){(uint8_t *)codes, s}, slice, step);
            EACH_PIECE {
                struct piece piece = piece_of(format.bits, step, index);
                packed[piece.word] |= bits_of(code, piece.to, piece.count, piece.bit);
            }
        }
        UNROLLED (int word = 0; word < format.bits; word++)
            store(out + (header + 4 * (slice * format.bits + word)) * PANEL + s * sizeof(words), (floats)packed[word]);
    }
}

// The last row fills what is left of the last panel.
static void pack(int type, int width, int count, const uint8_t *stored, uint8_t *out) {
    size_t row_bytes = stored_bytes(type, width);
    for (int first = 0; first < count; first += PANEL, out += PANEL * row_bytes) {
        const uint8_t *rows[PANEL];
        for (int i = 0; i < PANEL; i++) rows[i] = stored + MIN(first + i, count - 1) * row_bytes;
        switch (type) {
#define PACK_BLOCKS(name, ...)                                            \
    case name:                                                            \
        for (size_t at = 0; at < row_bytes; at += FORMATS[name].bytes)    \
            pack_block(name, rows, at, out + at * PANEL);                 \
        break;
            QUANTIZED_TYPES(PACK_BLOCKS)
        case F32:
            interleave_words(rows, 0, row_bytes, out);
            break;
        default:
            interleave_halves(rows, 0, row_bytes, out);
        }
    }
}
