// All the kernels, for the instruction set of the file that includes this one.
#pragma once

#include "attend.h"
#include "multiply.h"

static void divide(struct launch *launch) {
    switch (launch->stage->instructions->opcode) {
    case OP_MULTIPLY:
        return divide_multiply(launch);
    case OP_ATTEND:
        return divide_attend(launch);
    default:
        return divide_rows(launch);
    }
}

#define KERNELS(name) {name, PANEL, prepared_row_bytes, pack, divide}
