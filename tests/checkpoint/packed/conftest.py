"""Fixtures that decode one packed module."""

import numpy as np
import pytest

from ggufsmith.arch.config import Config
from ggufsmith.checkpoint.packed import decoded
from ggufsmith.checkpoint.safetensors import read_safetensors
from ggufsmith.container.weights import Tensor
from ggufsmith.errors import Error
from ggufsmith.evaluate.verify.unpacking import library_matrices
from support.edits import save_state
from support.packing import by_sevens


@pytest.fixture(autouse=True)
def _ragged_blocks(monkeypatch):
    """Blocks of rows that end inside the packed words and the scales' blocks."""
    whole = Tensor.row_blocks
    monkeypatch.setattr(Tensor, "row_blocks", lambda self, _=0, *rest: whole(self, 1300, *rest))


@pytest.fixture
def opened(tmp_path):
    """The arguments of `decoded`, for one module `m`."""

    def open_module(parts, settings):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors"
        save_state({f"m.{part}": value for part, value in parts.items()}, path)
        return read_safetensors(path), Config("config.json", {"quantization_config": settings})

    return open_module


@pytest.fixture
def decodes(opened):
    """To the last bit; and so does verify's reference, where `library` gives it."""

    def check(parts, settings, truth, library=None, tolerance=0):
        stored, config = opened(parts, settings)
        ours = decoded(stored, config, "source")
        assert [name for name in ours if name != "m.bias"] == ["m.weight"]
        np.testing.assert_allclose(by_sevens(ours["m.weight"]), truth, rtol=0, atol=tolerance)
        if library:
            theirs, phrase = library_matrices(stored, config)
            assert phrase.startswith(f"decoded by {library} ")
            np.testing.assert_array_equal(by_sevens(theirs["m.weight"]), truth)

    return check


@pytest.fixture
def refused(opened):
    def line(parts, settings):
        with pytest.raises(Error) as caught:
            decoded(*opened(parts, settings), "source")
        return str(caught.value)

    return line
