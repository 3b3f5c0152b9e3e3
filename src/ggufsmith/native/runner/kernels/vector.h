// The vector types that all kernels are written in, with C's operators working lane by lane.
//
// A file under isa/ defines
//   LANES             32-bit lanes in a vector
//   STRIPS            vectors side by side in a panel
//   CODE_TILE         tokens that meet a quantized panel at once: as many as the registers hold
//   FLOAT_TILE        the same for a panel of floats
//   BYTE_BIAS         128 if `dot_step` takes 8-bit codes unsigned, 0 if signed
//   HALF_SUMS         optional: 1 if `dot_step` keeps two wrapping 16-bit sums in each lane
//   FETCH_AHEAD       optional: bytes between the weights in use and those that are prefetched
// and then the functions declared below.
#pragma once

#ifndef HALF_SUMS
#define HALF_SUMS 0
#endif
#ifndef FETCH_AHEAD
#define FETCH_AHEAD 1536  // measured on Zen 3
#endif

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16") for
#define LOOP _Pragma("GCC unroll 1") for
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { PANEL = STRIPS * LANES };

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

INLINE floats multiply_add(floats a, floats b, floats c);
INLINE floats larger(floats a, floats b);   // b if either is NaN
INLINE floats smaller(floats a, floats b);  // likewise
INLINE float lane_sum(floats v);
INLINE float lane_max(floats v);
INLINE floats from_f16(halves v);
INLINE halves to_f16(floats v);
INLINE words from_halves(halves v);
INLINE words from_bytes(const uint8_t *at);  // LANES of them
INLINE void store_bytes(int8_t *out, ints v);  // lanes in [-127, 127]
INLINE words look_up(const int8_t table[16], words bytes);  // each below 128; its low four bits count
INLINE words look_up_halves(const uint16_t *table, int count, const words *indices);  // two in each lane

// sum + the products of the four bytes in each lane of `codes` and of `x`, over several steps:
// dot_end(sum, dot_step(... dot_step(dot_begin(sum), ...))). The codes have `bits` bits, and at
// most dot_steps(bits) steps lie between the two ends.
INLINE int dot_steps(int bits);
INLINE ints dot_begin(ints sum);
INLINE ints dot_step(ints partial, words codes, ints x, int bits);
INLINE ints dot_end(ints sum, ints partial);
#if HALF_SUMS
INLINE ints dot_scaled(ints sum, ints partial, ints multiples);  // dot_end, with each half times its multiple
#else
INLINE ints dot_scaled(ints sum, ints partial, ints multiples) { __builtin_unreachable(); }
#endif

// sum + the products of two signed bytes for each lane with the two 16-bit halves of the word at `x`:
// dot_pairs(sum, load_pairs(bytes), x). How the pairs lie between the two is the table's choice.
INLINE ints load_pairs(const int8_t *at);
INLINE ints dot_pairs(ints sum, ints pairs, const void *x);

INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }

INLINE floats splat(float value) { return value - (floats){0}; }

INLINE floats to_floats(ints v) { return __builtin_convertvector(v, floats); }

INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

INLINE ints lane_numbers(void) {
    ints numbers = {0};
    UNROLLED (int i = 0; i < LANES; i++) numbers[i] = i;
    return numbers;
}

// Loads and stores take any alignment.
INLINE floats load(const void *from) {
    floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE halves load_halves(const void *from) {
    halves v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE ints load_repeated(const void *from) {
    int32_t value;
    memcpy(&value, from, sizeof value);
    return value + (ints){0};
}

INLINE void store(void *to, floats v) { memcpy(to, &v, sizeof v); }

// `look_up_halves` for four lanes from `first` on, an entry at a time. That is twice as fast as AVX2's gather.
typedef uint16_t eight_halves __attribute__((vector_size(16)));

INLINE eight_halves look_up_eight(const uint16_t *table, const words *indices, int first) {
    eight_halves found = {0};
    UNROLLED (int i = 0; i < 4; i++) {
        uint32_t pair;
        memcpy(&pair, (const uint32_t *)indices + first + i, sizeof pair);
        __asm__("" : "+r"(pair));  // one load for both, since loads are the limit
        found[2 * i] = table[pair & 0xffff];
        found[2 * i + 1] = table[pair >> 16];
    }
    return found;
}

// For the end of a row: only the first `count` floats exist, and the other lanes are zero.
INLINE floats load_first(const float *from, int count) {
    if (count >= LANES) return load(from);
    float some[LANES] = {0};
    memcpy(some, from, count * sizeof(float));
    return load(some);
}

INLINE void store_first(float *to, floats v, int count) {
    if (count >= LANES) return store(to, v);
    float some[LANES];
    store(some, v);
    memcpy(to, some, count * sizeof(float));
}

// Adding this to a float of magnitude below 2^22 rounds it, and leaves the integer in the low bits.
#define ROUNDER 0x1.8p23f

// Relative error below 3e-7. The argument is clamped to where the result is a normal float.
INLINE floats exponential(floats x) {
    x = smaller(splat(87), larger(splat(-87), x));
    floats shifted = multiply_add(x, splat(1.44269504f), splat(ROUNDER)), n = shifted - ROUNDER;
    // x = n ln 2 + r, with ln 2 in two parts so that the first product is exact.
    floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
    static const float taylor[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    floats series = splat(1 / 720.f);
    UNROLLED (int i = 0; i < 6; i++) series = multiply_add(series, r, splat(taylor[i]));
    return series * (floats)(((words)shifted + 127) << 23);
}

// cap * tanh(x / cap)
INLINE floats capped(floats x, float cap) {
    floats e = exponential(x * (2 / cap));
    return (e - 1) / (e + 1) * cap;
}
