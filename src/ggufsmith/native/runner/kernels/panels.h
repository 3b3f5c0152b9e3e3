// How a panel of each weight type is laid out, and read.
//
// A panel is PANEL rows of a matrix, interleaved field by field, so that a lane is a row and no
// product needs a sum across lanes. The field at byte `at` of a row's block becomes PANEL such
// fields from byte `at * PANEL` on. Here are rows a to d of Q4_0, if PANEL were 4. A letter is a byte:
//
//   file    aa aaaa aaaa aaaa aaaa | a's next block ...   bb bbbb bbbb bbbb bbbb | ...
//   panel   aa bb cc dd  aaaa bbbb cccc dddd  aaaa bbbb cccc dddd  (two more words) | next blocks ...
//           F16 scales   word 0 of the codes  word 1
//                        '-strip-' '-strip-'  (a vector each, if LANES were 2)
//
// A block's fields come in the order in which a kernel wants them, because the processor's prefetcher
// loses half of the bandwidth on any other: the 16-bit units, the words of packed group scales, and
// then the codes, a slice of 32 at a time.
#pragma once

#include "formats.h"

#define EACH_STRIP UNROLLED (int s = 0; s < STRIPS; s++)

// One vector's worth of a panel, from some field on.
struct strip {
    const uint8_t *start;
    int index;
};

INLINE words word_at(struct strip strip, int at) {
    return (words)load(strip.start + at * PANEL + strip.index * sizeof(words));
}

INLINE halves half_at(struct strip strip, int at) {
    return load_halves(strip.start + at * PANEL + strip.index * sizeof(halves));
}

// In each byte, the `count` bits from bit `from`, moved to bit `to`.
INLINE words bits_of(words v, int from, int count, int to) {
    uint32_t mask = 0x01010101u * (((1u << count) - 1) << to);
    return (from >= to ? v >> (from - to) : v << (to - from)) & mask;
}

// A slice is `bits` words, and byte i of them holds the codes of weights 4 * step + i. Each word
// starts with as many whole codes as fit. Codes of 3, 5 or 6 bits are cut into pieces after that.
struct piece {
    int word, bit;  // where it is stored
    int count, to;  // its bits, and where they belong in the code
};

INLINE struct piece piece_of(int bits, int step, int index) {
    static const struct piece none = {0},
        three[2][2] = {{{0, 6, 2, 0}, {2, 6, 1, 2}}, {{1, 6, 2, 0}, {2, 7, 1, 2}}},
        five[3][3] = {{{0, 5, 3, 0}, {1, 5, 2, 3}},
                      {{2, 5, 3, 0}, {3, 5, 2, 3}},
                      {{4, 5, 3, 0}, {1, 7, 1, 3}, {3, 7, 1, 4}}};
    if (bits == 6) {  // three words for each group of 16
        int first = step / 4 * 3;
        if (step % 4 == 3) return (struct piece){first + index, 6, 2, 2 * index};
        return index ? none : (struct piece){first + step % 4, 0, 6, 0};
    }
    int per_word = 8 / bits, cut = step - per_word * bits;
    if (cut < 0) return index ? none : (struct piece){step / per_word, step % per_word * bits, bits, 0};
    return bits == 5 ? five[cut][index] : index < 2 ? three[cut][index] : none;
}

#define EACH_PIECE UNROLLED (int index = 0; index < 3; index++)

// With a codebook, a look-up finds two points for each row, one in each half of a lane. A block is
//   d, then the multiples, four bits each;
//   for each look-up in turn, the high bits of its indices, with IQ1's sign bit above them;
//   for each slice, the low bytes of the indices, two look-ups to a word, and but for IQ1 a word of
//   signs. That of byte i in step s is bit 8 * i + 4 * (s % 2) + s / 2.
INLINE int look_ups(int type) { return SLICE / 2 / FORMATS[type].book->dimensions; }  // in a slice

