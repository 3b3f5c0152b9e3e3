"""MLX: rows of codes in words. A level has a scale and a bias, or is a small float."""

from ggufsmith.arch.config import Config
from ggufsmith.checkpoint.packed.levels import Decoded, by_blocks, packed_levels, scaled
from ggufsmith.checkpoint.packed.parts import Parts, Undecodable

# Mode -> its default bits and group size, and the types of its levels and of its scales.
_MODES = {
    "affine": (4, 64, "", ""),
    "mxfp4": (4, 32, "F4_E2M1", "F8_E8M0"),
    "nvfp4": (4, 16, "F4_E2M1", "F8_E4M3"),
    "mxfp8": (8, 32, "F8_E4M3", "F8_E8M0"),
}


def decode(parts: Parts, settings: Config) -> Decoded:
    if "bits" not in settings.values:
        way_out = "restore the config.json that MLX saved with it"
        raise Undecodable("has no quantization in config.json that gives its bits", way_out)
    if isinstance(settings.values.get(parts.module), dict):
        settings = settings.section(parts.module)  # in place of the model's, not on top of them
    if (mode := settings.get("mode", str, "affine")) not in _MODES:
        raise Undecodable(f"is in the mode {mode}")
    usual_bits, usual_size, level_type, scale_type = _MODES[mode]
    bits, size = settings.get("bits", int, usual_bits), settings.get("group_size", int, usual_size)
    codes = parts.matrix("weight", "U32")
    saved = parts.matrix("scales", *["U8"] * bool(scale_type))
    shape = codes.rows, saved.width * size
    known_bits = (usual_bits,) if level_type else range(1, 9)
    if bits not in known_bits or (saved.rows, 32 * codes.width) != (shape[0], bits * shape[1]):
        raise Undecodable(f"does not hold groups of {size} with {bits} bits, as config.json says")
    scales, biases = by_blocks(saved, shape, (1, size), "group_size", scale_type), None
    if mode == "affine":
        saved = parts.take("biases", size=saved.rows * saved.width)
        biases = by_blocks(saved, shape, (1, size), "group_size")
    return scaled(shape, packed_levels(codes, bits, level_type), scales, bias=biases)
