"""A checkpoint's tokenizer, put together from its files the way that transformers does it.

transformers 5 takes only the vocabulary, the merges and the post-processor from tokenizer.json
when the tokenizer has a class of its own; the class supplies the other steps.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ggufsmith.arch.registry import architectures
from ggufsmith.checkpoint.tokenizer.added import AddedTokens, read_added_tokens
from ggufsmith.checkpoint.tokenizer.pieces import Merges, Pieces, every_merge, parsing, read_pieces
from ggufsmith.checkpoint.tokenizer.steps import Steps, class_steps, flattened, sentencepiece_steps
from ggufsmith.errors import Error
from ggufsmith.files import optional_json, read_text
from ggufsmith.text.keys import TokenType

_END_OF_TEXT = "<|endoftext|>"
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
# The classes that bring their own steps, with the tokens that they name unless told otherwise.
_CLASS_TOKENS = {
    "Llama": _LLAMA_TOKENS,
    "CodeLlama": _LLAMA_TOKENS,
    "Gemma": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    "GPT2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT),
    "Qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT),
}
_BYTE_LEVEL_CLASSES = ("GPT2", "Qwen2")


@dataclass(frozen=True)
class SourceTokenizer:
    pieces: Pieces
    merges: Merges
    steps: Steps  # as transformers runs them
    saved_steps: Steps  # as tokenizer.json has them, where there is one
    added: AddedTokens
    before: list[int]  # the ids that are put around a text
    after: list[int]
    settings: Mapping[str, Any]  # tokenizer_config.json


def read_source(folder: Path, config: Mapping[str, Any]) -> SourceTokenizer:
    pieces = read_pieces(folder)
    settings = optional_json(folder / "tokenizer_config.json")
    with parsing(folder):
        saved = Steps.of(pieces.pipeline) if pieces.pipeline else None
        byte_level = saved.byte_level if saved else not pieces.sentencepiece
        name = _class_name(config, settings, byte_level)
        defaults, merges = _CLASS_TOKENS.get(name, {}), pieces.merges
        if name:
            steps = class_steps(name, settings)
        elif saved:
            steps = saved
        elif model := pieces.sentencepiece:
            steps = sentencepiece_steps(model.add_dummy_prefix, settings.get("legacy", True))
            order = np.argsort(-model.scores, kind="stable")
            normal = order[model.types[order] == TokenType.NORMAL]
            merges = every_merge(pieces.tokens, normal.tolist())
            defaults = {role: t for role, t in _LLAMA_TOKENS.items() if t in pieces.tokens}
        else:
            steps = class_steps("GPT2", settings)
        added = read_added_tokens(pieces, settings, defaults)
        before, after = _surrounding_ids(pieces, settings, added.named)
        return SourceTokenizer(
            pieces, merges, steps, saved or steps, added, before, after, settings
        )


def read_chat_templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """By name; the one that a chat uses is "default"."""
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        paths["default"] = folder / "chat_template.jinja"
    if paths:
        return {name: read_text(path) for name, path in paths.items()}
    saved = settings.get("chat_template")
    saved = saved or optional_json(folder / "chat_template.json").get("chat_template") or {}
    with parsing(folder / "tokenizer_config.json"):
        if isinstance(saved, list):
            saved = {entry["name"]: entry["template"] for entry in saved}
        named = {"default": saved} if isinstance(saved, str) else saved
        return {name.encode().decode(): text.encode().decode() for name, text in named.items()}


def _class_name(config: Mapping[str, Any], settings: Mapping[str, Any], byte_level: bool) -> str:
    """A key of _CLASS_TOKENS, or empty where the files are taken as they are."""
    model_type = config.get("model_type", "")
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if model_type == "mistral":
        return ""
    if declared and model_type != "qwen2":
        name = str(declared).removesuffix("Fast").removesuffix("Tokenizer")
    else:
        classes = {type: cls.tokenizer_class for cls in architectures() for type in cls.model_types}
        name = (classes | {"gemma": "Gemma"}).get(model_type, "")
    # A class of the other kind cannot be what the model was trained with.
    fits = name in _CLASS_TOKENS and (name in _BYTE_LEVEL_CLASSES) == byte_level
    return name if fits else ""


def _surrounding_ids(
    pieces: Pieces, settings: Mapping[str, Any], named: Mapping[str, int]
) -> tuple[list[int], list[int]]:
    """Where there is a tokenizer.json, its post-processor alone decides."""
    if pieces.pipeline is None:
        before, after = (
            [named[role]] if settings.get(f"add_{role}") and role in named else []
            for role in ("bos_token", "eos_token")
        )
        return before, after
    before, after = [], []
    for step in flattened(pieces.pipeline.get("post_processor"), "processors"):
        if step["type"] == "TemplateProcessing":
            side = before
            for item in step["single"]:
                if "Sequence" in item:
                    side = after
                else:
                    side += map(int, step["special_tokens"][item["SpecialToken"]["id"]]["ids"])
        elif step["type"] != "ByteLevel":
            before.append(int(step["cls"][1]))
            after.append(int(step["sep"][1]))
    if len(before) > 1 or len(after) > 1:
        raise Error(
            f"its post-processor puts the ids {before} before a text and {after} after it, and "
            "GGUF has room for one on each side",
            "move the others into the prompt",
            file=pieces.path,
        )
    return before, after
