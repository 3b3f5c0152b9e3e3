"""The many spellings of a schema, a pattern, a choice or a grammar, as one option."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, cast

from pydantic import Field

from ggufsmith.runtime.params import MOST_CHOICES, Options
from ggufsmith.serve import unsupported
from ggufsmith.serve.bodies import FAIL_FAST, Body, Strict, json_object
from ggufsmith.serve.refusals import Refusal

_Schema = dict[str, Any]
_Choices = Annotated[list[str], Field(max_length=MOST_CHOICES), FAIL_FAST]
_ANY_OBJECT = {"type": "object"}


class _NamedSchema(Strict):
    given: _Schema | None = Field(None, alias="schema")


class _ResponseFormat(_NamedSchema):
    """llama-server takes the schema at this level too."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class _StructuredOutputs(Strict):
    given: _Schema | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None


class ConstrainedBody(Body):
    response_format: _ResponseFormat | None = None
    json_schema: _Schema | str | None = None
    grammar: str | None = None
    guided_json: _Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None
    structured_outputs: _StructuredOutputs | None = None

    @property
    def needs_grammar(self) -> bool:
        return any(self._spellings())

    def constraint(self) -> Options:
        """Several fields may say the same, and a schema may say which JSON object is meant."""
        found: dict[str, tuple[str, object]] = {}
        for field, option, value in self._spellings():
            own = option, _schema(field, value) if option == "json_schema" else value
            if own not in found.values():
                found[field] = own
        if sum(option == "json_schema" for option, _ in found.values()) > 1:
            found = {field: own for field, own in found.items() if own[1] != _ANY_OBJECT}
        if len(found) > 1:
            first, second, *_ = found
            message = f"{first} and {second} cannot both hold; give only one"
            raise Refusal(400, message, param=second.partition(".")[0])
        return cast(Options, dict(found.values()))

    def _spellings(self) -> Iterator[tuple[str, str, object]]:
        """Each field that is set, with the runtime's option and the value."""
        vllm = self.structured_outputs or _StructuredOutputs.model_construct()
        within = "structured_outputs."
        unsupported.refuse(unsupported.IN_STRUCTURED_OUTPUTS, vllm.model_extra or {}, within)
        spellings = [
            ("response_format", "json_schema", self._response_schema()),
            ("json_schema", "json_schema", self.json_schema),
            ("grammar", "grammar", self.grammar),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choice", self.guided_choice),
            ("guided_grammar", "grammar", self.guided_grammar),
            (within + "json", "json_schema", vllm.given),
            (within + "json_object", "json_schema", {} if vllm.json_object else None),
            (within + "regex", "regex", vllm.regex),
            (within + "choice", "choice", vllm.choice),
            (within + "grammar", "grammar", vllm.grammar),
        ]
        return (each for each in spellings if each[2] not in (None, "", []))

    def _response_schema(self) -> _Schema | None:
        if not (format := self.response_format) or format.type == "text":
            return None
        schema = (format.json_schema or format).given
        if schema is None and format.type == "json_schema":
            message = "response_format.json_schema.schema: Field required"
            raise Refusal(400, message, param="response_format")
        return schema or {}


def _schema(field: str, given: object) -> object:
    """vLLM takes one as JSON text too. To llama-server, an empty one means any object."""
    return (json_object(given.encode(), field) if isinstance(given, str) else given) or _ANY_OBJECT
