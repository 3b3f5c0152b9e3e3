"""Where llama.cpp cannot compute a model: we do, and what we tell of its departure is true."""

import re

import pytest

from ggufsmith import arch
from ggufsmith.container import read_gguf
from ggufsmith.convert import convert
from ggufsmith.evaluate.verify import verify
from support import peers
from support.measures import mean_kl
from support.running import MOST_KL, file_logits, graph_logits
from support.tiny import IDS, STOCK_NAMES, fixture, tiny

UNTRUNCATED = fixture("gpt-oss")["config"]["rope_scaling"] | {"truncate": False}
# The fixture, its settings, and how many of IDS the text has. llama.cpp pads a context to 256.
CASES = {
    "YaRN": ("gpt-oss", {"rope_scaling": UNTRUNCATED}, 48),
    "window": ("phi3", {"rope_scaling": None, "sliding_window": 8}, 48),
    "LongRoPE": ("phi3", {}, 32),
    "norm_topk_prob": ("qwen3moe", {"norm_topk_prob": False}, 48),
}


@pytest.mark.parametrize("case", CASES)
def test_we_are_exact_and_llama_cpp_departs_as_far_as_we_say(case, tmp_path, caplog):
    name, settings, count = CASES[case]
    model, ids = tiny(name, **settings), IDS[:count]
    caplog.clear()
    (path,) = convert(model.folder, tmp_path / "model.gguf", type="F32")
    (notice,) = [line for line in caplog.messages if "KL divergence" in line]
    wanted, theirs = model.logits(ids), peers.stock_logits(path, ids, build="llama")
    for backend in ("numpy", "cpu"):
        assert mean_kl(wanted, file_logits(path, ids, backend)) <= MOST_KL
    said = float(re.search(r"KL divergence of (\S+) on a small random model", notice)[1])
    assert mean_kl(wanted, theirs) == pytest.approx(said, rel=0.2)
    as_theirs = graph_logits(arch.trace(arch.as_llama_cpp_reads(read_gguf(path))), ids)
    assert mean_kl(theirs, as_theirs) <= MOST_KL


@pytest.mark.parametrize("name", ["mixtral", "ministral3"])
def test_the_other_families_whose_window_llama_cpp_ignores(name):
    model = tiny(name, sliding_window=8)
    weights = read_gguf(model.gguf())
    assert mean_kl(model.logits(), graph_logits(arch.trace(weights), IDS)) <= MOST_KL
    assert "ignores the window" in arch.from_weights(weights).stock_caveat()
    theirs = peers.stock_logits(model.gguf(), IDS[:8], build="llama")
    assert mean_kl(model.logits(IDS[:8]), theirs) <= MOST_KL


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        *((name, "activation_function") for name in ("gpt2", "gptj", "opt")),
        *((name, "hidden_activation") for name in ("gemma2", "gemma3")),
        ("gptneox", "hidden_act"),
    ],
)
def test_the_two_forms_of_gelu_are_told_apart(name, setting):
    """They are too close for the usual limit, so this one is float32's own."""
    model = tiny(name, **{setting: "gelu"})
    weights = read_gguf(model.gguf())
    with_tanh = graph_logits(arch.trace(arch.as_llama_cpp_reads(weights)), IDS)
    ours = graph_logits(arch.trace(weights), IDS)
    assert mean_kl(model.logits(), ours) < 1e-11 < 1e-9 < mean_kl(model.logits(), with_tanh)


def test_the_other_fixtures_have_no_departure():
    departing = [
        n for n in STOCK_NAMES if arch.from_weights(read_gguf(tiny(n).gguf())).departures()
    ]
    assert departing == ["gptneox", "phi3"]


def test_verify_measures_the_departure_on_the_model_at_hand():
    model = tiny("phi3", **CASES["window"][1])
    within, past = (verify(model.gguf(), model.folder, context=count) for count in (8, 48))
    assert within.passed and past.passed
    gaps = [float(re.search(r"KL of (\S+),", r.checks[-1].detail)[1]) for r in (within, past)]
    assert gaps[0] < 1e-9 < 0.1 < gaps[1]
