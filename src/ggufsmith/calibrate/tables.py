"""Tables that the layers look up for themselves, beside the residual stream.

Such a table can be half of a model, and its rows are several times as wide as the stream. So it
gets a cost for each column in the place of a curvature, and is rounded plainly as it is written.
"""

import numpy as np

from ggufsmith.calibrate.allocation import smaller_types
from ggufsmith.container import Floats, Tensor, TensorType
from ggufsmith.container.types import CODEBOOK_TYPES
from ggufsmith.graph import Layer, ops
from ggufsmith.quant.codec import decode, encode, floats
from ggufsmith.runtime.backends import Indices

_SAMPLED_TOKENS = 64  # whose rows stand for a table


def side_tables(layer: Layer) -> list[Tensor]:
    lookups = layer.graph().sources if layer.inputs else []
    return list(dict.fromkeys(op.table for op in lookups if isinstance(op, ops.Embed)))


def table_losses(table: Tensor, costs: Floats, tokens: Indices) -> dict[TensorType, float]:
    """The KL divergence that each type would add. `costs` is each column's mean squared gradient.

    The codebook types are left out, since they are poor without an importance.
    """
    sample = np.random.default_rng(0).choice(tokens.ravel(), _SAMPLED_TOKENS).tolist()
    rows = np.concatenate([floats(table, token, token + 1) for token in sample])

    def loss(type: TensorType) -> float:
        errors = decode(encode(rows, type), type) - rows
        return float(np.square(errors, dtype=float).mean(0) @ costs / 2)

    types = (type for type in smaller_types(table) if type not in CODEBOOK_TYPES)
    return {type: loss(type) for type in types} | {table.type: 0.0}
