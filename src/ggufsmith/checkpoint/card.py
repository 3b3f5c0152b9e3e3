"""What a checkpoint says about itself: its model card, and what it was made for."""

from pathlib import Path
from typing import Any

from ggufsmith.errors import Error, warn
from ggufsmith.files import read_text

# A card's `pipeline_tag`: what such a model is, and what a file made from it lacks.
_OTHER_PURPOSES = {
    "text-ranking": (
        "a reranker",
        "the head that scores; for that, use llama.cpp's convert_hf_to_gguf.py",
    ),
    **dict.fromkeys(
        ("sentence-similarity", "feature-extraction"),
        ("an embedding model", "pooling; for that, save it with sentence-transformers"),
    ),
}
_NOTHING = ("", "~", "null", "none", "false")  # a card's values all come as text


def is_reranker(folder: Path) -> bool:
    return card_fields(folder).get("pipeline_tag") == "text-ranking"


def warn_of_other_purpose(folder: Path, source: object) -> None:
    tag = str(card_fields(folder).get("pipeline_tag"))
    if tag in _OTHER_PURPOSES:
        kind, lacking = _OTHER_PURPOSES[tag]
        warn(
            f"{source}: its card calls it {kind} ({tag}), but it is converted as a text generator, "
            f"without {lacking}"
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


def texts_of(value: Any) -> list[str]:
    """A card's field may hold one text, or a list."""
    items = value if isinstance(value, list) else [value]
    texts = (item for item in items if isinstance(item, str) and item.lower() not in _NOTHING)
    # YAML can spell half a surrogate pair, which UTF-8 cannot.
    return [text.encode(errors="replace").decode() for text in texts]
