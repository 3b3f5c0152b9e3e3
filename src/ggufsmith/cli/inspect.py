"""`inspect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ggufsmith.cli.options import Json, Model, named_model
from ggufsmith.cli.output import print_json, print_table
from ggufsmith.errors import Error
from ggufsmith.quantities import human_bytes

if TYPE_CHECKING:
    from ggufsmith.container import Weights

_ANSWERS = {True: ("yes", ", but it "), False: ("no", ": "), None: ("unknown", ": ")}


def inspect(
    model: Model,
    json: Json = False,
    modelfile: Annotated[
        bool, Option("--modelfile", help="Print a Modelfile for Ollama instead.")
    ] = False,
) -> None:
    """Show a file's metadata, tensors, sizes and KV cache, and what loads it."""
    from ggufsmith.checkpoint.gguf_files import require_gguf
    from ggufsmith.container import read_gguf
    from ggufsmith.evaluate.describe import describe

    path = require_gguf(named_model(model))
    weights = read_gguf(path)
    report = describe(weights)
    if modelfile:
        _print_modelfile(path, weights, report["runtimes"]["llama.cpp"])
        return
    if json:
        print_json(report)
        return
    print("Metadata")
    print_table([(key, _short(value)) for key, value in report["metadata"].items()], "  ")
    print("\nTensors")
    tensors = report["tensors"]
    print_table(
        [(t["name"], t["shape"], t["type"], human_bytes(t["bytes"])) for t in tensors], "  "
    )
    print("\nSummary")
    print_table(_summary(report), "  ")


def _print_modelfile(model: Path, weights: "Weights", in_llama_cpp: dict[str, Any]) -> None:
    from ggufsmith.container import set_paths
    from ggufsmith.text.modelfile import modelfile

    if len(set_paths(model)) > 1:
        raise Error("Ollama takes no shards", "join them with `ggufsmith upgrade`", file=model)
    if in_llama_cpp["runs"] is False:
        raise Error(
            f"Ollama needs a file that llama.cpp runs, but {in_llama_cpp['note']}", file=model
        )
    print(modelfile(str(model), weights), end="")


def _summary(report: dict[str, Any]) -> list[tuple[str, object]]:
    by_type = (f"{type} {human_bytes(size)}" for type, size in report["bytes_by_type"].items())
    size = human_bytes(report["tensor_bytes"])
    borrowed = report["stored_as"] != report["architecture"]
    stored_as = f", stored as {report['stored_as']}" if borrowed else ""
    total, active = report["parameters"], report["active_parameters"]
    rows: list[tuple[str, object]] = [
        ("architecture", f"{report['architecture']}{stored_as}"),
        ("layout", report["layout"] or "unknown"),
        (
            "parameters",
            f"{total:,}" + (f", {active:,} active" if active not in (None, total) else ""),
        ),
        ("weights", f"{size}, {report['bits_per_weight']:.2f} bits each ({', '.join(by_type)})"),
    ]
    if embedder := report["embedder"]:
        vectors = f"{embedder['width']} wide, {embedder['pooling']} pooling, "
        vectors += "normalised" if embedder["normalized"] else "not normalised"
        rows.append(("vectors", f"{vectors}, of up to {embedder['max_tokens']:,} tokens"))
        default = embedder["default_prompt"]
        if names := [name + " (default)" * (name == default) for name in embedder["prompts"]]:
            rows.append(("prompts", ", ".join(names)))
    if (context := report["context"]) and not (embedder and not report["cache_bytes"]):
        token, whole = (human_bytes(report[k]) for k in ("cache_bytes_per_token", "cache_bytes"))
        cache = f"{token} a token, {whole} at {context:,} tokens"
        if state := report["recurrent_state_bytes"]:
            from ggufsmith.runtime.backends.snapshots import MOST_SNAPSHOTS

            cache += f", of which {human_bytes(state)} is recurrent state, and as much "
            cache += f"for each of up to {MOST_SNAPSHOTS} snapshots"
        elif report["cache_bytes"] < report["cache_bytes_per_token"] * context:
            cache += ", since windows keep only their last"
        rows.append(("KV cache", cache))
    for runtime, verdict in report["runtimes"].items():
        answer, joint = _ANSWERS[verdict["runs"]]
        note = joint + verdict["note"] if verdict["note"] else ""
        rows.append((f"runs in {runtime}", answer + note))
    return rows


def _short(value: Any) -> str:
    if isinstance(value, dict):
        return f"{value['length']:,} items: {_short(value['first'])} ..."
    text = str(value)
    return text if len(text) <= 120 else f"{text[:90]}... ({len(text):,} characters)"
