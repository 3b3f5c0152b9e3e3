"""What a model's folder holds, as plain data. The card is made from this alone."""

import re
from pathlib import Path
from typing import Any

from ggufsmith.checkpoint.model_names import model_name
from ggufsmith.checkpoint.provenance import SOURCE_COMMIT, SOURCE_REPO
from ggufsmith.container import Weights, read_gguf
from ggufsmith.evaluate.describe import describe, longest_context
from ggufsmith.evaluate.footprint import USUAL_CONTEXT, footprint
from ggufsmith.files import name_as_text
from ggufsmith.jobs.spec import Job
from ggufsmith.jobs.state import Description, OutputRecord, State
from ggufsmith.text.modelfile import modelfile
from ggufsmith.text.tokenizer import Tokenizer

FORMAT, VERSION = "ggufsmith manifest", 1
_LONG_CONTEXT = 32768
_REPO = re.compile(r"(?:https://huggingface\.co/)?((?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95})", re.ASCII)


def read_outputs(job: Job, state: State, recipe: str, source_file: str) -> Description:
    """Opens each output that is here, and notes in the state what the pages say of it. For one that
    was dropped after its upload, the earlier notes serve. `source_file` names a GGUF source."""
    description = None
    for made in (state.outputs[label] for label in job.labels):
        if all(file.intact(job.folder) for file in made.files):
            weights = read_gguf(job.folder / made.files[0].name)
            description = description or _description(job, weights, recipe, source_file)
            longest = longest_context(description.facts)
            contexts = sorted({min(longest, USUAL_CONTEXT), min(longest, _LONG_CONTEXT)} - {0})
            made.memory = {context: footprint(weights, context).total for context in contexts}
    state.description = description or state.description
    assert state.description
    return state.description


def manifest_of(job: Job, state: State, facts: dict[str, Any]) -> dict[str, Any]:
    def entry(made: OutputRecord) -> dict[str, Any]:
        return {
            "type": made.type,
            "size": made.size,
            "bits_per_weight": round(8 * made.size / facts["parameters"], 2),
            "files": [file.model_dump(exclude={"stamp"}) for file in made.files],
            "quality": made.quality.figures if made.quality and job.evaluation_text else None,
            "memory": [{"context": c, "bytes": size} for c, size in (made.memory or {}).items()],
        }

    context = min(job.context or USUAL_CONTEXT, longest_context(facts))
    fit = {"context": context, "cache_type": job.cache_type or "f16"}
    outputs = (entry(state.outputs[label]) for label in job.labels)
    return {
        "format": FORMAT,
        "version": VERSION,
        "name": job.name,
        **facts,
        "source": facts["source"] or _name(job.lora or job.source),
        "adapter_base": facts["adapter_base"] or (_name(job.source) if job.lora else None),
        "fit": fit if job.fit else None,
        "repo": job.upload or None,
        "imatrix": _name(job.imatrix) or None,
        "calibration_text": _name(job.calibrate) or None,
        "evaluation_text": _name(job.evaluation_text) or None,
        "outputs": sorted(outputs, key=lambda output: output["size"]),
    }


def _description(job: Job, weights: Weights, recipe: str, source_file: str) -> Description:
    """The keys of a GGUF source are passed on, and may hold anything."""

    def text(key: str) -> str | None:
        return value if isinstance(value := weights.metadata.get(key), str) else None

    def repo(key: str) -> str | None:
        return found[1] if (found := _REPO.fullmatch(text(key) or "")) else None

    found, languages = describe(weights), weights.metadata.get("general.languages")
    source, revision = repo(SOURCE_REPO), None
    named = model_name(job.source)
    named_repo = named.repo if named else None
    if source:
        revision = text(SOURCE_COMMIT)
    elif named_repo and not job.lora:
        source, revision = named_repo, job.revision or None
    # Other converters name a fine-tune's base under this key too, but not its commit.
    is_merged = text("general.base_model.0.version") and text("general.base_model.0.name") is None
    base = repo("general.base_model.0.repo_url") if is_merged else None
    base = base or (named_repo if job.lora else None)
    runs = found["runtimes"]["ggufsmith"]["runs"]
    generates = runs and not found["embedder"]
    facts = {
        "source": source,
        "source_is_repo": bool(source),
        "revision": revision,
        "source_file": name_as_text(source_file) or None,
        "adapter_base": base,
        "adapter_base_is_repo": bool(base),
        "license": text("general.license"),
        "license_name": text("general.license.name"),
        "license_link": text("general.license.link"),
        "languages": languages if isinstance(languages, list) else [],
        **{key: found[key] for key in ("architecture", "parameters", "context", "embedder")},
        "has_chat_template": bool(generates and Tokenizer(weights).has_chat_template),
        "runtimes": found["runtimes"],
    }
    for_ollama = found["runtimes"]["llama.cpp"]["runs"]
    settings = modelfile("", weights).partition("\n")[2] if for_ollama else ""
    return Description(recipe=recipe, facts=facts, ollama_settings=settings)


def _name(path: str) -> str:
    return name_as_text(Path(path).name)
