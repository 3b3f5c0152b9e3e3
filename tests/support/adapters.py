"""Adapters of the tiny models, made by PEFT."""

import copy
import json

import peft
import torch

import ggufsmith
from support.measures import mean_kl
from support.tiny import IDS, transformers_logits


def trained(base, folder, rows=None, step=0.1, **settings):
    """A PEFT model whose trainable parameters have all moved, saved in `folder`."""
    model = copy.deepcopy(base.model)
    model.name_or_path = model.config.name_or_path = str(base.folder)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    with torch.random.fork_rng():  # or whether a router is near a tie would hang on earlier tests
        torch.manual_seed(0)
        if rows:
            model.resize_token_embeddings(rows, mean_resizing=False)
        model = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += step * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder)
    return model


def distance(model, path):
    with ggufsmith.load(path, backend="numpy") as ours:
        return mean_kl(transformers_logits(model, IDS), ours.logits(IDS))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reloaded(base, folder):
    return peft.PeftModel.from_pretrained(copy.deepcopy(base.model), folder).eval()


def logits_with(model, lora, backend="numpy", **options):
    with ggufsmith.load(model, lora=lora, backend=backend, **{"threads": 1} | options) as loaded:
        return loaded.logits(IDS[: loaded.context])
