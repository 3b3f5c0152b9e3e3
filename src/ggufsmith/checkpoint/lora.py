"""Merges a PEFT LoRA adapter into a checkpoint's tensors, a block of rows at a time.

The result is the function that PEFT computes with the adapter loaded, which is the one that was
trained. PEFT's own merge departs from that where the head is tied.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.checkpoint.elements import whole
from ggufsmith.checkpoint.names import bare
from ggufsmith.container import FLOAT_TYPES, Floats, Tensor
from ggufsmith.errors import Error, Problems, warn
from ggufsmith.files import read_json
from ggufsmith.quant.codec import floats

CONFIG_FILE = "adapter_config.json"

# A whole model's state has the adapter's name, such as "default", in its keys too.
_PART = re.compile(
    r"(?P<module>.+?)\.(?P<part>lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector"
    r"|token_adapter\.trainable_tokens_delta)(?:\.(?P<adapter>[^.]+?))??(?:\.weight|(?P<bias>\.bias))?"
)
_ORIGINAL = re.compile(r"\.(?:token_adapter\.)?(?:base_layer|original_module)(?=\.)")
_TRAINED_COPY = re.compile(r"\.modules_to_save(?:\.[^.]+)?(?=\.[^.]+$)")
_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
_CONV1D = ("c_attn", "c_proj", "c_fc")  # GPT-2 stores these as [in, out]
# Other starts, such as PiSSA's, change the base as well, in a way that the adapter does not record.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_UNMERGEABLE = (
    "alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication",
    "target_parameters", "use_bdlora", "use_qalora",
)  # fmt: skip


def read_adapter_config(folder: Path) -> Config:
    path = folder / CONFIG_FILE
    if not path.exists():
        cause = f"has no {CONFIG_FILE}, which holds the adapter's lora_alpha"
        raise Error(cause, "copy it there from the training run", file=folder)
    config = Config(str(path), read_json(path))
    start = config.values.get("init_lora_weights", True)
    obstacles = [name for name in _UNMERGEABLE if config.values.get(name)]
    if (kind := config.get("peft_type", str, "LORA")).upper() != "LORA":
        obstacles.insert(0, f"peft_type {kind:.40}")
    if start not in (*_PLAIN_STARTS, None):
        obstacles.append(f"init_lora_weights {start!s:.40}")
    if obstacles:
        way_out = "merge it with PEFT's merge_and_unload(), and convert what that saves"
        raise Error(f"an adapter with {obstacles[0]} cannot be merged here", way_out, file=path)
    return config


def is_adapter_part(name: str) -> bool:
    return bool(_PART.fullmatch(name))


def without_layer_wrappers(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The base's own tensors under their usual names, from a model that PEFT had wrapped."""
    renamed = {_ORIGINAL.sub("", name): tensor for name, tensor in tensors.items()}
    return {name: replace(tensor, name=name) for name, tensor in renamed.items()}


