"""Perplexity over a JSON Lines file of separate documents, which are scored in batches."""

import json
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ggufsmith import arch
from ggufsmith.checkpoint.adapter.applying import adapted
from ggufsmith.checkpoint.sources import open_weights
from ggufsmith.errors import Error, listed, warn
from ggufsmith.files import StrPath, read_text
from ggufsmith.progress import Progress
from ggufsmith.runtime.backends import Placement
from ggufsmith.runtime.model import Model

_ANSWER_KEYS = ("canonical_solution", "completion")  # the first is HumanEval's
_AT_ONCE = 16  # documents between two reports of progress


@dataclass(frozen=True)
class Document:
    name: str
    tokens: int  # those scored: all but the first, which is the BOS where the model has one
    perplexity: float


@dataclass(frozen=True)
class DocumentScores:
    perplexity: float  # the mean of the documents'
    pooled_perplexity: float  # of all their tokens together
    tokens: int
    documents: list[Document]


def holds_documents(text: StrPath) -> bool:
    return Path(text).suffix.lower() in (".jsonl", ".ndjson")


def document_perplexity(
    model: StrPath,
    text: StrPath,
    context: int | None,
    most: int | None,
    placement: Placement,
    progress: Progress,
    lora: StrPath | None = None,
) -> DocumentScores:
    """Score the first `most` documents, each from its start. None sees another."""
    if most is not None and most < 1:
        raise Error(f"cannot take {most} documents of {text}", "choose 1 or more")
    texts = read_documents(text)[:most]
    documents = []
    weights = adapted(open_weights(model), lora)
    arch.refuse_embedder(weights, "perplexity")
    with Model(weights, placement, context=context) as loaded:
        named = _tokenized(loaded, texts, text)
        for first in range(0, len(named), _AT_ONCE):
            names, ids = zip(*named[first : first + _AT_ONCE], strict=True)
            scores = loaded.score([each[:1] for each in ids], [each[1:] for each in ids])
            for name, score in zip(names, scores, strict=True):
                count = len(score.tokens)
                documents.append(Document(name, count, float(np.exp(-score.logprob / count))))
            progress("Scoring", len(documents), len(named))
    perplexities, counts = [d.perplexity for d in documents], [d.tokens for d in documents]
    pooled = float(np.exp(np.average(np.log(perplexities), weights=counts)))
    return DocumentScores(statistics.fmean(perplexities), pooled, sum(counts), documents)


def read_documents(path: StrPath) -> list[tuple[str, str]]:
    """Names and texts. A line holds `text`, or a `prompt` and its answer."""
    documents, unanswered = [], 0
    # Not splitlines(), which also splits at separators that JSON allows inside a string.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise Error(
                f"line {number} is not JSON", "put one document on a line", file=path
            ) from error
        row = row if isinstance(row, dict) else {"text": row}
        answers = [row[key] for key in _ANSWER_KEYS if key in row][:1]
        parts: list[Any] = [row["text"]] if "text" in row else [row.get("prompt"), *answers]
        unanswered += "text" not in row and not answers
        if not all(isinstance(part, str) for part in parts):
            raise Error(f'line {number} has no "text" or "prompt" string', "add one", file=path)
        documents.append((str(row.get("task_id", row.get("id", f"line {number}"))), "".join(parts)))
    if unanswered:
        warn(f"{path}: {unanswered} prompts have no {' or '.join(_ANSWER_KEYS)}, and count alone")
    return documents


def _tokenized(
    model: Model, texts: list[tuple[str, str]], path: StrPath
) -> list[tuple[str, list[int]]]:
    named = [(name, model.tokenizer.encode(text, parse_special=False)) for name, text in texts]
    usable = [(name, ids[: model.context]) for name, ids in named if len(ids) > 1]
    if not usable:
        raise Error("has no document of two tokens or more", "add one", file=path)
    if short := [name for name, ids in named if len(ids) < 2]:
        warn(f"{path}: leaving out what is too short to score: {listed(short)}")
    if long := [name for name, ids in named if len(ids) > model.context]:
        warn(f"{path}: scoring only the first {model.context:,} tokens of {listed(long)}")
    return usable
