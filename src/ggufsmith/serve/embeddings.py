"""A request for vectors, and its answer."""

import base64
from typing import Any, Literal, Self

from starlette.types import Send

from ggufsmith.runtime.embedding import EmbeddingTask
from ggufsmith.runtime.model import Model
from ggufsmith.serve import unsupported
from ggufsmith.serve.answer import Answer
from ggufsmith.serve.bodies import Body, Prompts, RequestLimits, check_prompt_sizes, each_prompt
from ggufsmith.serve.choices import Json
from ggufsmith.serve.dispatcher import Dispatcher

_MOST_TEXTS = 2048  # as with OpenAI, whose clients fill their requests up to it


class EmbeddingBody(Body):
    input: Prompts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = None

    @classmethod
    def parse(cls, data: bytes, most: RequestLimits) -> Self:
        return super().parse(data, most._replace(sequences=max(most.sequences, _MOST_TEXTS)))

    @classmethod
    def _check_sizes(cls, fields: dict[str, Any], most: RequestLimits) -> None:
        super()._check_sizes(fields, most)
        check_prompt_sizes(fields.get("input"), most)

    def _check_fields(self, most: RequestLimits) -> None:
        unsupported.refuse(unsupported.IN_EMBEDDINGS, self.extras)

    @property
    def sequences(self) -> int:
        return len(each_prompt(self.input))


class Vectors(Answer[EmbeddingTask]):
    """Making one tokenizes the texts."""

    def __init__(self, model: Model, name: str, body: EmbeddingBody) -> None:
        normalized = model._text_embedder().embedder.normalized
        unsupported.refuse(unsupported.of_normalizing(normalized), body.extras)
        self.tasks = model._embeddings(each_prompt(body.input), body.dimensions, body.prompt_name)
        lengths = [len(task.tokens) for task in self.tasks]
        body.refuse_to_truncate(max(lengths))
        self._name, self._tokens = name, sum(lengths)
        self._is_base64 = body.encoding_format == "base64"

    def summary(self, began: float, now: float) -> str:
        said = f"{len(self.tasks):,} texts, {self._tokens:,} tokens"
        is_whole = all(hasattr(task, "vector") for task in self.tasks)
        return f"{said}, {self._tokens / (now - began):,.1f} tokens/s" if is_whole else said

    async def _send(self, dispatcher: Dispatcher, send: Send) -> None:
        await self._until_done(dispatcher)
        usage = {"prompt_tokens": self._tokens, "total_tokens": self._tokens}
        data = map(self._entry, range(len(self.tasks)))
        await self._send_whole(
            send, {"object": "list", "data": data, "model": self._name, "usage": usage}
        )

    def _entry(self, index: int) -> Json:
        vector = self.tasks[index].vector.astype("<f4")
        own = base64.b64encode(vector.tobytes()).decode() if self._is_base64 else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": own}
