"""Any rows of a lazy transform are those of the same thing done whole."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggufsmith.arch import transforms as t
from ggufsmith.container.types import F16
from ggufsmith.container.weights import Tensor
from ggufsmith.quant.codec import floats

A, B = np.random.default_rng(0).integers(-9, 9, (2, 24, 24)).astype(np.float32)


def half(values):
    stored = values.astype(np.float16).view(np.uint8)
    return Tensor("", values.shape, F16, lambda start, stop: stored[start:stop])


def in_each_head(order):
    return A.reshape(-1, len(order), 24)[:, order].reshape(24, 24)


CASES = {
    "interleave": (t.interleave_halves(6, 6)(half(A)), in_each_head([0, 3, 1, 4, 2, 5])),
    "separate": (t.separate_pairs(6, 4)(half(A)), in_each_head([0, 2, 1, 3, 4, 5])),
    "plus one": (t.plus_one(half(A)), A + 1),
    "scale": (t.scale_outputs(half(A), B[0]), A * B[0, :, None]),
    "amplify": (t.amplified(64)(half(A)), 64 * A),
    "offset": (t.without_first_rows(2)(half(A)), A[2:]),
    "stack": (t.stacked(half(A), half(B), half(A)), np.r_[A, B, A]),
    "stack two types": (t.stacked(half(A), Tensor.of("", B)), np.r_[A, B]),
    "product": (t.product(half(A), half(B[:, :8])), A @ B[:, :8]),
    "transpose": (t.transposed(half(A[:10])), A[:10].T),
}


@pytest.mark.parametrize("case", CASES)
@given(data=st.data())
def test_any_rows(case, data):
    tensor, whole = CASES[case]
    start = data.draw(st.integers(0, len(whole) - 1))
    stop = data.draw(st.integers(start + 1, len(whole)))
    assert tensor.shape == whole.shape
    assert np.array_equal(floats(tensor, start, stop), whole[start:stop])


def test_transposing_reads_the_source_once_a_stripe(monkeypatch):
    monkeypatch.setattr(t, "_STRIPE_BYTES", 10 * 24 * 4)
    reads = []
    source = Tensor.computed("", A.shape, lambda start, stop: reads.append(start) or A[start:stop])
    tensor = t.transposed(source)
    assert np.array_equal(np.concatenate([floats(tensor, i, i + 3) for i in range(0, 24, 3)]), A.T)
    assert len(reads) == 3
