/* Rows of floats to stored blocks and back. The caller checks every size; nothing here allocates
 * or keeps state. Types are GGUF's ids. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Error feedback reaches this many columns in one call. A multiple of every block's length. */
#define CODEC_PANEL 256

struct codec_rows {
    const uint8_t *stored; /* [rows, width] of `type`, which is decoded a little at a time */
    int type;
    size_t rows, width;
    const float *importance; /* [width], finite and not negative; or NULL */
    const float *upper;      /* [width, width] for error feedback, if width <= CODEC_PANEL; or NULL */
};

struct codec {
    const char *isa;
    /* False, with `stored` undefined, if the type cannot hold one of the values. */
    bool (*encode)(int type, const struct codec_rows *source, uint8_t *stored);
    void (*decode)(int type, const uint8_t *stored, size_t count, float *values);
};

#define MOST_CODECS 3

/* The codecs that this processor can run, slowest first, then NULL. All write the same bytes. */
const struct codec *codec_available(int index);
