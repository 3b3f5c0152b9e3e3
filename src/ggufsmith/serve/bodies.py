"""Reads a request's body into fields, at a cost that its size bounds."""

from typing import Annotated, Any, NamedTuple, Self, cast

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from ggufsmith.runtime.prompts import ContextExceeded, Prompt, is_single
from ggufsmith.serve.refusals import Refusal

_MOST_FIELDS = 1000
_MOST_CONTAINERS = 50_000  # the parser holds the interpreter, and these cost it the most by far
# A list fails at its first bad item, or there would be an error object for each.
FAIL_FAST = Field(fail_fast=True)
_Ids = Annotated[list[int], FAIL_FAST]
Prompts = str | _Ids | Annotated[list[str], FAIL_FAST] | Annotated[list[_Ids], FAIL_FAST]


class RequestLimits(NamedTuple):
    """The most that a request may have of each."""

    sequences: int
    context: int
    vocabulary: int


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class Body(Strict):
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None

    @classmethod
    def parse(cls, data: bytes, most: RequestLimits) -> Self:
        fields = json_object(data)
        cls._check_sizes(fields, most)
        try:
            body = cls.model_validate(fields)
        except ValidationError as error:
            raise _refusal_of(error) from error
        body._check_fields(most)
        refuse_over(most.sequences, body.sequences, "sequences", "too_many_sequences")
        return body

    @classmethod
    def _check_sizes(cls, fields: dict[str, Any], most: RequestLimits) -> None:
        """Before any item is looked at."""
        refuse_over(_MOST_FIELDS, len(fields), "fields")

    def _check_fields(self, most: RequestLimits) -> None:
        """Refuse what would otherwise be ignored."""

    @property
    def extras(self) -> dict[str, Any]:
        """The fields that the class does not declare."""
        return self.model_extra or {}

    @property
    def sequences(self) -> int:
        raise NotImplementedError

    @property
    def needs_grammar(self) -> bool:
        return False

    def refuse_to_truncate(self, tokens: int) -> None:
        if 0 <= (most := self.truncate_prompt_tokens or -1) < tokens:
            way_out = f"shorten the text from {tokens:,} tokens to {most:,}"
            raise Refusal.unsupported("truncate_prompt_tokens", way_out)


def json_object(data: bytes, field: str | None = None) -> dict[str, Any]:
    """Of the body, or of a field that holds JSON as text."""
    refuse_over(_MOST_CONTAINERS, _containers(data), "lists and objects")
    try:
        value = from_json(data)
    except ValueError as error:
        raise Refusal(400, f"{field or 'the body'}: Invalid JSON: {error}", param=field) from error
    if not isinstance(value, dict):
        raise Refusal(400, f"{field or 'the body'}: Input should be an object", param=field)
    return value


def check_prompt_sizes(given: object, most: RequestLimits) -> None:
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = cast(list[Any], given if several else [given])
    refuse_over(most.sequences, len(prompts), "sequences", "too_many_sequences")
    if (longest := max(map(items, prompts))) > most.context:
        cause = f"{longest:,} tokens do not fit the context of {most.context:,}"
        raise ContextExceeded(cause, "shorten the prompt")


def each_prompt(given: Prompts) -> list[Prompt]:
    return cast(list[Prompt], [given] if is_single(given) else given)


def items(value: object) -> int:
    return len(value) if isinstance(value, list | dict) else 0


def refuse_over(limit: int, count: int, what: str, code: str | None = None) -> None:
    if count > limit:
        raise Refusal(400, f"{count:,} {what} are over the limit of {limit:,}; send fewer", code)


def _containers(data: bytes) -> int:
    """The lists and objects in a JSON text, by the brackets that are in no string."""
    text = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_quoted = np.logical_xor.accumulate(text == ord('"'))
    return int(np.count_nonzero(((text == ord("[")) | (text == ord("{"))) & ~is_quoted))


def _refusal_of(error: ValidationError) -> Refusal:
    # Each branch of a union fails; the one with the right kind of value says the most.
    fault = min(error.errors(include_input=False), key=lambda x: x["type"].endswith("_type"))
    steps = [step for step in map(str, fault["loc"]) if "[" not in step]
    steps = [step for step in steps if step not in ("str", "constrained-str")]
    message = f"{'.'.join(steps) or 'the body'}: {fault['msg']}"
    return Refusal(400, message, param=steps[0] if steps else None)
