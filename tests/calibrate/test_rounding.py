"""Error feedback, on a matrix whose inputs and gradients are correlated."""

import numpy as np
import pytest

from ggufsmith.calibrate.curvature import Curvature, curvatures_of, shrink
from ggufsmith.calibrate.rounding import Rounder
from ggufsmith.calibrate.stacks import TensorRounder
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


def curvature_of(x=X, gradient=G, two_sided=True, held_out=UNSEEN_X):
    curvature = Curvature(Tensor.of("w", WEIGHTS), TOKENS)
    curvature.add_product(x, gradient, gradient @ WEIGHTS)
    curvature.add_product(held_out[:512], UNSEEN_G[:512], None, held_out=True)
    curvature.rows = curvature.rows if two_sided else None
    return curvature


def rounder(*arguments, **options):
    return Rounder(curvature_of(*arguments, **options))


def unseen_loss(stored, type):
    """Half the mean square of what the errors do to the loss, to first order."""
    change = np.vecdot(UNSEEN_X @ (WEIGHTS - decode(stored, type)).T, UNSEEN_G)
    return np.square(change).mean() / 2


@pytest.mark.parametrize("type", QUANTIZED, ids=str)
def test_each_side_lowers_the_loss_on_unseen_tokens(type):
    plain = unseen_loss(encode(WEIGHTS, type), type)
    columns = unseen_loss(rounder(two_sided=False).encode(type), type)
    # Damping gives up some of the gain on inputs just like these, to keep it on other text.
    assert columns < 0.28 * plain  # 0.17 to 0.27
    assert unseen_loss(rounder().encode(type), type) < 0.45 * columns


def test_scales_favour_the_columns_whose_inputs_are_large():
    """These inputs are independent, which leaves feedback nothing to do."""
    sizes = np.random.default_rng(1).lognormal(0, 1, WIDTH).astype(np.float32)
    x = sizes * np.random.default_rng(2).standard_normal((TOKENS, WIDTH), np.float32)
    guided, plain = (
        np.square(sizes * (WEIGHTS - decode(stored, Q4_0))).sum()
        for stored in (rounder(x, two_sided=False).encode(Q4_0), encode(WEIGHTS, Q4_0))
    )
    assert guided < 0.6 * plain  # 0.54


@pytest.mark.parametrize(("two_sided", "least", "most"), [(False, 0.8, 1.2), (True, 1.4, 2.2)])
def test_predicted_losses_are_a_steady_multiple_of_the_true_ones(two_sided, least, most):
    """G's damping counts against a prediction. Only the ratios between predictions choose types."""
    rounding = rounder(two_sided=two_sided)
    for type, predicted in rounding.losses(QUANTIZED).items():
        assert least < predicted / unseen_loss(rounding.encode(type), type) < most, type


@pytest.mark.parametrize(
    ("x", "gradient", "most"), [(0 * X, G, 1.15), (X, 0 * G, 1.01), (X[:1], G[:1], 1.08)]
)
def test_inputs_that_say_nothing_do_no_harm(x, gradient, most):
    plain = np.abs(WEIGHTS - decode(encode(WEIGHTS, Q4_0), Q4_0)).mean()
    assert np.abs(WEIGHTS - decode(rounder(x, gradient).encode(Q4_0), Q4_0)).mean() < most * plain
    assert 0 <= rounder(x, gradient).losses([Q4_0])[Q4_0] < 1e-8


def test_attention_sinks_are_protected_and_drown_nothing():
    """Two tokens hold 99.9% of the curvature."""
    gradient = G.copy()
    gradient[:2] *= 1500
    stored = rounder(gradient=gradient).encode(Q4_0)
    assert unseen_loss(stored, Q4_0) < 1.2 * unseen_loss(rounder().encode(Q4_0), Q4_0)
    moved = np.square(X[:200] @ (WEIGHTS - decode(stored, Q4_0)).T).sum(1)
    assert moved[:2].max() < 0.1 * np.median(moved)


def test_a_fit_that_harms_the_held_out_tokens_is_found_out():
    assert TensorRounder([curvature_of()]).helps(Q4_0)
    unrelated = np.random.default_rng(3).standard_normal((512, WIDTH), np.float32)
    assert not TensorRounder([curvature_of(held_out=unrelated)]).helps(Q4_0)


def test_an_expert_that_few_tokens_reach_learns_from_the_others_and_weighs_less():
    stack = Tensor.of("w", np.stack([WEIGHTS] * 2))
    experts = curvatures_of(stack, TOKENS)
    for expert, count in zip(experts, (TOKENS, 4), strict=True):
        expert.add_product(X[:count], G[:count], G[:count] @ WEIGHTS)
    shrink(experts, same_inputs=True)
    common, rare = map(Rounder, experts)
    assert unseen_loss(rare.encode(Q4_0), Q4_0) < 0.5 * unseen_loss(encode(WEIGHTS, Q4_0), Q4_0)
    assert rare.losses([Q4_0])[Q4_0] < 0.05 * common.losses([Q4_0])[Q4_0]
