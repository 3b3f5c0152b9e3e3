"""`Model`, which `ggufsmith.load` returns."""

import math
import random
from bisect import bisect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from ggufsmith import arch
from ggufsmith.container import Floats, Weights
from ggufsmith.errors import Error, warn
from ggufsmith.files import StrPath
from ggufsmith.graph import Graph
from ggufsmith.graph.ops import Embed
from ggufsmith.machine import available_memory
from ggufsmith.quantities import byte_count, checked
from ggufsmith.runtime.backends import Backend, Placement, open_backend
from ggufsmith.runtime.cache import charge, shared_prefix
from ggufsmith.runtime.chat import Chat, Turn
from ggufsmith.runtime.closable import Closable
from ggufsmith.runtime.embedding import EmbeddingTask, TextEmbedder, is_one_text
from ggufsmith.runtime.engine import Engine
from ggufsmith.runtime.generation import Generation, Result, Stream
from ggufsmith.runtime.params import DEFAULT_MAX_TOKENS, Options, file_defaults, resolve
from ggufsmith.runtime.prompts import Limits, Prompt, is_single
from ggufsmith.runtime.replies import Guide
from ggufsmith.runtime.scoring import LogitsTask, Score, ScoreTask
from ggufsmith.runtime.session import Session
from ggufsmith.runtime.speculation.draft_model import DraftModel
from ggufsmith.runtime.speculation.drafts import LOOKUP, NONE, Draft, refuse_unfit_draft
from ggufsmith.runtime.speculation.speculator import Speculator
from ggufsmith.runtime.stops import Stops, control_tokens_in
from ggufsmith.text.replies.forms import ReplyFormat
from ggufsmith.text.replies.learning import learn_format
from ggufsmith.text.replies.tools import ToolChoice
from ggufsmith.text.tokenizer import (
    Messages,
    Tokenizer,
    Variables,
    encode_continuation,
    encode_prompt,
    printed_tail,
)

if TYPE_CHECKING:
    from ggufsmith.runtime.constraints import Vocabulary

DEFAULT_PARALLEL = 16


