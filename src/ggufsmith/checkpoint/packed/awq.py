"""AWQ's 4 bits, in the layouts of its gemm and gemv kernels."""

from ggufsmith.arch.config import Config
from ggufsmith.checkpoint.elements import numbers, whole
from ggufsmith.checkpoint.packed import levels as lv
from ggufsmith.checkpoint.packed.parts import Parts, Undecodable, misfit
from ggufsmith.checkpoint.packed.settings import form_of, stated
from ggufsmith.container import Tensor

_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight outputs in their word


def decode(parts: Parts, settings: Config) -> lv.Decoded:
    codes, zeros = parts.matrix("qweight", "I32"), parts.matrix("qzeros", "I32")
    scales = parts.matrix("scales")
    if scales.shape != (zeros.rows, 8 * zeros.width):
        raise Undecodable("does not hold 4 bits")
    return (_gemv if form_of(settings) == "gemv" else _gemm)(codes, zeros, scales, settings)


def _gemm(codes: Tensor, zeros: Tensor, scales: Tensor, settings: Config) -> lv.Decoded:
    """Codes are [inputs, outputs in words], and zeros [groups, outputs in words]."""
    if codes.width != zeros.width:
        raise misfit(codes)
    size = lv.group_size(codes.rows, scales.rows, stated(settings, "group_size"), "group_size")
    groups = lv.runs(codes.rows, size)
    return lv.scaled(
        (scales.width, codes.rows),
        lambda start, stop: _outputs(lv.held(codes), start, stop),
        lv.spread(lambda start, stop: whole(scales)[:, start:stop].T, groups),
        lv.spread(lambda start, stop: _outputs(whole(zeros), start, stop), groups),
    )


def _outputs(words: lv.Array, start: int, stop: int) -> lv.Array:
    codes = lv.fields(words[:, start // 8 : -(-stop // 8)], 4)
    in_order = codes.reshape(len(words), -1, 8)[..., _PLACES].reshape(len(words), -1)
    return in_order[:, start % 8 :][:, : stop - start].T


def _gemv(codes: Tensor, zeros: Tensor, scales: Tensor, settings: Config) -> lv.Decoded:
    """Codes are [outputs, inputs in words], and zeros [outputs, groups in words], with padding."""
    inputs, size = 8 * codes.width, settings.get("group_size", int, 128)
    size = size if 0 < size < inputs else inputs
    if codes.rows != scales.rows or inputs > size * scales.width:
        raise misfit(scales)
    groups = lv.runs(inputs, size)
    return lv.scaled(
        (codes.rows, inputs),
        lv.packed_levels(codes, 4),
        lv.spread(lambda start, stop: numbers(scales, start, stop), groups),
        lv.spread(lv.packed_levels(zeros, 4), groups),
    )
