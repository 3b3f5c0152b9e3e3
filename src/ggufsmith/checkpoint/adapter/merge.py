"""Merges an adapter into a base's tensors.

The result is the function that PEFT computes with the adapter loaded. PEFT's own merge departs
from that where the head is tied. It is the PEFT that saved the adapter which counts.
Where loading gives another function than the one that was trained, or a random one, the adapter
is refused.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ggufsmith.arch.base import Architecture
from ggufsmith.arch.table import Row
from ggufsmith.arch.transforms import transposed
from ggufsmith.checkpoint.adapter.matrices import (
    plus_product,
    plus_products,
    turned,
    with_lengths,
    with_rows,
)
from ggufsmith.checkpoint.adapter.saved import TOKEN_ROWS, Adapter
from ggufsmith.checkpoint.adapter.settings import MERGE_WITH_PEFT, AdapterSettings
from ggufsmith.checkpoint.elements import same_values
from ggufsmith.checkpoint.experts import ONE_EXPERT, apart, in_stacks
from ggufsmith.checkpoint.names import HEAD, bare, embedding_of
from ggufsmith.container import FLOAT_TYPES, Tensor
from ggufsmith.errors import Error, Problems, listed, warn
from ggufsmith.quant.codec import floats

_HEAD_MODULE = HEAD.removesuffix(".weight")
CONV1D = ("c_attn", "c_proj", "c_fc")  # GPT-2 stores these as [in, out]
_EXPERTS = re.compile(r".*\.experts(?:\.base_layer)*")
_POSITIONS = ("wpe", "embed_positions")


class Factors(NamedTuple):
    """A LoRA as PEFT holds it, once it is known to fit its settings and its matrix."""

    down: Tensor
    up: Tensor
    scale: float
    flipped: bool  # the checkpoint's matrix is [inputs, outputs]
    of_table: bool = False  # that is so because its rows are looked up
    experts: int = 0  # in its stack


def merged(
    base: Mapping[str, Tensor], adapter: Adapter, architecture: Architecture
) -> dict[str, Tensor]:
    """A tied head comes back as a tensor of its own."""
    merge = applied(base, adapter, architecture, list(architecture.written_rows().values()))
    usual = {bare(name): name for name in (embedding_of(architecture)[0], HEAD, *base)}
    renamed = {usual.get(key, tensor.name): tensor for key, tensor in merge.tensors.items()}
    tensors = {name: replace(tensor, name=name) for name, tensor in renamed.items()}
    return in_stacks(tensors, adapter.settings.folder)


def applied(
    base: Mapping[str, Tensor], adapter: Adapter, architecture: Architecture, rows: Sequence[Row]
) -> "Merge":
    """Makes every check, and reads none of the base's weights. `rows` are those that it has."""
    embedding, tied = embedding_of(architecture)
    names = [name for row in rows for name in row.sources]
    known = set(map(bare, (*names, HEAD)))
    for key, tensor in (adapter.overwrites | adapter.copies).items():
        if key not in known and not architecture.passes_over(key):
            cause = f"holds {tensor.name}, which is neither a LoRA's nor part of the base model"
            raise Error(cause, MERGE_WITH_PEFT, file=adapter.settings.folder)
    merge = Merge(base, adapter, embedding.removesuffix(".weight"))
    if tied:
        merge.share_head()
    merge.tensors |= adapter.copies
    merge.unfactored = dict(merge.tensors)
    if any(ONE_EXPERT.fullmatch(module) for module in adapter.parts):
        merge.tensors = apart(merge.tensors)
    merge.check_coverage(list(dict.fromkeys([*names, HEAD])), tied)
    problems = Problems()
    for step in (merge.replace_rows, merge.add_factors):  # a tied head's LoRA sees the new rows
        for module in merge.parts:
            with problems:
                step(module)
    problems.raise_any()
    ups = [t for parts in merge.parts.values() for part, t in parts.items() if part.endswith("_B")]
    if ups and not any(floats(up).any() for up in ups):
        warn(f"{adapter.settings.folder}: every lora_B is zero, as before any training")
    return merge


