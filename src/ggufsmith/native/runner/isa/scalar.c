// Any processor: no intrinsics. The compiler makes of these short vectors what it can.
#define LANES 4
#define STRIPS 2
#define CODE_TILE 2
#define FLOAT_TILE 4
#define BYTE_BIAS 0
#include "../kernels/vector.h"

typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t byte_pairs __attribute__((vector_size(4 * LANES)));

INLINE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }
INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats smaller(floats a, floats b) { return choose(a < b, a, b); }
INLINE float lane_sum(floats v) { return (v[0] + v[2]) + (v[1] + v[3]); }
INLINE float lane_max(floats v) { return MAX(MAX(v[0], v[2]), MAX(v[1], v[3])); }
INLINE words from_halves(halves v) { return __builtin_convertvector(v, words); }
INLINE words from_bytes(const uint8_t *at) { return (words){at[0], at[1], at[2], at[3]}; }

INLINE floats from_f16(halves v) {
    words bits = from_halves(v), magnitude = bits & 0x7fff;
    floats normal = (floats)((magnitude << 13) + ((127 - 15) << 23));
    floats value = choose(magnitude < 0x400, to_floats((ints)magnitude) * 0x1p-24f, normal);
    words not_finite = (words)(magnitude >= 0x7c00) & 0x7f800000;
    return (floats)((words)value | not_finite | (bits & 0x8000) << 16);
}

// Rounds to nearest even. The caller has clamped v to F16's range, but it may be NaN.
INLINE halves to_f16(floats v) {
    words magnitude = (words)v & 0x7fffffff;
    words normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    words small = (words)((floats)magnitude * 0x1p24f + ROUNDER) & 0x7ff;
    words bits = (words)choose((floats)magnitude < 0x1p-14f, (floats)small, (floats)normal);
    words nan = (words)(magnitude > 0x7f800000) & 0x7fff;
    return __builtin_convertvector(bits | nan | ((words)v >> 16 & 0x8000), halves);
}

INLINE void store_bytes(int8_t *out, ints v) {
    for (int i = 0; i < LANES; i++) out[i] = (int8_t)v[i];
}

static __attribute__((noinline)) words look_up_bytes(const int8_t table[16], words bytes) {
    uint8_t *each = (uint8_t *)&bytes;
    for (int i = 0; i < 4 * LANES; i++) each[i] = (uint8_t)table[each[i] & 15];
    return bytes;
}

INLINE words look_up(const int8_t table[16], words bytes) { return look_up_bytes(table, bytes); }

INLINE words look_up_halves(const uint16_t *table, int count, const words *indices) {
    return (words)look_up_eight(table, indices, 0);
}

INLINE int dot_steps(int bits) { return 8; }
INLINE ints dot_begin(ints sum) { return sum; }
INLINE ints dot_end(ints sum, ints partial) { return partial; }

INLINE ints dot_step(ints partial, words codes, ints x, int bits) {
    shorts even = ((shorts)((byte_pairs)codes << 8) >> 8) * ((shorts)((byte_pairs)x << 8) >> 8);
    shorts pairs = even + ((shorts)codes >> 8) * ((shorts)x >> 8);  // at most 2 * 128 * 127
    return partial + ((ints)((words)pairs << 16) >> 16) + ((ints)pairs >> 16);
}

INLINE ints load_pairs(const int8_t *at) { return (ints)from_halves(load_halves(at)); }

INLINE ints dot_pairs(ints sum, ints pairs, const void *x) {
    int16_t both[2];
    memcpy(both, x, sizeof both);
    return sum + ((ints)((words)pairs << 24) >> 24) * both[0] + ((ints)((words)pairs << 16) >> 24) * both[1];
}

#include "../kernels/table.h"

const struct kernels kernels_scalar = KERNELS("scalar");
