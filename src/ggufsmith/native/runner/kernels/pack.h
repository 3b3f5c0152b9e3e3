// From rows as a file stores them to panels.
#pragma once

#include "formats.h"

// Q5's fifth bit of weight 4 * step + i moves to bit `step` of byte i, beside its other four.
INLINE words transposed_bits(words v) {
    words moved = {0};
    UNROLLED (int i = 0; i < 4; i++) {
        words byte = v >> i & 0x11111111;
        byte = (byte | byte >> 3) & 0x03030303;
        byte = (byte | byte >> 6) & 0x000f000f;
        moved |= ((byte | byte >> 12) & 0xff) << 8 * i;
    }
    return moved;
}

// One field of `size` bytes, from each row.
INLINE void interleave(const uint8_t *const rows[PANEL], size_t at, int size, uint8_t *panel) {
    UNROLLED (int row = 0; row < PANEL; row++)
        memcpy(panel + at * PANEL + row * size, rows[row] + at, size);
}

static void pack_panel(int type, size_t row_bytes, const uint8_t *const rows[PANEL], uint8_t *panel) {
    struct format format = FORMATS[type];
    for (size_t block = 0; block < row_bytes; block += format.bytes) {
        for (int at = 0; at < format.bytes;) {
            bool word = format.words_from <= at && at < format.words_to;
            if (word) interleave(rows, block + at, 4, panel);
            else interleave(rows, block + at, 2, panel);
            at += word ? 4 : 2;
        }
        if (format.block == SLICE && format.bits == 5) {
            uint8_t *bits = panel + (block + format.words_from) * PANEL;
            for (int strip = 0; strip < STRIPS; strip++, bits += sizeof(words))
                store(bits, (floats)transposed_bits((words)load(bits)));
        }
    }
}

// The last row fills what is left of the last panel.
static void pack(int type, int width, int count, const uint8_t *stored, uint8_t *out) {
    size_t row_bytes = stored_bytes(type, width);
    for (int first = 0; first < count; first += PANEL) {
        const uint8_t *rows[PANEL];
        for (int i = 0; i < PANEL; i++) rows[i] = stored + MIN(first + i, count - 1) * row_bytes;
        pack_panel(type, row_bytes, rows, out + first * row_bytes);
    }
}
