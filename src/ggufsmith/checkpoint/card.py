"""What a checkpoint says about itself: its model card, and what it was made for."""

from pathlib import Path
from typing import Any

from ggufsmith.errors import Error, warn
from ggufsmith.files import read_text

# A card's `pipeline_tag`: what such a model is, and what a file made from it lacks.
_OTHER_PURPOSES = {
    "text-ranking": ("a reranker", "the head that scores"),
    "sentence-similarity": ("an embedding model", "pooling"),
    "feature-extraction": ("an embedding model", "pooling"),
}


def refuse_embedder(folder: Path, source: object) -> None:
    """sentence-transformers lists the steps after the layers in modules.json."""
    if (path := folder / "modules.json").exists() and 'Pooling"' in read_text(path):
        raise Error(
            "is an embedding model, whose pooling (in modules.json) cannot be converted yet",
            "use llama.cpp's convert_hf_to_gguf.py for it",
            file=source,
        )


def warn_of_other_purpose(folder: Path, source: object) -> None:
    tag = str(card_fields(folder).get("pipeline_tag"))
    if tag in _OTHER_PURPOSES:
        kind, lacking = _OTHER_PURPOSES[tag]
        warn(
            f"{source}: its card calls it {kind} ({tag}), but it is converted as a text generator, "
            f"without {lacking}; for that, use llama.cpp's convert_hf_to_gguf.py"
        )


def card_fields(folder: Path) -> dict[str, Any]:
    """The model card's front matter. A card that cannot be read says nothing, and stops nothing."""
    path = folder / "README.md"
    if not path.exists():
        return {}
    import yaml

    try:
        start, _, rest = read_text(path, watch=False).lstrip().partition("\n")
        # BaseLoader keeps every scalar a string: the language "no" is Norwegian.
        fields = (
            yaml.load(rest.partition("\n---")[0], yaml.BaseLoader) if start.strip() == "---" else {}
        )
    except (Error, yaml.YAMLError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}
