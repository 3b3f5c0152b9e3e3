"""Mistral's tekken.json: special tokens, then runs of bytes in the order of their making."""

import base64
from collections.abc import Mapping
from typing import Any

from ggufsmith.checkpoint.tokenizer.steps import byte_level_steps
from ggufsmith.text.merging import BYTE_ALPHABET

# Files up to version 7 may leave these out, since Mistral's library holds them.
_FIRST_SPECIAL_TOKENS = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]",
    "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]",
    "[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]",
    "[TOOL_CONTENT]",
)  # fmt: skip


def listed_special_tokens(content: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The entries of `special_tokens`, or those that the file's version implies."""
    if content.get("special_tokens") is not None:
        return content["special_tokens"]
    if int(content["config"]["version"].removeprefix("v")) > 7:
        raise ValueError("it lacks special_tokens, which every version after v7 must have")
    return [{"rank": rank, "token_str": text} for rank, text in enumerate(_FIRST_SPECIAL_TOKENS)]


def tekken_tokens(content: Mapping[str, Any], most: int) -> tuple[list[str], list[str]]:
    """The special tokens, and the pieces after them. The file has more than the model uses."""
    config = content["config"]
    entries = sorted(listed_special_tokens(content), key=lambda entry: entry["rank"])
    count = config.get("default_num_special_tokens", len(entries))
    size = config.get("default_vocab_size", count + len(content["vocab"]))
    if not len(entries) <= count < size <= most:
        raise ValueError(f"{len(entries)} special tokens do not fit {count} places of {size}")
    ranked = content["vocab"][: size - count]
    if any(entry["rank"] != rank for part in (entries, ranked) for rank, entry in enumerate(part)):
        raise ValueError("its ranks do not count up from 0")
    special = [entry["token_str"] for entry in entries]
    special += [f"<SPECIAL_{id}>" for id in range(len(special), count)]
    runs = (base64.b64decode(entry["token_bytes"], validate=True) for entry in ranked)
    return special, [run.decode("latin-1").translate(BYTE_ALPHABET) for run in runs]


def tekken_pipeline(content: Mapping[str, Any], special: list[str]) -> dict[str, Any]:
    """What a tokenizer.json would say of the same tokenizer, besides its vocabulary."""
    steps = byte_level_steps([content["config"]["pattern"]], add_prefix_space=False)
    return {
        "added_tokens": [{"id": id, "content": t, "special": True} for id, t in enumerate(special)],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"ignore_merges": True},
    }
