// What one core can do at most. Compiled for this processor; roofline.py runs it on each thread.
#include <stddef.h>
#include <stdint.h>

// Each instruction adds to an accumulator of its own, so none waits for another.
#define TWELVE(one) one(0) one(1) one(2) one(3) one(4) one(5) one(6) one(7) one(8) one(9) one(10) one(11)
#if defined(__AVX512VNNI__)
#define BYTES 64
#define FLOAT(i) "vfmadd231ps %%zmm14, %%zmm15, %%zmm" #i "\n"
#define INT8(i) "vpdpbusd %%zmm14, %%zmm15, %%zmm" #i "\n"
#define CLEAR "vzeroall"
#elif defined(__AVX2__)
#define BYTES 32
#define FLOAT(i) "vfmadd231ps %%ymm14, %%ymm15, %%ymm" #i "\n"
#define INT8(i) "vpmaddubsw %%ymm14, %%ymm15, %%ymm12\nvpaddw %%ymm12, %%ymm" #i ", %%ymm" #i "\n"
#define CLEAR "vzeroall"
#elif defined(__ARM_FEATURE_DOTPROD)
#define BYTES 16
#define FLOAT(i) "fmla v" #i ".4s, v14.4s, v15.4s\n"
#define INT8(i) "sdot v" #i ".4s, v14.16b, v15.16b\n"
#define CLEAR "movi v14.16b, 0"
#else
#error "the roofline needs AVX2, or NEON with dot product"
#endif

#ifdef __x86_64__
#define REGISTER(i) "xmm" #i,
#else
#define REGISTER(i) "v" #i,
#endif
#define RUN(code) __asm__ volatile(code ::: TWELVE(REGISTER) REGISTER(12) REGISTER(14) "memory")

// Both return how many multiply-adds they did.
int64_t multiply_floats(int64_t turns) {
    RUN(CLEAR);
    for (int64_t i = 0; i < turns; i++) RUN(TWELVE(FLOAT));
    return turns * 12 * BYTES / 4;
}

int64_t multiply_bytes(int64_t turns) {
    for (int64_t i = 0; i < turns; i++) RUN(TWELVE(INT8));
    return turns * 12 * BYTES;
}

// Returns how many bytes it read: `streams` equal parts side by side, prefetching `ahead` bytes ahead.
int64_t read_memory(const char *from, int64_t bytes, int64_t streams, int64_t ahead) {
    typedef int64_t vector __attribute__((vector_size(BYTES)));
    static volatile vector sink;
    vector sum = {0};
    int64_t part = bytes / streams / 64 * 64;
    for (const char *line = from; line < from + part; line += 64) {
        for (int64_t i = 0; i < streams * part; i += part) {
            __builtin_prefetch(line + i + ahead);
            for (int j = 0; j < 64; j += BYTES) sum ^= *(const vector *)(line + i + j);
        }
    }
    sink = sum;
    return streams * part;
}
