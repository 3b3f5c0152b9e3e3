"""The pages beside a model's files: its manifest, card, plot and Ollama Modelfile."""

import hashlib
import json
from contextlib import suppress
from typing import Any

from ggufsmith.errors import Error, listed, warn
from ggufsmith.files import read_json, refusing_os_errors
from ggufsmith.inputs import check_inputs_unchanged, untracked
from ggufsmith.jobs.card import PLOT, card, fit_of, usual_output
from ggufsmith.jobs.manifest import FORMAT, manifest_of, read_outputs
from ggufsmith.jobs.names import MANIFEST
from ggufsmith.jobs.plot import plot
from ggufsmith.jobs.spec import Job
from ggufsmith.jobs.state import State, file_digest, side_file
from ggufsmith.outputs import atomic_write, refuse_to_overwrite

CARD, MODELFILE = "README.md", "Modelfile"
PAGES = (MANIFEST, CARD, MODELFILE, PLOT)
_EDITABLE = (CARD, MODELFILE)


def publish(job: Job, state: State, recipe: str, source_file: str) -> None:
    """The pages hold no time and no local path, so the same job always gives the same bytes."""
    description = read_outputs(job, state, recipe, source_file)
    manifest, for_ollama = manifest_of(job, state, description.facts), None
    pages = {MANIFEST: json.dumps(manifest, indent=2) + "\n"}
    if job.evaluation_text:
        points = [(o["type"], o["size"], o["quality"]["kl"]) for o in manifest["outputs"]]
        pages[PLOT] = plot(points)
    if whole := _for_ollama(manifest):
        usual = usual_output(whole)
        for_ollama = usual["files"][0]["name"]
        pages[MODELFILE] = f"FROM ./{for_ollama}\n{description.ollama_settings}"
        if fit := fit_of(usual, manifest):
            pages[MODELFILE] += f"PARAMETER num_ctx {fit['context']}\n"
    pages[CARD] = card(manifest, for_ollama)
    check_inputs_unchanged()
    for name in pages:  # before any is written
        refuse_to_overwrite(job.folder / name, job.force)
    for name in PAGES:
        _replace_page(job, state, name, pages[name].encode() if name in pages else None)

    named = {file.name for label in job.labels for file in state.outputs[label].files}
    if others := sorted({path.name for path in job.folder.glob("*.gguf")} - named):
        advice = "they are not uploaded" if job.upload else "delete them before an upload"
        warn(f"{job.folder}: the card leaves out {listed(others)}; {advice}")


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
