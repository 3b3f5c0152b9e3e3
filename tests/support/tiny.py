"""Tiny random checkpoints, built by transformers from the configs in fixtures/tiny."""

import json
import os
import shutil
import tempfile
from functools import cache, cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from ggufsmith.convert import convert

FIXTURES = Path(__file__).parents[2] / "fixtures"
PROSE = FIXTURES / "prose.txt"
NAMES = sorted(path.stem for path in (FIXTURES / "tiny").glob("*.json"))
IDS = np.random.default_rng(0).integers(3, 512, 48).tolist()
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}

# The bundle of scripts/check-gpu has no torch, and brings along what `record` wrote.
RECORDS = os.environ.get("GGUFSMITH_TEST_MODELS")

_scratch = tempfile.TemporaryDirectory(prefix="ggufsmith-tiny-")


def fixture(name):
    return json.loads((FIXTURES / "tiny" / f"{name}.json").read_text())


STOCK_NAMES = [name for name in NAMES if fixture(name).get("runs_in_llama_cpp", True)]


def tiny(name="llama", **changes):
    """The fixture `name` with these config settings changed. It is shared: `copy` it to edit it."""
    return _tiny(name, json.dumps(changes, sort_keys=True))


class Tiny:
    def __init__(self, name, changes):
        self.config = fixture(name)["config"] | changes
        self._gains = fixture(name).get("gains", {})
        self.folder = Path(tempfile.mkdtemp(dir=_scratch.name)) / name
        self.model.save_pretrained(self.folder)
        (self.folder / "config.json").write_text(json.dumps(self.config))
        tokenizer = FIXTURES / "tokenizers" / fixture(name)["tokenizer"]
        shutil.copytree(tokenizer, self.folder, dirs_exist_ok=True)

    @cached_property
    def model(self):
        """Weights large enough that every norm, bias and head moves the logits."""
        import torch
        import transformers

        from ggufsmith.evaluate.verify.models import build_model

        transformers.logging.disable_progress_bar()
        deci = self.config["architectures"] == ["DeciLMForCausalLM"]
        with torch.random.fork_rng():
            torch.manual_seed(0)  # some vectors start at random
            model = build_model(self.config, "deci" if deci else self.config["model_type"])
        generator = torch.Generator().manual_seed(0)
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if name.endswith("A_log"):  # from heads that forget at once to those that hardly do
                parameter.data = torch.linspace(-4, 1, len(noise)) + 0.3 * noise
            elif parameter.ndim == 1:
                parameter.data += 0.3 * noise
                parameter.data *= self._gains.get(name.split(".")[-2], 1)
            else:
                gain = self._gains.get(name.rpartition(".")[2], 1)  # as far as a clamp, say
                parameter.data = 1.5 * gain * noise / parameter.shape[-1] ** 0.5
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.4, 0.8, generator=generator)
        _settle_routers(model, generator)
        return model

    def logits(self, ids=IDS):
        return transformers_logits(self.model, ids)

    def gguf(self, type="F32", **options):
        path = self.folder.with_name("-".join([type, *map(str, chain(*options.items()))]) + ".gguf")
        if not path.exists():
            convert(self.folder, path, type=type, **options)
        return path

    def copy(self, folder, **changes):
        """A copy to edit, with config settings changed and the same weights."""
        shutil.copytree(self.folder, folder, dirs_exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config | changes))
        return folder


class RecordedTiny(Tiny):
    """Without the transformers model."""

    def __init__(self, name):
        self.config = fixture(name)["config"]
        self.folder = Path(tempfile.mkdtemp(dir=_scratch.name)) / name
        shutil.copytree(Path(RECORDS, name), self.folder)

    def logits(self):
        return np.load(Path(RECORDS, f"{self.folder.name}.npy"))


def record(folder):
    for name in NAMES:
        tiny(name).copy(Path(folder, name))
        np.save(Path(folder, name + ".npy"), tiny(name).logits())


def _settle_routers(model, generator):
    """Draw each router again until no token of IDS is near a tie, which any rounding could turn."""
    import torch

    def settle(router, inputs):
        x, bias, chosen = inputs[0].flatten(0, -2), getattr(router, "bias", None), choosing[router]
        size = x.shape[1] ** -0.5 if isinstance(router, torch.nn.Linear) else 1  # of x's values
        router.weight.div_(size)
        while True:
            scores = torch.nn.functional.linear(x, router.weight, bias).sort(descending=True).values
            if (scores[:, chosen - 1] - scores[:, chosen]).min() > 0.03:
                return
            router.weight.normal_(0, 1.5 / x.shape[1] ** 0.5 / size, generator=generator)

    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    counts = {
        getattr(x, "proj", x): getattr(x, "top_k", 0) or x.config.top_k_experts for x in routers
    }
    choosing = {router: count for router, count in counts.items() if count < len(router.weight)}
    hooks = [router.register_forward_pre_hook(settle) for router in choosing]
    if hooks:
        transformers_logits(model, IDS)
    for hook in hooks:
        hook.remove()


def transformers_logits(model, ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


@cache
def _tiny(name, changes):
    if RECORDS and changes == "{}":
        return RecordedTiny(name)
    return Tiny(name, json.loads(changes))
