"""Files that an earlier release wrote. Add to fixtures/stored; never write them again."""

import json
import shutil

import numpy as np

import ggufsmith
from ggufsmith.calibrate.imatrix import read_imatrix
from ggufsmith.jobs.spec import Job
from ggufsmith.jobs.state import read_state
from support.tiny import FIXTURES

STORED = FIXTURES / "stored"
TEXT = "Hello world, <s>again"


def test_a_model_and_its_session_of_version_1():
    with ggufsmith.load(STORED / "model.gguf") as model:
        session = model.session(STORED / "v1.session")
        assert session.tokens == model.tokenizer.encode(TEXT)
        wanted = model.logits([*session.tokens, 5])[-1]
        np.testing.assert_allclose(session.feed([5]), wanted, atol=0.1)


def test_an_importance_matrix():
    importance = read_imatrix(STORED / "imatrix.gguf")
    assert importance["blk.0.attn_q.weight"].shape == (64,)


def test_job_state_of_version_1(tmp_path):
    (tmp_path / ".ggufsmith").mkdir()
    shutil.copy(STORED / "job-v1.json", tmp_path / ".ggufsmith" / "llama.json")
    shutil.copy(STORED / "model.gguf", tmp_path / "llama-Q4_0.gguf")
    state = read_state(Job(source="llama", name="llama", output=str(tmp_path)))
    assert state.model_dump() == json.loads((STORED / "job-v1.json").read_text())
    assert state.outputs["Q4_0"].files[0].intact(tmp_path)
