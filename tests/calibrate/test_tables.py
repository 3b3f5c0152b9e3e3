"""A table that the layers look up is sized by its true loss, and never held whole."""

from dataclasses import replace

import numpy as np
import pytest

from ggufsmith.calibrate.calibration import Calibration
from ggufsmith.container import Tensor, read_gguf
from ggufsmith.container.types import Q5_0
from ggufsmith.progress import unwatched
from ggufsmith.quant.codec import decode, encode, floats
from ggufsmith.runtime.backends import Placement
from support.measures import mean_kl
from support.running import altered, altered_file, file_logits
from support.tiny import PROSE, tiny

TABLE = "per_layer_token_embd.weight"


def test_its_loss_is_the_divergence_that_rounding_it_adds(tmp_path):
    source = tiny("gemma4").gguf()
    table, rows_read = read_gguf(source).tensors[TABLE], set()

    def read(start, stop):
        rows_read.update(range(start, stop))
        return table.read(start, stop)

    weights = altered(read_gguf(source), tensors={TABLE: replace(table, read=read, mapped=None)})
    calibration = Calibration(weights, PROSE, None, "normal", Placement("numpy"), tmp_path / "a")
    with calibration.started(True, unwatched) as fitting:
        rows_read.clear()  # of the checksum, which reads all, a block at a time
        predicted, chunks = fitting.losses()[TABLE][Q5_0], fitting._sweep.chunks.tolist()
    assert rows_read == set(np.ravel(chunks)) != set(range(table.rows))

    rounded = Tensor.of(TABLE, decode(encode(floats(table), Q5_0), Q5_0))
    path = altered_file(tmp_path / "rounded.gguf", source, tensors={TABLE: rounded})
    found = np.mean([mean_kl(file_logits(source, ids), file_logits(path, ids)) for ids in chunks])
    assert predicted == pytest.approx(found, rel=0.15)
