// 64-bit Arm. Compiled twice: with the dot product instructions, and without.
#include <arm_neon.h>

#define LANES 4
#define STRIPS 4
#define CODE_TILE 3
#define FLOAT_TILE 6
#define BYTE_BIAS 0
#include "../kernels/vector.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
INLINE floats larger(floats a, floats b) { return vmaxq_f32(a, b); }
INLINE floats smaller(floats a, floats b) { return vminq_f32(a, b); }
INLINE float lane_sum(floats v) { return vaddvq_f32(v); }
INLINE float lane_max(floats v) { return vmaxvq_f32(v); }
INLINE floats from_f16(halves v) { return vcvt_f32_f16((float16x4_t)v); }
INLINE halves to_f16(floats v) { return (halves)vcvt_f16_f32(v); }
INLINE words from_halves(halves v) { return vmovl_u16(v); }
INLINE words from_bytes(const uint8_t *at) { return (words){at[0], at[1], at[2], at[3]}; }

INLINE void store_bytes(int8_t *out, ints v) {
    int16x4_t shorts = vmovn_s32(v);
    int8x8_t bytes = vmovn_s16(vcombine_s16(shorts, shorts));
    memcpy(out, &bytes, LANES);
}

INLINE words look_up(const int8_t table[16], words bytes) {
    return (words)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)(bytes & 0x0f0f0f0f));
}

INLINE words look_up_halves(const uint16_t *table, int count, const words *indices) {
    return (words)look_up_eight(table, indices, 0);
}

INLINE int dot_steps(int bits) { return 8; }
INLINE ints dot_begin(ints sum) { return sum; }
INLINE ints dot_end(ints sum, ints partial) { return partial; }

INLINE ints dot_step(ints partial, words codes, ints x, int bits) {
    int8x16_t a = (int8x16_t)codes, b = (int8x16_t)x;
#ifdef __ARM_FEATURE_DOTPROD
    return vdotq_s32(partial, a, b);
#else
    // A pair of products is at most 2 * 128 * 127, which 16 bits hold.
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return vpadalq_s16(partial, pairs);
#endif
}

// The first of each pair, and then the second of each.
INLINE ints load_pairs(const int8_t *at) { return (ints)vmovl_s8(vtbl1_s8(vld1_s8(at), (int8x8_t){0, 2, 4, 6, 1, 3, 5, 7})); }

INLINE ints dot_pairs(ints sum, ints pairs, const void *x) {
    int16x8_t codes = (int16x8_t)pairs, both = (int16x8_t)load_repeated(x);
    return vmlal_high_laneq_s16(vmlal_laneq_s16(sum, vget_low_s16(codes), both, 0), codes, both, 1);
}

#include "../kernels/table.h"

#ifdef WITH_DOTPROD
const struct kernels kernels_neon_dotprod = KERNELS("neon-dotprod");
#else
const struct kernels kernels_neon = KERNELS("neon");
#endif
