"""Texts to vectors: prompts, the cut at the length limit, pooling and normalising."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ggufsmith import arch
from ggufsmith.arch.embedder import Embedder
from ggufsmith.container import Floats, Weights
from ggufsmith.errors import Error, listed
from ggufsmith.graph import Graph
from ggufsmith.quantities import checked
from ggufsmith.runtime.prompts import Limits, Prompt, is_single
from ggufsmith.runtime.task import Task
from ggufsmith.text.tokenizer import Tokenizer, check_unicode, opening_bos

_CHARACTERS_A_TOKEN = 8  # a first guess, which few texts exceed
_TOKENS_FOR_A_CUT = 128  # more than cutting a text short can change at its end
_LEAST_LENGTH = 1e-12  # of a vector that is normalised, as in torch


class EmbeddingTask(Task):
    """Takes the last layer's rows in the place of logits. Once it is done, it has its `vector`."""

    vector: Floats

    def __init__(
        self, tokens: list[int], embedder: Embedder, dimensions: int, is_causal: bool
    ) -> None:
        # Only then can the start of a text, such as its prompt, come from the cache.
        self.keeps_cache = is_causal and embedder.pooling == "last"
        super().__init__(tokens, len(tokens) - 1 if self.keeps_cache else 0)
        self._embedder, self._dimensions = embedder, dimensions
        self._pooled: Any = 0

    def take(self, logits: Floats) -> None:
        rows, pooling = logits[:, : self._dimensions], self._embedder.pooling
        if pooling == "mean":
            self._pooled += rows.sum(0, np.float64)
        elif pooling == "last" or self.wanted == 0:
            self._pooled = rows[-1 if pooling == "last" else 0].astype(np.float64)
        if self.wanted + len(rows) < len(self.tokens):
            return
        vector = self._pooled / (len(self.tokens) if pooling == "mean" else 1)
        if not np.isfinite(vector).all():
            raise Error("a vector is not finite: the weights are damaged", "convert it again")
        if self._embedder.normalized:
            vector /= max(np.linalg.norm(vector), _LEAST_LENGTH)
        self.vector, self._pooled = vector.astype(np.float32), 0


@dataclass(frozen=True)
class TextEmbedder:
    """Makes the tasks of one loaded model."""

    source: str
    embedder: Embedder
    max_tokens: int  # where a text is cut, even if the cache's budget holds fewer
    width: int
    is_causal: bool

    @classmethod
    def of(cls, weights: Weights, graph: Graph, context: int | None) -> Self | None:
        """None for a language model. A `context` replaces the file's own limit on a text."""
        if not (embedder := arch.embedder_of(weights)):
            return None
        most = context or embedder.limit(arch.from_weights(weights).context)
        return cls(weights.source, embedder, most, graph.results[0].width, graph.is_causal)

    def tasks(
        self,
        tokenizer: Tokenizer,
        limits: Limits,
        texts: Sequence[Prompt],
        dimensions: int | None,
        prompt_name: str | None,
        prompt: str | None,
    ) -> list[EmbeddingTask]:
        """Token ids are taken as they are: they get no prompt, and too many are refused."""
        dimensions, prefix = self._dimensions(dimensions), self._prefix(prompt_name, prompt)
        tasks = []
        for text in texts:
            if isinstance(text, str):
                text = self._cut(tokenizer, prefix + check_unicode(text))
            elif prompt_name is not None or prompt is not None:
                raise Error("a prompt goes only before a text", "give texts, not token ids")
            ids = limits.ids(text, what="the text")
            tasks.append(EmbeddingTask(ids, self.embedder, dimensions, self.is_causal))
        return tasks

    def stacked(self, tasks: Sequence[EmbeddingTask], dimensions: int | None) -> Floats:
        vectors = np.array([task.vector for task in tasks], np.float32)
        return vectors.reshape(len(tasks), self._dimensions(dimensions))

    def _dimensions(self, asked: int | None) -> int:
        return self.width if asked is None else checked("dimensions", asked, int, 1, self.width)

    def _prefix(self, name: str | None, prompt: str | None) -> str:
        if prompt is not None:
            if name is not None:
                raise Error("a text takes one prompt", "give the prompt or its name, not both")
            return check_unicode(prompt)
        prompts, name = (
            self.embedder.prompts,
            self.embedder.default_prompt if name is None else name,
        )
        if name is not None and not (isinstance(name, str) and name in prompts):
            way_out = (
                f"choose from {listed(list(prompts))}" if prompts else "give the prompt's text"
            )
            raise Error(f"has no prompt named {name!r:.40}", way_out, file=self.source)
        return "" if name is None else prompts[name]

    def _cut(self, tokenizer: Tokenizer, text: str) -> list[int]:
        """The first tokens, and still the one that closes a text. Little more is tokenized."""
        enough = self.max_tokens + _TOKENS_FOR_A_CUT
        length = _CHARACTERS_A_TOKEN * enough
        while len(ids := tokenizer.encode(text[:length])) < enough and length < len(text):
            length *= 4
        if len(ids) <= self.max_tokens:
            return ids
        closing = tokenizer.encode("")[opening_bos(tokenizer) is not None :]
        return ids[: max(1, self.max_tokens - len(closing))] + closing


def is_one_text(texts: Any) -> bool:
    """An empty list is no texts, and not a text of no tokens."""
    return is_single(texts) and not (isinstance(texts, list | tuple) and not texts)
