"""The routes, and what guards them."""

import secrets
import time
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ggufsmith.errors import Error
from ggufsmith.runtime.generation import Generation
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.prompts import ContextExceeded
from ggufsmith.serve.answer import Answer
from ggufsmith.serve.choices import ChatChoice, Json, TextChoice
from ggufsmith.serve.dispatcher import Dispatcher
from ggufsmith.serve.refusals import Refusal
from ggufsmith.serve.requests import ChatBody, CompletionBody


@dataclass(frozen=True)
class ServerConfig:
    """What clients are told and held to."""

    name: str
    api_key: str | None
    max_queue: int  # sequences that may wait for a place in the steps
    max_body: int  # bytes


def create_app(model: Model, dispatcher: Dispatcher, config: ServerConfig) -> FastAPI:
    app = FastAPI(openapi_url=None)
    tokenizer = model.tokenizer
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
        return {"status": "ok", "sequences": dispatcher.sequences}

    @app.get("/v1/models")
    async def models(request: Request) -> Json:
        _authorize(request, config)
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str, request: Request) -> Json:
        _authorize(request, config)
        if name != config.name:
            raise Refusal(404, f"the only model here is {config.name}", "model_not_found")
        return card

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = CompletionBody.parse(await _read_body(request, config))
        prompts, n = body.prompts(), body.n or 1

        def prepare() -> list[TextChoice]:
            tasks = with_room(dispatcher.prepare(prompts, body.options(), n))
            return [TextChoice(i, task, tokenizer, echo(i // n)) for i, task in enumerate(tasks)]

        def echo(index: int) -> str | None:
            if not body.echo:
                return None
            prompt = prompts[index]
            return prompt if isinstance(prompt, str) else tokenizer.decode(prompt)

        return Answer(dispatcher, config.name, body, len(prompts), prepare)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = ChatBody.parse(await _read_body(request, config))

        def prepare() -> list[ChatChoice]:
            messages = [message.plain() for message in body.messages]
            prompt = tokenizer.encode_chat(messages, variables=body.chat_template_kwargs)
            tasks = with_room(dispatcher.prepare([prompt], body.options(), body.n, chat=True))
            return [
                ChatChoice(i, task, tokenizer, bool(body.stream)) for i, task in enumerate(tasks)
            ]

        return Answer(dispatcher, config.name, body, 1, prepare)

    for kind in (Error, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{request.method} {request.url.path}: {error.detail}")
    refusal = Refusal.of(error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(refusal.status)
    return JSONResponse(refusal.body(), refusal.status, headers)


def _authorize(request: Request, config: ServerConfig) -> None:
    if config.api_key is None:
        return
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    matches = secrets.compare_digest(key.strip().encode("latin-1"), config.api_key.encode())
    if scheme.lower() != "bearer" or not matches:
        message = "the API key is missing or wrong; send `Authorization: Bearer KEY`"
        raise Refusal(401, message, "invalid_api_key")


async def _read_body(request: Request, config: ServerConfig) -> bytes:
    _authorize(request, config)
    message = f"the body is over the limit of {config.max_body:,} bytes; send less"
    too_large = Refusal(413, message, "request_too_large")
    if int(request.headers.get("content-length", 0)) > config.max_body:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > config.max_body:
            raise too_large
    return bytes(body)
