"""What `inspect` adds to a file's description: its origin, its memory, its chat and its faults."""

from contextlib import suppress
from typing import Any

from ggufsmith.arch.adapted import ADAPTER
from ggufsmith.checkpoint.adapter.gguf_file import read_changes
from ggufsmith.checkpoint.provenance import SOURCE_REPO
from ggufsmith.container import TensorType, Weights
from ggufsmith.errors import Error, error_line, notices, printable, warn
from ggufsmith.evaluate.describe import describe, longest_context
from ggufsmith.evaluate.footprint import USUAL_CONTEXT, footprint
from ggufsmith.quant.fingerprint import CALIBRATION_TEXT
from ggufsmith.runtime.session_file import SESSION
from ggufsmith.text.replies.learning import learn_format
from ggufsmith.text.stops import turn_end_id
from ggufsmith.text.table import TokenTable
from ggufsmith.text.tokenizer import Tokenizer

_KINDS: dict[str | None, str] = {  # by general.type
    ADAPTER: ADAPTER,
    "imatrix": "imatrix",
    "mmproj": "projector",
    SESSION: "session",
}
_TEXT_KEYS = {  # of several, the first that the file has
    "name": ["general.name"],
    "source": ["general.base_model.0.repo_url", SOURCE_REPO],
    "license": ["general.license.name", "general.license"],
    "calibrated_with": [CALIBRATION_TEXT, "quantize.imatrix.dataset", "quantize.imatrix.file"],
}


def inspection(weights: Weights, context: int | None, cache_type: TensorType) -> dict[str, Any]:
    """Whatever loading the file would warn of is among its `problems`."""
    with notices() as warnings:
        report = describe(weights)
        report |= {field: _text(weights, keys) for field, keys in _TEXT_KEYS.items()}
        report["kind"] = kind = _kind(weights)
        report["memory"] = [
            {"context": tokens, "cache_type": cache_type.name.lower(), "total": needs.total}
            | needs._asdict()
            for tokens in _contexts(report, context)
            for needs in [footprint(weights, tokens, cache_type)]
        ]
        report["tokenizer"] = _tokenizer(weights, report) if kind == "model" else None
        if kind == ADAPTER:
            _check_adapter(weights)
    lines = (line.removeprefix(printable(weights.source)) for line in warnings)
    return report | {"problems": list(dict.fromkeys(line.lstrip(": ") for line in lines))}


def _text(weights: Weights, keys: list[str]) -> str | None:
    return next((x for x in map(weights.metadata.get, keys) if isinstance(x, str) and x), None)


def _kind(weights: Weights) -> str:
    if _text(weights, ["general.architecture"]) == "clip":  # older ones have no other sign
        return "projector"
    return _KINDS.get(_text(weights, ["general.type"]), "model")


def _check_adapter(weights: Weights) -> None:
    try:
        read_changes(weights, "")
    except Error as error:
        warn(str(error))


def _contexts(report: dict[str, Any], asked: int | None) -> list[int]:
    if not (longest := longest_context(report)):
        return []
    return [min(asked, longest)] if asked else sorted({min(USUAL_CONTEXT, longest), longest})


def _tokenizer(weights: Weights, report: dict[str, Any]) -> dict[str, Any] | None:
    try:
        tokenizer, table = Tokenizer(weights), TokenTable(weights)
    except Error as error:
        warn(str(error))
        return None
    embedding = weights.tensors.get("token_embd.weight")
    if embedding and embedding.rows != len(tokenizer):
        cause = f"has {len(tokenizer):,} tokens but embeds {embedding.rows:,}"
        warn(error_line(cause, "convert it again"))
    generates = not report["embedder"]
    if generates and not tokenizer.stop_ids:
        warn("no token ends an answer; `ggufsmith upgrade --set` can name its EOS")
    return {
        "tokens": len(tokenizer),
        "stop_tokens": [table.tokens[id] for id in sorted(tokenizer.stop_ids)] if generates else [],
        "has_chat_template": tokenizer.has_chat_template,
        "chat": _chat(tokenizer, table) if generates and tokenizer.has_chat_template else None,
    }


def _example(tokenizer: Tokenizer) -> str:
    chat = [{"role": "user", "content": "Hi"}]
    try:
        example = tokenizer.render_chat(chat)
    except Error:  # some insist on a system message
        example = tokenizer.render_chat([{"role": "system", "content": "Be brief."}, *chat])
    if "Hi" not in example:
        raise Error("its chat template leaves out the user's message")
    return example


def _chat(tokenizer: Tokenizer, table: TokenTable) -> dict[str, Any] | None:
    try:
        example = _example(tokenizer)
    except Error as error:
        warn(error_line(error.cause, "`ggufsmith upgrade --chat-template` replaces it"))
        return None
    end = turn_end_id(table.chat_template, table.named_tokens(), table.added_ids(), table.source)
    if end is not None and end not in tokenizer.stop_ids:
        cause = f"its template ends a turn with {table.tokens[end]:.40}, which stops no answer"
        warn(error_line(cause, f"run `ggufsmith upgrade --set tokenizer.ggml.eot_token_id={end}`"))
    chat = {"example": example, "tools": False, "reasoning": False}
    with suppress(Error):
        format = learn_format(tokenizer)
        chat |= {"tools": format.lists_tools, "reasoning": format.thought is not None}
    return chat
