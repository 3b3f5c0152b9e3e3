"""A checkpoint's config.json, with typed access and refusals that name the setting."""

import json
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from ggufsmith.arch.schema import Schema, conformed
from ggufsmith.errors import Error

T = TypeVar("T", int, float, bool, str)


class Config:
    """A null counts as absent. Defaults must be those of transformers' config class."""

    def __init__(self, source: str, values: Mapping[str, Any], path: str = "") -> None:
        self.source = source
        self.values = values
        self._path = path  # of a section, such as "rope_scaling."

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        """A setting that must be there unless it has a default."""
        value = self.optional(name, kind)
        if value is not None:
            return value
        if default is None:
            way_out = "copy it from the base model's config"
            raise Error(f"{self._path}{name} is missing", way_out, file=self.source)
        return default

    def not_null(self, name: str, kind: type[T], default: T) -> T:
        """For a setting in which transformers does not take a null for the default."""
        if self.values.get(name, default) is None:
            way_out = f"give it a value, or remove it for the default, {json.dumps(default)}"
            raise Error(f"{self._path}{name} is null", way_out, file=self.source)
        return self.get(name, kind, default)

    def optional(self, name: str, kind: type[T]) -> T | None:
        return self.typed(name, kind)

    def typed(self, name: str, schema: Schema) -> Any:
        """A setting of any form, which is None if absent."""
        value = self.values.get(name)
        return None if value is None else conformed(value, schema, self.source, self._path + name)

    def section(self, name: str) -> "Config":
        """A nested object, which is empty if absent."""
        values = self.typed(name, dict) if self.values.get(name) else {}
        return Config(self.source, values, f"{self._path}{name}.")

    def each(self, name: str, count: int) -> list["Config"]:
        """A list of `count` items, each as a config whose only setting is `name`."""
        items = self.values.get(name)
        if not isinstance(items, list) or len(items) != count:
            way_out = "give it one for each layer"
            raise Error(f"{name} is not a list of {count} items", way_out, file=self.source)
        return [Config(self.source, {name: item}) for item in items]

    def require(self, name: str, supported: Collection[Any]) -> None:
        """Refuse a setting that changes the function in a way that we do not implement."""
        value, kind = self.values.get(name), type(next(iter(supported)))
        if kind in (bool, int, str):
            value = self.typed(name, float if kind is int else kind)
        if value is not None and value not in list(supported):
            raise self.unsupported(f"{name} = {value!r:.60}", " or ".join(map(repr, supported)))

    def unsupported(self, what: str, instead: str) -> Error:
        cause = f"{what} is not implemented, and ignoring it would change the model"
        return Error(cause, f"use a checkpoint with {instead}", file=self.source)
