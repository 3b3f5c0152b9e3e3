"""ModelOpt's int8, NVFP4 and MXFP4. Its FP8 is like anyone's."""

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.checkpoint.packed import levels as lv
from ggufsmith.checkpoint.packed.parts import Parts, Undecodable


def decode(parts: Parts, settings: Config) -> lv.Decoded:
    weight = parts.matrix("weight", "I8", "U8")
    if weight.type.name == "I8":
        scales = lv.by_blocks(parts.take("weight_scale"), weight.shape)
        return lv.scaled(weight.shape, lv.plain_levels(weight), scales)
    shape = weight.rows, 2 * weight.width
    if parts.type("weight_scale") == "F8_E4M3":
        scales = lv.by_blocks(parts.matrix("weight_scale", "F8_E4M3"), shape, (1, 16), "group_size")
        scales = lv.with_factor(scales, np.multiply, parts.take("weight_scale_2", size=1))
    elif parts.type("weight_scale") == "U8":
        scales = lv.by_blocks(parts.matrix("weight_scale", "U8"), shape, (1, 32), "group_size")
    else:
        raise Undecodable(f"is in the form {settings.get('quant_algo', str, 'INT4_AWQ')}")
    return lv.scaled(shape, lv.packed_levels(weight, 4, "F4_E2M1"), scales)
