"""The routes, and what guards them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from ggufsmith.errors import Error
from ggufsmith.runtime.chat import Chat
from ggufsmith.runtime.generation import Generation
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.prompts import ContextExceeded
from ggufsmith.serve.access import OriginGuard, authorize
from ggufsmith.serve.choices import ChatChoice, Echo, Json, TextChoice, echoes
from ggufsmith.serve.dispatcher import Dispatcher
from ggufsmith.serve.exchange import Exchange
from ggufsmith.serve.intake import Intake
from ggufsmith.serve.refusals import Refusal
from ggufsmith.serve.requests import ChatBody, CompletionBody
from ggufsmith.text.tokenizer import printed_tail


@dataclass(frozen=True)
class ServerConfig:
    """What clients are told and held to."""

    name: str
    api_key: str | None
    max_queue: int  # sequences that may wait for a place in the steps
    max_body: int  # bytes
    origins: tuple[str, ...] = ()  # of the web pages that are let in


def create_app(model: Model, dispatcher: Dispatcher, config: ServerConfig) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    tokenizer, intake = model.tokenizer, Intake(config.max_body)
    card = {"id": config.name, "object": "model", "created": int(time.time())}
    card |= {"owned_by": "ggufsmith", "max_model_len": model.context}

    def with_room(tasks: list[Generation]) -> list[Generation]:
        """An empty answer would mislead a client such as lm-eval, which drops the last token."""
        if any(len(task.prompt) == model.context and task.params.max_tokens != 0 for task in tasks):
            raise ContextExceeded(
                f"the prompt fills the context of {model.context:,}", "shorten it"
            )
        return tasks

    @app.get("/health")
    async def health() -> Json:
        dispatcher.refuse_if_unfit()
        return {"status": "ok", "sequences": dispatcher.sequences}

    @app.get("/v1/models")
    async def models(request: Request) -> Json:
        authorize(request.headers, config.api_key)
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str, request: Request) -> Json:
        authorize(request.headers, config.api_key)
        if name != config.name:
            raise Refusal(404, f"the only model here is {config.name}", "model_not_found")
        return card

    def text_choices(body: CompletionBody) -> list[TextChoice]:
        prompts, n = body.prompts(), body.n or 1
        tasks = with_room(model._generations(prompts, body.options(), n))
        choices: list[TextChoice] = []
        for prompt, lead in zip(prompts, tasks[::n], strict=True):
            tail = printed_tail(tokenizer, lead.prompt)
            starts: Sequence[Echo | None] = [None] * n
            if body.echo:
                text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
                starts = echoes(text, lead, tokenizer, n)
            for index, echo in enumerate(starts, len(choices)):
                choices.append(TextChoice(index, tasks[index], tokenizer, tail, echo))
        return choices

    def chat_choices(body: ChatBody) -> list[ChatChoice]:
        messages = [message.plain() for message in body.messages]
        chat = Chat(messages, body.chat_template_kwargs)
        tasks = with_room(model._replies(chat, body.options(), body.n))
        return [ChatChoice(i, task, tokenizer, bool(body.stream)) for i, task in enumerate(tasks)]

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        authorize(request.headers, config.api_key)
        return Exchange(intake, dispatcher, config.name, CompletionBody, text_choices)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        authorize(request.headers, config.api_key)
        return Exchange(intake, dispatcher, config.name, ChatBody, chat_choices)

    for kind in (Error, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    return OriginGuard(app, config.origins)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{request.method} {request.url.path}: {error.detail}")
    return Refusal.of(error).response()
