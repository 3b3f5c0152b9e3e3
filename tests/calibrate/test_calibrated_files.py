"""`--calibrate` and `--size`, from end to end."""

import filecmp
import tracemalloc
from functools import lru_cache

import numpy as np
import pytest

from ggufsmith import arch
from ggufsmith.calibrate import stacks
from ggufsmith.calibrate.own_text import write_chunks
from ggufsmith.container.reader import read_gguf
from ggufsmith.convert import convert
from ggufsmith.errors import Error, notices
from ggufsmith.runtime.backends import Placement
from ggufsmith.runtime.backends.numpy import NumpyBackend
from ggufsmith.runtime.layerwise import batches
from support import peers
from support import tiny as tiny_models
from support.command import attempt, refusal
from support.edits import load_state, with_state
from support.measures import mean_kl
from support.running import altered, file_logits
from support.tiny import IDS, PROSE, tiny

# A ratio of two files' losses varies by 0.02 between samples of 12 texts.
UNSEEN = np.random.default_rng(1).integers(3, 512, (48, len(IDS))).astype(np.int32)
SELF = {"calibrate": "self", "calibration_tokens": 4096}


@lru_cache(1)
def true_logits(name):
    import torch

    with torch.no_grad():
        return tiny(name).model(torch.tensor(UNSEEN).long()).logits.flatten(0, 1).numpy()


def loss(name, path):
    """On random ids, which no calibration has seen."""
    ((_, batch),) = batches(UNSEEN, tokens=UNSEEN.size)
    return mean_kl(true_logits(name), *NumpyBackend(arch.trace(read_gguf(path))).step(batch))


@pytest.mark.parametrize("name", tiny_models.NAMES)
def test_calibration_lowers_the_divergence_of_every_architecture(name, tmp_path):
    """Over several types, since one rounding of so small a model is lucky or not by 0.05."""
    types = ["Q4_0", "Q4_1", "IQ4_NL", "Q5_0", "Q5_1"]
    paths = zip(convert(tiny(name).folder, tmp_path, type=types, **SELF), types, strict=True)
    assert np.mean([loss(name, path) / loss(name, tiny(name).gguf(t)) for path, t in paths]) < 0.9


def test_a_calibrated_file_is_the_same_alone_or_among_others_and_runs_in_llama_cpp(tmp_path):
    among = convert(tiny().folder, tmp_path / "all", type="Q8_0,Q5_1,F16", calibrate=PROSE)[1]
    (alone,) = convert(tiny().folder, tmp_path / "alone.gguf", type="Q5_1", calibrate=PROSE)
    assert filecmp.cmp(alone, among, shallow=False)
    ours = file_logits(alone, IDS)
    assert mean_kl(ours, peers.stock_logits(alone, IDS)) < 0.2 * loss("llama", alone)