class Merge:
    """Its tensors are by bare name."""

    def __init__(self, base: Mapping[str, Tensor], adapter: Adapter, embedding: str) -> None:
        self.adapter, self.embedding = adapter, embedding
        self.settings: AdapterSettings = adapter.settings
        self.tensors = {bare(name): tensor for name, tensor in base.items()} | adapter.overwrites
        self.parts = {module: dict(parts) for module, parts in adapter.parts.items()}
        self._by_bare_name = {bare(module): parts for module, parts in self.parts.items()}
        self.head_shares_rows = self.head_shares_factors = False
        # What `tensors` are made of: the whole ones, the adapter's among them, and the LoRAs.
        self.unfactored: dict[str, Tensor] = {}
        self.factors: dict[str, Factors] = {}

    def share_head(self) -> None:
        """Give the head what PEFT shares with it, which a file holds twice or only once."""
        key, saved, settings = _weight(self.embedding), self.adapter, self.settings
        shares_copy = settings.shares_with_head("modules_to_save")
        own = (saved.copies if shares_copy else saved.overwrites).get(key)
        head = (saved.overwrites | saved.copies if shares_copy else saved.overwrites).get(HEAD)
        if own and head and not same_values(own, head):  # PEFT loads both into one place
            raise Error(
                "its embedding and head differ, but the base's tie_word_embeddings makes them one",
                "if it was trained untied, put that run's config.json beside it",
                file=settings.folder,
            )
        if shared := own or head or self.tensors.get(key):
            self.tensors |= {key: shared, HEAD: shared}

        own_parts, for_head = self._parts_of(self.embedding), {}
        head_ids = self._ids(_HEAD_MODULE)
        if TOKEN_ROWS in own_parts and head_ids in ([], self._ids(self.embedding)):
            self.head_shares_rows, for_head[TOKEN_ROWS] = True, own_parts[TOKEN_ROWS]
        if settings.shares_with_head("target_modules") and not shares_copy:
            self.head_shares_factors = True
            for theirs, ours in (("lora_embedding_B", "lora_A"), ("lora_embedding_A", "lora_B")):
                if theirs in own_parts and len(own_parts[theirs].shape) == 2:
                    for_head[ours] = transposed(own_parts[theirs])
        if (head_parts := self._by_bare_name.get(_HEAD_MODULE)) is None:
            head_parts = self.parts[_HEAD_MODULE] = self._by_bare_name[_HEAD_MODULE] = {}
        for part, tensor in for_head.items():
            if not same_values(tensor, head_parts.setdefault(part, tensor)):
                raise Error(
                    f"the head's {part} differs from the embedding's, which it is tied to",
                    "to keep both, turn ensure_weight_tying off and add both to target_modules",
                    file=settings.source,
                )

    def check_coverage(self, names: Sequence[str], tied: bool) -> None:
        """That the file holds what the settings promise, and no LoRA that they leave out."""
        settings, untrained, unsaved = self.settings, [], []
        shares_copy = tied and settings.shares_with_head("modules_to_save")
        for name in names:
            module, tensor = name.rpartition(".")[0], self.tensors.get(bare(name))
            parts, is_head = self._parts_of(module), module == _HEAD_MODULE
            is_copy = settings.saves(module) or (shares_copy and is_head)
            is_saved = bare(name) in self.adapter.copies or (shares_copy and name == HEAD)
            if (is_copy and not is_saved) or (self._ids(module) and TOKEN_ROWS not in parts):
                unsaved.append(name)
            is_matrix = tensor and len(tensor.shape) == 2
            if is_matrix and not parts.keys() - {TOKEN_ROWS} and self._targets(module):
                untrained.append(module)
        if settings.start is False:  # PEFT would leave these random
            unsaved += untrained
        if unsaved:
            cause = f"its settings say that it trained {listed(unsaved, 2)}, which it does not hold"
            way_out = "save it again, gathered from all the processes that trained it"
            raise Error(cause, way_out, file=settings.folder)
        factored = [module for module, parts in self.parts.items() if parts.keys() - {TOKEN_ROWS}]
        if not (settings.values.get("target_modules") or settings.values.get("target_parameters")):
            warn(f"{settings.source}: names no target_modules; merging all that the adapter holds")
        elif unused := [module for module in factored if not self._targets(module)]:
            raise Error(
                f"target_modules and its filters leave out {listed(unused, 2)}, so PEFT would "
                "ignore the weights that the adapter has there",
                "to use them, list their full names in target_modules and drop what excludes them",
                file=settings.source,
            )
        elif untrained and not self.adapter.from_mlx:
            warn(
                f"{settings.folder}: has no weights for {listed(untrained, 2)}, which "
                "target_modules names; like PEFT, leaving those as they are"
            )

    def replace_rows(self, module: str) -> None:
        if not (new_rows := self.parts[module].get(TOKEN_ROWS)):
            return
        shared = bare(module) == _HEAD_MODULE and self.head_shares_rows
        weight, ids = self._matrix(module), self._ids(self.embedding if shared else module)
        if new_rows.shape != (len(ids), weight.width) or not all(0 <= i < weight.rows for i in ids):
            raise self._misfit(module, f"has trained tokens that do not fit its {weight.rows} rows")
        self.tensors[_weight(module)] = with_rows(weight, np.array(ids), new_rows)

    def add_factors(self, module: str) -> None:
        parts, settings = self.parts[module], self.settings
        if not parts.keys() - {TOKEN_ROWS}:
            return
        if _EXPERTS.fullmatch(module):
            self._add_to_stack(module)
            return
        weight, kind = (
            self._matrix(module),
            "lora_embedding" if "lora_embedding_A" in parts else "lora",
        )
        down, up = parts.get(f"{kind}_A"), parts.get(f"{kind}_B")
        magnitude, bias_change = parts.get("lora_magnitude_vector"), parts.get("lora_B.bias")
        if not (down and up):
            raise self._misfit(module, "lacks lora_A or lora_B")
        if settings.switch("use_dora") != bool(magnitude):
            raise self._misfit(module, "disagrees with use_dora")
        if bias_change and not settings.switch("lora_bias"):
            raise self._misfit(module, "disagrees with lora_bias")
        flipped = kind == "lora_embedding" or module.endswith(CONV1D)
        outputs, inputs = weight.shape[::-1] if flipped else weight.shape
        shared = bare(module) == _HEAD_MODULE and self.head_shares_factors  # but not its scale
        named = f"{module}.weight" if settings.targets_parameter(f"{module}.weight") else module
        rank = settings.rank(self.embedding if shared else named)
        shapes: list[tuple[Tensor, tuple[int, ...]]] = [
            (down, (rank, inputs)),
            (up, (outputs, rank)),
        ]
        shapes += [(vector, (outputs,)) for vector in (magnitude, bias_change) if vector]
        for part, shape in shapes:
            if part.shape != shape:
                cause = f"has a part of the shape {list(part.shape)}, not {list(shape)}"
                raise self._misfit(module, cause)
        scale = settings.scale(named)
        self.factors[_weight(module)] = Factors(down, up, scale, flipped, kind == "lora_embedding")
        weight = plus_product(weight, down, up, scale, flipped)
        self.tensors[_weight(module)] = (
            with_lengths(weight, magnitude, flipped) if magnitude else weight
        )
        if bias_change and floats(bias_change).any():
            self._add_bias(module, bias_change, scale)

    def _add_to_stack(self, module: str) -> None:
        parts, name = self.parts[module], self._stack_of(module)
        stack, down, up = self.tensors.get(bare(name)), parts.get("lora_A"), parts.get("lora_B")
        if not (stack and len(stack.shape) == 3 and stack.type in FLOAT_TYPES):
            raise self._misfit(module, "is no stack of the base model's")
        if not (down and up and len(parts) == 2):
            raise self._misfit(module, "has other parts than lora_A and lora_B")
        flipped = f"{bare(name)}_bias" in self.tensors  # gpt-oss's are [inputs, outputs]
        outputs, inputs = stack.shape[:0:-1] if flipped else stack.shape[1:]
        ranks = stack.shape[0] * self.settings.rank(name)
        # PEFT 0.18 takes every stack for gpt-oss's. A square one does not show that.
        is_turned = (down.shape, up.shape) == ((ranks, outputs), (inputs, ranks))
        if is_turned and not flipped and self.settings.is_from_peft_0_18:
            down, up = turned(down, up, stack.shape[0])
        if (down.shape, up.shape) != ((ranks, inputs), (outputs, ranks)):
            raise self._misfit(module, f"has the shapes {list(down.shape)} and {list(up.shape)}")
        scale = self.settings.scale(name)
        self.factors[bare(name)] = Factors(down, up, scale, flipped, experts=stack.shape[0])
        self.tensors[bare(name)] = plus_products(stack, down, up, scale, flipped)

    def _stack_of(self, module: str) -> str:
        """The outermost wrapper is the last targeted stack's. Empty if there is none for it."""
        experts, depth = module.replace(".base_layer", ""), module.count(".base_layer")
        stacks = (f"{experts}.{name}" for name in ("down_proj", "gate_up_proj"))
        return [*filter(self.settings.targets_parameter, stacks), *[""] * (depth + 1)][depth]

    def _add_bias(self, module: str, change: Tensor, scale: float) -> None:
        key = f"{bare(module)}.bias"
        if (bias := self.tensors.get(key)) is None:
            raise Error(
                "its lora_bias adds biases that the base model has no place for",
                "train it without lora_bias, or run it with PEFT, which cannot merge it either",
                file=self.settings.folder,
            )
        if bias.shape != change.shape or bias.type not in FLOAT_TYPES:
            raise self._misfit(module, "has a bias of another shape than the base model's")
        self.tensors[key] = Tensor.of(bias.name, (floats(bias) + scale * floats(change))[0])

    def _targets(self, module: str) -> bool:
        if _EXPERTS.fullmatch(module):
            return bool(self._stack_of(module))
        if self.settings.targets_parameter(f"{module}.weight"):
            return True
        is_end = bare(module) in (bare(self.embedding), _HEAD_MODULE)
        if is_end and self.head_shares_factors:
            return True
        return self.settings.targets(module, not (is_end or module.endswith(_POSITIONS)))

    def _ids(self, module: str) -> list[int]:
        return self.settings.trained_tokens(module, bare(module) == bare(self.embedding))

    def _parts_of(self, module: str) -> dict[str, Tensor]:
        return self._by_bare_name.get(bare(module), {})

    def _matrix(self, module: str) -> Tensor:
        weight = self.tensors.get(_weight(module))
        if weight is None or len(weight.shape) != 2 or weight.type not in FLOAT_TYPES:
            raise self._misfit(module, "is no matrix of the base model")
        return weight

    def _misfit(self, module: str, cause: str) -> Error:
        way_out = "use the base model and the adapter_config.json that it was trained with"
        return Error(f"the adapter's {module} {cause}", way_out, file=self.settings.folder)


def _weight(module: str) -> str:
    return bare(f"{module}.weight")
