/* Encodes MXFP4, whose scale is a power of two. */
#pragma once

#include "pack.h"
#include "panel.h"

INLINE ints e2m1_code(floats level) {
    ints code = {0};
    for (int i = 1; i < 8; i++) code -= magnitude(level) > (E2M1[i - 1] + E2M1[i]) / 2;
    return code | ((level < 0) & (code > 0) & 8);
}

static bool encode_mxfp4(struct panel *panel, int first, struct group weights, words *bytes) {
    const struct format *f = &FORMATS[MXFP4];
    floats extreme = greater(magnitude(extreme_of(weights.x, f->group)), all(0x1p-100f));
    floats power = (floats)((words)extreme & 0x7f800000);
    struct best best = {.loss = all(INFINITY)};
    /* The extreme lands on a level from 4 to 8, from 8 to 16, or from 16 to 32. */
    for (float share = 0.25f; share > 0.05f; share /= 2) {
        floats scale = power * share, inverse = 1 / scale, loss = ZERO;
        for (int i = 0; i < f->group; i++) {
            floats level = weights.x[i] * inverse;
            floats error = (level - look_up(E2M1, e2m1_code(level))) * share;
            loss += weights.cost[i] * error * error;
        }
        keep_better(&best, (struct grid){scale, ZERO}, loss);
    }
    words codes[32];
    floats scale = best.grid.scale, inverse = 1 / scale;
    for (int i = 0; i < f->group; i++) {
        ints code = e2m1_code(weights.x[i] * inverse);
        codes[i] = (words)code;
        if (panel->upper) settle(panel, first + i, first + f->group, scale * look_up(E2M1, code));
    }
    if (panel->upper) pass_on(panel, first, first + f->group);
    bytes[0] = ((words)scale >> 23) + 1;
    write_integers(&f->codes, codes, f->weights, bytes);
    return true;
}
