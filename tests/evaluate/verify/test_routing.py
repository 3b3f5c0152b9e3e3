"""Near ties between experts fail no right file, and hide no wrong router."""

import pytest

from ggufsmith.arch.parts import RoutedExperts
from ggufsmith.evaluate.verify import verify
from support.tiny import tiny


@pytest.mark.parametrize(
    ("name", "settings"),
    [("mixtral", {}), ("gpt-oss", {}), ("qwen3moe", {"norm_topk_prob": False})],
)
@pytest.mark.parametrize(("type", "backend"), [("F16", None), ("BF16", "cpu"), ("Q8_0", None)])
def test_a_rounded_mixture_passes_on_a_text_with_ties(name, settings, type, backend):
    model = tiny(name, **settings)
    assert not verify(model.gguf(type), model.folder, backend=backend).failures


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen35moe", {}),
        ("gemma4moe", {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 512}),
    ],
)
def test_a_layer_may_route_by_another_value_and_read_the_tokens(name, settings):
    model = tiny(name, **settings)
    assert not verify(model.gguf("F16"), model.folder).failures


@pytest.mark.parametrize("type", ["F32", "Q8_0"])
def test_a_mistake_in_our_routing_is_found_where_it_changes_no_share(type, monkeypatch):
    def worst_first(self, g, x):
        scores = g.scale(g.linear(x, "ffn_gate_inp"), -1)
        return g.experts(x, scores, self.mixture.chosen, self.activation)

    model = tiny("mixtral", num_local_experts=8, num_experts_per_tok=1)
    monkeypatch.setattr(RoutedExperts, "forward", worst_first)
    assert [c.name for c in verify(model.gguf(type), model.folder).failures] == ["blk.0", "blk.1"]
