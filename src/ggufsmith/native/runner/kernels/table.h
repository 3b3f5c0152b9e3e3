// All the kernels, for the instruction set of the file that includes this one.
#pragma once

#include "attend.h"
#include "multiply.h"

static void divide(struct job *job) {
    switch (job->stage->instructions->opcode) {
    case OP_MULTIPLY:
        return divide_multiply(job);
    case OP_ATTEND:
        return divide_attend(job);
    default:
        return divide_rows(job);
    }
}

#define KERNELS(name) {name, PANEL, prepared_row_bytes, pack, divide}
