"""The q8_0 cache as a user meets it: in models, budgets, sessions and commands."""

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest

import ggufsmith
from ggufsmith import Error
from ggufsmith.container import read_gguf, write_gguf
from ggufsmith.runtime import session_file
from ggufsmith.runtime.backends.blocks import ROTATION, from_blocks, to_blocks
from support.command import succeed
from support.graphs import attention_graph, stored_tensor
from support.measures import mean_kl
from support.tiny import IDS, PROSE, tiny

MOST_KL = 1e-3  # from transformers, for an F32 file with a q8_0 cache


def load(name="llama", cache_type="q8_0", **options):
    return ggufsmith.load(tiny(name).gguf(), cache_type=cache_type, **options)


def save(model, path):
    with model.session() as session:
        session.feed(IDS[:-1])
        session.save(path)
    return path


def test_blocks_are_ggufs_of_the_rotated_heads():
    (op,) = attention_graph(64, 2, 2).attentions
    kv = np.random.default_rng(0).normal(size=(2, 50, 128)).astype(np.float32)
    theirs = gguf.quantize(kv.reshape(-1, 32) @ ROTATION, gguf.GGMLQuantizationType.Q8_0)
    assert np.mean(to_blocks(op, kv).view(np.uint8).ravel() != theirs.ravel()) < 1e-3


def test_a_large_column_does_not_set_the_step_of_its_block():
    (op,) = attention_graph(64).attentions
    kv = np.random.default_rng(0).normal(size=(2, 50, 64)).astype(np.float32)
    kv[..., [3, 40]] = 50
    kind = gguf.GGMLQuantizationType.Q8_0
    plain, ours = gguf.dequantize(gguf.quantize(kv, kind), kind), from_blocks(op, to_blocks(op, kv))
    assert np.std(ours - kv) < np.std(plain - kv) / 3


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize("name", ["llama", "gemma4", "qwen35"])
def test_a_model_stays_close_to_transformers(name, backend):
    with load(name, backend=backend) as model, load(name, "f16", backend=backend) as plain:
        rounded, exact = (mean_kl(tiny(name).logits(), x.logits(IDS)) for x in (model, plain))
    assert 5 * exact < rounded < MOST_KL


def test_the_same_budget_holds_nearly_twice_the_context():
    path, budget = tiny(head_dim=32).gguf(), 2 * 2 * 2 * 64 * 68  # layers, heads, keys and values
    contexts = [
        ggufsmith.load(path, cache_type=x, cache_bytes=budget).context for x in ("f16", "Q8_0")
    ]
    assert contexts == [68, 128]


@pytest.mark.parametrize("name", ["llama", "gemma4", "qwen35"])
def test_prefixes_forks_and_saved_sessions_go_on_to_the_same_bits(name, tmp_path):
    with load(name) as model:
        wanted = model.logits(IDS)[-1]
        resumed = model.session(save(model, tmp_path / "saved"))
        fork = resumed.fork()
        fork.rewind(20)
        assert (resumed.feed(IDS[-1:]) == wanted).all() and (fork.feed(IDS[20:]) == wanted).all()
    with load(name) as model, model.session(tmp_path / "saved"):
        result = model.generate(IDS, max_tokens=1, temperature=0)
        assert result.cached_tokens == len(IDS) - 1 and result.tokens == [wanted.argmax()]


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize(("first", "second"), [("f16", "q8_0"), ("q8_0", "f16")])
def test_a_session_records_its_type_and_opens_under_the_other(tmp_path, first, second, backend):
    def described(path):
        saved = read_gguf(path)
        return saved.metadata["session.version"], saved.tensors["cache.0"].type.name

    with load(cache_type=first) as model:
        save(model, tmp_path / first)
    with load(cache_type=second, backend=backend) as model:
        session = model.session(tmp_path / first)
        session.save(tmp_path / second)
        assert mean_kl(tiny().logits()[-1], session.feed(IDS[-1:])) < MOST_KL
    assert described(tmp_path / "q8_0") == (4, "Q8_0")
    assert described(tmp_path / "f16") in [(1, "F16"), (1, "F32")]


def test_blocks_in_the_place_of_a_recurrent_state_are_refused(tmp_path):
    with load("qwen35") as model:
        saved = read_gguf(save(model, tmp_path / "saved"))
        blocks, state = saved.tensors["cache.0"], saved.tensors["cache.1"]
        shape = state.rows, 32 * state.width
        zeros = np.zeros((state.rows, 34 * state.width), np.uint8)
        tensors = {
            **saved.tensors,
            state.name: stored_tensor(state.name, zeros, shape[1], blocks.type),
        }
        contents = [t.read(0, t.rows) for t in tensors.values()]
        keys = saved.metadata | {"session.checksum": session_file._checksum(IDS[:-1], contents)}
        write_gguf(tmp_path / "odd", replace(saved, metadata=keys, tensors=tensors))
        with pytest.raises(Error, match="damaged"):
            model.session(tmp_path / "odd")


@pytest.mark.parametrize("cache_type", ["q4_0", "", 8])
def test_another_type_is_refused(cache_type):
    with pytest.raises(Error, match="choose f16 or q8_0"):
        load(cache_type=cache_type)


def test_a_files_divergence_from_itself_is_its_caches():
    def kl(*options):
        path, text = tiny().gguf(), ("--text", PROSE, "--context", 64, "--chunks", 1)
        return json.loads(succeed("perplexity", path, *text, "--base", path, "--json", *options))[
            "kl"
        ]

    assert abs(kl()) < 1e-7 and 1e-6 < kl("--cache-type", "q8_0") < MOST_KL


def test_run_takes_it():
    """The context fits this budget in no other type."""
    options = "--context", 128, "--cache-bytes", 2 * 2 * 2 * 34 * 128, "--cache-type", "q8_0"
    assert succeed("run", tiny(head_dim=32).gguf(), "Hello", "-n", 4, "--seed", 0, *options)
