"""Changing a tiny checkpoint's weights, and seeing what comes of it."""

import numpy as np

from ggufsmith.container.reader import read_gguf
from ggufsmith.convert import convert
from ggufsmith.quant.codec import floats

_PROVENANCE = ("general.", "ggufsmith.source.")


def load_state(folder):
    from safetensors.torch import load_file

    return {
        name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
    }


def save_state(state, path):
    from safetensors.torch import save_file

    save_file({name: tensor.contiguous().clone() for name, tensor in state.items()}, path)


def without_weights(model, folder, **changes):
    (model.copy(folder, **changes) / "model.safetensors").unlink()
    return folder


def with_state(model, folder, state, **changes):
    save_state(state, without_weights(model, folder, **changes) / "model.safetensors")
    return folder


def converted(folder, **options):
    (path,) = convert(folder, folder.with_name(f"{folder.name}.gguf"), force=True, **options)
    return path


def same_model(path, other, tolerance=0):
    """The same keys, apart from its name and origin, and the same values in each tensor."""
    first, second = read_gguf(path), read_gguf(other)
    keys = {key for key in first.metadata | second.metadata if not key.startswith(_PROVENANCE)}
    for key in keys:
        assert np.array_equal(first.metadata[key], second.metadata[key]), key
    assert list(first.tensors) == list(second.tensors)
    for name, tensor in first.tensors.items():
        ours, theirs = floats(tensor), floats(second.tensors[name])
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, err_msg=name)
    return True
