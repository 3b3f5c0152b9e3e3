"""The pages beside a model's files: its manifest, card, plot and Ollama Modelfile."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ggufsmith.container import Weights, read_gguf
from ggufsmith.errors import Error, listed, warn
from ggufsmith.evaluate.describe import describe
from ggufsmith.files import name_as_text, read_json, refusing_os_errors
from ggufsmith.inputs import check_inputs_unchanged, untracked
from ggufsmith.jobs.card import PLOT, card
from ggufsmith.jobs.plot import plot
from ggufsmith.jobs.spec import Job
from ggufsmith.jobs.state import OutputRecord, State, file_digest, side_file
from ggufsmith.outputs import atomic_write, refuse_to_overwrite
from ggufsmith.text.modelfile import modelfile

MANIFEST, CARD, MODELFILE = "manifest.json", "README.md", "Modelfile"
PAGES = (MANIFEST, CARD, MODELFILE, PLOT)
FORMAT, VERSION = "ggufsmith manifest", 1
_EDITABLE = (CARD, MODELFILE)
_USUAL_TYPE, _USUAL_BITS = "Q4_K_M", 4.85  # Ollama gets this one, or else the nearest


def publish(job: Job, state: State) -> None:
    """The pages hold no time and no local path, so the same job always gives the same bytes."""
    outputs = [state.outputs[label] for label in job.labels]
    weights = read_gguf(job.folder / outputs[0].files[0].name)
    manifest = _manifest(job, outputs, weights)
    pages = {MANIFEST: json.dumps(manifest, indent=2) + "\n"}
    if job.evaluation_text:
        points = [(o["type"], o["size"], o["quality"]["kl"]) for o in manifest["outputs"]]
        pages[PLOT] = plot(points)
    if whole := _for_ollama(manifest):
        usual = [output for output in whole if output["type"] == _USUAL_TYPE]
        chosen = min(usual or whole, key=lambda o: abs(o["bits_per_weight"] - _USUAL_BITS))
        pages[MODELFILE] = modelfile(chosen["files"][0]["name"], weights)
    pages[CARD] = card(manifest, has_modelfile=MODELFILE in pages)
    check_inputs_unchanged()
    for name in pages:  # before any is written
        refuse_to_overwrite(job.folder / name, job.force)
    for name in PAGES:
        _replace_page(job, state, name, pages[name].encode() if name in pages else None)

    named = {file.name for made in outputs for file in made.files}
    if others := sorted({path.name for path in job.folder.glob("*.gguf")} - named):
        warn(f"{job.folder}: the card leaves out {listed(others)}; delete them before an upload")


def pages_in_place(job: Job, state: State) -> bool:
    """A card or a Modelfile may have been edited; any other page must be as it was written."""
    return all(
        (path := job.folder / name).is_file()
        and (path.stat().st_size if name in _EDITABLE else file_digest(path) == sha256)
        for name, sha256 in state.pages.items()
    )


def own_names(job: Job, state: State) -> set[str]:
    """The files that an earlier batch wrote, by its state or its manifest."""
    names = {*state.claimed, *state.pages}
    with suppress(Error, LookupError, TypeError), untracked():
        manifest = read_json(job.folder / MANIFEST)
        if manifest["format"] == FORMAT:
            outputs = manifest["outputs"]
            names.update((MANIFEST, CARD), [PLOT] if manifest["evaluation_text"] else ())
            names.update([MODELFILE] if _for_ollama(manifest) else ())
            if not state.outputs:  # the state was lost; otherwise it knows better
                names.update(file["name"] for output in outputs for file in output["files"])
    return names


def _for_ollama(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    """Ollama takes no shards."""
    runs = manifest["runtimes"]["llama.cpp"]["runs"]
    return [output for output in manifest["outputs"] if runs and len(output["files"]) == 1]


def _replace_page(job: Job, state: State, name: str, data: bytes | None) -> None:
    """An edited page stays for as long as there is nothing new to say, and is then set aside."""
    path, before = job.folder / name, state.pages.pop(name, None)
    if data is not None:
        state.pages[name] = hashlib.sha256(data).hexdigest()
    with refusing_os_errors(path, "write"):
        found = file_digest(path) if path.is_file() and path.stat().st_size else None
        if found == state.pages.get(name) or (before is None and data is None):
            return
        if name in _EDITABLE and found not in (None, before):
            if before == state.pages.get(name):
                return
            kept = side_file(job, f"{found[:8]}.{name}")
            with atomic_write(kept) as file:
                file.write(path.read_bytes())
            warn(f"{path}: it was edited and is now out of date; your version is kept as {kept}")
        if data is None:
            path.unlink(missing_ok=True)
            return
    with atomic_write(path, job.force) as file:
        file.write(data)


def _name(path: str) -> str:
    return name_as_text(Path(path).name)


def _manifest(job: Job, outputs: list[OutputRecord], weights: Weights) -> dict[str, Any]:
    facts, keys = describe(weights), weights.metadata
    repo = keys.get("general.source.huggingface.repository")
    base = keys.get("general.base_model.0.repo_url", "").removeprefix("https://huggingface.co/")

    def entry(made: OutputRecord) -> dict[str, Any]:
        quality = made.quality.figures if made.quality and job.evaluation_text else None
        return {
            "type": made.type,
            "size": made.size,
            "bits_per_weight": round(8 * made.size / facts["parameters"], 2),
            "files": [file.model_dump(exclude={"stamp"}) for file in made.files],
            "quality": quality,
        }

    return {
        "format": FORMAT,
        "version": VERSION,
        "name": job.name,
        "source": repo or _name(job.lora or job.source),
        "source_is_repo": bool(repo),
        "revision": keys.get("ggufsmith.source.revision"),
        "adapter_base": base or (_name(job.source) if job.lora else None),
        "license": keys.get("general.license"),
        "license_name": keys.get("general.license.name"),
        "license_link": keys.get("general.license.link"),
        "languages": keys.get("general.languages", []),
        "architecture": facts["architecture"],
        "parameters": facts["parameters"],
        "context": facts["context"],
        "runtimes": facts["runtimes"],
        "imatrix": _name(job.imatrix) or None,
        "calibration_text": _name(job.calibrate) or None,
        "evaluation_text": _name(job.evaluation_text) or None,
        "outputs": sorted(map(entry, outputs), key=lambda output: output["size"]),
    }
