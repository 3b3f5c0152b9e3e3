"""Encoding with error feedback (GPTQ: Frantar and others, 2022), into ordinary blocks."""

import numpy as np

from ggufsmith.calibrate.products import Factor, multiply
from ggufsmith.container import F32, Bytes, Floats, TensorType
from ggufsmith.quant.codec import decode, recode


def encode_with_feedback(
    values: Floats, type: TensorType, factor: Factor, importance: Floats | None = None
) -> tuple[Bytes, Floats]:
    """Like `codec.encode`, but the columns not yet rounded make up for each rounding error.

    `factor` is of the inputs' covariance, in panels of `codec.PANEL`. Scales are searched as late
    as the type allows, on weights that feedback has already moved. Rows are independent of each
    other. Returns the blocks, and what they decode to.
    """
    rows, width = values.shape
    if not type.quantized or len(factor.upper) != width:
        raise ValueError(f"cannot encode rows of {width} as {type} with this factor")
    stored = np.empty((rows, type.row_bytes(width)), np.uint8)
    errors = np.empty_like(values)
    for panel, inverse in zip(factor.panels, factor.inverses, strict=True):
        # Native code feeds errors forward inside a panel; those of earlier panels arrive here.
        earlier = multiply(errors[:, : panel.start], factor.upper[: panel.start, panel])
        aim = np.ascontiguousarray(values[:, panel] + earlier @ inverse, np.float32)
        costs = None if importance is None else importance[panel]
        blocks = recode(aim.view(np.uint8), F32, type, costs, inverse)
        stored[:, type.row_bytes(panel.start) : type.row_bytes(panel.stop)] = blocks
        errors[:, panel] = values[:, panel] - decode(blocks, type)
    return stored, values - errors