@pytest.mark.parametrize("options", [{}, SELF], ids=["guessed", "measured"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "granitemoe"])
def test_a_size_is_filled_and_never_passed_and_more_room_loses_less(name, options, tmp_path):
    least, most = (tiny(name).gguf(type).stat().st_size for type in ("Q4_1", "Q8_0"))
    sizes = [least, (least + most) // 2]
    paths = convert(tiny(name).folder, tmp_path, size=sizes, **options)
    for path, size in zip(paths, sizes, strict=True):
        assert 0.98 * size < path.stat().st_size <= size
    assert loss(name, paths[1]) < loss(name, paths[0])


@pytest.mark.parametrize("options", [{}, SELF], ids=["guessed", "measured"])
def test_types_and_limits_together_give_the_files_that_each_gives_alone(options, tmp_path):
    targets = {"type": "Q4_0", "size": tiny().gguf("Q5_0").stat().st_size, "fit": "1GB"}
    together = convert(tiny().folder, f"{tmp_path}/all/", **targets, **options)
    for path, (key, value) in zip(together, targets.items(), strict=True):
        (alone,) = convert(tiny().folder, f"{tmp_path}/{key}/", **{key: value}, **options)
        assert (path.name, path.read_bytes()) == (alone.name, alone.read_bytes())


def test_a_size_counts_every_shard_and_respects_pinned_types(tmp_path):
    size, pinned = tiny().gguf("Q8_0").stat().st_size, {"blk.0.ffn_up": "F16"}
    paths = convert(tiny().folder, tmp_path, size=size, tensor_types=pinned, split_max_size="50kB")
    assert len(paths) > 1
    assert sum(path.stat().st_size for path in paths) <= size
    assert read_gguf(paths[0]).tensors["blk.0.ffn_up.weight"].type.name == "F16"


def test_memory_follows_a_layer_and_not_the_depth(tmp_path):
    def peak(layers):
        folder = tiny(num_hidden_layers=layers, intermediate_size=512).folder
        tracemalloc.start()
        try:
            convert(folder, tmp_path, type="Q4_0", calibrate=PROSE, force=True, threads=1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)  # imports, and what they cache
    assert peak(12) < 1.2 * peak(2)


def test_high_effort_makes_up_for_a_short_text(tmp_path):
    normal, high = (
        convert(tiny().folder, tmp_path / effort, type="Q4_1", calibrate=PROSE, effort=effort)[0]
        for effort in ("normal", "high")
    )
    assert loss("llama", high) < loss("llama", normal)


def test_a_fit_that_does_not_hold_is_given_up_with_a_word(tmp_path, monkeypatch):
    monkeypatch.setattr(stacks, "_MOST_HARM", 0)
    with notices() as said:
        (path,) = convert(tiny().folder, tmp_path, type="Q4_1", **SELF)
    assert sum("rounded as with --imatrix" in line for line in said) == 1
    assert loss("llama", path) < loss("llama", tiny().gguf("Q4_1"))


def test_a_short_text_gets_a_warning(tmp_path):
    outcome = attempt("convert", tiny().folder, "-t", "Q4_0", "--calibrate", PROSE, "-o", tmp_path)
    assert outcome.status == 0
    assert "make a better file" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--size", "1kB"], "its smallest file has"),
        (["--size", "big"], "expected a size"),
        (["--calibrate", PROSE], "nothing to round"),
        (["--calibrate", "absent.txt", "-t", "Q4_0"], "absent.txt: cannot read"),
        (["--calibrate", "self", "--effort", "most", "-t", "Q4_0"], "choose normal or high"),
        (["--effort", "high", "-t", "Q4_0"], "add --calibrate"),
        (["--calibrate", "self", "--imatrix", PROSE, "-t", "Q4_0"], "only one of them"),
        (["--calibrate", "self", "--calibration-tokens", 3, "-t", "Q4_0"], "3 tokens"),
    ],
)
def test_refuses_before_any_work(tmp_path, arguments, words):
    assert words in refusal("convert", tiny().folder, "-o", tmp_path, *arguments)
    assert not list(tmp_path.iterdir())


def test_bytes_do_not_depend_on_threads(tmp_path):
    folder = tiny(intermediate_size=768).folder
    one, three = (
        convert(folder, f"{tmp_path}/{threads}/", size="250kB", threads=threads, **SELF)[0]
        for threads in (1, 3)
    )
    assert filecmp.cmp(one, three, shallow=False)


@pytest.mark.parametrize("name", ["lm_head", "model.norm", "model.layers.0.mlp.up_proj"])
def test_a_damaged_model_is_refused(tmp_path, name):
    state = load_state(tiny().folder)
    state[f"{name}.weight"].view(-1)[0] = np.nan
    folder = with_state(tiny(), tmp_path / "damaged", state)
    with pytest.raises(Error, match="the model is damaged"):
        convert(folder, tmp_path / "out.gguf", type="Q4_0", calibrate=PROSE)


def test_the_models_own_text_depends_on_neither_the_clock_nor_a_working_template():
    def written(template):
        weights = altered(read_gguf(tiny().gguf()), {"tokenizer.chat_template": template})
        return write_chunks(weights, 3, 64, Placement(), lambda *_: None).tolist()

    clock = "{{ strftime_now('%f') }}{{ messages[0].content }}"
    assert written(clock) == written(clock) != written(None) == written("{% broken")
