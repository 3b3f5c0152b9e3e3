"""The one screen that `inspect` prints."""

from collections.abc import Iterator
from typing import Any

from ggufsmith.errors import listed
from ggufsmith.quantities import human_bytes

Report = dict[str, Any]
Rows = Iterator[tuple[str, str]]

_ANSWERS = {True: ("yes", ", but it "), False: ("no", ": "), None: ("unknown", ": ")}
_MOST_PROBLEMS = 5
_NO_MODELS = {  # by kind: what to call it, and how to use it
    "adapter": ("LoRA adapter", "name its base as the model, and this file with --lora"),
    "imatrix": ("importance matrix", "give it to convert or quantize with --imatrix"),
    "projector": ("projector", "give it to llama.cpp with --mmproj; ggufsmith runs only text"),
    "session": ("saved session", "give its path to model.session(), in Python"),
}


def summary(report: Report) -> Rows:
    """Each row's label and text. A label that is empty continues the row above."""
    yield from _identity(report)
    if (kind := report["kind"]) in ("imatrix", "session"):  # whose tensors are no weights
        yield "tensors", human_bytes(report["tensor_bytes"])
    else:
        yield from _size(report)
    if kind in _NO_MODELS:
        yield "to use it", _NO_MODELS[kind][1]
        yield from _problems(report["problems"])
        return
    yield from _vectors(report["embedder"]) if report["embedder"] else _cache(report)
    sizes = [f"{human_bytes(x['total'])} with {x['context']:,} tokens" for x in report["memory"]]
    if sizes:
        type = report["memory"][0]["cache_type"]
        yield "memory to run", ", ".join(sizes) + f", in a {type} cache" * (type != "f16")
    if report["tokenizer"]:
        yield from _text(report["tokenizer"], bool(report["embedder"]))
    for runtime, verdict in report["runtimes"].items():
        answer, joint = _ANSWERS[verdict["runs"]]
        yield f"runs in {runtime}", answer + (joint + verdict["note"] if verdict["note"] else "")
    none = "none in its header" if report["runtimes"]["ggufsmith"]["runs"] else "no others"
    yield from _problems(report["problems"] or [none])


def shortened(text: str, most: int = 120) -> str:
    """The end is kept too, since that of a prompt says the most."""
    return text if len(text) <= most else f"{text[: most // 3]} ... {text[5 - most * 2 // 3 :]}"


def _problems(problems: list[str]) -> Rows:
    yield from (("" if i else "problems", x) for i, x in enumerate(problems[:_MOST_PROBLEMS]))
    if len(problems) > _MOST_PROBLEMS:
        yield "", "and more, which --json lists"


def _identity(report: Report) -> Rows:
    borrowed = report["stored_as"] != report["architecture"]
    architecture = f"{report['architecture']}" + f", stored as {report['stored_as']}" * borrowed
    rows = {
        _NO_MODELS.get(report["kind"], ["model"])[0]: report["name"] or "unnamed",
        "source": report["source"],
        "licence": report["license"],
        "architecture": report["architecture"] is not None and architecture,
        "layout": report["layout"],
    }
    yield from ((label, shortened(text)) for label, text in rows.items() if text)


def _size(report: Report) -> Rows:
    total, active, size = report["parameters"], report["active_parameters"], report["tensor_bytes"]
    yield (
        "parameters",
        f"{total:,}" + (f", {active:,} active" if active not in (None, total) else ""),
    )
    calibrated = report["calibrated_with"]
    how = f", calibrated with {shortened(calibrated, 40)}" if calibrated else ""
    yield "weights", f"{human_bytes(size)}, {report['bits_per_weight']:.2f} bits each{how}"
    shares = {type: part / size for type, part in report["bytes_by_type"].items()}
    mix = [f"{type} {f'{x:.0%}' if x >= 0.01 else '<1%'}" for type, x in shares.items()]
    yield "types", listed(mix, 6) or "none"


def _vectors(embedder: Report) -> Rows:
    vectors = f"{embedder['width']} wide, {embedder['pooling']} pooling, "
    vectors += "normalised" if embedder["normalized"] else "not normalised"
    yield "vectors", f"{vectors}, of up to {embedder['max_tokens']:,} tokens"
    default = embedder["default_prompt"]
    if names := [name + " (default)" * (name == default) for name in embedder["prompts"]]:
        yield "prompts", shortened(listed(names, 8))


def _cache(report: Report) -> Rows:
    if not (context := report["context"]):
        return
    token, whole = (human_bytes(report[k]) for k in ("cache_bytes_per_token", "cache_bytes"))
    cache = f"{token} a token, {whole} at {context:,} tokens"
    if state := report["recurrent_state_bytes"]:
        from ggufsmith.runtime.backends.snapshots import MOST_SNAPSHOTS

        cache += f", of which {human_bytes(state)} is recurrent state, and as much "
        cache += f"for each of up to {MOST_SNAPSHOTS} snapshots"
    elif report["cache_bytes"] < report["cache_bytes_per_token"] * context:
        cache += ", since windows keep only their last"
    yield "KV cache in f16", cache


def _text(tokenizer: Report, embeds: bool) -> Rows:
    yield "vocabulary", f"{tokenizer['tokens']:,} tokens"
    if embeds:
        return
    if chat := tokenizer["chat"]:
        yield "chat template", shortened(chat["example"])
        if knows := [what for what in ("tools", "reasoning") if chat[what]]:
            yield "", f"it has {' and '.join(knows)}"
    else:
        yield "chat template", "broken" if tokenizer["has_chat_template"] else "none"
    yield (
        "stops at",
        listed([shortened(x, 40) for x in tokenizer["stop_tokens"]], 6, " ") or "nothing",
    )
