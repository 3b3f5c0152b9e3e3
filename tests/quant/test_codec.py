import os
import platform
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

from ggufsmith.calibrate.feedback import encode_with_feedback
from ggufsmith.calibrate.products import Factor
from ggufsmith.container import types
from ggufsmith.container.types import BF16, F16, F32, FLOAT_TYPES, NATIVE_TYPES, Q4_K, Q8_0
from ggufsmith.errors import Error
from ggufsmith.native.codec.blocks import ISAS
from ggufsmith.quant.codec import PANEL, OutOfRange, decode, encode, recode
from support import peers
from support.fuzzing import seeds

QUANTIZED = [type for type in NATIVE_TYPES if type.quantized]
every_type = pytest.mark.parametrize("type", NATIVE_TYPES, ids=str)
every_quantized_type = pytest.mark.parametrize("type", QUANTIZED, ids=str)


def weights(rows=37, width=512):
    """Heavy-tailed, as trained weights are; 37 rows leave a part vector on any processor."""
    return (0.02 * np.random.default_rng(0).standard_t(6, (rows, width))).astype(np.float32)


def importances(width=512):
    return np.random.default_rng(1).lognormal(0, 2, width).astype(np.float32)


def hard_rows():
    normal = np.random.default_rng(2).standard_normal(512)
    spike, one_empty_group = np.zeros(512), normal.copy()
    spike[7], one_empty_group[32:64] = 3, 0
    rows = [np.zeros(512), -np.zeros(512), np.ones(512), np.full(512, -0.37), spike, -spike]
    rows += [one_empty_group, np.abs(normal), 5 + 1e-3 * normal, np.sign(normal)]
    rows += [normal * size for size in (1e-42, 1e-30, 1e-19, 1e-12, 1e-7, 1e-4, 1e4)]
    rows += [normal * np.logspace(-30, 3, 512)]
    return np.array(rows, np.float32)


def hard_importances():
    lone = np.zeros(512, np.float32)
    lone[7] = 1
    wide = np.logspace(-44, 38, 512).astype(np.float32)
    return [None, np.zeros(512, np.float32), lone, wide, np.full(512, 1e-44, np.float32)]


def by_gguf(stored, type):
    return gguf.dequantize(stored, gguf.GGMLQuantizationType(type.id))


def loss(values, stored, type, importance=1):
    return np.sum(importance * (by_gguf(stored, type) - values).astype(np.float64) ** 2)


def inverse_factor(width, seed=3):
    """Correlated inputs, and the factor that feedback wants for them."""
    rng = np.random.default_rng(seed)
    inputs = rng.standard_normal((1024, 64)) @ rng.standard_normal((64, width))
    inputs += 2 * rng.standard_normal(inputs.shape)
    return inputs, Factor((inputs.T @ inputs / len(inputs)).astype(np.float32), PANEL)


@every_type
@pytest.mark.parametrize("isa", ISAS)
def test_decodes_any_bytes_as_the_gguf_package_does(type, isa, monkeypatch):
    monkeypatch.setenv("GGUFSMITH_ISA", isa)
    noise = np.random.default_rng(0).integers(0, 256, (21, 7 * type.block_bytes), np.uint8)
    for stored in (noise, encode(weights(), type)):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(decode(stored, type), by_gguf(stored, type))


@every_type
def test_bytes_depend_on_neither_instruction_set_nor_neighbouring_rows(type, monkeypatch):
    values = np.concatenate([weights(), hard_rows()])
    for importance in [importances(), *hard_importances()]:
        expected = np.concatenate([encode(row[None], type, importance) for row in values])
        for isa in ISAS:
            monkeypatch.setenv("GGUFSMITH_ISA", isa)
            np.testing.assert_array_equal(encode(values, type, importance), expected)


@every_type
def test_recoding_is_decoding_then_encoding(type):
    stored = encode(weights(21, 1280), type)
    for target in (F32, F16, Q8_0, Q4_K):
        expected = encode(decode(stored, type), target)
        np.testing.assert_array_equal(recode(stored, type, target), expected)


@pytest.mark.parametrize("source", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("width", [32, 96, 544])
def test_full_panels_of_q8_0_match_single_rows(source, width, monkeypatch):
    """A lone row takes the general encoder, and a vector's worth of rows takes Q8_0's own."""
    values = np.concatenate([np.tile(hard_rows(), 2)[:, :width], weights(302, width)])
    stored = encode(values, source)
    for importance in (None, importances(width)):
        expected = np.concatenate([recode(row[None], source, Q8_0, importance) for row in stored])
        for isa in ISAS:
            monkeypatch.setenv("GGUFSMITH_ISA", isa)
            np.testing.assert_array_equal(recode(stored, source, Q8_0, importance), expected)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e7, -1e30])
