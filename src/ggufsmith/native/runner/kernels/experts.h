// The stages around the experts' products: OP_ROUTE, and those that prepare the products' inputs.
#pragma once

#include "rows.h"

static void run_route(const struct launch *launch, int task, void *scratch) {
    const struct instruction *op = launch->stage->instructions;
    struct routes routes = routes_at(row_of(launch, op->out, 0), launch->rows * op->chosen);
    for (int row = 0; row < launch->rows; row++)
        choose_experts(op, row_of(launch, op->x, row), routes.choices + row * op->chosen);
    sort_visits(op, launch->rows, routes, scratch);
}

static void divide_route(struct launch *launch) {
    launch->tasks = 1;
    launch->scratch_bytes = launch->stage->instructions->width * sizeof(int);
    launch->run = run_route;
}

// A row is quantized once, and copied to each of its experts.
static void gather(int type, int width, struct records from, struct records to) {
    for (int column = 0; column < width; column += record_width(type), from.at += from.stride, to.at += to.stride)
        memcpy(to.at, from.at, record_bytes(type));
}

static void run_visits(const struct launch *launch, int task, void *scratch) {
    const struct instruction *op = launch->stage->instructions, *end = op + launch->stage->count;
    struct routes routes = routes_of(launch, op);
    for (int stop = MIN(launch->rows * op->chosen, (task + 1) * launch->grain); op < end; op++) {
        for (int i = task * launch->grain; i < stop; i++) {
            struct group group = routes.groups[routes.visits[i].group];
            uint8_t *prepared = row_of(launch, op->out, group.first);
            struct records to = records_of(op->type, op->width, i - group.first, group.count, prepared);
            if (op->opcode == OP_REGROUP) {
                prepare(op->type, row_of(launch, op->x, i), op->width, to);
            } else {
                int row = routes.visits[i].row;
                gather(op->type, op->width, records_of(op->type, op->width, row, launch->rows, row_of(launch, op->x, 0)), to);
            }
        }
    }
}

static void divide_visits(struct launch *launch) {
    launch->grain = 32;  // fewer are quicker done than shared out
    launch->tasks = ceil_div(launch->rows * launch->stage->instructions->chosen, launch->grain);
    launch->run = run_visits;
}
