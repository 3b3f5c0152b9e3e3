"""Files that an earlier release wrote. Add to fixtures/stored; never write them again."""

import json
import shutil

import gguf
import numpy as np
import pytest

import ggufsmith
from ggufsmith.calibrate.imatrix import read_imatrix
from ggufsmith.container import Tensor
from ggufsmith.jobs.spec import Job
from ggufsmith.jobs.state import read_state
from support import peers
from support.measures import mean_kl
from support.running import altered_file
from support.tiny import FIXTURES

STORED = FIXTURES / "stored"
TEXT = "Hello world, <s>again"
IDS = [1, 382, 416, 358, 315, 448, 426, 1, 433, 444, 433, 276]


def test_a_model_with_tokenizer_keys_of_version_1(tmp_path):
    with ggufsmith.load(STORED / "model.gguf", backend="numpy") as model:
        assert model.tokenizer.encode(TEXT) == IDS
        assert model.tokenizer.stop_ids == {2}
        logits = model.logits(IDS)
    # In float32 both: llama.cpp would round the activations for the quantized file.
    tensors = gguf.GGUFReader(STORED / "model.gguf").tensors
    widened = {t.name: Tensor.of(t.name, gguf.dequantize(t.data, t.tensor_type)) for t in tensors}
    path = altered_file(tmp_path / "f32.gguf", STORED / "model.gguf", tensors=widened)
    assert mean_kl(peers.stock_logits(path, IDS), logits) < 1e-5


def test_a_session_of_version_1(tmp_path):
    with ggufsmith.load(STORED / "model.gguf") as model:
        session = model.session(STORED / "v1.session")
        assert session.tokens == IDS
        session.save(tmp_path / "again")
        assert (tmp_path / "again").read_bytes() == (STORED / "v1.session").read_bytes()
        # On x86-64 they agree to 2e-6. Another processor may round an activation the other way.
        np.testing.assert_allclose(session.feed([5]), model.logits([*IDS, 5])[-1], atol=5e-3)


def test_a_session_of_version_2(tmp_path):
    """Its rings have only the positions that the next token sees."""
    keys = {"llama.attention.sliding_window": 8, "llama.context_length": 1024}
    keys["ggufsmith.architecture"] = "mistral"
    with ggufsmith.load(altered_file(tmp_path / "m.gguf", STORED / "model.gguf", keys)) as model:
        session = model.session(STORED / "v2.session")
        assert session.tokens == 2 * IDS
        wanted = model.logits([*IDS, *IDS, 5])[-1]
        np.testing.assert_allclose(session.feed([5]), wanted, atol=5e-3)


@pytest.mark.parametrize(("version", "cache_type"), [(3, "f16"), (4, "q8_0")])
def test_sessions_with_recurrent_states_and_with_blocks(tmp_path, version, cache_type):
    stored = STORED / f"v{version}.session"
    with ggufsmith.load(STORED / "hybrid.gguf", backend="numpy", cache_type=cache_type) as model:
        session, wanted = model.session(stored), model.logits([*IDS, 5])[-1]
        assert session.tokens == IDS
        session.save(tmp_path / "again")
        assert (tmp_path / "again").read_bytes() == stored.read_bytes()
        assert mean_kl(wanted, session.feed([5])) < 1e-6


def test_an_importance_matrix():
    stored = {t.name: t.data for t in gguf.GGUFReader(STORED / "imatrix.gguf").tensors}
    importance = read_imatrix(STORED / "imatrix.gguf")
    assert 2 * len(importance) == len(stored)
    for name, means in importance.items():
        np.testing.assert_array_equal(means, stored[f"{name}.in_sum2"] / stored[f"{name}.counts"])


def test_job_state_of_version_1(tmp_path):
    (tmp_path / ".ggufsmith").mkdir()
    shutil.copy(STORED / "job-v1.json", tmp_path / ".ggufsmith" / "llama.json")
    shutil.copy(STORED / "model.gguf", tmp_path / "llama-Q4_0.gguf")
    state = read_state(Job(source="llama", name="llama", output=str(tmp_path)))
    assert state.model_dump(exclude_unset=True) == json.loads((STORED / "job-v1.json").read_text())
    (file,) = state.outputs["Q4_0"].files
    assert file.intact(tmp_path)
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged" / file.name).write_bytes(bytes(file.size))
    assert not file.intact(tmp_path / "damaged")
