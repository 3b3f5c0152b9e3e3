// Each thread owns a range of a launch's tasks, so that it reads memory in one stream, and helps with
// the others' ranges when its own is done. A launch waits for its tasks and never for its threads: one
// that the system has not scheduled delays nobody.
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "clock.h"

enum {
    CACHE_LINE = 128,  // Apple's; and x86 fetches its lines of 64 in pairs
    // Long enough to bridge the stages of a step, since waking a thread takes tens of microseconds.
    SPIN_NANOSECONDS = 200000,
};

// A number that threads can wait on.
struct counter {
    _Alignas(CACHE_LINE) atomic_uint value;
    atomic_int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
};

struct worker {
    _Alignas(CACHE_LINE) _Atomic uint64_t range;  // end << 32 | next
    struct pool *pool;
    pthread_t thread;
};

struct pool {
    struct counter posted, finished;  // launches
    _Alignas(CACHE_LINE) atomic_int unfinished_tasks;
    // Only a thread that holds an unfinished task may read these four.
    _Alignas(CACHE_LINE) pool_function *function;
    const void *context;
    uint8_t *scratch;
    size_t scratch_bytes;
    atomic_bool stopping;
    int wanted, started;
    pid_t process;            // where the workers run
    struct worker workers[];  // the first is the calling thread
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void reset(struct counter *counter) {
    counter->value = 0;
    counter->sleepers = 0;
    pthread_mutex_init(&counter->mutex, NULL);
    pthread_cond_init(&counter->changed, NULL);
}

static void advance(struct counter *counter) {
    counter->value++;
    if (counter->sleepers == 0) return;
    pthread_mutex_lock(&counter->mutex);
    pthread_cond_broadcast(&counter->changed);
    pthread_mutex_unlock(&counter->mutex);
}

// A `polite` thread offers its core to others while it spins.
static void wait_past(struct counter *counter, unsigned seen, bool polite) {
    int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
    do {
        for (int spin = 0; spin < 256; spin++) {
            if (counter->value != seen) return;
            relax();
        }
        if (polite) sched_yield();
    } while (nanoseconds() < deadline);
    pthread_mutex_lock(&counter->mutex);
    counter->sleepers++;
    while (counter->value == seen) pthread_cond_wait(&counter->changed, &counter->mutex);
    counter->sleepers--;
    pthread_mutex_unlock(&counter->mutex);
}

// Takes the first quarter of a range, and returns how many tasks that is. Claims are few, since each
// stalls the stream of weights, but the last ones are small, so that all threads end together.
static int claim(struct worker *owner, int *first) {
    for (uint64_t range = owner->range; (uint32_t)range < range >> 32;) {
        *first = (uint32_t)range;
        int count = ((range >> 32) - *first + 3) / 4;
        if (atomic_compare_exchange_weak(&owner->range, &range, range + count)) return count;
    }
    return 0;
}

static void work(struct pool *pool, int self) {
    int done = 0;
    for (int i = 0; i < pool->wanted; i++) {
        struct worker *owner = &pool->workers[(self + i) % pool->wanted];
        for (int first, count; (count = claim(owner, &first)); done += count)
            for (int task = first; task < first + count; task++)
                pool->function(pool->context, task, pool->scratch + self * pool->scratch_bytes);
    }
    if (done && atomic_fetch_sub(&pool->unfinished_tasks, done) == done) advance(&pool->finished);
}

static void *serve(void *argument) {
    struct worker *worker = argument;
    struct pool *pool = worker->pool;
    for (;;) {
        unsigned seen = pool->posted.value;
        if (pool->stopping) return NULL;
        work(pool, worker - pool->workers);
        wait_past(&pool->posted, seen, true);
    }
}

struct pool *pool_create(int threads) {
    size_t bytes = sizeof(struct pool) + threads * sizeof(struct worker);
    struct pool *pool = aligned_alloc(CACHE_LINE, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->wanted = threads;
    if (pool_reserve(pool, CACHE_LINE)) return pool;
    free(pool);
    return NULL;
}

int pool_start(struct pool *pool) {
    if (pool->process == getpid()) return pool->started;
    pool->process = getpid();
    reset(&pool->posted);
    reset(&pool->finished);
    sigset_t all, before;  // signals are for the interpreter's own threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pool->started = 1; pool->started < pool->wanted; pool->started++) {
        struct worker *worker = &pool->workers[pool->started];
        worker->pool = pool;
        if (pthread_create(&worker->thread, NULL, serve, worker) != 0) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return pool->started;
}

void pool_destroy(struct pool *pool) {
    if (pool->process == getpid()) {
        pool->stopping = true;
        advance(&pool->posted);
        for (int i = 1; i < pool->started; i++) pthread_join(pool->workers[i].thread, NULL);
    }
    free(pool->scratch);
    free(pool);
}

bool pool_reserve(struct pool *pool, size_t scratch_bytes) {
    if (scratch_bytes <= pool->scratch_bytes) return true;
    // With room to spare, because attention asks for a little more as a sequence grows.
    size_t bytes = (scratch_bytes + scratch_bytes / 2) / CACHE_LINE * CACHE_LINE + CACHE_LINE;
    uint8_t *scratch = aligned_alloc(CACHE_LINE, bytes * pool->wanted);
    if (!scratch) return false;
    free(pool->scratch);
    pool->scratch = scratch;
    pool->scratch_bytes = bytes;
    return true;
}

void pool_run(struct pool *pool, pool_function *function, const void *context, int tasks) {
    if (tasks <= 1 || pool->started == 1) {
        for (int task = 0; task < tasks; task++) function(context, task, pool->scratch);
        return;
    }
    unsigned seen = pool->finished.value;
    pool->function = function;
    pool->context = context;
    pool->unfinished_tasks = tasks;
    for (uint64_t i = 0, threads = pool->started; i < threads; i++)
        pool->workers[i].range = (i + 1) * tasks / threads << 32 | i * tasks / threads;
    advance(&pool->posted);
    work(pool, 0);
    wait_past(&pool->finished, seen, false);
}
