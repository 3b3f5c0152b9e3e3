"""A file with fused matrices is calibrated as well as one without."""

import numpy as np
import pytest

from ggufsmith import arch
from ggufsmith.calibrate.imatrix import read_imatrix
from ggufsmith.calibrate.importance import calibrate
from ggufsmith.container import Tensor, read_gguf
from ggufsmith.convert import quantize
from ggufsmith.errors import notices
from support.fusing import fused_file
from support.running import altered_file
from support.tiny import PROSE, tiny


def assert_same_tensors(*paths):
    first, second = (arch.unfused(read_gguf(path)).tensors for path in paths)
    assert first.keys() == second.keys()
    for name, tensor in first.items():
        assert np.array_equal(tensor.stored(), second[name].stored()), name


def test_a_fused_stack_is_rounded_as_its_halves_are_and_a_size_is_met(tmp_path):
    plain = tiny("gemma4moe").gguf()
    fused = fused_file(tmp_path / "fused.gguf", plain)
    assert_same_tensors(
        *(
            quantize(source, tmp_path / f"{number}.gguf", type="Q4_1", calibrate=PROSE)[0]
            for number, source in enumerate([plain, fused])
        )
    )
    size = tiny("gemma4moe").gguf("Q5_0").stat().st_size
    (path,) = quantize(fused, tmp_path / "sized.gguf", size=size, calibrate=PROSE)
    assert 0.98 * size < path.stat().st_size <= size


def test_an_importance_matrix_of_either_form_serves_both(tmp_path):
    plain = tiny("qwen35moe").gguf()
    sources, made = [plain, fused_file(tmp_path / "fused.gguf", plain)], []
    for number, source in enumerate(sources):
        calibrate(source, PROSE, imatrix := tmp_path / f"imatrix-{number}.gguf", context=64)
        assert read_imatrix(imatrix).keys() <= read_gguf(source).tensors.keys()
        with notices() as said:
            for i, target in enumerate(sources):
                made += quantize(
                    target, tmp_path / f"{number}{i}.gguf", type="Q4_1", imatrix=imatrix
                )
        assert not [line for line in said if "imatrix-" in line]
    assert_same_tensors(*made[:2])
    assert_same_tensors(*made[2:])


@pytest.mark.parametrize("option", ["imatrix", "calibrate"])
def test_keys_that_no_layer_makes_need_no_importance(option, tmp_path):
    spare = Tensor.of("blk.3.attn_k.weight", np.ones((64, 64)))
    source = altered_file(tmp_path / "a.gguf", tiny("gemma4").gguf(), tensors={spare.name: spare})
    guide = PROSE
    if option == "imatrix":
        calibrate(source, PROSE, guide := tmp_path / "imatrix.gguf", context=64)
    (path,) = quantize(source, tmp_path / "b.gguf", type="IQ3_XXS", **{option: guide})
    assert read_gguf(path).tensors[spare.name].type.quantized
