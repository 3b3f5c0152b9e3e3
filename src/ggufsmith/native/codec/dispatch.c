#include "codec.h"

#ifdef __x86_64__
#include <cpuid.h>

/* Older compilers' __builtin_cpu_supports does not know it. */
static bool has_f16c(void) {
    unsigned a, b, c, d;
    return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}
#endif

extern const struct codec codec_scalar, codec_avx2, codec_avx512;

const struct codec *codec_available(int index) {
    if (index == 0) return &codec_scalar;
#ifdef __x86_64__
    if (index == 1 && __builtin_cpu_supports("avx2") && has_f16c()) return &codec_avx2;
    if (index == 2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        return &codec_avx512;
#endif
    return NULL;
}
