"""Combinations of parts that no family has yet."""

import numpy as np

from ggufsmith.arch import parts as p
from ggufsmith.arch.base import Sizes
from ggufsmith.arch.transforms import transposed
from ggufsmith.container import Tensor
from ggufsmith.quant.codec import floats


def test_a_transformed_query_is_reordered_too_and_only_where_it_rotates():
    attention = p.SelfAttention(
        Sizes(context=8, width=3, ffn_width=3, heads=1, kv_heads=1, head_width=6),
        transforms={"attn_q": transposed},
        rotation=p.PartialRotation(width=4),
        interleaved=True,
    )
    saved, row = np.arange(18.0).reshape(3, 6), next(attention.rows())
    made = row.transform(Tensor.of("q", saved))
    np.testing.assert_array_equal(floats(made), saved.T[[0, 2, 1, 3, 4, 5]])
