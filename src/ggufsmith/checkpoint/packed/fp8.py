"""FP8 outside compressed-tensors: as transformers, vLLM, FBGEMM, Mistral and ModelOpt save it."""

from ggufsmith.arch.config import Config
from ggufsmith.checkpoint.packed.levels import FP8, Decoded, Shape, by_blocks, plain_levels, scaled
from ggufsmith.checkpoint.packed.parts import FLOATS, Parts, Undecodable

SCALES = ("weight_scale", "weight_scale_inv", "qscale_weight", "scale")


def decode(parts: Parts, settings: Config) -> Decoded:
    weight = parts.matrix("weight", *FP8)
    saved = parts.take(next(filter(parts.has, SCALES), SCALES[0]), *FLOATS, "F8_E8M0", "U8")
    levels = plain_levels(weight)
    scales = by_blocks(saved, weight.shape, block_shape(settings, "weight_block_size"))
    # Whatever its name, a scale multiplies, except in GPTQModel's files.
    if settings.get("weight_scale_semantics", str, "") == "inverse":
        return weight.shape, lambda *rows: levels(*rows) / scales(*rows)
    return scaled(weight.shape, levels, scales)


def block_shape(settings: Config, name: str) -> Shape:
    """Empty if it is not given."""
    match block := settings.values.get(name):
        case None | []:
            return ()
        case [int(), int()] | [float(), float()]:
            return tuple(map(int, block))
        case str() if block.count("x") == 1:
            return tuple(map(int, block.split("x")))
    raise Undecodable(f"has a {name} of {block!r:.40}", "set it to the blocks' rows and columns")
