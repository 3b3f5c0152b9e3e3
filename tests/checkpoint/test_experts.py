"""A layer's experts, however a checkpoint holds them."""

import tracemalloc

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from ggufsmith import Error
from ggufsmith.container import read_gguf
from ggufsmith.convert import convert
from support import peers
from support.tiny import tiny

ONE = "model.layers.1.block_sparse_moe.experts.2.w3.weight"


def assert_same_tensors(first, second):
    first, second = read_gguf(first).tensors, read_gguf(second).tensors
    assert list(first) == list(second)
    for name, tensor in first.items():
        np.testing.assert_array_equal(tensor.stored(), second[name].stored())


@pytest.mark.parametrize("name", ["mixtral", "qwen3moe", "granitemoe", "gptneox"])
def test_as_published_and_as_transformers_5_holds_it_give_one_file(name, tmp_path):
    model = tiny(name)
    folder, held = model.copy(tmp_path / name), model.model.state_dict()
    if held.keys() == load_file(folder / "model.safetensors").keys():
        peers.missing(f"this transformers holds a {name} as it was published")
    save_file(held, folder / "model.safetensors")
    (folder / "config.json").write_text(model.model.config.to_json_string())
    assert_same_tensors(*convert(folder, tmp_path / "model.gguf", type="Q4_0"), model.gguf("Q4_0"))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: t.pop(ONE), "expert 2 of layers.1.mlp.experts lacks its up_proj"),
        (lambda t: t.update({ONE: t[ONE][:8]}), r"experts.2.w3.weight has the shape \[8, 64\]"),
        (lambda t: t.update({ONE.replace(".2.", ".999999999."): t[ONE] + 1}), "expert 4 of"),
        (
            lambda t: t.update({"model.layers.1.mlp.experts.down_proj": t[ONE] + 1}),
            "both as a stack and expert by expert",
        ),
    ],
)
def test_experts_that_make_no_stack_are_refused(edit, cause, tmp_path):
    folder = tiny("mixtral").copy(tmp_path / "model")
    edit(tensors := load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(Error, match=cause):
        convert(folder, tmp_path / "model.gguf")


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "gpt-oss"])
def test_memory_does_not_grow_with_the_number_of_experts(name, tmp_path):
    peaks = []
    for index, count in enumerate((4, 4, 32)):  # the first run fills caches
        model = tiny(name, num_local_experts=count, intermediate_size=512, num_experts_per_tok=1)
        tracemalloc.start()
        convert(model.folder, tmp_path / f"{index}.gguf", type="Q8_0", threads=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 4 * 512 * 64 * 4  # four of the 32 matrices of one stack
