"""Convert Hugging Face checkpoints to GGUF, quantize them and run them.

Importing this package loads nothing heavy: numpy and the rest come with the first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ggufsmith.errors import Error

if TYPE_CHECKING:
    from ggufsmith.files import StrPath
    from ggufsmith.runtime.generation import Result, Stream
    from ggufsmith.runtime.model import Model
    from ggufsmith.runtime.scoring import Logprob, Score
    from ggufsmith.runtime.session import Session
    from ggufsmith.text.replies.tools import ToolCall
    from ggufsmith.text.tokenizer import Tokenizer

__all__ = [
    "Error",
    "Logprob",
    "Model",
    "Result",
    "Score",
    "Session",
    "Stream",
    "Tokenizer",
    "ToolCall",
    "load",
    "load_tokenizer",
]

_HOMES = {
    "Logprob": "runtime.scoring",
    "Model": "runtime.model",
    "Result": "runtime.generation",
    "Score": "runtime.scoring",
    "Session": "runtime.session",
    "Stream": "runtime.generation",
    "Tokenizer": "text.tokenizer",
    "ToolCall": "text.replies.tools",
}

importlib.import_module(f"{__name__}.forks")  # it must see a fork that precedes the first use


def load(
    model: "StrPath",
    *,
    backend: str | None = None,
    threads: int | None = None,
    device: str | None = None,
    gpu_layers: int | None = None,
    context: int | None = None,
    cache_bytes: int | str | None = None,
    cache_type: str | None = None,
    parallel: int | None = None,
    cpu_experts: bool = False,
    draft: "StrPath | None" = None,
    lora: "StrPath | None" = None,
) -> "Model":
    """Load a GGUF file; or a checkpoint folder or repo id, which is converted once into the cache.

    "OWNER/REPO:Q4_K_M" is that type's file in a repo, or a checkpoint converted to that type.
    `context` is the most tokens in a sequence, `cache_bytes` the budget of all KV caches together,
    and `parallel` the most sequences in a step. `cache_type` is "f16", or "q8_0" for caches of
    about half the size. `cpu_experts` keeps experts off the GPU. `draft` guesses the next tokens,
    for speed: "lookup", which is the default on the cpu back end, a small model, or "none".
    `lora` is an adapter to run beside the weights: a PEFT folder or repo id, or an adapter GGUF.
    """
    from ggufsmith.convert.cached import runnable_weights
    from ggufsmith.runtime.backends import Placement
    from ggufsmith.runtime.model import Model
    from ggufsmith.runtime.speculation.drafts import draft_named

    weights = runnable_weights(model, lora=lora)
    placement = Placement(
        backend, threads, device, gpu_layers, cpu_experts=cpu_experts, cache_type=cache_type
    )
    return Model(
        weights,
        placement,
        context=context,
        cache_bytes=cache_bytes,
        parallel=parallel,
        draft=draft_named(draft, runnable_weights),
    )


def load_tokenizer(model: "StrPath") -> "Tokenizer":
    """The tokenizer of any model that `load` takes. A checkpoint's weights are not needed."""
    from ggufsmith.checkpoint.sources import open_keys
    from ggufsmith.text.tokenizer import Tokenizer

    return Tokenizer(open_keys(model))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
