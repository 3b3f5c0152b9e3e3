"""An adapter beside each family's weights, in our runner and in llama.cpp, against PEFT."""

from functools import cache

import pytest
import torch

from ggufsmith import arch
from ggufsmith.container import read_gguf
from ggufsmith.convert import convert, quantize
from support import peers
from support.adapters import logits_with, trained
from support.measures import mean_kl
from support.running import MOST_KL, file_logits
from support.tiny import IDS, NAMES, STOCK_NAMES, tiny, transformers_logits

_PASSED_OVER = ("wpe", "embed_tokens_per_layer", "per_layer_model_projection")


@cache
def adapter_of(name, everything):
    """A LoRA on every matrix, or on all that llama.cpp applies one to: its folder and logits."""
    base = tiny(name)
    ends = base.model.get_input_embeddings(), base.model.get_output_embeddings()
    is_tied = "output.weight" not in read_gguf(base.gguf()).tensors
    modules = [
        path
        for path, module in base.model.named_modules()
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding)
        or type(module).__name__ == "Conv1D"
        if not path.endswith("embed_positions")  # OPT's, which PEFT cannot run with a LoRA
        if everything or not (path.endswith(_PASSED_OVER) or (is_tied and module in ends))
    ]
    folder = base.folder.with_name(f"lora-{everything}")
    model = trained(base, folder, step=0.03, target_modules=modules, use_rslora=True)
    logits = transformers_logits(model, IDS)
    assert mean_kl(logits, base.logits()) > 100 * MOST_KL
    return folder, logits


@pytest.mark.parametrize("name", NAMES)
def test_a_peft_adapter_runs_on_a_gguf_file_and_merges_into_it(name, tmp_path):
    folder, wanted = adapter_of(name, everything=True)
    base = tiny(name).gguf()
    ids = IDS[: arch.from_weights(read_gguf(base)).context]
    assert mean_kl(wanted[: len(ids)], logits_with(base, folder, "cpu")) <= MOST_KL
    (merged,) = quantize(base, tmp_path, lora=folder)
    assert mean_kl(wanted[: len(ids)], file_logits(merged, ids)) <= MOST_KL


@pytest.mark.parametrize("name", NAMES)
def test_an_adapter_file_is_pefts_function_here_and_in_llama_cpp(name, tmp_path):
    folder, wanted = adapter_of(name, everything=False)
    (file,) = convert(folder, tmp_path, adapter_only=True)
    base = tiny(name).gguf()
    ours = logits_with(base, file)
    assert mean_kl(wanted[: len(ours)], ours) <= MOST_KL
    for build in ("stock", "llama") if name in STOCK_NAMES else ():
        theirs = peers.stock_logits(base, IDS[: len(ours)], build=build, lora=file)
        assert mean_kl(wanted[: len(ours)], theirs) <= MOST_KL, build
