"""The fields of a request to generate, and what they ask of the runtime."""

import itertools
import secrets
from contextlib import suppress
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from ggufsmith.runtime.chat import Chat
from ggufsmith.runtime.params import Options
from ggufsmith.runtime.prompts import ContextExceeded
from ggufsmith.serve import unsupported
from ggufsmith.serve.bodies import (
    FAIL_FAST,
    Prompts,
    RequestLimits,
    Strict,
    check_prompt_sizes,
    each_prompt,
    items,
    refuse_over,
)
from ggufsmith.serve.constraints import ConstrainedBody
from ggufsmith.serve.refusals import Refusal

_MOST_STOPS = 64
_COMPLETION_TOKENS = 16  # OpenAI's default
_Alternatives = Annotated[int, Field(ge=0, le=20)]
_Stop = Annotated[str, Field(max_length=1000)]
_Count = Annotated[int, Field(ge=0)]
_Objects = Annotated[list[dict[str, Any]], FAIL_FAST]
_TOKEN_ID = TypeAdapter(int)


class _StreamOptions(Strict):
    include_usage: bool | None = None


class GenerationBody(ConstrainedBody):
    """`Model.generate` checks the ranges of its own options."""

    n: Annotated[int, Field(ge=1, le=1 << 31)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    n_predict: Annotated[int, Field(ge=-2)] | None = None  # below 0, no limit
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=_MOST_STOPS)] | None = None
    ignore_eos: bool | None = None

    @classmethod
    def _check_sizes(cls, fields: dict[str, Any], most: RequestLimits) -> None:
        super()._check_sizes(fields, most)
        refuse_over(most.vocabulary, items(fields.get("logit_bias")), "ids in logit_bias")
        if items(fields.get("stop")) > _MOST_STOPS:
            raise Refusal(400, f"stop: give at most {_MOST_STOPS} strings", param="stop")

    def _check_fields(self, most: RequestLimits) -> None:
        unsupported.refuse(unsupported.IN_GENERATION, self.extras)
        if self.stop:
            unsupported.refuse(unsupported.WITH_STOPS, self.extras)
        penalizes = self._repetition_penalty() not in (None, 1)
        penalizes |= bool(self.presence_penalty or self.frequency_penalty)
        if penalizes and self.repeat_last_n is not None and 0 <= self.repeat_last_n < most.context:
            way_out = "penalties count the whole text, so leave it out"
            raise Refusal.unsupported("repeat_last_n", way_out)
        if self.extras.get("samplers") and (penalizes or self.temperature != 0):
            raise Refusal.unsupported("samplers")

    @property
    def sequences(self) -> int:
        return self.n or 1

    def options(self) -> Options:
        """To llama-server and vLLM, -1 is no `top_k`, and a random seed."""
        return self.constraint() | Options(
            max_tokens=self._limit(),
            temperature=self.temperature,
            top_k=0 if self.top_k == -1 else self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            seed=secrets.randbits(64) if self.seed == -1 else self.seed,
            repetition_penalty=self._repetition_penalty(),
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=dict(itertools.starmap(_bias, (self.logit_bias or {}).items())),
            stop=self.stop or None,
            ignore_eos=bool(self.ignore_eos),
        )

    def _limit(self) -> int | None:
        most = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return min((x for x in (most, self.n_predict) if x is not None and x >= 0), default=None)

    def _repetition_penalty(self) -> float | None:
        given = {x for x in (self.repetition_penalty, self.repeat_penalty) if x is not None}
        if len(active := given - {1}) > 1:
            message = "repeat_penalty and repetition_penalty differ; give only one"
            raise Refusal(400, message, param="repeat_penalty")
        return next(iter(active or given), None)


