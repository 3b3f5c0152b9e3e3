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
    assert columns < 0.14 * plain  # 0.10 to 0.13
    assert unseen_loss(rounder().encode(type), type) < 0.35 * columns  # 0.28 to 0.33


def test_scales_favour_the_columns_whose_inputs_are_large():
    """These inputs are independent, which leaves feedback nothing to do."""
    sizes = np.random.default_rng(1).lognormal(0, 1, WIDTH).astype(np.float32)
    x = sizes * np.random.default_rng(2).standard_normal((TOKENS, WIDTH), np.float32)
    guided, plain = (
        np.square(sizes * (WEIGHTS - decode(stored, Q4_0))).sum()
        for stored in (rounder(x, two_sided=False).encode(Q4_0), encode(WEIGHTS, Q4_0))
    )
    assert guided < 0.6 * plain  # 0.54


@pytest.mark.parametrize(("two_sided", "least", "most"), [(False, 2.1, 2.6), (True, 3.5, 4.8)])
def test_predicted_losses_are_a_steady_multiple_of_the_true_ones(two_sided, least, most):
    """Damping counts against a prediction. Only the ratios between predictions choose types."""
    rounding = rounder(two_sided=two_sided)
    for type, predicted in rounding.losses(QUANTIZED).items():
        assert least < predicted / unseen_loss(rounding.encode(type), type) < most


@pytest.mark.parametrize(
    ("x", "gradient", "most"), [(0 * X, G, 1.15), (X, 0 * G, 1.01), (X[:1], G[:1], 1.08)]
)
def test_inputs_that_say_nothing_do_no_harm(x, gradient, most):
    plain = np.abs(WEIGHTS - decode(encode(WEIGHTS, Q4_0), Q4_0)).mean()
    assert np.abs(WEIGHTS - decode(rounder(x, gradient).encode(Q4_0), Q4_0)).mean() < most * plain
    assert 0 <= rounder(x, gradient).losses([Q4_0])[Q4_0] < 1e-9
