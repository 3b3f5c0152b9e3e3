"""The checkpoint as its own libraries read it and run it, with as little of ggufsmith as can be."""

import importlib.metadata
import importlib.util
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers

from ggufsmith.arch.config import Config
from ggufsmith.checkpoint.adapter.settings import AdapterSettings
from ggufsmith.checkpoint.experts import ONE_EXPERT, in_stacks
from ggufsmith.checkpoint.folder import Checkpoint
from ggufsmith.container import Floats, Tensor
from ggufsmith.evaluate.verify import limits
from ggufsmith.evaluate.verify.blame import blaming, quietly
from ggufsmith.evaluate.verify.report import Check
from ggufsmith.evaluate.verify.streaming import StreamedModel
from ggufsmith.evaluate.verify.unpacking import library_matrices
from ggufsmith.quant.codec import floats
from ggufsmith.runtime.backends import Indices

_ROUTER = re.compile(r"\.(?:gate|router|router\.layer)$")


class Reference:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = self._base = checkpoint
        while self._base.unmerged:
            self._base = self._base.unmerged[0]
        matrices, decoder = library_matrices(*checkpoint.packed) if checkpoint.packed else ({}, "")
        matrices = in_stacks(matrices, checkpoint.source)
        self._decoded = {name: t for name, t in matrices.items() if name in self._base.tensors}
        obstacle = _obstacle_to_peft(checkpoint)
        self._uses_peft = bool(checkpoint.unmerged) and not obstacle
        steps = [f"transformers {transformers.__version__}", decoder and f"weights {decoder}"]
        tensors, config = self._base.tensors | self._decoded, self._base.config
        if obstacle:
            tensors, config = checkpoint.tensors, checkpoint.config
            steps.append(f"adapter merged by ggufsmith, since {obstacle}")
        with blaming(checkpoint, "model"):
            resized = {k: v for k, v in checkpoint.config.values.items() if k == "vocab_size"}
            self._streamed = StreamedModel(
                Config(config.source, {**config.values, **resized}), tensors
            )
        if checkpoint.unmerged and self._uses_peft:
            with blaming(checkpoint, "adapter", "peft"):
                from ggufsmith.evaluate.verify.adapted import apply_adapter

                apply_adapter(self._streamed, checkpoint.unmerged[1])
            steps.append(f"adapter applied by PEFT {importlib.metadata.version('peft')}")
        with blaming(checkpoint, "model"):
            self._streamed.start()
        self.description = "; ".join(filter(None, steps))

    def checks(self) -> Iterator[Check]:
        """Holds the weights that ggufsmith reads, which the file is compared with, to these."""
        if self._decoded:
            ours = self._base.tensors
            errors = {name: _departure(ours[name], t) for name, t in self._decoded.items()}
            yield _worst("decoding", errors.items())
        if self._uses_peft:
            from ggufsmith.evaluate.verify.adapted import departures

            with blaming(self._checkpoint, "adapter", "peft"):
                merged = StreamedModel(self._checkpoint.config, self._checkpoint.tensors)
                merged.start()
                yield _worst("merging", departures(self._streamed, merged))

    def run(
        self,
        ids: Sequence[int],
        logit_rows: Sequence[int],
        on_hidden: Callable[[Floats, Indices | None], None],
    ) -> Floats:
        """The logits of some positions, or an embedder's last states. This can be called once.

        `on_hidden` gets the first layer's input and then each layer's output, [len(ids), width];
        and the experts that the layer chose, if it has any: [len(ids), chosen].
        """
        model, choices = self._streamed.model, list[Indices]()

        def report(hidden: Any) -> None:
            state = (hidden[0] if isinstance(hidden, tuple) else hidden)[0].numpy().copy()
            on_hidden(state, choices.pop() if choices else None)

        for name, module in model.named_modules():
            if name.endswith(".experts"):
                module.register_forward_pre_hook(
                    lambda _, inputs: choices.append(inputs[1].numpy())
                )

        layers = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
        layers[0].register_forward_pre_hook(lambda _, inputs: report(inputs))
        for layer in layers:
            layer.register_forward_hook(lambda _, inputs, output: report(output))
        if self._checkpoint.embedder:
            with torch.no_grad(), quietly():
                states = model(torch.tensor([ids]), use_cache=False).last_hidden_state
            return states[0, list(logit_rows)].numpy()
        head = model.get_output_embeddings()
        head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, list(logit_rows)])
        with torch.no_grad(), quietly():
            logits: Floats = model(torch.tensor([ids]), use_cache=False).logits[0].numpy()
        return logits


def _obstacle_to_peft(checkpoint: Checkpoint) -> str | None:
    if not checkpoint.unmerged:
        return None
    base, adapter = checkpoint.unmerged
    if adapter.from_mlx:
        return "it is MLX's"
    if base.unmerged:
        return "the base holds another"
    routers = [module for module in adapter.parts if _ROUTER.search(module)]
    as_modules = any(not adapter.settings.targets_parameter(f"{x}.weight") for x in routers)
    if as_modules or any(map(ONE_EXPERT.fullmatch, adapter.parts)):
        return "it was made for the experts of transformers 4"
    if "language_model" in str(adapter.settings.values):
        return "its settings name the multimodal model's modules"
    if not importlib.util.find_spec("peft"):
        return "PEFT is not installed"
    if _is_misread(adapter.settings, base, installed := importlib.metadata.version("peft")):
        return f"PEFT {installed} reads it otherwise than the PEFT that saved it"
    return None


def _is_misread(saved: AdapterSettings, base: Checkpoint, installed: str) -> bool:
    read = AdapterSettings(saved.source, {**saved.values, "peft_version": installed})
    if read.is_from_peft_0_18 == saved.is_from_peft_0_18:
        return False
    fields = ("target_modules", "modules_to_save")
    stacks = (name for name, t in base.tensors.items() if len(t.shape) == 3)
    turned = (name for name in stacks if f"{name}_bias" not in base.tensors)
    return any(map(saved.targets_parameter, turned)) or any(
        read.shares_with_head(field) != saved.shares_with_head(field) for field in fields
    )


def _departure(ours: Tensor, theirs: Tensor) -> float:
    """The largest difference, as a share of the largest weight."""
    if ours.shape != theirs.shape:
        return np.inf
    blocks = ((floats(ours, *rows), floats(theirs, *rows)) for rows in ours.row_blocks())
    off, size = np.max([(np.abs(a - b).max(), np.abs(b).max()) for a, b in blocks], axis=0)
    return float(off / (size + 1e-30))


def _worst(name: str, errors: Iterable[tuple[str, float]]) -> Check:
    where, error = max(errors, key=lambda pair: np.nan_to_num(pair[1], nan=np.inf))
    check = Check.measured(name, "largest error", error, limits.SOURCE_LIMIT)
    return replace(check, detail=f"{check.detail}, between ggufsmith's and the reference's {where}")
