"""The bodies of requests. Fields that would change an answer, and that we lack, are refused."""

from typing import Annotated, Any, Self, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ggufsmith.runtime.params import Options
from ggufsmith.runtime.prompts import Prompt, is_single
from ggufsmith.serve.refusals import Refusal

_Alternatives = Annotated[int, Field(ge=0, le=20)]
_Stop = Annotated[str, Field(max_length=1000)]
_Count = Annotated[int, Field(ge=0)]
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


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class Body(_Strict):
    """The fields that are named as `Model.generate`'s options go to it, and it checks them."""

    n: Annotated[int, Field(ge=1)] | None = None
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
    logit_bias: dict[int, float] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=64)] | None = None
    ignore_eos: bool | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            body = cls.model_validate_json(data)
        except ValidationError as error:
            # Each branch of a union fails; the one with the right kind of value says the most.
            fault = min(error.errors(), key=lambda fault: fault["type"].endswith("_type"))
            steps = [step for step in map(str, fault["loc"]) if "[" not in step]
            steps = [step for step in steps if step not in ("str", "constrained-str")]
            message = f"{'.'.join(steps) or 'the body'}: {fault['msg']}"
            raise Refusal(400, message, param=steps[0] if steps else None) from error
        for name, neutral in _UNSUPPORTED.items():
            unused = name == "tools" and getattr(body, "tool_choice", None) == "none"
            if getattr(body, name, None) not in (None, *neutral) and not unused:
                message = f"{name} is not supported; leave it out"
                raise Refusal(400, message, "unsupported_parameter", name)
        return body

    def options(self) -> Options:
        names = Body.model_fields.keys() & Options.__optional_keys__
        options = {name: getattr(self, name) for name in names}
        return cast(Options, options | {"stop": self.stop or None})


class CompletionBody(Body):
    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: _Count | None = 16
    echo: bool | None = None
    logprobs: _Alternatives | None = None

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
    content: list[dict[str, Any]] | str | None

    def plain(self) -> dict[str, Any]:
        """As chat templates know it, where a developer is the system."""
        role = "system" if self.role == "developer" else self.role
        return {**(self.model_extra or {}), "role": role, "content": self.content or ""}


class ChatBody(Body):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    logprobs: bool | None = None
    top_logprobs: _Alternatives | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def options(self) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        most = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return super().options() | Options(max_tokens=most, logprobs=logprobs)
