// From rows as GGUF stores them to panels.
#pragma once

#include "panels.h"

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
    case TQ1_0:
    case TQ2_0:
        return (struct parts){FORMATS[type].bytes - 2, 0, 0};
    default:
        return (struct parts){0, FORMATS[type].unit_bytes, header_bytes(type)};
    }
}

// Byte j of the 16 from `at` holds weights j and j + 16.
INLINE words nibbles(struct strip strip, int at, int step) {
    return bits_of(word_at(strip, at + step % 4 * 4), step / 4 * 4, 4, 0);
}

// A byte of TQ1_0 is a fraction of 256, and its digits in base 3 are codes. Runs of 32, 16 and 4 bytes
// each give all their first digits, and then the next.
INLINE words ternary_digits(struct strip strip, int column) {
    int run = column < 160 ? 32 : column < 240 ? 16 : 4, start = column < 160 ? 0 : column < 240 ? 32 : 48;
    column -= 5 * start;
    words bytes = word_at(strip, start + column % run), even = bytes, odd = bytes >> 8;
    uint32_t power = (const uint8_t[]){1, 3, 9, 27, 81}[column / run], low = 0x00ff00ff;
    return (((even & low) * power & low) * 3 >> 8 & low) | (((odd & low) * power & low) * 3 & ~low);
}

// Bit i of `four` as the lowest of byte i.
INLINE words spread_bits(words four) { return bits_of(four | four << 7 | four << 14 | four << 21, 0, 1, 0); }

// The codes of weights 32 * slice + 4 * step and the next three, from a block's interleaved codes.
INLINE words stored_codes(int type, struct strip strip, int slice, int step) {
    int column = 4 * step, half = slice >> 2, quarter = slice & 3;
    switch (type) {
    case Q5_0:
    case Q5_1:  // bit j of the first word is weight j's fifth
        return nibbles(strip, 4, step) | spread_bits(word_at(strip, 0) >> column & 15) << 4;
    case Q1_0:
        return spread_bits(word_at(strip, 4 * slice) >> column & 15);
    case Q2_0: {
        words four = word_at(strip, 8 * slice + step / 4 * 4) >> step % 4 * 8 & 0xff;
        return bits_of(four | four << 6 | four << 12 | four << 18, 0, 2, 0);
    }
    case NVFP4:
        return bits_of(word_at(strip, 16 * slice + step / 4 * 8 + step % 2 * 4), step / 2 % 2 * 4, 4, 0);
    case TQ1_0:
        return ternary_digits(strip, SLICE * slice + column);
    case TQ2_0:
    case Q2_K:
        return bits_of(word_at(strip, 32 * half + column), 2 * quarter, 2, 0);
    case Q8_0:
        return word_at(strip, column) ^ 0x01010101u * BYTE_BIAS;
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

// Integer i of a field, from a block whose words, from bit `first` on, are at `strip`.
INLINE words field_at(struct strip strip, int first, struct field field, int i) {
    if (!field.bits) return (words){0};
    int bit = first_bit(field, i) - first;
    return word_at(strip, bit / 32 * 4) >> bit % 32 & ((1u << field.bits) - 1);
}

// One strip's words, from those of the file.
INLINE void pack_points(int type, struct strip from, int first, words *out) {
    const struct codebook *book = FORMATS[type].book;
    words *high = out + FORMATS[type].multiples / 8, *slice = out + (header_bytes(type) - 2) / 4;
    LOOP (int i = 0; i < FORMATS[type].multiples; i++) out[i / 8] |= field_at(from, first, book->multiple, i) << i % 8 * 4;
    LOOP (int number = 0; number < 256 / SLICE; number++, slice += FORMATS[type].bits) {
        LOOP (int i = 0; i < 2 * look_ups(type); i++) {
            int point = 2 * look_ups(type) * number + i, bit = point / 2 * high_bits(type);
            words low = field_at(from, first, book->index[0], point);
            words above = low >> 8 | field_at(from, first, book->index[1], point);
            slice[i / 4] |= (low & 0xff) << (i % 2 * 16 + i / 2 % 2 * 8);
            if (shifted(type)) above |= field_at(from, first, book->sign, point) << 3;
            high[bit / 16] |= above << (i % 2 * 16 + bit % 16);
        }
        if (shifted(type)) continue;
        words signs = {0};  // by column
        LOOP (int span = 0; span < SLICE / SPAN; span++) {
            words eight = field_at(from, first, book->sign, SLICE / SPAN * number + span);
            words parity = eight ^ eight >> 4;
            parity ^= parity >> 2;
            if (book->signs == EVEN_SIGNS) eight |= ((parity ^ parity >> 1) & 1) << 7;
            signs |= eight << SPAN * span;
        }
        UNROLLED (int step = 0; step < STEPS; step++)
            UNROLLED (int byte = 0; byte < 4; byte++)
                slice[look_ups(type) / 2] |= (signs >> column_of(type, step, byte) & 1) << (8 * byte + step % 2 * 4 + step / 2);
    }
}

INLINE void pack_codebook_block(int type, const uint8_t *const rows[PANEL], size_t at, uint8_t *out) {
    struct format format = FORMATS[type];
    enum { MOST_WORDS = 27 };
    int skipped = format.bytes % 4, count = (format.bytes + format.padding) / 4;  // d, where it comes first
    words stored[MOST_WORDS * STRIPS];
    interleave_words(rows, at + skipped, format.bytes - skipped, (uint8_t *)stored);
    if (skipped) interleave_halves(rows, at, 2, out);
    LOOP (int s = 0; s < STRIPS; s++) {
        struct strip from = {(uint8_t *)stored, s};
        words packed[MOST_WORDS] = {0}, d = {0};
        pack_points(type, from, 8 * skipped, packed);
        for (int i = 0; i < count; i++) store(out + (2 + 4 * i) * PANEL + s * sizeof(words), (floats)packed[i]);
        if (skipped) continue;
        UNROLLED (int i = 0; i < 4; i++) d |= field_at(from, 0, format.book->d, i) << 4 * i;
        halves narrow = __builtin_convertvector(d, halves);
        memcpy(out + s * sizeof narrow, &narrow, sizeof narrow);
    }
}

// The last row fills what is left of the last panel.
static void pack(int type, int width, int count, const uint8_t *stored, uint8_t *out) {
    size_t row_bytes = stored_bytes(type, width);
    for (int first = 0; first < count; first += PANEL, out += PANEL * packed_bytes(type, width)) {
        const uint8_t *rows[PANEL];
        for (int i = 0; i < PANEL; i++) rows[i] = stored + MIN(first + i, count - 1) * row_bytes;
        switch (type) {
#define PACK_BLOCKS(name, ...)                                                      \
    case name:                                                                      \
        for (int column = 0; column < width; column += FORMATS[name].block) {       \
            uint8_t *block = out + PANEL * packed_bytes(name, column);              \
            size_t at = stored_bytes(name, column);                                 \
            if (FORMATS[name].book) pack_codebook_block(name, rows, at, block);     \
            else pack_block(name, rows, at, block);                                 \
        }                                                                           \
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