class Model(Closable):
    """Any number of threads may call it at once; their sequences then share steps."""

    def __init__(
        self,
        weights: Weights,
        placement: Placement | None = None,
        *,
        context: int | None = None,
        cache_bytes: int | str | None = None,
        parallel: int | None = None,
        draft: Draft = NONE,
    ) -> None:
        parallel = DEFAULT_PARALLEL if parallel is None else checked("parallel", parallel, int, 1)
        if isinstance(cache_bytes, str):
            cache_bytes = byte_count(cache_bytes, "the KV cache's budget")
        elif cache_bytes is not None:
            cache_bytes = checked("cache_bytes", cache_bytes, int, 1)
        graph = arch.trace(weights).selecting_outputs()
        longest, way_to_more = _longest_sequence(weights, graph, context)
        self._embedder = TextEmbedder.of(weights, graph, None if context is None else longest)
        longest = self._embedder.max_tokens if self._embedder else longest
        refuse_unfit_draft(draft, weights)
        placement = replace(placement or Placement(), context=context)
        with ExitStack() as opened:
            small = None
            if isinstance(draft, Weights):  # first, since the large one fills what a GPU has left
                small_graph = arch.trace(draft).selecting_outputs()
                small = opened.enter_context(open_backend(small_graph, placement))
            backend = opened.enter_context(open_backend(graph, placement))

            # The two share the budget as a sequence of the whole context would.
            small_bytes = small.cache_bytes(longest) if small else 0
            needed = backend.cache_bytes(longest) + small_bytes
            self.cache_bytes = int(cache_bytes or 0) or _usual_budget(needed if context else 0)
            small_budget = self.cache_bytes * small_bytes // max(1, needed)
            budget = (self.cache_bytes - small_budget) // max(1, backend.position_bytes)
            fitting = bisect(range(1, longest + 1), budget, key=partial(charge, backend))
            if fitting < (context or 1):
                raise Error(
                    f"a context of {longest:,} needs {needed:,} bytes of KV cache, over the budget "
                    f"of {self.cache_bytes:,}",
                    "lower it, or allow more",
                    file=weights.source,
                )
            opened.pop_all()
        if fitting < longest:
            longest, way_to_more = fitting, ", or give the KV cache a larger budget"
        self.context = longest
        self._weights = weights
        self._defaults = file_defaults(weights.metadata)
        vocabulary = weights.tensors["token_embd.weight"].rows
        self._limits = Limits(weights.source, vocabulary, longest, way_to_more)
        speculator = None
        if small and isinstance(draft, Weights):
            reach = arch.from_weights(draft).context
            speculator = Speculator(
                backend, DraftModel(small, reach, small_budget, parallel, vocabulary)
            )
        elif draft == LOOKUP or (draft is None and _looks_up_by_default(backend)):
            speculator = Speculator(backend)
        self._engine = Engine(backend, weights.source, budget, parallel, speculator)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer(self._weights)
        if len(tokenizer) != self._limits.vocabulary:
            cause = f"has {len(tokenizer):,} tokens but logits for {self._limits.vocabulary:,}"
            raise Error(cause, "convert it again", file=self._weights.source)
        return tokenizer

    def logits(self, prompt: Prompt) -> Floats:
        """The logits that follow each token: float32 [tokens, vocabulary]."""
        task = LogitsTask(self._ids(prompt), 0, self._limits.vocabulary)
        self._engine.complete([task])
        return task.logits

    @overload
    def generate(self, prompt: Prompt, *, n: None = None, **options: Unpack[Options]) -> Result: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Prompt, *, n: int, **options: Unpack[Options]) -> list[Result]: ...  # type: ignore[overload-overlap]
    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, n: None = None, **options: Unpack[Options]
    ) -> list[Result]: ...
    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, n: int, **options: Unpack[Options]
    ) -> list[list[Result]]: ...
    def generate(self, prompt: Any, *, n: int | None = None, **options: Unpack[Options]) -> Any:
        """Complete one prompt, or a list of them together. With `n`, each gives a list."""
        single = is_single(prompt)
        options.setdefault("max_tokens", DEFAULT_MAX_TOKENS)
        tasks = self._generations([prompt] if single else prompt, options, n)
        self._engine.complete(tasks)
        results: list[Any] = [task.result() for task in tasks]
        if n is not None:
            results = [results[first : first + n] for first in range(0, len(results), n)]
        return results[0] if single else results

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Iterate over a completion's text as it is written."""
        options.setdefault("max_tokens", DEFAULT_MAX_TOKENS)
        return Stream(self._engine, *self._generations([prompt], options))

    @overload
    def chat(
        self,
        messages: Messages,
        *,
        stream: Literal[False] = False,
        variables: Variables | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
        continue_final_message: bool = False,
        **options: Unpack[Options],
    ) -> Result: ...
    @overload
    def chat(
        self,
        messages: Messages,
        *,
        stream: Literal[True],
        variables: Variables | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
        continue_final_message: bool = False,
        **options: Unpack[Options],
    ) -> Stream: ...
    def chat(
        self,
        messages: Messages,
        *,
        stream: bool = False,
        variables: Variables | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
        continue_final_message: bool = False,
        **options: Unpack[Options],
    ) -> Result | Stream:
        """The assistant's next message, prompted through the file's own template."""
        chat = Chat(
            messages, variables, tools, tool_choice, parallel_tool_calls, continue_final_message
        )
        (task,) = self._replies(chat, options)
        if stream:
            return Stream(self._engine, task)
        self._engine.complete([task])
        return task.result()

    @overload
    def score(self, prompt: Prompt, continuation: Prompt) -> Score: ...  # type: ignore[overload-overlap]
    @overload
    def score(
        self, prompt: Prompt | Sequence[Prompt], continuation: Sequence[Prompt]
    ) -> list[Score]: ...
    def score(self, prompt: Any, continuation: Any) -> Score | list[Score]:
        """The log-likelihood of a continuation, or of a list: after one prompt, or one each."""
        single = is_single(continuation)
        continuations = [continuation] if single else continuation
        prompts = [prompt] * len(continuations) if is_single(prompt) else prompt
        if len(prompts) != len(continuations):
            cause = f"cannot pair {len(prompts)} prompts with {len(continuations)} continuations"
            raise Error(cause, "give one prompt, or one for each")
        tasks = list(map(self._scoring, prompts, continuations))
        self._engine.complete(tasks)
        return tasks[0].score() if single else [task.score() for task in tasks]

    def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
    ) -> Floats:
        """An embedder's vectors: float32 [texts, width], or [width] for one text.

        A text is cut to the context, after the prompt is put before it.
        """
        single = is_one_text(texts)
        given: Any = [texts] if single else texts
        tasks = self._embeddings(given, dimensions, prompt_name, prompt)
        self._engine.complete(tasks)
        return tasks[0].vector if single else self._text_embedder().stacked(tasks, dimensions)

    def session(self, path: StrPath | None = None) -> Session:
        """A KV cache of its own: an empty one, or the one that was saved to `path`."""
        self._refuse_embedder()
        return Session(self._engine, self._limits, self._weights, path)

    def close(self) -> None:
        """Free the weights and the cache now. Calls in other threads end with an `Error`."""
        self._engine.close()

    def __repr__(self) -> str:
        return f"<ggufsmith.Model {self._weights.source!r}, context {self.context}>"

    def _refuse_embedder(self) -> None:
        if self._embedder:
            arch.refuse_embedder(self._weights, "writing or scoring text")

    def _text_embedder(self) -> TextEmbedder:
        if not self._embedder:
            way_out = "use an embedding model, such as sentence-transformers/all-MiniLM-L6-v2"
            raise Error("is a language model, with no vectors", way_out, file=self._weights.source)
        return self._embedder

    def _embeddings(
        self,
        texts: Sequence[Prompt],
        dimensions: int | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> list[EmbeddingTask]:
        """A task for each text or list of ids, checked but not yet submitted."""
        embedder = self._text_embedder()
        return embedder.tasks(self.tokenizer, self._limits, texts, dimensions, prompt_name, prompt)

    def _ids(self, prompt: Prompt, closed: bool = True) -> list[int]:
        self._refuse_embedder()
        if isinstance(prompt, str):
            self._limits.refuse_far_too_long(prompt, self.tokenizer)
            prompt = encode_prompt(self.tokenizer, prompt, closed) if prompt else []
        return self._limits.ids(prompt)

    @cached_property
    def _format(self) -> ReplyFormat:
        return learn_format(self.tokenizer)

    @cached_property
    def _vocabulary(self) -> "Vocabulary":
        from ggufsmith.runtime.constraints import Vocabulary

        return Vocabulary(self.tokenizer)

    def _replies(self, chat: Chat, options: Options, n: int | None = None) -> list[Generation]:
        self._refuse_embedder()
        turn = chat.turn(self.tokenizer, self._format, options.get("stop"))
        text = turn.prompt.text.replace(turn.prompt.mark, "")
        self._limits.refuse_far_too_long(text, self.tokenizer)
        tasks = self._generations([turn.prompt.ids(self.tokenizer)], options, n, turn)
        for task in tasks:
            task.ends_with_question = turn.ends_with_question
        return tasks

    def _generations(
        self,
        prompts: Sequence[Prompt],
        options: Options,
        n: int | None = None,
        turn: Turn | None = None,
    ) -> list[Generation]:
        """`n` tasks for each prompt in turn, checked but not yet submitted."""
        n = 1 if n is None else checked("n", n, int, 1)
        params = resolve(options, self._defaults, self._limits.vocabulary, n)
        given = options.get("seed")
        seeds = given if isinstance(given, Sequence) else [given] * len(prompts)
        if len(seeds) != len(prompts):
            raise Error(
                f"{len(seeds)} seeds for {len(prompts)} prompts", "give one, or one for each"
            )
        tokenizer = self.tokenizer
        stops = Stops(params.stop, control_tokens_in(params.stop, tokenizer))
        tasks: list[Generation] = []
        all_ids = list(map(self._ids, prompts))
        expected = (turn.format, turn.offer, turn.opening) if turn else ()
        guide = Guide(options, lambda: self._vocabulary, *expected)
        for ids, seed in zip(all_ids, seeds, strict=True):
            continued = [] if turn and turn.opening != "answer" else printed_tail(tokenizer, ids)
            for completion in range(n):
                task = Generation(
                    ids,
                    params,
                    tokenizer,
                    context=self.context,
                    rng=_rng(seed, completion),
                    decoder=tokenizer.decoder(continued),
                    guide=guide if guide.is_needed else None,
                    stops=stops,
                    lead=tasks[-completion] if completion else None,
                )
                tasks.append(task)
        return tasks

    def _scoring(self, prompt: Prompt, continuation: Prompt) -> ScoreTask:
        ids = self._ids(prompt, closed=False)
        if isinstance(continuation, str):
            self._limits.refuse_far_too_long(continuation, self.tokenizer, "the continuation")
        if isinstance(continuation, str) and isinstance(prompt, str):
            # Tokenized as one text; a token that spans the border belongs to the continuation.
            whole = encode_prompt(self.tokenizer, prompt + continuation, closed=False)
            border = shared_prefix(ids, whole)
            if border:
                ids, continuation = whole[:border], whole[border:]
        if isinstance(continuation, str):
            continuation = encode_continuation(self.tokenizer, ids, continuation)
        return ScoreTask(ids, self._limits.ids(continuation, len(ids), "the continuation"))


def _looks_up_by_default(backend: Backend) -> bool:
    """Elsewhere a near tie could turn with the number of guesses, and so with the timings."""
    return backend.is_batch_invariant and backend.is_causal


def _rng(seed: int | None, completion: int) -> random.Random:
    if seed is None:
        return random.Random()
    return random.Random(f"{checked('the seed', seed, int, -math.inf)}/{completion}")


def _usual_budget(wanted: int) -> int:
    """Half of the free memory; or more of it, for a context that was asked for.

    A fiftieth over, since a draft's share and a ring's charge are rounded.
    """
    free = available_memory()
    return max(free // 2, min(free, wanted + wanted // 50))


def _longest_sequence(weights: Weights, graph: Graph, asked: int | None) -> tuple[int, str]:
    """The context, and how a user could get a longer one."""
    trained = arch.from_weights(weights).context
    context = trained if asked is None else checked("the context", asked, int, 1, 1 << 62)
    tables = [op.table.rows for op in graph.ops if isinstance(op, Embed) and op.by == "position"]
    if context > min(tables, default=context):
        cause = f"has learned only {min(tables):,} positions"
        raise Error(cause, f"choose a context within them, not {context:,}", file=weights.source)
    if context > trained:
        warn(f"{weights.source}: was trained on {trained:,} tokens, and does poorly past them")
    return context, ", or choose a larger context" if context < trained else ""
