"""Opens GGUF files where they lie on the Hub."""

from pathlib import Path

from ggufsmith.checkpoint.hub import Listing, Origin
from ggufsmith.checkpoint.remote.background import in_parallel
from ggufsmith.checkpoint.remote.ranges import Connections, RemoteFile, RemoteSource
from ggufsmith.container import Weights
from ggufsmith.container.reader import read_one_gguf
from ggufsmith.container.shards import read_set


def read_remote_gguf(origin: Origin, files: Listing) -> Weights:
    """`files` are one model's shards, in order. Only their headers are fetched, and a tensor's
    rows if they are read. The Hub's hashes are of whole files, so they check none of this."""
    connections = Connections()

    def read(name: str) -> Weights:
        file = RemoteFile(connections, origin, name, files[name])
        return read_one_gguf(RemoteSource(file, file.fetch))

    paths = [Path(origin.repo, name) for name in files]
    try:
        shards = dict(zip(paths, in_parallel(read, files), strict=True))
    except BaseException:
        connections.close()
        raise
    return read_set(paths[0], shards.__getitem__, shards.__contains__)
