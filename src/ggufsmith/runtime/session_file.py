"""A saved session: a GGUF file with the tokens as a key, and a tensor for each layer's cache."""

import hashlib
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ggufsmith.arch.adapted import products_of
from ggufsmith.arch.parts.gelu import GELU_KEY
from ggufsmith.container import F16, F32, Tensor, Weights, read_gguf, scalar, write_gguf
from ggufsmith.container.types import Q8_0, TensorType
from ggufsmith.errors import Error
from ggufsmith.files import refusing_os_errors
from ggufsmith.graph import Graph
from ggufsmith.runtime.backends import CacheContents
from ggufsmith.runtime.backends.base import contents_fit
from ggufsmith.runtime.backends.blocks import BLOCK

# In version 1, every layer has every position. In 2, one with a window may have only the last.
# In 3, recurrent states follow, as matrices. In 4, a layer's tensor may be of the type Q8_0, with
# heads as backends/blocks.py has them. A file has the lowest version that can hold it.
VERSION = 4
SESSION = "ggufsmith-session"  # such a file's general.type
_DTYPES: dict[TensorType, np.dtype[Any]] = {
    F16: np.dtype(np.float16),
    F32: np.dtype(np.float32),
    Q8_0: BLOCK,
}
_TYPES = {dtype: type for type, dtype in _DTYPES.items()}
_SAMPLES, _SAMPLE_BYTES = 8, 1 << 14  # of each tensor, in a fingerprint


def write_session(path: Path, model: Weights, tokens: list[int], contents: CacheContents) -> None:
    with refusing_os_errors(path, "write"):
        if (
            (replaces := path.exists())
            and not _open(path)
            and (path.stat().st_size or not path.is_file())
        ):
            raise Error("exists and is no saved session", "choose another name", file=path)
    metadata = {
        "general.type": SESSION,
        "session.version": _version(contents, len(tokens)),
        "session.model": _fingerprint(model),
        "session.tokens": np.array(tokens, np.int32),
        "session.checksum": _checksum(tokens, contents),
    }
    tensors = [_tensor(f"cache.{layer}", kv) for layer, kv in enumerate(contents)]
    saved = Weights(str(path), metadata, {tensor.name: tensor for tensor in tensors})
    write_gguf(path, saved, force=replaces or path.is_symlink())


def _version(contents: CacheContents, length: int) -> int:
    if any(each.dtype == BLOCK for each in contents):
        return 4
    if any(each.ndim == 2 for each in contents):
        return 3
    return 1 if all(kv.shape[1] == length for kv in contents) else 2


def _tensor(name: str, kv: np.ndarray) -> Tensor:
    rows, type = kv.reshape(-1, kv.shape[-1]), _TYPES[kv.dtype]
    shape = *kv.shape[:-1], kv.shape[-1] * type.block_weights
    return Tensor(name, shape, type, lambda a, b: np.ascontiguousarray(rows[a:b]).view(np.uint8))


def read_session(path: Path, model: Weights, graph: Graph) -> tuple[list[int], CacheContents]:
    way_out = "feed the tokens to a new session"
    if not (saved := _open(path)):
        raise Error("is missing, cut short or no saved session", way_out, file=path)
    if (version := scalar(saved, "session.version", int)) not in range(1, VERSION + 1):
        raise Error(f"is a session of version {version}, not 1 to {VERSION}", way_out, file=path)
    if scalar(saved, "session.model", str) != _fingerprint(model):
        raise Error(f"was saved from another model than {model.source}", way_out, file=path)

    damaged = Error("the saved session is damaged", way_out, file=path)
    ids = saved.metadata.get("session.tokens")
    if not isinstance(ids, np.ndarray) or ids.dtype != np.int32:
        raise damaged
    tensors = saved.tensors.values()
    if any(t.type not in _DTYPES for t in tensors):
        raise damaged
    forms = [((*t.shape[:-1], t.width // t.type.block_weights), _DTYPES[t.type]) for t in tensors]
    if not (contents_fit(graph, forms, len(ids)) if len(ids) else not forms):
        raise damaged
    contents: CacheContents = [
        t.read(0, t.rows).view(dtype).reshape(shape)
        for t, (shape, dtype) in zip(tensors, forms, strict=True)
    ]
    if scalar(saved, "session.checksum", int) != _checksum(ids.tolist(), contents):
        raise damaged
    return ids.tolist(), contents


def _open(path: Path) -> Weights | None:
    try:
        saved = read_gguf(path)
        return saved if scalar(saved, "general.type", str) == SESSION else None
    except Error:
        return None


def _checksum(tokens: list[int], contents: CacheContents) -> int:
    checksum = zlib.crc32(np.array(tokens, np.int32).data)
    for kv in contents:
        checksum = zlib.crc32(np.ascontiguousarray(kv).view(np.uint8).data, checksum)
    return checksum


def _fingerprint(model: Weights) -> str:
    """The hyperparameters, and rows from all over each tensor: every row could take minutes."""
    digest = hashlib.sha256()
    for key, value in sorted(model.metadata.items()):
        # A checkpoint's conversion has not always had the key for GELU, which hardly moves a cache.
        if key.startswith(f"{model.metadata['general.architecture']}.") and GELU_KEY not in key:
            digest.update(ascii((key, np.asarray(value).tolist())).encode())
    for name, tensor in sorted(model.tensors.items()):
        digest.update(ascii((name, tensor.shape, tensor.type.name)).encode())
        rows = -(-_SAMPLE_BYTES // tensor.row_bytes)
        for start in range(0, tensor.rows, max(rows, tensor.rows // _SAMPLES)):
            digest.update(tensor.read(start, min(start + rows, tensor.rows)).data)
    for name, product in sorted(products_of(model).items()):  # these are small enough to read whole
        digest.update(ascii((name, product.rank)).encode())
        for factor in product:
            digest.update(np.ascontiguousarray(factor.stored()).data)
    return digest.hexdigest()