def test_full_panels_of_q8_0_refuse_a_bad_weight_anywhere(isa, bad, monkeypatch):
    monkeypatch.setenv("GGUFSMITH_ISA", isa)
    for column in range(64):
        values = weights(16, 64)
        values[column % 16, column] = bad
        with pytest.raises(OutOfRange):
            encode(values, Q8_0)


@pytest.mark.parametrize("isa", ISAS)
def test_every_bf16_becomes_numpys_half_or_is_refused(isa, monkeypatch):
    monkeypatch.setenv("GGUFSMITH_ISA", isa)
    bits = np.arange(1 << 16, dtype=np.uint16)
    with np.errstate(all="ignore"):
        halves = (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float16)
    held = np.isfinite(halves)
    found = recode(bits[held][None].view(np.uint8), BF16, F16)
    np.testing.assert_array_equal(found[0], halves[held].view(np.uint8))
    for index, bad in enumerate(bits[~held][::37]):
        row = np.zeros((1, 67), np.uint16)
        row[0, index % 67] = bad
        with pytest.raises(OutOfRange):
            recode(row.view(np.uint8), BF16, F16)


@every_quantized_type
def test_hard_blocks_stay_finite_and_near(type):
    values = hard_rows()
    sizes = np.abs(values).max(axis=1)
    for importance in hard_importances():
        errors = np.abs(by_gguf(encode(values, type, importance), type) - values)
        most = 6 if type in types.CODEBOOK_TYPES else 1.01  # for a weight that costs nothing
        assert (errors.max(axis=1) <= most * sizes + 1e-6).all()  # f16 scales step by 6e-8
    # Zeros, constants and lone spikes lose only what rounding a scale to f16 does, except that
    # IQ4's levels have 1/127 in place of zero, and MXFP4's scale is a power of two.
    bound = {"IQ4": 1 / 126, "MXF": 0.2}.get(type.name[:3], 2e-3)
    errors = np.abs(by_gguf(encode(values[:6], type), type) - values[:6])
    if type in types.CODEBOOK_TYPES:  # which keeps zeros, and a spike at its neighbours' cost
        assert not errors[:2].any() and (errors[4:6, 7] < 0.1 * sizes[4:6]).all()
    else:
        assert (errors.max(axis=1) <= bound * sizes[:6]).all()


@every_quantized_type
@pytest.mark.parametrize("divisor", [64, 256, 1024])
def test_small_weights_are_not_clipped_by_a_subnormal_scale(type, divisor):
    usual, small = (loss(v, encode(v, type), type) for v in (weights(), weights() / divisor))
    assert small * divisor**2 < 1.4 * usual


@every_quantized_type
def test_zero_importance_means_no_preference(type):
    zeros, ones = np.zeros(512, np.float32), np.ones(512, np.float32)
    np.testing.assert_array_equal(encode(weights(), type, zeros), encode(weights(), type, ones))


@every_quantized_type
def test_importance_moves_error_to_where_it_costs_less(type):
    values, importance = weights(), importances()
    guided = loss(values, encode(values, type, importance), type, importance)
    most = 1 if type == types.MXFP4 else 0.7  # which has only three scales to choose from
    assert guided < most * loss(values, encode(values, type), type, importance)


@every_type
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_refuses_what_is_not_finite(type, bad):
    for place in [(0, 0), (36, 511)]:
        values = weights()
        values[place] = bad
        with pytest.raises(OutOfRange, match=type.name):
            encode(values, type)


@every_quantized_type
def test_large_values_are_held_or_refused(type):
    held = []
    for size in np.logspace(3, 37, 69):
        values = weights(2) * np.float32(size)
        try:
            stored = encode(values, type)
        except OutOfRange:
            continue
        held.append(size)
        most = 0.3 if "IQ1" in type.name else 0.2
        assert loss(values, stored, type) < most * np.sum(values.astype(np.float64) ** 2)
    assert 1e5 <= max(held) < 1e11


def test_halves_round_as_numpy_does():
    exact = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (exact[:-1] + exact[1:]) / 2
    near = [np.nextafter(ties, np.float32(end)) for end in (0, np.inf)]
    values = np.concatenate([exact, ties, *near, [65519.996]], dtype=np.float32)
    values = np.stack([values, -values])
    np.testing.assert_array_equal(encode(values, F16), values.astype(np.float16).view(np.uint8))
    with pytest.raises(OutOfRange):
        encode(np.array([[65520]], np.float32), F16)