INLINE bool shifted(int type) { return FORMATS[type].book->signs >= SPAN_SHIFT; }

INLINE int high_bits(int type) { return __builtin_ctz(FORMATS[type].book->count) - 8 + shifted(type); }

INLINE int high_bits_start(int type) { return 2 + FORMATS[type].multiples / 2; }

INLINE words high_bits_at(int type, struct strip block, unsigned look_up) {
    unsigned bit = look_up * high_bits(type);
    return word_at(block, high_bits_start(type) + bit / 16 * 4) >> bit % 16;
}

// Those of a whole block, [look-up][strip]. They pass through memory into scalar registers, which
// stalls a look-up that follows at once.
enum { MOST_INDICES = 256 / 8 * STRIPS };

INLINE void unpack_indices(int type, const uint8_t *block, words *out) {
    const uint8_t *start = block + header_bytes(type) * PANEL;
    LOOP (int number = 0; number < 256 / SLICE; number++, start += 4 * FORMATS[type].bits * PANEL) {
        EACH_STRIP {
            words high = high_bits(type) ? high_bits_at(type, (struct strip){block, s}, number * look_ups(type)) : (words){0};
            UNROLLED (int i = 0; i < look_ups(type); i++) {
                words low = word_at((struct strip){start, s}, i / 2 * 4) >> i % 2 * 8 & 0x00ff00ff;
                int shift = 8 - i * high_bits(type);
                out[i * STRIPS + s] = low | (high << shift & 0x10001u * (FORMATS[type].book->count - 256));
            }
        }
        out += look_ups(type) * STRIPS;
    }
}

// Reads the steps of a slice, in order.
struct slice {
    struct strip strip;
    // With a codebook: its indices and high bits, the last look-up, and two steps' codes.
    const words *indices;
    words high, points, pair;
};

INLINE struct slice open_slice(int type, struct strip block, const words *indices, int number, const uint8_t *start) {
    struct slice slice = {.strip = {start, block.index}};
    if (!FORMATS[type].book) return slice;
    slice.indices = indices + number * look_ups(type) * STRIPS + block.index;
    if (shifted(type)) slice.high = high_bits_at(type, block, number * look_ups(type));
    return slice;
}

INLINE words digits_and_signs(int type, struct slice *slice, int step) {
    const struct codebook *book = FORMATS[type].book;
    int sign_bit = digit_bits(book);
    uint32_t mask = sign_bit == 3 ? 0x0f0f0f0f : ~0u;  // `look_up` itself ignores three bits of the other nibble
    if (step % 2) return slice->pair >> 4 & mask;
    int steps = STEPS / look_ups(type), which = step / steps;
    if (step % steps == 0) slice->points = look_up_halves(book->points, book->count, slice->indices + which * STRIPS);
    words digits = steps == 2 ? slice->points : slice->points >> step % steps & 0x33333333, signs;
    if (shifted(type)) {
        words set = slice->high >> (4 * which + 3) & 0x10001;
        signs = (set << 16) - set;
    } else {
        words all = word_at(slice->strip, 2 * look_ups(type));
        signs = sign_bit >= step / 2 ? all << (sign_bit - step / 2) : all >> 1;
    }
    slice->pair = digits | (signs & 0x11111111u << sign_bit);
    return slice->pair & mask;
}

// Those of a step's four weights, as `dot_step` takes them.
INLINE words levels_at(int type, struct slice *slice, int step) {
    if (FORMATS[type].book) return look_up(FORMATS[type].levels, digits_and_signs(type, slice, step));
    words codes = {0};
    EACH_PIECE {
        struct piece piece = piece_of(FORMATS[type].bits, step, index);
        int to = piece.to + (type == Q1_0);  // whose levels are 0 and 2
        if (piece.count) codes |= bits_of(word_at(slice->strip, 4 * piece.word), piece.bit, piece.count, to);
    }
    return FORMATS[type].levels ? look_up(FORMATS[type].levels, codes) : codes;
}