def split_off_adapter(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The base and the adapter, of a model that was saved with the adapter still inside."""
    adapter = {n: t for n, t in tensors.items() if is_adapter_part(n) or _TRAINED_COPY.search(n)}
    return {name: t for name, t in tensors.items() if name not in adapter}, adapter


def merged(
    base: Mapping[str, Tensor],
    adapter: Mapping[str, Tensor],
    config: Config,
    tied: tuple[str, str] | None,
) -> dict[str, Tensor]:
    """`tied` names the embedding and the head where they are one tensor; both come back."""
    if not adapter:
        raise Error(
            "the adapter holds no tensors", "save it again", file=Path(config.source).parent
        )
    names = {bare(name): name for name in (*(tied or ()), *base)}
    tensors = {bare(name): tensor for name, tensor in base.items()}
    modules, originals, copies = _sorted_by_role(adapter, config)
    tensors |= originals
    if tied:
        embedding, head = map(bare, tied)
        if shared := originals.get(embedding) or originals.get(head) or tensors.get(embedding):
            tensors |= {embedding: shared, head: shared}
    tensors |= copies

    problems = Problems()
    for module, parts in modules.items():
        with problems:
            tensors |= _merged_module(tensors, module, parts, config)
    problems.raise_any()
    if tied and embedding in tensors:
        new_tokens = _TOKEN_ROWS in modules.get(tied[0].removesuffix(".weight"), ())
        if new_tokens or config.get("ensure_weight_tying", bool, False):
            tensors[head] = tensors[embedding]
    ups = [t for parts in modules.values() for part, t in parts.items() if part.endswith("_B")]
    if ups and not any(floats(up).any() for up in ups):
        warn(f"{Path(config.source).parent}: every lora_B is zero, as before any training")
    return {
        names.get(key, t.name): replace(t, name=names.get(key, t.name))
        for key, t in tensors.items()
    }


def _sorted_by_role(
    adapter: Mapping[str, Tensor], config: Config
) -> tuple[dict[str, dict[str, Tensor]], dict[str, Tensor], dict[str, Tensor]]:
    """Each module's LoRA parts; tensors that overwrite the base's; and those that stand in for it.

    The last two differ for a tied head, which shares only what is overwritten.
    """
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    originals, copies, adapter_names = {}, {}, set()
    listing = config.values.get("modules_to_save")
    saved_modules = tuple(map(str, listing)) if isinstance(listing, list) else ()
    for name, tensor in adapter.items():
        if tensor.type not in FLOAT_TYPES or 0 in tensor.shape:
            way_out = "save the adapter again, gathered from all the processes that trained it"
            raise Error(f"{name} is empty or no float", way_out, file=Path(config.source).parent)
        plain = _TRAINED_COPY.sub("", _ORIGINAL.sub("", name))
        if found := _PART.fullmatch(name):
            modules[found["module"]][found["part"] + (found["bias"] or "")] = tensor
            adapter_names.add(found["adapter"])
        elif _ORIGINAL.search(name) or not (
            _TRAINED_COPY.search(name) or plain.rpartition(".")[0].endswith(saved_modules)
        ):
            originals[bare(plain)] = replace(tensor, name=plain)
        else:
            copies[bare(plain)] = replace(tensor, name=plain)
    if len(adapter_names) > 1:
        way_out = "save the one that you want with PEFT's save_pretrained"
        raise Error("holds several adapters at once", way_out, file=Path(config.source).parent)
    return modules, originals, copies


def _merged_module(
    tensors: Mapping[str, Tensor], module: str, parts: dict[str, Tensor], config: Config
) -> dict[str, Tensor]:
    def misfit(cause: str) -> Error:
        way_out = "use the base model and the adapter_config.json that it was trained with"
        return Error(f"the adapter's {module} {cause}", way_out, file=Path(config.source).parent)

    weight_key, bias_key = f"{bare(module)}.weight", f"{bare(module)}.bias"
    weight = tensors.get(weight_key)
    if weight is None or len(weight.shape) != 2 or weight.type not in FLOAT_TYPES:
        raise misfit("is no matrix of the base model")
    if new_rows := parts.get(_TOKEN_ROWS):
        ids = _trained_token_ids(config, module)
        in_range = all(type(id) is int and 0 <= id < weight.rows for id in ids)
        if len(parts) > 1 or not in_range or new_rows.shape != (len(ids), weight.width):
            raise misfit(f"has trained tokens that do not fit its {weight.rows} rows")
        return {weight_key: _with_rows(weight, np.array(ids), new_rows)}

    kind = "lora_embedding" if "lora_embedding_A" in parts else "lora"
    down, up = parts.get(f"{kind}_A"), parts.get(f"{kind}_B")
    magnitude, bias_change = parts.get("lora_magnitude_vector"), parts.get("lora_B.bias")
    if not (down and up) or config.get("use_dora", bool, False) != bool(magnitude):
        raise misfit("lacks lora_A or lora_B, or disagrees with use_dora")
    transposed = kind == "lora_embedding" or module.endswith(_CONV1D)
    outputs, inputs = weight.shape[::-1] if transposed else weight.shape
    rank = int(_setting(config, "r", "rank_pattern", module))
    shapes: list[tuple[Tensor, tuple[int, ...]]] = [(down, (rank, inputs)), (up, (outputs, rank))]
    shapes += [(vector, (outputs,)) for vector in (magnitude, bias_change) if vector]
    for part, shape in shapes:
        if part.shape != shape:
            raise misfit(f"has a part of the shape {list(part.shape)}, not {list(shape)}")
    scale = _setting(config, "lora_alpha", "alpha_pattern", module)
    scale /= math.sqrt(rank) if config.get("use_rslora", bool, False) else rank

    weight = _plus_product(weight, down, up, scale, transposed)
    changed = {weight_key: _with_lengths(weight, magnitude, transposed) if magnitude else weight}
    if bias_change:
        bias = tensors.get(bias_key)
        if bias is None or bias.shape != bias_change.shape or bias.type not in FLOAT_TYPES:
            raise misfit("has a bias, and the base model has none")
        changed[bias_key] = Tensor.of(bias.name, (floats(bias) + scale * floats(bias_change))[0])
    return changed


def _setting(config: Config, name: str, patterns_name: str, module: str) -> float:
    """A module's rank or alpha: that of the first pattern that its name ends in."""
    patterns = config.section(patterns_name)
    for pattern in patterns.values:
        # Backtracking is bounded by the number of repeats, if none of them is of a group.
        repeats = len(re.findall(r"[*+?{|]", pattern))
        try:
            if (
                re.search(r"\)[*+{]", pattern)
                or len(re.findall("[*+{]", pattern)) > 3
                or repeats > 16
            ):
                raise re.error("too many repeats")
            if re.match(rf"(.*\.)?({pattern})$", module):
                config, name = patterns, pattern
                break
        except (re.error, RecursionError, OverflowError) as error:
            cause = f"cannot use {pattern:.80} in {patterns_name} ({error})"
            raise Error(cause, "write the modules' names out", file=config.source) from error
    value = config.get(name, float)
    if not abs(value) < 1e9:
        raise Error(f"{name} is {value}", "fix it", file=config.source)
    return value


def _trained_token_ids(config: Config, module: str) -> list[int]:
    ids = config.values.get("trainable_token_indices")
    if isinstance(ids, dict):
        ids = next((value for name, value in ids.items() if module.endswith(name)), None)
    return ids if isinstance(ids, list) else []


def _plus_product(
    weight: Tensor, down: Tensor, up: Tensor, scale: float, transposed: bool
) -> Tensor:
    def rows(start: int, stop: int) -> Floats:
        left, right = (whole(down).T, whole(up).T) if transposed else (whole(up), whole(down))
        with np.errstate(all="ignore"):  # the encoder refuses what is not finite
            change = left[start:stop] @ right
            change *= scale
            change += floats(weight, start, stop)
        return change

    return Tensor.computed(weight.name, weight.shape, rows)


def _with_lengths(weight: Tensor, lengths: Tensor, transposed: bool) -> Tensor:
    """DoRA: each output's weights keep their direction, and take a trained length."""

    @cache
    def column_lengths() -> Floats:
        squares = sum(np.square(floats(weight, *rows)).sum(0) for rows in weight.row_blocks())
        return np.sqrt(squares, dtype=np.float32)

    def rows(start: int, stop: int) -> Floats:
        values, wanted = floats(weight, start, stop), floats(lengths)[0]
        with np.errstate(all="ignore"):
            if transposed:
                return values * (wanted / column_lengths())
            return values * (wanted[start:stop] / np.linalg.norm(values, axis=1))[:, None]

    return Tensor.computed(weight.name, weight.shape, rows)


def _with_rows(weight: Tensor, ids: np.ndarray, new_rows: Tensor) -> Tensor:
    def rows(start: int, stop: int) -> Floats:
        values, inside = floats(weight, start, stop).copy(), (ids >= start) & (ids < stop)
        values[ids[inside] - start] = whole(new_rows)[inside]
        return values

    return Tensor.computed(weight.name, weight.shape, rows)
