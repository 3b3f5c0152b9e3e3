"""The main job on a real checkpoint, against transformers and stock llama.cpp."""

import sys

import pytest

import ggufsmith
from support import peers, trained
from support.measures import mean_kl
from support.running import file_logits

PROMPT = "The capital of France is"


@pytest.mark.parametrize(
    ("type", "backend", "most"), [("F32", "numpy", 1e-5), ("F16", "cpu", 1e-4)]
)
def test_logits_are_transformers(type, backend, most):
    ids, wanted = trained.reference(peers.SMOLLM2)
    assert mean_kl(wanted, file_logits(trained.gguf(peers.SMOLLM2, type), ids, backend)) <= most


@pytest.fixture(scope="module")
def their_q8_0(tmp_path_factory):
    path = tmp_path_factory.mktemp("theirs") / "q8_0.gguf"
    converter, folder = peers.source() / "convert_hf_to_gguf.py", peers.checkpoint(peers.SMOLLM2)
    peers.run(sys.executable, converter, folder, "--outtype", "q8_0", "--outfile", path)
    return path


def test_q8_0_loses_no_more_than_in_llama_cpp(their_q8_0):
    ids, wanted = trained.reference(peers.SMOLLM2)
    ours = mean_kl(wanted, file_logits(trained.gguf(peers.SMOLLM2, "Q8_0"), ids, "cpu"))
    # In short steps llama.cpp runs its own Q8_0 kernels, as it does when it writes text.
    assert ours <= mean_kl(wanted, peers.stock_logits(their_q8_0, ids, step=16))


def test_we_run_the_file_that_llama_cpp_converts(their_q8_0):
    with ggufsmith.load(their_q8_0) as model:
        assert "Paris" in model.generate(PROMPT, max_tokens=8, temperature=0).text


def test_stock_llama_cpp_writes_the_same_greedy_text():
    path = trained.gguf(peers.SMOLLM2, "F16")
    options = "-n", 24, "--temp", 0, "-no-cnv", "--no-display-prompt", "--ignore-eos", "-c", 64
    theirs = peers.run(peers.stock_tool("llama-completion"), "-m", path, "-p", PROMPT, *options)
    with ggufsmith.load(path) as model:
        ours = model.generate(PROMPT, max_tokens=24, temperature=0, logit_bias={2: -1e6}).text
    assert theirs.strip() == ours.strip()