def test_bf16_rounds_as_the_gguf_package_does():
    upper = np.arange(0x7F7F, dtype=np.uint32)[:, None] << 16
    values = (upper | np.array([0, 0x7FFF, 0x8000, 0x8001, 0x8000_8000], np.uint32)).view("f4")
    expected = gguf.quantize(values, gguf.GGMLQuantizationType.BF16)
    np.testing.assert_array_equal(encode(values, BF16), expected)
    with pytest.raises(OutOfRange):
        encode(np.array([[3.4e38]], np.float32), BF16)


def test_q8_0_never_uses_the_code_that_ggml_cannot_negate():
    for importance in (None, importances()):
        codes = encode(weights(), Q8_0, importance).reshape(-1, 34)[:, 2:].view(np.int8)
        assert codes.min() == -127


@pytest.mark.parametrize("type", [*FLOAT_TYPES, Q8_0], ids=str)
def test_takes_strided_and_empty_rows(type):
    values = weights(64, 96).T[::2]
    stored = encode(values, type)
    np.testing.assert_array_equal(stored, encode(values.copy(), type))
    np.testing.assert_array_equal(decode(stored[::2], type), decode(stored, type)[::2])
    assert decode(encode(values[:0], type), type).shape == (0, 64)


@pytest.mark.parametrize(
    "call",
    [
        lambda: encode(weights(2, 288), Q4_K),
        lambda: encode(weights()[0], F32),
        lambda: encode(weights(), Q4_K, importances(256)),
        lambda: encode(weights(), Q4_K, -importances()),
        lambda: encode(weights(), Q4_K, importances() * np.nan),
        lambda: encode(weights(), types.Q1_0),
        lambda: decode(np.zeros((2, 143), np.uint8), Q4_K),
        lambda: encode_with_feedback(weights(), Q4_K, inverse_factor(256)[1]),
    ],
)
def test_wrong_shapes_never_reach_native_code(call):
    with pytest.raises(ValueError, match=r"blocks|importance|encoder|factor"):
        call()


def test_other_types_decode_through_the_gguf_package_or_are_refused():
    ternary = gguf.GGMLQuantizationType.TQ2_0
    values = np.sign(weights(2))
    stored = gguf.quantize(values, ternary)
    np.testing.assert_array_equal(decode(stored, types.type_with_id(ternary)), values)
    with pytest.raises(Error, match="I32 cannot be decoded"):
        decode(np.zeros((1, 4), np.uint8), types.type_with_id(gguf.GGMLQuantizationType.I32))


@every_quantized_type
def test_feedback_lowers_the_error_of_the_outputs(type):
    width = 768 if type.block_weights == 256 else 576
    values, (inputs, upper) = weights(37, width), inverse_factor(width)
    fed, plain = (
        np.sum((inputs @ (by_gguf(stored, type) - values).T) ** 2)
        for stored in (encode_with_feedback(values, type, upper)[0], encode(values, type))
    )
    assert fed < 0.3 * plain


@every_quantized_type
def test_feedback_is_the_same_on_every_instruction_set(type, monkeypatch):
    values, (_, upper) = np.concatenate([weights(), hard_rows()]), inverse_factor(512)
    expected, _ = encode_with_feedback(values, type, upper, importances())
    assert np.isfinite(by_gguf(expected, type)).all()
    for isa in ISAS:
        monkeypatch.setenv("GGUFSMITH_ISA", isa)
        stored, _ = encode_with_feedback(values, type, upper, importances())
        np.testing.assert_array_equal(stored, expected)


SANITIZED = ["cc", "-march=native", "-O1", "-fsanitize=address,undefined,float-cast-overflow"]
OTHER_BUILDS = {
    "sanitizers": ([*SANITIZED, "-fno-sanitize-recover=all"], []),
    "neon": (["aarch64-linux-gnu-gcc", "-O2", "-static"], ["qemu-aarch64"]),
}


@pytest.fixture(scope="module", params=OTHER_BUILDS)
def driver(request, tmp_path_factory):
    """The command of another build."""
    compiler, emulator = OTHER_BUILDS[request.param]
    if emulator and platform.machine() != "x86_64":
        pytest.skip("the other tests run on this processor's own vectors")
    for tool in [compiler[0], *emulator]:
        if not shutil.which(tool):
            peers.missing(f"needs {tool}")
    here, program = Path(__file__).parent, tmp_path_factory.mktemp("codec") / "driver"
    flags = ["-ffp-contract=off", "-DISA=driver", f"-I{here}/../../src/ggufsmith/native/codec"]
    peers.run(*compiler, *flags, here / "codec_driver.c", "-o", program, "-lm")
    return [*emulator, program]


