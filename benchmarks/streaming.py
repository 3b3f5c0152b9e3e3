"""`convert --stream` beside the download alone and the conversion alone: time, memory and disk.

Each round has an empty Hugging Face cache, so it fetches the weights twice. The streamed files
must have the same bytes as those converted from the download.
"""

import argparse
import filecmp
import os
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from common import GGUFSMITH, cost, print_header, print_row, spread

# The Hub's own client, on the files that a conversion reads.
DOWNLOAD = """
import sys, huggingface_hub
huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:])
"""


def bytes_under(folder):
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # it may have been renamed meanwhile
            total += path.lstat().st_size if not path.is_dir() else 0
    return total


@contextmanager
def watching(folder):
    """Yields a list that gets the folder's size four times a second, and once at the end."""
    sizes, ended = [], threading.Event()

    def watch():
        while not ended.wait(0.25):
            sizes.append(bytes_under(folder))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield sizes
    finally:
        ended.set()
        watcher.join()
        sizes.append(bytes_under(folder))


def one_round(repo, types, names, scratch):
    caches = scratch / "caches"
    for variable in ("HF_HUB_CACHE", "HF_XET_CACHE", "GGUFSMITH_CACHE", "TMPDIR"):
        (caches / variable).mkdir(parents=True)
        os.environ[variable] = str(caches / variable)
    convert = [*GGUFSMITH, "convert", repo, "-t", types, "-o"]
    with watching(caches) as sizes:
        streamed = cost(*convert, f"{scratch}/streamed/", "--stream")
    os.sync()
    download = cost(sys.executable, "-c", DOWNLOAD, repo, *names)
    (convert[-4],) = caches.glob("HF_HUB_CACHE/*/snapshots/*")  # as a folder, it is not hashed
    os.sync()
    conversion = cost(*convert, f"{scratch}/downloaded/")
    for path in (scratch / "downloaded").iterdir():
        if not filecmp.cmp(path, scratch / "streamed" / path.name, shallow=False):
            sys.exit(f"{path.name} differs when it is streamed")
    return streamed, download, conversion, max(sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path, help="a folder on a disk with room")
    parser.add_argument("--repo", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--types", default="Q4_K_M,Q5_K_M,Q8_0")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    from ggufsmith.checkpoint.hub import file_sizes

    tempfile.gettempdir()  # which this process keeps, when TMPDIR moves for the others
    names, ratios = list(file_sizes(options.repo)), []
    print_header("Streamed", "Download", "Conversion", "Ratio", "Peak memory", "Most in caches")
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
            *costs, held = one_round(options.repo, options.types, names, Path(scratch).absolute())
        streamed, *apart = costs
        ratios.append(streamed.seconds / max(each.seconds for each in apart))
        times = [f"{each.seconds:.1f} s ({each.cpu_seconds:.0f} of CPU)" for each in costs]
        memory = f"{streamed.mebibytes:.0f} MiB"
        print_row(*times, f"{ratios[-1]:.2f}", memory, f"{held / 1e6:.1f} MB")
    print(f"Streamed, over the longer of the other two: {spread(ratios)}")


if __name__ == "__main__":
    main()
