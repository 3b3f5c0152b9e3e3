"""The bodies of requests. Fields that would change an answer, and that we lack, are refused."""

import itertools
from contextlib import suppress
from typing import Annotated, Any, NamedTuple, Self, cast

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic_core import from_json

from ggufsmith.runtime.params import Options
from ggufsmith.runtime.prompts import ContextExceeded, Prompt, is_single
from ggufsmith.serve.refusals import Refusal

_MOST_STOPS = 64
_MOST_FIELDS = 1000
_MOST_CONTAINERS = 50_000  # the parser holds the interpreter, and these cost it the most by far
_Alternatives = Annotated[int, Field(ge=0, le=20)]
_Stop = Annotated[str, Field(max_length=1000)]
_Count = Annotated[int, Field(ge=0)]
# A list fails at its first bad item, or there would be an error object for each.
_FAIL_FAST = Field(fail_fast=True)
_Ids = Annotated[list[int], _FAIL_FAST]
_TOKEN_ID = TypeAdapter(int)
# Field -> the values, beside null, with which it changes nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "best_of": (1,),
    "functions": ([],),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "stop_token_ids": ([],),
    "suffix": ("",),
    "tools": ([],),
}


class RequestLimits(NamedTuple):
    """The most that a request may have of each."""

    sequences: int
    context: int
    vocabulary: int


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class Body(_Strict):
    """The fields that are named as `Model.generate`'s options go to it, and it checks them."""

    n: Annotated[int, Field(ge=1, le=1 << 31)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=_MOST_STOPS)] | None = None
    ignore_eos: bool | None = None

    @classmethod
    def parse(cls, data: bytes, most: RequestLimits) -> Self:
        _refuse_over(_MOST_CONTAINERS, _containers(data), "lists and objects")
        try:
            fields = from_json(data)
        except ValueError as error:
            raise Refusal(400, f"the body: Invalid JSON: {error}") from error
        if not isinstance(fields, dict):
            raise Refusal(400, "the body: Input should be an object")
        cls._check_sizes(fields, most)
        try:
            body = cls.model_validate(fields)
        except ValidationError as error:
            # Each branch of a union fails; the one with the right kind of value says the most.
            fault = min(
                error.errors(include_input=False), key=lambda fault: fault["type"].endswith("_type")
            )
            steps = [step for step in map(str, fault["loc"]) if "[" not in step]
            steps = [step for step in steps if step not in ("str", "constrained-str")]
            message = f"{'.'.join(steps) or 'the body'}: {fault['msg']}"
            raise Refusal(400, message, param=steps[0] if steps else None) from error
        for name, neutral in _UNSUPPORTED.items():
            unused = name == "tools" and getattr(body, "tool_choice", None) == "none"
            if getattr(body, name, None) not in (None, *neutral) and not unused:
                message = f"{name} is not supported; leave it out"
                raise Refusal(400, message, "unsupported_parameter", name)
        _refuse_over(most.sequences, body.sequences, "sequences", "too_many_sequences")
        return body

    @classmethod
    def _check_sizes(cls, fields: dict[str, Any], most: RequestLimits) -> None:
        """Before any item is looked at."""
        _refuse_over(_MOST_FIELDS, len(fields), "fields")
        _refuse_over(most.vocabulary, _items(fields.get("logit_bias")), "ids in logit_bias")
        if _items(fields.get("stop")) > _MOST_STOPS:
            raise Refusal(400, f"stop: give at most {_MOST_STOPS} strings", param="stop")

    @property
    def sequences(self) -> int:
        return self.n or 1

    def options(self) -> Options:
        names = Body.model_fields.keys() & Options.__optional_keys__
        options = {name: getattr(self, name) for name in names}
        biases = dict(itertools.starmap(_bias, (self.logit_bias or {}).items()))
        return cast(Options, options | {"stop": self.stop or None, "logit_bias": biases})


class CompletionBody(Body):
    prompt: str | _Ids | Annotated[list[str], _FAIL_FAST] | Annotated[list[_Ids], _FAIL_FAST]
    max_tokens: _Count | None = 16
    echo: bool | None = None
    logprobs: _Alternatives | None = None

    @classmethod
    def _check_sizes(cls, fields: dict[str, Any], most: RequestLimits) -> None:
        super()._check_sizes(fields, most)
        given = fields.get("prompt")
        several = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts = cast(list[Any], given if several else [given])
        _refuse_over(most.sequences, len(prompts), "sequences", "too_many_sequences")
        if (longest := max(map(_items, prompts))) > most.context:
            cause = f"{longest:,} tokens do not fit the context of {most.context:,}"
            raise ContextExceeded(cause, "shorten the prompt")

    @property
    def sequences(self) -> int:
        return len(self.prompts()) * super().sequences

    def prompts(self) -> list[Prompt]:
        return cast(list[Prompt], [self.prompt] if is_single(self.prompt) else self.prompt)

    def options(self) -> Options:
        return super().options() | Options(
            max_tokens=self.max_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if self.echo else None,
        )


class _Message(_Strict):
    role: str
    content: Annotated[list[dict[str, Any]], _FAIL_FAST] | str | None

    def plain(self) -> dict[str, Any]:
        """As chat templates know it, where a developer is the system."""
        role = "system" if self.role == "developer" else self.role
        return {**(self.model_extra or {}), "role": role, "content": self.content or ""}


class ChatBody(Body):
    messages: Annotated[list[_Message], Field(min_length=1), _FAIL_FAST]
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    logprobs: bool | None = None
    top_logprobs: _Alternatives | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @classmethod
    def _check_sizes(cls, fields: dict[str, Any], most: RequestLimits) -> None:
        super()._check_sizes(fields, most)
        if (count := _items(fields.get("messages"))) > most.context:
            cause = f"{count:,} messages do not fit the context of {most.context:,} tokens"
            raise ContextExceeded(cause, "shorten the chat")

    def options(self) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        most = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return super().options() | Options(max_tokens=most, logprobs=logprobs)


def _containers(data: bytes) -> int:
    """The lists and objects in a JSON text, by the brackets that are in no string."""
    text = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_quoted = np.logical_xor.accumulate(text == ord('"'))
    return int(np.count_nonzero(((text == ord("[")) | (text == ord("{"))) & ~is_quoted))


def _items(value: object) -> int:
    return len(value) if isinstance(value, list | dict) else 0


def _refuse_over(limit: int, count: int, what: str, code: str | None = None) -> None:
    if count > limit:
        raise Refusal(400, f"{count:,} {what} are over the limit of {limit:,}; send fewer", code)


def _bias(id: str, bias: object) -> tuple[int, float]:
    with suppress(ValueError, OverflowError):
        if isinstance(bias, int | float) and not isinstance(bias, bool):
            return _TOKEN_ID.validate_python(id), float(bias)
    message = f"logit_bias: {id!r:.40} and its value should be a token id and a number"
    raise Refusal(400, message, param="logit_bias")
