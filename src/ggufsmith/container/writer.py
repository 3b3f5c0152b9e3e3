"""Writes GGUF. The header fixes every offset, so row blocks may then arrive in any order."""

import os
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ggufsmith.container.shards import MOST_SHARDS, shard_keys, shard_paths
from ggufsmith.container.types import TensorType
from ggufsmith.container.values import ALIGNMENT, MAGIC, alignment_of, packed_string, packed_value
from ggufsmith.container.weights import Bytes, Metadata, Tensor, Weights
from ggufsmith.errors import Error
from ggufsmith.files import real_path, refusing_os_errors
from ggufsmith.inputs import check_inputs_unchanged, is_replaceable
from ggufsmith.outputs import atomic_write, refuse_to_overwrite, reserve_space
from ggufsmith.quantities import round_up

VERSION = 3

Entry = tuple[Tensor, TensorType]  # a tensor, and the type that it is written in


class FileLayout:
    """A model's headers, and where its rows go: in one file, or in shards up to `most_bytes`."""

    def __init__(
        self, metadata: Metadata, tensors: Sequence[Entry], most_bytes: int | None = None
    ) -> None:
        self.shards = [_Shard(metadata, tensors)]
        if most_bytes is not None and self.size > most_bytes:
            self.shards = _split(metadata, tensors, most_bytes)

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    def paths(self, path: Path) -> list[Path]:
        return shard_paths(path, len(self.shards))


class _Shard:
    def __init__(self, metadata: Metadata, tensors: Sequence[Entry]) -> None:
        alignment = alignment_of(metadata)
        parts = [MAGIC, struct.pack("<IQQ", VERSION, len(tensors), len(metadata))]
        parts += [packed_string(key) + packed_value(value) for key, value in metadata.items()]
        offsets, end = {}, 0
        for tensor, type in tensors:
            parts.append(_description(tensor, type, end))
            offsets[tensor.name] = end
            end += round_up(tensor.bytes_as(type), alignment)
        self.header = b"".join(parts)
        data_start = round_up(len(self.header), alignment)
        self.offsets = {name: data_start + offset for name, offset in offsets.items()}
        self.data_bytes = sum(tensor.bytes_as(type) for tensor, type in tensors)
        self.size = data_start + end


def _split(metadata: Metadata, tensors: Sequence[Entry], most_bytes: int) -> list[_Shard]:
    """The limit counts headers too. Only a shard of one tensor, or of the keys alone, passes it."""
    alignment = alignment_of(metadata)
    shared = {key: metadata[key] for key in (ALIGNMENT,) if key in metadata}

    def keys(number: int, count: int) -> Metadata:
        return (shared if number else metadata) | shard_keys(number, count, len(tensors))

    groups: list[list[Entry]] = [[]]
    header, data = len(_Shard(keys(0, 0), []).header), 0
    for tensor, type in tensors:
        more_header = len(_description(tensor, type, 0))
        more_data = round_up(tensor.bytes_as(type), alignment)
        if round_up(header + more_header, alignment) + data + more_data > most_bytes:
            groups.append([])
            header, data = len(_Shard(keys(1, 0), []).header), 0
        groups[-1].append((tensor, type))
        header, data = header + more_header, data + more_data
    if len(groups) > MOST_SHARDS:
        raise Error(
            f"shards of {most_bytes:,} bytes would be more than {MOST_SHARDS}", "allow larger ones"
        )
    return [_Shard(keys(number, len(groups)), group) for number, group in enumerate(groups)]


class RowWriter:
    """Takes row blocks from any thread."""

    def __init__(self, layout: FileLayout, places: Mapping[str, tuple[Path, int, int]]) -> None:
        self.layout = layout
        self._places = places  # tensor name -> its file, that file's descriptor, its offset
        self._lock = threading.Lock()
        self.written = 0

    def write_rows(self, name: str, start: int, rows: Bytes) -> None:
        """`rows` is C-contiguous [rows, row_bytes], in the type that the layout gave the tensor."""
        path, descriptor, offset = self._places[name]
        _write_at(path, descriptor, rows.reshape(-1).data, offset + start * rows.shape[1])
        with self._lock:
            self.written += rows.nbytes

    def revise(self, layout: FileLayout) -> None:
        """Give keys the values that were not known at the start. No row may move."""
        if [s.offsets for s in layout.shards] != [s.offsets for s in self.layout.shards]:
            raise ValueError("the new keys have another size")
        self.layout = layout

    def copy(self, tensor: Tensor) -> None:
        """All the rows of a tensor whose type stays."""
        for start, stop in tensor.row_blocks():
            self.write_rows(tensor.name, start, tensor.read(start, stop))


@contextmanager
def create_gguf(
    path: Path, layout: FileLayout, *, force: bool = True, flush: bool = False
) -> Iterator[RowWriter]:
    """The files take their names when the block ends, by which time every row must be written.

    `flush` waits for the disk first, for a file that replaces the only copy of its data.
    """
    with ExitStack() as stack:  # which ends them backwards, so the first shard is named last
        files = [
            (name, stack.enter_context(atomic_write(name, force)).fileno(), shard)
            for name, shard in zip(layout.paths(path), layout.shards, strict=True)
        ]
        places: dict[str, tuple[Path, int, int]] = {}
        for name, descriptor, shard in files:
            with refusing_os_errors(name, "write"):
                os.ftruncate(descriptor, shard.size)
            if not os.path.lexists(name):
                reserve_space(descriptor, shard.size)
            places |= {tensor: (name, descriptor, at) for tensor, at in shard.offsets.items()}
        writer = RowWriter(layout, places)
        yield writer
        if writer.written != sum(shard.data_bytes for shard in layout.shards):
            raise RuntimeError(f"{path}: some rows were written twice or not at all")
        for (name, descriptor, _), shard in zip(files, writer.layout.shards, strict=True):
            _write_at(name, descriptor, memoryview(shard.header), 0)
            _read_back(name, descriptor, shard, flush)
        check_inputs_unchanged()
        for name, *_ in files:
            refuse_to_overwrite(name, force)
        first = files[0][0]
        if len(files) > 1 and (force or is_replaceable(first)):
            real_path(first).unlink(missing_ok=True)  # or new shards could join older ones


def write_gguf(path: Path, weights: Weights, force: bool = True) -> None:
    """Write keys and tensors as they are."""
    tensors = weights.tensors.values()
    layout = FileLayout(weights.metadata, [(t, t.type) for t in tensors])
    with create_gguf(path, layout, force=force) as writer:
        for tensor in tensors:
            writer.copy(tensor)


def _write_at(path: Path, descriptor: int, data: memoryview, offset: int) -> None:
    with refusing_os_errors(path, "write"):
        while data:
            written = os.pwrite(descriptor, data, offset)
            data, offset = data[written:], offset + written


def _read_back(path: Path, descriptor: int, shard: _Shard, flush: bool) -> None:
    with refusing_os_errors(path, "write"):
        if flush:
            os.fsync(descriptor)
        size, header = os.fstat(descriptor).st_size, os.pread(descriptor, len(shard.header), 0)
    if size != shard.size or header != shard.header:
        raise Error("it does not read back as it was written", "check the disk", file=path)


def _description(tensor: Tensor, type: TensorType, offset: int) -> bytes:
    rank = len(tensor.shape)
    fields = struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), type.id, offset)
    return packed_string(tensor.name) + fields
