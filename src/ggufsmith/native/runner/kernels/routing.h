// Which experts each row visits, and the arrays of `struct routing` in program.h.
#pragma once

#include <math.h>

#include "../program.h"
#include "vector.h"

struct routes {
    struct routing *counts;
    struct group *groups;
    struct visit *visits;
    struct choice *choices;
};

INLINE struct routes routes_at(void *routing, size_t visits) {
    struct routes routes = {routing, (struct group *)((struct routing *)routing + 1)};
    routes.visits = (struct visit *)(routes.groups + visits);
    routes.choices = (struct choice *)(routes.visits + visits);
    return routes;
}

// Keeps the best so far in order. Whatever the scores are, NaN too, no expert is chosen twice.
static void choose_experts(const struct instruction *op, const float *scores, struct choice *best) {
    for (int expert = 0, held = 0; expert < op->width; expert++) {
        if (held == op->chosen && !(scores[expert] > best[held - 1].share)) continue;
        int i = held < op->chosen ? held++ : held - 1;
        for (; i && scores[expert] > best[i - 1].share; i--) best[i] = best[i - 1];
        best[i] = (struct choice){.expert = expert, .share = scores[expert]};
    }
    float most = best->share, sum = 0;
    for (int i = 0; i < op->chosen; i++) sum += best[i].share = expf(best[i].share - most);
    if (!op->normalized) sum = 0;
    // A score that is not finite must not vanish by going unchosen.
    for (int i = 0; i < op->width; i++) sum += op->normalized ? scores[i] * 0 : expf(scores[i] - most);
    for (int i = 0; i < op->chosen; i++) best[i].share /= sum;
    for (int i = 0; op->weight && i < op->chosen; i++) best[i].share *= op->weight[best[i].expert];
}

// A counting sort. `next` has room for a number for each expert.
static void sort_visits(const struct instruction *op, int rows, struct routes routes, int *next) {
    int visits = rows * op->chosen, groups = 0;
    memset(next, 0, op->width * sizeof *next);
    for (int i = 0; i < visits; i++) next[routes.choices[i].expert]++;
    for (int expert = 0, first = 0; expert < op->width; expert++) {
        int count = next[expert];
        for (int i = first; i < first + count; i++) routes.visits[i].group = groups;
        if (count) routes.groups[groups++] = (struct group){expert, first, count};
        next[expert] = first;
        first += count;
    }
    routes.counts->groups = groups;
    for (int i = 0; i < visits; i++) {
        int visit = routes.choices[i].visit = next[routes.choices[i].expert]++;
        routes.visits[visit].row = i / op->chosen;
    }
}
