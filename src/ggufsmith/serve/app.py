"""The routes, and what guards them."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from ggufsmith.errors import Error
from ggufsmith.runtime.model import Model
from ggufsmith.serve.access import OriginGuard, authorize
from ggufsmith.serve.answer import Answer
from ggufsmith.serve.choices import Json
from ggufsmith.serve.dispatcher import Dispatcher
from ggufsmith.serve.embeddings import EmbeddingBody, Vectors
from ggufsmith.serve.exchange import Exchange, Kind
from ggufsmith.serve.intake import Intake
from ggufsmith.serve.preparing import chat_completions, text_completions
from ggufsmith.serve.refusals import Refusal
from ggufsmith.serve.requests import ChatBody, CompletionBody

_NO_TEXT = "is an embedding model, which writes no text; use /v1/embeddings"
_NO_VECTORS = "is a language model, with no vectors; serve an embedding model for /v1/embeddings"


@dataclass(frozen=True)
class ServerConfig:
    """What clients are told and held to."""

    name: str
    api_key: str | None
    max_queue: int  # sequences that may wait for a place in the steps
    max_body: int  # bytes
    origins: tuple[str, ...] = ()  # of the web pages that are let in
    log: Callable[[str], object] = lambda line: None  # takes a line for each request


def create_app(model: Model, dispatcher: Dispatcher, config: ServerConfig) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    intake = Intake(config.max_body)
    card = {"id": config.name, "object": "model", "created": int(time.time())}
    card |= {"owned_by": "ggufsmith", "max_model_len": model.context}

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

    def exchange(
        request: Request, kind: type[Kind], prepare: Callable[[Model, str, Kind], Answer[Any]]
    ) -> Response:
        authorize(request.headers, config.api_key)
        if (kind is EmbeddingBody) != bool(model._embedder):
            message = f"{config.name} {_NO_TEXT if model._embedder else _NO_VECTORS}"
            raise Refusal(400, message, "model_not_supported", "model")
        return Exchange(intake, dispatcher, kind, partial(prepare, model, config.name))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return exchange(request, CompletionBody, text_completions)

    @app.post("/v1/chat/completions")
    async def chats(request: Request) -> Response:
        return exchange(request, ChatBody, chat_completions)

    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        return exchange(request, EmbeddingBody, Vectors)

    for kind in (Error, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    return OriginGuard(app, config.origins)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{request.method} {request.url.path}: {error.detail}")
    return Refusal.of(error).response()
