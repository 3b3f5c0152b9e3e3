"""Error feedback, on a matrix whose inputs and gradients are correlated."""

import numpy as np
import pytest

from ggufsmith.calibrate.curvature import Curvature
from ggufsmith.calibrate.rounding import Rounder
from ggufsmith.container.types import NATIVE_TYPES, Q4_0
from ggufsmith.container.weights import Tensor
from ggufsmith.quant.codec import decode, encode

ROWS, WIDTH, TOKENS = 200, 512, 4096
QUANTIZED = [type for type in NATIVE_TYPES if type.quantized]
random = np.random.default_rng(0)
WEIGHTS = random.standard_normal((ROWS, WIDTH), np.float32)


def correlated(width):
    mixing = random.standard_normal((width, width)) * 0.98 ** np.arange(width)[:, None]
    both = random.standard_normal((2, TOKENS, width)) @ mixing / width
    return both.astype(np.float32)


(X, UNSEEN_X), (G, UNSEEN_G) = correlated(WIDTH), correlated(ROWS)


def rounder(x=X, gradient=G, two_sided=True):
    curvature = Curvature(Tensor.of("w", WEIGHTS), TOKENS)
    curvature.add_product(x, gradient, gradient @ WEIGHTS)
    curvature.rows = curvature.rows if two_sided else None
    return Rounder(curvature)


def unseen_loss(stored, type):
    """Half the mean square of what the errors do to the loss, to first order."""
    change = np.vecdot(UNSEEN_X @ (WEIGHTS - decode(stored, type)).T, UNSEEN_G)
    return np.square(change).mean() / 2


@pytest.mark.parametrize("type", QUANTIZED, ids=str)
def test_each_side_lowers_the_loss_on_unseen_tokens(type):
    plain = unseen_loss(encode(WEIGHTS, type), type)
    columns = unseen_loss(rounder(two_sided=False).encode(type), type)
    assert columns < 0.5 * plain
    assert unseen_loss(rounder().encode(type), type) < 0.85 * columns


def test_predicted_losses_are_near_the_true_ones():
    predicted = rounder().losses(QUANTIZED)
    for type in QUANTIZED:  # damping counts against a prediction, so it errs on the high side
        assert 1 < predicted[type] / unseen_loss(rounder().encode(type), type) < 8


@pytest.mark.parametrize(("x", "gradient"), [(0 * X, G), (X, 0 * G), (X[:1], G[:1])])
def test_inputs_that_say_nothing_do_no_harm(x, gradient):
    plain = np.abs(WEIGHTS - decode(encode(WEIGHTS, Q4_0), Q4_0)).mean()
    assert np.abs(WEIGHTS - decode(rounder(x, gradient).encode(Q4_0), Q4_0)).mean() < 1.3 * plain
    assert np.isfinite(rounder(x, gradient).losses([Q4_0])[Q4_0])
