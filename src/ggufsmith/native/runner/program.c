// Chooses the kernels, and runs a program's stages one after another.
#include "program.h"

#include "clock.h"

extern const struct kernels kernels_scalar, kernels_avx2, kernels_avx512, kernels_neon,
    kernels_neon_dotprod;

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_avx2(void) {
    unsigned a, b, c, d;
    bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static bool has_dotprod(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__aarch64__) && defined(__APPLE__)
static bool has_dotprod(void) { return true; }  // since the M1
#elif defined(__aarch64__)
static bool has_dotprod(void) { return false; }
#endif

const struct kernels *usable_kernels(int index) {
    const struct kernels *usable[3];
    int count = 0;
#if defined(__x86_64__)
    if (has_avx512()) usable[count++] = &kernels_avx512;
    if (has_avx2()) usable[count++] = &kernels_avx2;
#elif defined(__aarch64__)
    if (has_dotprod()) usable[count++] = &kernels_neon_dotprod;
    usable[count++] = &kernels_neon;
#endif
    usable[count++] = &kernels_scalar;
    return index < count ? usable[index] : NULL;
}

void find_output_runs(struct batch *batch, struct run *room) {
    const struct run *run = batch->runs;
    int count = 0;
    for (int i = 0; i < batch->output_count; i++) {
        int row = batch->outputs[i];
        while (row < run->first) run--;
        while (row >= run->first + run->count) run++;
        if (i == 0 || row == run->first || row != batch->outputs[i - 1] + 1)
            room[count++] = (struct run){i, run->start + row - run->first, 0, run->caches, run->states};
        room[count - 1].count++;
    }
    batch->output_runs = room;
    batch->output_run_count = count;
}

static void run_task(const void *context, int task, void *scratch) {
    const struct launch *launch = context;
    launch->run(launch, task, scratch);
}

int run_stages(const struct kernels *kernels, struct pool *pool, const struct stage *stages,
               int count, const struct batch *batch) {
    int64_t deadline = nanoseconds() + 100000000;
    int threads = pool_start(pool), done = 0;
    do {
        const struct stage *stage = &stages[done++];
        int rows = stage->selected ? batch->output_count : batch->tokens;
        if (rows == 0) continue;
        struct launch launch = {.stage = stage, .batch = batch, .rows = rows, .threads = threads};
        launch.runs = stage->selected ? batch->output_runs : batch->runs;
        launch.run_count = stage->selected ? batch->output_run_count : batch->run_count;
        kernels->divide(&launch);
        if (!pool_reserve(pool, launch.scratch_bytes)) return 0;
        pool_run(pool, run_task, &launch, launch.tasks);
    } while (done < count && nanoseconds() < deadline);
    return done;
}