class CompletionBody(GenerationBody):
    prompt: Prompts
    echo: bool | None = None
    logprobs: _Alternatives | None = None
    add_special_tokens: bool | None = None

    @classmethod
    def _check_sizes(cls, fields: dict[str, Any], most: RequestLimits) -> None:
        super()._check_sizes(fields, most)
        check_prompt_sizes(fields.get("prompt"), most)

    def _check_fields(self, most: RequestLimits) -> None:
        super()._check_fields(most)
        if self.extras.get("tool_choice") != "none":
            unsupported.refuse(unsupported.IN_COMPLETIONS, self.extras)

    @property
    def sequences(self) -> int:
        return len(each_prompt(self.prompt)) * super().sequences

    def options(self) -> Options:
        return super().options() | Options(
            logprobs=self.logprobs, prompt_logprobs=self.logprobs if self.echo else None
        )

    def _limit(self) -> int | None:
        """A `max_tokens` of null is no limit."""
        is_given = self.n_predict is not None or self.max_completion_tokens is not None
        is_given |= "max_tokens" in self.model_fields_set
        return super()._limit() if is_given else _COMPLETION_TOKENS


class _Message(Strict):
    role: str
    content: _Objects | str | None = None

    def plain(self, index: int) -> dict[str, Any]:
        """As chat templates know it, where a developer is the system."""
        extras = dict(self.model_extra or {})
        unsupported.refuse(unsupported.IN_MESSAGES, extras, f"messages.{index}.")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise Refusal(400, f"messages.{index}.content: Field required", param="messages")
        extras.pop("parsed", None)  # the client's own copy of the content
        role = "system" if self.role == "developer" else self.role
        return extras | {"role": role, "content": self.content or ""}


class ChatBody(GenerationBody):
    messages: Annotated[list[_Message], Field(min_length=1), FAIL_FAST]
    logprobs: bool | None = None
    top_logprobs: _Alternatives | None = None
    tools: _Objects | None = None
    tool_choice: dict[str, Any] | str | None = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: _Objects | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool | None = None

    @classmethod
    def _check_sizes(cls, fields: dict[str, Any], most: RequestLimits) -> None:
        super()._check_sizes(fields, most)
        if (count := items(fields.get("messages"))) > most.context:
            cause = f"{count:,} messages do not fit the context of {most.context:,} tokens"
            raise ContextExceeded(cause, "shorten the chat")

    def _check_fields(self, most: RequestLimits) -> None:
        super()._check_fields(most)
        unsupported.refuse(unsupported.IN_CHATS, self.extras)
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        continues = bool(self.continue_final_message)
        if self.add_generation_prompt and continues:
            message = "add_generation_prompt and continue_final_message cannot both be true"
            raise Refusal(400, message, param="add_generation_prompt")
        if self.add_generation_prompt is False and not continues:
            way_out = "leave it out, or set continue_final_message"
            raise Refusal.unsupported("add_generation_prompt", way_out)
        ours = {"add_generation_prompt": (not continues,), "continue_final_message": (continues,)}
        unsupported.refuse(ours, self.chat_template_kwargs or {}, "chat_template_kwargs.")

    @property
    def may_call(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def needs_grammar(self) -> bool:
        return self.may_call or super().needs_grammar

    def chat(self) -> Chat:
        variables: dict[str, Any] = {"documents": self.documents} if self.documents else {}
        if effort := self.reasoning_effort:  # templates know it by one name or the other
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return Chat(
            [message.plain(index) for index, message in enumerate(self.messages)],
            variables | (self.chat_template_kwargs or {}),
            self.tools if self.may_call else None,
            self.tool_choice,
            self.parallel_tool_calls is not False,
            bool(self.continue_final_message),
        )

    def options(self) -> Options:
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return super().options() | Options(logprobs=logprobs)


def _bias(id: str, bias: object) -> tuple[int, float]:
    with suppress(ValueError, OverflowError):
        if isinstance(bias, int | float) and not isinstance(bias, bool):
            return _TOKEN_ID.validate_python(id), float(bias)
    message = f"logit_bias: {id!r:.40} and its value should be a token id and a number"
    raise Refusal(400, message, param="logit_bias")
