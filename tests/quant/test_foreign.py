"""The types that we only decode, against the newest ggml."""

import json
import sys

import numpy as np
import pytest

from ggufsmith.container.types import NEWEST_TYPES, Q4_0, type_with_id
from ggufsmith.quant.codec import decode
from ggufsmith.quant.foreign import LEVELS, as_q4_0
from support import peers

WIDTH = 256 * 64
# In a process of its own, since a process holds one version of ggml. For each type that ggml
# has a decoder for, random blocks and their values.
SCRIPT = f"""
import ctypes as c, json, random, sys
class Traits(c.Structure):
    _fields_ = [("name", c.c_char_p), ("block", c.c_int64), ("interleaved", c.c_int64),
                ("size", c.c_size_t), ("quantized", c.c_bool),
                ("decode", c.CFUNCTYPE(None, c.c_void_p, c.c_void_p, c.c_int64))]
library, folder, count = sys.argv[1:]
ggml, found = c.CDLL(library), []
ggml.ggml_get_type_traits.restype = c.POINTER(Traits)
for id in range(int(count)):
    traits = ggml.ggml_get_type_traits(id).contents
    if traits.decode:
        stored = random.Random(id).randbytes({WIDTH} // traits.block * traits.size)
        traits.decode(stored, values := (c.c_float * {WIDTH})(), {WIDTH})
        with open(f"{{folder}}/{{id}}", "wb") as file:
            file.write(bytes(values) + stored)
        found.append([id, traits.name.decode().upper(), traits.block, traits.size])
print(json.dumps(found))
"""


def test_every_type_that_ggml_decodes_is_known_and_the_newest_are_decoded_alike(tmp_path):
    header = (peers.source() / "ggml" / "include" / "ggml.h").read_text()
    count = header.partition("GGML_TYPE_COUNT")[2].partition(",")[0].strip(" =")
    library = next((peers.folder("ggml") / "lib").glob("libggml-base.*"))
    found = json.loads(peers.run(sys.executable, "-c", SCRIPT, library, tmp_path, count))
    assert {"Q1_0", "Q2_0", "NVFP4", "F8_E4M3"} < {name for _, name, _, _ in found}
    for id, *facts in found:
        type, data = type_with_id(id), np.fromfile(tmp_path / str(id), np.uint8)
        assert [type.name.upper(), type.block_weights, type.block_bytes] == facts
        assert type.holds_weights
        wanted, stored = data[: 4 * WIDTH].view(np.float32), data[4 * WIDTH :].reshape(4, -1)
        if type in NEWEST_TYPES:
            np.testing.assert_array_equal(decode(stored, type).ravel(), wanted, type.name)
        if type in LEVELS:
            np.testing.assert_array_equal(decode(as_q4_0(stored, type), Q4_0).ravel(), wanted)


@pytest.mark.parametrize("type", LEVELS, ids=str)
def test_every_scale_widens_exactly_and_an_ordinary_one_uses_the_whole_range(type):
    scales = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    scales = scales[np.isfinite(scales)]
    stored = np.full((len(scales), type.block_bytes), 0b11100100, np.uint8)  # every number
    stored[:, :2] = scales[:, None].view(np.uint8)
    wide = as_q4_0(stored, type)
    np.testing.assert_array_equal(decode(wide, Q4_0), decode(stored, type))
    ordinary = abs(scales) > 1e-3
    new = wide[:, :2].copy().view(np.float16).ravel()
    np.testing.assert_array_equal(4 * abs(new[ordinary]), abs(scales[ordinary]))
