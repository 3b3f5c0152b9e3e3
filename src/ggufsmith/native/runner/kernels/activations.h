// The functions of `enum function`.
#pragma once

#include "../program.h"
#include "vector.h"

// The normal distribution's, within 1e-7 (Abramowitz and Stegun, 7.1.26).
INLINE floats share_below(floats x) {
    static const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0};
    floats t = 1 / multiply_add(larger(-x, x), splat(0.2316419f), splat(1)), series = splat(1.061405429f);
    UNROLLED (int i = 0; i < 5; i++) series = multiply_add(series, t, splat(terms[i]));
    floats tail = 0.5f * series * exponential(larger(splat(-60), -0.5f * x * x));  // and no denormal
    return choose(x < 0, tail, 1 - tail);
}

INLINE floats activated(enum function function, floats x) {
    switch (function) {
    case SILU:
        return x / (1 + exponential(-x));
    case CLAMPED_SILU:
        x = smaller(splat(7), x);
        return x / (1 + exponential(-1.702f * x));
    case GELU:  // (1 + tanh(u)) / 2 is the sigmoid of 2u
        return x / (1 + exponential(x * multiply_add(x * x, splat(-0.0713548163f), splat(-1.59576912f))));
    case GELU_ERF:
        return x * share_below(x);
    case SIGMOID:  // at least e^-60, so that a product with it is not denormal
        return 1 / (1 + exponential(smaller(splat(60), -x)));
    case RELU:
        return larger(splat(0), x);
    default:
        return x;
    }
}

// What a gated function is multiplied by.
INLINE floats factor_of(enum function function, floats y) {
    return function == CLAMPED_SILU ? smaller(splat(7), larger(splat(-7), y)) + 1 : y;
}
