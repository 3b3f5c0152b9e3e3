"""Encoding with error feedback (GPTQ: Frantar and others, 2022), into ordinary blocks."""

import numpy as np

from ggufsmith.container.types import TensorType
from ggufsmith.container.weights import Bytes, Floats
from ggufsmith.native.codec import blocks
from ggufsmith.quant import codec


def encode_with_feedback(
    values: Floats, type: TensorType, upper: Floats, importance: Floats | None = None
) -> Bytes:
    """Like `codec.encode`, but the columns not yet rounded make up for each rounding error.

    `upper`, [width, width], is the upper Cholesky factor of the inputs' damped inverse Hessian.
    Scales are searched as late as the type allows, on weights that feedback has already moved.
    Rows are independent of each other.
    """
    values, importance = codec.checked(values, type, importance)
    rows, width = values.shape
    if not type.quantized or upper.shape != (width, width):
        raise ValueError(f"cannot encode rows of {width} as {type} with a factor of {upper.shape}")
    stored = np.empty((rows, type.row_bytes(width)), np.uint8)
    errors = np.empty_like(values)
    for start in range(0, width, blocks.PANEL):
        columns = slice(start, start + blocks.PANEL)
        # Native code feeds errors forward inside a panel; those of earlier panels arrive here.
        panel = values[:, columns] - errors[:, :start] @ upper[:start, columns]
        panel_stored = np.empty((rows, type.row_bytes(panel.shape[1])), np.uint8)
        panel_errors = np.empty_like(panel)
        held = blocks.encode(
            codec.isa(),
            type.id,
            panel,
            panel_stored,
            None if importance is None else importance[columns],
            np.ascontiguousarray(upper[columns, columns]),
            panel_errors,
        )
        if not held:
            raise codec.OutOfRange(type)
        errors[:, columns] = panel_errors
        stored[:, type.row_bytes(start) : type.row_bytes(columns.stop)] = panel_stored
    return stored
