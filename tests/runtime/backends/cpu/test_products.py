"""Each type's kernels, against the gguf package's reading of the same random blocks."""

import numpy as np
import pytest

from ggufsmith import machine
from ggufsmith.container.types import CODEBOOK_TYPES, F8_E4M3, F16, MXFP4, Q4_0, Q4_K, Q8_0
from ggufsmith.graph import ops
from ggufsmith.graph.graph import Graph
from ggufsmith.native.runner.binding import usable
from ggufsmith.runtime.backends.base import Batch
from ggufsmith.runtime.backends.cpu import CpuBackend
from ggufsmith.runtime.backends.cpu.matrices import KERNEL_TYPES, load_matrices
from support.blocks import decoded, random_blocks
from support.graphs import stored_tensor

every_type = pytest.mark.parametrize("type", KERNEL_TYPES, ids=str)


def random_weight(type, rows, width):
    return stored_tensor("w", random_blocks(type, rows, width), width, type)


def multiply(weight, x, threads=2):
    start = ops.Input(ops.Value(weight.width))
    product = ops.Linear(ops.Value(weight.rows), start.out, weight, None)
    with CpuBackend(Graph((start, product), (product.out,)), threads) as backend:
        return backend.step(Batch.whole(np.zeros(len(x)), hidden=x.astype(np.float32)))[0]


def exactly_quantizable(type, rows, width):
    """Whole numbers with the largest code in each group, times a scale for each 256 columns."""
    random, largest = np.random.default_rng(0), 95 if type.name.startswith("IQ2") else 127
    x = random.integers(-largest, largest + 1, (rows, width)).astype(np.float32)
    x[:, ::16] = largest
    return x * np.repeat(random.uniform(0.5, 2, (rows, width // 256 + 1)), 256, axis=1)[:, :width]


def assert_product(weight, x, tolerance=2e-6):
    values = decoded(weight.stored(), weight.type).astype(np.float64)
    errors = np.abs(multiply(weight, x) - x @ values.T) / (np.abs(x) @ np.abs(values.T))
    assert errors.max() < tolerance


@every_type
def test_products_are_exact_where_the_activations_are(isa, type):
    width = 2048 + (type.block_weights if type.quantized else 5)
    assert_product(random_weight(type, 37, width), exactly_quantizable(type, 29, width))


@every_type
def test_a_matrix_of_one_row(isa, type):
    assert_product(random_weight(type, 1, 256), exactly_quantizable(type, 3, 256))


@every_type
def test_a_row_has_the_same_bits_in_a_batch_of_any_size(isa, type):
    weight, x = random_weight(type, 40, 512), np.random.default_rng(0).normal(size=(53, 512))
    together = multiply(weight, x)
    for rows in range(1, 14):
        np.testing.assert_array_equal(multiply(weight, x[-rows:], 1), together[-rows:])


@pytest.mark.parametrize("type", [F16, Q8_0, Q4_K], ids=str)
@pytest.mark.parametrize("mapped", [False, True])
def test_bands_of_panels_give_a_long_prompt_the_same_bits(isa, type, mapped, monkeypatch):
    """Enough rows and panels for the widest bands, with a short last one, over two chunks."""
    if mapped:
        monkeypatch.setattr(machine, "available_memory", lambda: 1000)
    start, both = ops.Input(ops.Value(2304)), random_weight(type, 2 * 805, 2304).stored()
    gate, up = (
        ops.Linear(ops.Value(805), start.out, stored_tensor("w", half, 2304, type), None)
        for half in np.split(both, 2)
    )
    gated = ops.Activate(ops.Value(805), gate.out, "silu", up.out)
    x = np.random.default_rng(0).normal(size=(131, 2304)).astype(np.float32)
    with CpuBackend(Graph((start, gate, up, gated), (gated.out,)), 1) as backend:
        together, *pieces = (
            backend.step(Batch.whole(np.zeros(len(rows)), hidden=rows))[0]
            for rows in (x, *np.array_split(x, 5))
        )
    np.testing.assert_array_equal(together, np.concatenate(pieces))


@every_type
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_codes_overflow_no_sum(isa, type, sign):
    for byte in 0x7F, 0x80, 0xFF:
        stored = np.full(
            (3, type.row_bytes(256) // type.block_bytes, type.block_bytes), byte, np.uint8
        )
        for at in range(1, type.block_bytes, 2):  # the high byte of any F16 or BF16 must be finite
            if at < 4 or at >= type.block_bytes - 4:
                stored[..., at] = 0x3C
        if type == MXFP4:
            stored[..., 0] = 0x7F  # its exponent
        weight = stored_tensor("w", stored.reshape(3, -1), 256, type)
        x = np.full((25, 256), sign * 127.0)
        expected = x @ decoded(weight.stored(), type).astype(np.float64).T
        np.testing.assert_allclose(multiply(weight, x), expected, rtol=2e-5, atol=1e-2)


@pytest.mark.parametrize("type", CODEBOOK_TYPES, ids=str)
def test_the_largest_points_overflow_no_sum(isa, type):
    """A row repeats one byte, and so one point. Its own activations have its signs."""
    stored = np.repeat(np.arange(256, dtype=np.uint8)[:, None], type.block_bytes, axis=1)
    stored[:, [1, -1]] = 0x3C  # a finite scale
    weight, signs = stored_tensor("w", stored, 256, type), np.sign(decoded(stored, type))
    assert_product(weight, np.concatenate([signs, -signs]))


def test_activations_that_are_zero_tiny_or_not_finite(isa):
    x = np.zeros((4, 64), np.float32)
    x[1], x[2, 5], x[3, 40] = 1e-42, np.nan, np.inf
    out = multiply(random_weight(Q4_0, 8, 64), x)
    assert np.abs(out[:2]).max() < 1e-30
    assert np.isnan(out[2:]).all()


@every_type
def test_a_model_larger_than_memory_runs_from_its_mapping(type, monkeypatch, caplog):
    weight, x = random_weight(type, 70, 512), exactly_quantizable(type, 30, 512)
    packed = multiply(weight, x)
    monkeypatch.setattr(machine, "available_memory", lambda: 1000)
    object.__setattr__(weight, "read", None)
    np.testing.assert_array_equal(multiply(weight, x), packed)
    assert "runs from its file" in caplog.text


@every_type
def test_a_loaded_matrix_takes_about_its_size_in_the_file(type, caplog):
    weight = random_weight(type, 64, 512)
    (matrix,) = load_matrices([weight], usable()[0], 1).values()
    assert matrix.data.nbytes <= (1.23 if type.name == "TQ1_0" else 1.08) * weight.nbytes
    assert not caplog.records


def test_a_type_without_kernels_runs_with_one_notice(caplog):
    assert_product(random_weight(F8_E4M3, 5, 256), exactly_quantizable(F8_E4M3, 3, 256))
    assert [record.message.count("F8_E4M3") for record in caplog.records] == [1]


def test_rounding_the_activations_costs_what_eight_bits_must():
    weight, x = random_weight(Q8_0, 64, 1024), np.random.default_rng(0).normal(size=(16, 1024))
    exact = x @ decoded(weight.stored(), Q8_0).T
    # The extreme of 32 normal values is near 2.4, and rounding to a step adds step / sqrt(12).
    assert (multiply(weight, x) - exact).std() / exact.std() < 1.15 * 2.4 / 127 / 12**0.5