INLINE ints byte_of(words v, int index) { return (ints)(v >> 8 * index & 0xff); }

// A group's scale and minimum, as whole multiples of its block's units.
struct multiples {
    ints scale, minimum;
};

// Of the block at `strip`.
INLINE struct multiples multiples_at(int type, struct strip strip, int group) {
    int word = group / 4, byte = group % 4;
    ints scale = 1 + (ints){0}, minimum = scale;
    if (FORMATS[type].book) {
        int which = group * FORMATS[type].group * FORMATS[type].multiples / 256;
        scale |= (ints)(word_at(strip, 2 + which / 8 * 4) >> which % 8 * 4 & 15) << 1;
    }
    switch (type) {
    case Q2_K: {
        words both = word_at(strip, 4 + 4 * word) >> 8 * byte;
        scale = (ints)(both & 15);
        minimum = (ints)(both >> 4 & 15);
        break;
    }
    case Q3_K: {
        words low = bits_of(word_at(strip, 2 + word % 2 * 4), word / 2 * 4, 4, 0);
        scale = byte_of(low | bits_of(word_at(strip, 10), 2 * word, 2, 4), byte) - 32;
        break;
    }
    case Q4_K:
    case Q5_K: {
        words a = word_at(strip, 4), b = word_at(strip, 8), c = word_at(strip, 12);
        scale = byte_of(word ? bits_of(c, 0, 4, 0) | bits_of(a, 6, 2, 4) : bits_of(a, 0, 6, 0), byte);
        minimum = byte_of(word ? bits_of(c, 4, 4, 0) | bits_of(b, 6, 2, 4) : bits_of(b, 0, 6, 0), byte);
        break;
    }
    case Q6_K:
        scale = (ints)(word_at(strip, 2 + 4 * word) << (24 - 8 * byte)) >> 24;
        break;
    case IQ4_XS: {
        words high = from_halves(half_at(strip, 2)) >> 2 * group & 3;
        scale = (ints)((word_at(strip, 4) >> 4 * group & 15) | high << 4) - 32;
        break;
    }
    }
    return (struct multiples){scale, minimum};
}

struct factors {
    floats scale, minimum;
};

INLINE struct factors units_at(int type, struct strip strip) {
    struct factors units = {from_f16(half_at(strip, 0)), splat(0)};
    if (FORMATS[type].book) units.scale *= FORMATS[type].level_unit;
    if (FORMATS[type].has_minimum) units.minimum = from_f16(half_at(strip, 2)) * (short_blocks(type) ? 1.f : -1.f);
    return units;
}

// Both are exact: an F16 times a number of at most 8 bits.
INLINE struct factors factors_at(int type, struct strip strip, int group) {
    switch (type) {
    case MXFP4: {  // 2^(e - 128), and 0 for the two that no normal float holds
        ints exponent = (ints)from_bytes(strip.start + strip.index * LANES) - 1;
        return (struct factors){(floats)((words)(exponent & (exponent > 0)) << 23), splat(0)};
    }
    case NVFP4: {  // half of an E4M3 whose sign is ignored, and 0 for its NaN
        ints stored = byte_of(word_at(strip, 0), group), exponent = stored >> 3 & 15;
        ints mantissa = ((stored & 7) | ((exponent > 0) & 8)) & (stored != 0x7f);
        floats power = (floats)((exponent - (exponent == 0) + 127 - 11) << 23);
        return (struct factors){to_floats(mantissa) * power, splat(0)};
    }
    }
    struct factors units = units_at(type, strip);
    struct multiples multiples = multiples_at(type, strip, group);
    return (struct factors){to_floats(multiples.scale) * units.scale, to_floats(multiples.minimum) * units.minimum};
}

INLINE floats floats_at(int type, struct strip strip) {
    if (type == F32) return (floats)word_at(strip, 0);
    if (type == F16) return from_f16(half_at(strip, 0));
    return (floats)(from_halves(half_at(strip, 0)) << 16);
}
