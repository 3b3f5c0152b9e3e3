"""Checks that the planned files can be written, before any is."""

from collections.abc import Sequence

from ggufsmith.convert.output import Output
from ggufsmith.errors import Problems, warn
from ggufsmith.files import real_path
from ggufsmith.outputs import check_free_space, refuse_to_overwrite


def check_room(outputs: Sequence[Output], force: bool, scratch_bytes: int = 0) -> None:
    """A file that is overwritten frees its space only at the end, so that does not count."""
    problems = Problems()
    for output in outputs:
        with problems:
            for path in output.paths:
                refuse_to_overwrite(path, force)
    with problems:
        needed = scratch_bytes + sum(output.size for output in outputs)
        check_free_space(real_path(outputs[0].path).parent, needed, "the output")
    problems.raise_any()
    for output in outputs:
        largest = max(shard.size for shard in output.layout.shards)
        if output.shard_bytes and largest > output.shard_bytes:
            warn(
                f"{output.path}: a shard will have {largest:,} bytes, more than --split-max-size, "
                "since neither a tensor nor the vocabulary can be divided"
            )
