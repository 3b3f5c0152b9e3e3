"""The cpu back end beside ctransformers, which wraps ggml's GPT-J example, at GPT-J 6B's widths."""

import statistics
import struct
import time

from ctransformers import LLM, Config

import models
from common import print_header, print_row, spread
from ggufsmith import arch, machine
from ggufsmith.arch.config import Config as ModelConfig
from ggufsmith.container.reader import read_gguf
from ggufsmith.convert import convert
from ggufsmith.runtime.backends.cpu import CpuBackend
from shapes import CONFIGS
from speed import Ours, Work, timed_round, warm_up

CONFIG, ROUNDS = CONFIGS["gptj-6b"], 5
Q4_0_IN_TODAYS_BLOCKS = 2002


def write_old_file(path, weights):
    """The same bytes for every tensor, under the checkpoint's names."""
    table = arch.from_config(ModelConfig("config", CONFIG), "native").table()
    sizes = [CONFIG[k] for k in ("n_positions", "n_embd", "n_head", "n_layer", "rotary_dim")]
    count = CONFIG["vocab_size"]
    with path.open("wb") as file:
        file.write(b"lmgg" + struct.pack("<8I", count, *sizes, Q4_0_IN_TODAYS_BLOCKS, count))
        file.writelines(struct.pack("<I", 5) + b"%05d" % id for id in range(count))
        for row in (row for row in table if row.name in weights.tensors):
            tensor, name = weights.tensors[row.name], row.sources[0].encode()
            fields = len(tensor.shape), len(name), tensor.type.id, *reversed(tensor.shape)
            file.write(struct.pack(f"<{len(fields)}I", *fields) + name)
            file.write(tensor.stored())


class Old:
    def __init__(self, path, threads):
        self.model = LLM(str(path), "gptj", config=Config(threads=threads, batch_size=64))

    def seconds(self, depth, tokens, steps):
        self.model._context.clear()
        start = time.perf_counter()
        for step in range(steps):
            self.model.eval([step + token for token in range(tokens)])
        return time.perf_counter() - start


def main():
    new, old = (models.FOLDER / f"gptj-6b-all-Q4_0.{end}" for end in ("gguf", "bin"))
    options = {"type": "Q4_0", "tensor_types": {"*": "Q4_0"}, "layout": "native", "force": True}
    convert(models.checkpoint("gptj-6b", CONFIG), new, **options)
    write_old_file(old, weights := read_gguf(new))
    threads = machine.thread_count()
    print_header("Work", "Ours", "ctransformers", "Ratio")
    with CpuBackend(arch.trace(weights).selecting_outputs(), threads) as backend:
        for work in (Work.named(name, new.stat().st_size) for name in ("prompt", "decode")):
            sides = warm_up(Ours(backend, work), work), warm_up(Old(old, threads), work)
            rounds = [[timed_round(side, work) for side in sides] for _ in range(ROUNDS)]
            medians = map(statistics.median, zip(*rounds, strict=True))
            rates = (f"{work.tokens * work.steps / median:.1f}" for median in medians)
            print_row(work.name, *rates, spread([theirs / ours for ours, theirs in rounds]))


if __name__ == "__main__":
    main()
