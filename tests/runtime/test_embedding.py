"""Vectors, against sentence-transformers and stock llama.cpp."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import ggufsmith
from ggufsmith import Error, arch
from ggufsmith.container import F16, read_gguf
from ggufsmith.convert import convert
from ggufsmith.evaluate.verify import limits, verify
from ggufsmith.runtime.backends import Batch, Placement, open_backend
from support import peers
from support.command import refusal, succeed
from support.embedders import LIMIT, PROMPTS, TEXTS, cosines, edit, embedder, minilm, reference
from support.peers import stock_vectors
from support.tiny import PROSE, tiny

# Keys and values are F16 but in numpy. ggml also sums in F16, and gets `verify`'s limit.
BACKENDS = {"numpy": 1e-5, "cpu": 1e-3, "ggml": limits.layer_limit(2 * limits.noise(F16))}


def converted(folder, type="F32", **options):
    return convert(folder, folder.with_name(f"{folder.name}-{type}.gguf"), type=type, **options)[0]


def relative_error(found, wanted):
    return (np.linalg.norm(found - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)).max()


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = embedder(tmp_path_factory.mktemp("bert") / "model")
    return folder, converted(folder)


@pytest.mark.parametrize(
    ("family", "pooling", "normalized"),
    [
        ("bert", "mean", True),
        ("bert", "cls", False),
        ("bert", "last", True),
        ("qwen3", "last", True),
        ("qwen3", "mean", False),
    ],
)
def test_each_back_end_gives_the_vectors(family, pooling, normalized, tmp_path, caplog):
    folder = embedder(tmp_path / "model", family, pooling, normalized)
    edit(folder / "config_sentence_transformers.json", default_prompt_name="query")
    file = converted(folder)
    assert "end token" not in caplog.text
    assert "stop at" not in caplog.text
    wanted = reference(folder).encode(TEXTS)
    for backend, limit in BACKENDS.items():
        with ggufsmith.load(file, backend=backend, threads=1) as model:
            found = model.embed(TEXTS)
            assert found.dtype == np.float32
            assert relative_error(found, wanted) < limit, backend


def test_prompts_dimensions_and_shapes(bert):
    theirs, model = reference(bert[0]), ggufsmith.load(bert[1], backend="numpy")
    for options in ({}, {"prompt_name": "query"}, {"prompt": "passage: "}):
        wanted = theirs.encode(TEXTS[:3], truncate_dim=8, normalize_embeddings=True, **options)
        assert relative_error(model.embed(TEXTS[:3], dimensions=8, **options), wanted) < 1e-5
    assert np.array_equal(model.embed("a"), model.embed(model.tokenizer.encode("a")))
    assert [model.embed(x).shape for x in ("a", ["a"], [])] == [(64,), (1, 64), (0, 64)]
    assert model.context == LIMIT
    theirs.max_seq_length, long = 9, [TEXTS[-1], " " * 9000 + TEXTS[-1]]
    found = ggufsmith.load(bert[1], backend="numpy", context=9).embed(long)
    assert relative_error(found, theirs.encode(long)) < 1e-5


def test_a_vector_does_not_depend_on_its_neighbours(bert):
    model = ggufsmith.load(bert[1])
    assert np.array_equal(model.embed(TEXTS * 5)[-len(TEXTS) :], list(map(model.embed, TEXTS)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_back_end_takes_only_whole_texts(bert, backend):
    with open_backend(arch.trace(read_gguf(bert[1])), Placement(backend)) as opened:
        opened.step(Batch.whole([5, 6]))
        with pytest.raises(Error, match="position 2"):
            opened.step(Batch.whole([7], start=2))


def test_refusals(bert, tmp_path):
    model, chat = ggufsmith.load(bert[1]), [{"role": "user", "content": "Hi"}]
    for message, call in [
        ("dimensions", lambda: model.embed("a", dimensions=65)),
        ("query, document", lambda: model.embed("a", prompt_name="question")),
        ("not both", lambda: model.embed("a", prompt_name="query", prompt="b")),
        ("not token ids", lambda: model.embed([5], prompt="b")),
        ("do not fit", lambda: model.embed([5] * (LIMIT + 1))),
        ("cannot be None", lambda: model.embed(["a", None])),
        ("is an embedding model", lambda: model.generate("a")),
        ("is an embedding model", lambda: model.chat(chat)),
        ("is an embedding model", lambda: model.score("a", "b")),
        ("is an embedding model", model.session),
    ]:
        with pytest.raises(Error, match=message):
            call()
    assert "is a language model" in refusal("embed", tiny().gguf(), "a")
    for command in (
        ("perplexity", bert[1], "--text", PROSE),
        ("calibrate", bert[1], "--text", PROSE, "-o", tmp_path / "imatrix.gguf"),
        ("quantize", bert[1], "-t", "Q4_0", "--calibrate", PROSE, "-o", tmp_path),
    ):
        assert "is an embedding model" in refusal(*command)


def test_the_commands(bert, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"one\r\n\ntwo\n")))
    lines = succeed("embed", bert[1], "-", "--prompt-name", "query").splitlines()
    wanted = ggufsmith.load(bert[1]).embed(["one", "", "two"], prompt=PROMPTS["query"])
    assert np.array_equal(np.array(list(map(json.loads, lines)), np.float32), wanted)
    assert f"64 wide, mean pooling, normalised, of up to {LIMIT}" in succeed("inspect", bert[1])


@pytest.mark.parametrize(("family", "target"), [("bert", "dense"), ("qwen3", "q_proj")])
def test_an_adapter_merges_and_verify_proves_it(family, target, tmp_path):
    import peft

    base, tuned = embedder(tmp_path / "base", family, "last"), tmp_path / "tuned"
    theirs = reference(base)
    theirs.add_adapter(peft.LoraConfig(target_modules=[target], init_lora_weights=False))
    theirs[0].auto_model.save_pretrained(tuned)
    file = converted(tuned)
    found = ggufsmith.load(file, backend="numpy").embed(TEXTS[:3])
    assert relative_error(found, theirs.encode(TEXTS[:3])) < 1e-5
    report = verify(file, tuned, context=32)
    assert report.proved, report.failures
    assert "vector" in [check.name for check in verify(file, base, context=32).failures]


def test_verify_sees_other_settings(bert, tmp_path):
    for name, other in {"pooling": {"pooling": "cls"}, "normalized": {"normalized": False}}.items():
        (failure,) = verify(bert[1], embedder(tmp_path / name, **other), context=8).failures
        assert name in failure.detail


def test_files_pass_to_and_from_llama_cpp(tmp_path):
    folders = [embedder(tmp_path / f, f, p) for f, p in (("bert", "cls"), ("qwen3", "last"))]
    reference(folders[0]).tokenizer.save_pretrained(folders[0])  # it needs a tokenizer.json
    converter = Path(peers.__file__).with_name("their_converter.py")
    peers.run(sys.executable, converter, peers.source(), *folders)
    texts = TEXTS[:-1]
    for folder in folders:
        wanted, theirs = reference(folder).encode(texts), folder / "theirs.gguf"
        if folder.name == "qwen3":  # their_converter.py gives every vocabulary GPT-2's split
            succeed(
                "upgrade",
                theirs,
                "-o",
                theirs := tmp_path / "q.gguf",
                "--set",
                "tokenizer.ggml.pre=qwen2",
            )
        assert cosines(ggufsmith.load(theirs).embed(texts), wanted).min() > 0.9999
        assert cosines(stock_vectors(converted(folder), texts), wanted).min() > 0.9999
        report = verify(theirs, folder, context=32)
        assert report.proved, report.failures


def test_minilm(tmp_path):
    folder, texts = minilm(), [TEXTS[0], TEXTS[2], TEXTS[4]]
    half, quantized = convert(folder, tmp_path, type=["F16", "Q8_0"])
    wanted = reference(folder).encode([*texts, TEXTS[-1]])
    assert cosines(ggufsmith.load(half).embed([*texts, TEXTS[-1]]), wanted).min() > 0.9999
    assert cosines(stock_vectors(half, texts), wanted[:-1]).min() > 0.9999
    for found in ggufsmith.load(quantized).embed(texts), stock_vectors(quantized, texts):
        assert cosines(found, wanted[:-1]).min() > 0.999
