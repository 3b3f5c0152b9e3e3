"""The keys that say where a model is from, and under what licence."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from ggufsmith.checkpoint.card import card_fields, texts_of
from ggufsmith.checkpoint.hub import origin
from ggufsmith.container import Metadata

SOURCE_REPO, SOURCE_COMMIT = "general.source.huggingface.repository", "ggufsmith.source.revision"
_SOURCE, _BASE = ("general.source.", "ggufsmith.source."), "general.base_model."
_LICENCE = {  # key -> model card field
    "general.license": "license",
    "general.license.name": "license_name",
    "general.license.link": "license_link",
}
_AND = " AND "


def provenance(folder: Path, adapter: Path | None = None) -> Metadata:
    own = _stated_by(folder)
    return of_merge(own, _stated_by(adapter)) if adapter else own


def of_merge(base: Mapping[str, Any], adapter: Mapping[str, Any]) -> Metadata:
    """`base`, as the keys of a merged model. That comes from the adapter, under both licences."""
    keys = {k: x for k, x in base.items() if not (k.startswith(_SOURCE) or k in _LICENCE)}
    keys |= {key: adapter[key] for key in (SOURCE_REPO, SOURCE_COMMIT) if _text(adapter, key)}
    if _text(base, SOURCE_REPO) and _text(base, SOURCE_COMMIT):
        keys = {key: value for key, value in keys.items() if not key.startswith(_BASE)}
        keys[f"{_BASE}count"] = 1
        keys[f"{_BASE}0.repo_url"] = f"https://huggingface.co/{base[SOURCE_REPO]}"
        keys[f"{_BASE}0.version"] = base[SOURCE_COMMIT]
    cards = [
        {field: list(filter(None, _text(own, key).split(_AND))) for key, field in _LICENCE.items()}
        for own in (adapter, base)
    ]
    return keys | _licence_keys(cards)


def _stated_by(folder: Path) -> Metadata:
    found = origin(folder)
    keys: Metadata = {SOURCE_REPO: found.repo, SOURCE_COMMIT: found.commit} if found else {}
    return keys | _licence_keys([card_fields(folder)])


def _licence_keys(cards: list[dict[str, Any]]) -> Metadata:
    ids, names, links = ([texts_of(card.get(f)) for card in cards] for f in _LICENCE.values())
    names = [name or id for name, id in zip(names, ids, strict=True) if any(names)]
    found = zip(_LICENCE, (ids, names, [next(filter(None, links), [])]), strict=True)
    joined = {key: _AND.join(dict.fromkeys(chain(*texts))) for key, texts in found}
    return {key: text for key, text in joined.items() if text}


def _text(keys: Mapping[str, Any], key: str) -> str:
    """A file's keys may hold anything."""
    return value if isinstance(value := keys.get(key), str) else ""