def assert_same_bytes(driver, rows, source, targets, importance, upper, note=""):
    """Returns how many encodings were refused."""
    expected, feedback = [], [] if upper is None else [upper]
    for type in targets:
        for guides in [(), (importance,), *((importance, x) for x in feedback)]:
            try:
                values = decode(stored := recode(rows, source, type, *guides), type)
                assert np.isfinite(values).all(), (note, type, len(guides))
                expected.append(stored.tobytes() + values.tobytes())
            except OutOfRange:
                expected.append(b"refused")
    numbers = len(rows), len(importance), source.id, *(type.id for type in targets)
    done = subprocess.run(
        [*driver, *map(str, numbers)],
        input=b"".join(array.tobytes() for array in (rows, importance, *feedback)),
        capture_output=True,
        env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"},
    )
    assert done.returncode == 0, f"{note} {done.stderr.decode()}"
    is_same = done.stdout == b"".join(expected)  # apart, since pytest is slow to show a difference
    assert is_same, (note, targets)
    return expected.count(b"refused")


def test_another_build_writes_the_same_bytes(driver):
    for width in (256, 96, 7):
        rows = np.concatenate([weights(3), hard_rows()])[:, :width].copy().view(np.uint8)
        importance, (upper,) = importances(width), inverse_factor(width)[1].inverses
        fitting = [type for type in NATIVE_TYPES if width % type.block_weights == 0]
        assert not assert_same_bytes(driver, rows, F32, fitting, importance, upper)


def random_values(rng, shape, powers):
    """Of any one size, or of one for each row or column, between these powers of ten."""
    values = [rng.standard_normal, rng.standard_cauchy, rng.random, np.ones][rng.integers(4)](shape)
    values = np.round(values) if rng.random() < 0.2 else values  # with ties, and zeros
    values *= rng.random(shape) < rng.choice([1, 1, 0.5, 0.01])
    sizes = [(1, 1), (shape[0], 1), (1, shape[1])][rng.integers(3)]
    return (values * 10 ** rng.uniform(*np.sort(rng.uniform(*powers, 2)), sizes)).astype(np.float32)


def random_rows(rng, source, count, width):
    """Noise; or for a float type, mostly numbers that a block can hold, or just cannot."""
    if source.quantized or rng.random() < 0.1:
        noise = rng.integers(0, 256, (count, source.row_bytes(width)), np.uint8)
        return noise & rng.choice(np.uint8([0xFF, 0xBF, 0xBF]))  # bit 6 is an exponent's top
    powers = [(-46, 0), (-9, 4), (3, 9)][rng.integers(3)]
    values = random_values(rng, (count, width), powers)
    return encode(values.clip(-65504, 65504) if source == F16 else values, source)


def random_factor(rng, width):
    """Its errors may grow from column to column until they overflow."""
    upper = np.triu(rng.standard_normal((width, width)), 1) * 10 ** rng.uniform(-3, 1)
    diagonal = 10 ** (rng.uniform(-1, 1, width) * rng.choice([0, 1, 6]))
    return ((upper + np.diag(diagonal)) * 10 ** rng.uniform(-8, 8)).astype(np.float32)


@pytest.mark.parametrize("driver", ["sanitizers"], indirect=True)
def test_fuzzed_rows_are_refused_or_held_alike_by_every_build(driver, monkeypatch):
    refused, cases = 0, seeds(4 * len(NATIVE_TYPES))
    for seed in cases:
        rng, type = np.random.default_rng(seed), NATIVE_TYPES[seed % len(NATIVE_TYPES)]
        monkeypatch.setenv("GGUFSMITH_ISA", rng.choice(ISAS))
        source = rng.choice(NATIVE_TYPES if rng.random() < 0.3 else FLOAT_TYPES)
        unit = max(type.block_weights, source.block_weights)
        width = unit * int(rng.integers(1, rng.choice([PANEL, PANEL, 3 * PANEL]) // unit + 1))
        rows = random_rows(rng, source, rng.integers(1, rng.choice([4, 35])), width)
        importance = np.abs(random_values(rng, (1, width), (-46, 30))[0])
        upper = random_factor(rng, width) if width <= PANEL else None
        refused += assert_same_bytes(
            driver, rows, source, [type], importance, upper, f"seed {seed}"
        )
    assert 0 < refused < len(cases)  # of about three encodings for each
