#include "codec.h"

extern const struct codec codec_scalar, codec_avx2, codec_avx512;

const struct codec *codec_available(int index) {
    if (index == 0) return &codec_scalar;
#ifdef __x86_64__
    if (index == 1 && __builtin_cpu_supports("avx2")) return &codec_avx2;
    if (index == 2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        return &codec_avx512;
#endif
    return NULL;
}
