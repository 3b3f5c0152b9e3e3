// From a panel's blocks to the form that a tile multiplies.
//
// Many rows pay for unpacking a panel once. A block is then `wide`: its factors, and then its levels
// as bytes, [slice][step][strip]. The factors are [group][scale, minimum][strip]. With `whole_sums`
// they are, for each strip: a group's multiple in both halves of a lane, for every group; the
// minimums' multiples, two groups to a lane; and the block's units.
#pragma once

#include "panels.h"

// Past the end of a buffer, this does no harm.
INLINE void prefetch(uintptr_t from, int bytes) {
    UNROLLED (int i = 0; i < bytes; i += 64) __builtin_prefetch((const void *)(from + i));
}

// While a kernel computes, the processor's own prefetcher keeps too few lines on their way. Tiles of
// more rows are slower, and gain from more.
INLINE void fetch_ahead(const uint8_t *at, int bytes, int rows) {
    prefetch((uintptr_t)at + FETCH_AHEAD + (rows == 1 ? 0 : 1024), bytes);
}

INLINE int group_count(int type) { return FORMATS[type].block / FORMATS[type].group; }

INLINE int factor_count(int type) {
    int groups = group_count(type), minimums = FORMATS[type].has_minimum * (whole_sums(type) ? groups / 2 + 1 : groups);
    return (groups + whole_sums(type) + minimums) * STRIPS;
}

INLINE floats in_halves(ints low, ints high) { return (floats)(((words)low & 0xffff) | (words)high << 16); }

INLINE void unpack_multiples(int type, struct strip block, floats *out) {
    int groups = group_count(type), pairs = FORMATS[type].has_minimum * groups / 2;
    UNROLLED (int group = 0; group < groups; group += 2) {
        struct multiples even = multiples_at(type, block, group), odd = multiples_at(type, block, group + 1);
        out[group * STRIPS] = in_halves(even.scale, even.scale);
        out[(group + 1) * STRIPS] = in_halves(odd.scale, odd.scale);
        if (pairs) out[(groups + group / 2) * STRIPS] = in_halves(even.minimum, odd.minimum);
    }
    struct factors units = units_at(type, block);
    out[(groups + pairs) * STRIPS] = units.scale;
    if (pairs) out[(groups + pairs + 1) * STRIPS] = units.minimum;
}

INLINE void unpack_factors(int type, const uint8_t *block, floats *out) {
    if (whole_sums(type)) {
        EACH_STRIP unpack_multiples(type, (struct strip){block, s}, out + s);
        return;
    }
    UNROLLED (int group = 0; group < group_count(type); group++) {
        EACH_STRIP {
            struct factors factors = factors_at(type, (struct strip){block, s}, group);
            out[s] = factors.scale;
            if (FORMATS[type].has_minimum) out[STRIPS + s] = factors.minimum;
        }
        out += (1 + FORMATS[type].has_minimum) * STRIPS;
    }
}

INLINE void widen(int type, const uint8_t *panel, int width, floats *out) {
    struct format format = FORMATS[type];
    for (; width > 0; width -= format.block) {
        const uint8_t *block = panel;
        words indices[MOST_INDICES];
        if (format.book) unpack_indices(type, block, indices);
        unpack_factors(type, block, out);
        out += factor_count(type);
        panel += header_bytes(type) * PANEL;
        LOOP (int i = 0; i < format.block / SLICE; i++, panel += 4 * format.bits * PANEL) {
            fetch_ahead(panel, 4 * format.bits * PANEL, CODE_TILE);
            struct slice slices[STRIPS];
            EACH_STRIP slices[s] = open_slice(type, (struct strip){block, s}, indices, i, panel);
            UNROLLED (int step = 0; step < STEPS; step++)
                EACH_STRIP *out++ = (floats)levels_at(type, slices + s, step);
        }
    }
}
