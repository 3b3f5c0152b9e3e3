"""Encoding with error feedback (GPTQ: Frantar and others, 2022), into ordinary blocks."""

import numpy as np

from ggufsmith.calibrate.products import multiply
from ggufsmith.container import F32, Bytes, Floats, TensorType
from ggufsmith.quant import codec


def encode_with_feedback(
    values: Floats, type: TensorType, upper: Floats, importance: Floats | None = None
) -> Bytes:
    """Like `codec.encode`, but the columns not yet rounded make up for each rounding error.

    `upper`, [width, width], is the upper Cholesky factor of the inputs' damped inverse Hessian.
    Scales are searched as late as the type allows, on weights that feedback has already moved.
    Rows are independent of each other.
    """
    rows, width = values.shape
    if not type.quantized or upper.shape != (width, width):
        raise ValueError(f"cannot encode rows of {width} as {type} with a factor of {upper.shape}")
    stored = np.empty((rows, type.row_bytes(width)), np.uint8)
    errors = np.empty_like(values)
    for start in range(0, width, codec.PANEL):
        columns = slice(start, start + codec.PANEL)
        # Native code feeds errors forward inside a panel; those of earlier panels arrive here.
        panel = values[:, columns] - multiply(errors[:, :start], upper[:start, columns])
        panel = np.ascontiguousarray(panel, np.float32)
        inside, panel_errors = np.ascontiguousarray(upper[columns, columns]), np.empty_like(panel)
        stored[:, type.row_bytes(start) : type.row_bytes(columns.stop)] = codec.recode(
            panel.view(np.uint8),
            F32,
            type,
            None if importance is None else importance[columns],
            (inside, panel_errors),
        )
        errors[:, columns] = panel_errors
    return stored
