"""Calibration text that the model writes itself, from openings of many kinds."""

from contextlib import suppress

import numpy as np

from ggufsmith.container import Weights
from ggufsmith.errors import Error
from ggufsmith.progress import PhaseProgress
from ggufsmith.runtime.backends import Indices, Placement
from ggufsmith.runtime.model import Model
from ggufsmith.text.template_worker import NOW
from ggufsmith.text.tokenizer import Tokenizer

# Any first few are a fair mix. A model with a chat template is asked those that end in "?".
_OPENINGS = (
    "The river and the towns along it were first described in",
    'import os\nimport sys\n\n\nclass Scheduler:\n    """',
    "Can you explain, step by step, how a vaccine trains the immune system?",
    '"You never told me that," she said, and put down the',
    "LONDON - Shares fell on Tuesday after",
    "#include <stdio.h>\n#include <stdlib.h>\n\nstatic int parse_header(",
    "A train covers 240 km in 3 hours and then 150 km at 60 km/h. What is its mean speed, and why?",
    "1. Definitions. In this Agreement, unless the context requires otherwise,",
    "Abstract. We study the effect of temperature on",
    "Die Geschichte der Stadt beginnt im Jahr",
    "How do I write a Python function that merges two sorted lists, with tests?",
    "# Installation\n\nDownload the latest release, then run:\n\n```",
    "The band's third album was recorded in 1994, during",
    "export async function loadUser(id) {\n  const response = await",
    "Could you write a polite email to my landlord about a broken heater?",
    "Honestly, I have been using this thing for about three weeks now and",
    "Theorem 2.1. Let $f$ be a continuous function on $[a, b]$. Then",
    "def read_config(path, defaults=None):\n    ",
    "La economía de la región depende sobre todo de",
    "In the second half, the visitors scored twice within",
    "What were the causes and the results of the French Revolution?",
    '{\n  "name": "inventory",\n  "version": "2.4.1",\n  "items": [',
    "Preheat the oven. In a large bowl, mix",
    "人工智能的发展可以追溯到",
    "The patient, a 54-year-old woman, presented with",
    "CREATE TABLE orders (\n  id INTEGER PRIMARY KEY,",
    "Which should I visit first, Japan or Peru, and what would a week there look like?",
    "It is often said that we know our own minds best. Yet",
    "package main\n\nimport (\n\t",
    "Le gouvernement a annoncé mercredi que",
    "The committee's report, published after the election, found that",
    '<!DOCTYPE html>\n<html lang="en">\n<head>',
)
# The model's own distribution, less the far tail, which leads small models into noise.
_LEAST_SHARE = 0.003
_ANY_DAY = "2025-01-15"  # some templates print the date, which must not change the file


def write_chunks(
    weights: Weights, count: int, length: int, placement: Placement, progress: PhaseProgress
) -> Indices:
    """[count, length], the same on every run. This needs the whole model at once."""
    chunks = list[list[int]]()
    with Model(weights, placement, context=length, parallel=len(_OPENINGS)) as model:
        prompts = [_prompt(model.tokenizer, text)[: length // 2] for text in _OPENINGS]
        while len(chunks) < count:
            progress(len(chunks), count)
            some = prompts[: count - len(chunks)]
            results = model.generate(
                some,
                max_tokens=length,
                temperature=1,
                top_k=0,
                top_p=1,
                min_p=_LEAST_SHARE,
                repetition_penalty=1,
                seed=range(len(chunks), len(chunks) + len(some)),
                ignore_eos=True,
            )
            chunks += [[*p, *r.tokens][:length] for p, r in zip(some, results, strict=True)]
    progress(count, count)
    return np.array(chunks, np.int32)


def _prompt(tokenizer: Tokenizer, opening: str) -> list[int]:
    if tokenizer.has_chat_template and opening.endswith("?"):
        with suppress(Error):  # a broken template spoils only chat
            question = [{"role": "user", "content": opening}]
            return tokenizer.encode_chat(question, variables={NOW: _ANY_DAY})
    return tokenizer.encode(opening)
