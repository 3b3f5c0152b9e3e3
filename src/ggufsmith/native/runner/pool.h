// Threads that last as long as a model. One thread at a time calls these, and works too.
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct pool;

typedef void pool_function(const void *context, int task, void *scratch);

// NULL if memory ran out.
struct pool *pool_create(int threads);
void pool_destroy(struct pool *pool);

// Starts the workers unless this process has them, which the child of a fork has not. Returns how
// many threads there are: fewer than were asked for, if the system refuses some.
int pool_start(struct pool *pool);

// Gives each thread at least this much scratch, aligned to a cache line. False if memory ran out.
bool pool_reserve(struct pool *pool, size_t scratch_bytes);

// Calls `function` once for each task in [0, tasks), and returns when all have finished.
void pool_run(struct pool *pool, pool_function *function, const void *context, int tasks);
