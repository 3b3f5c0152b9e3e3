// All the kernels, for the instruction set of the file that includes this one.
#pragma once

#include "attend.h"
#include "convolve.h"
#include "delta.h"
#include "experts.h"
#include "multiply.h"

static void divide(struct launch *launch) {
    switch (launch->stage->instructions->opcode) {
    case OP_MULTIPLY:
        return divide_multiply(launch);
    case OP_ATTEND:
        return divide_attend(launch);
    case OP_CONVOLVE:
        return divide_convolve(launch);
    case OP_DELTA:
        return divide_delta(launch);
    case OP_ROUTE:
        return divide_route(launch);
    case OP_GATHER:
    case OP_REGROUP:
        return divide_visits(launch);
    default:
        return divide_rows(launch);
    }
}

#define KERNELS(name) {name, PANEL, prepared_row_bytes, packed_bytes, pack, divide}
