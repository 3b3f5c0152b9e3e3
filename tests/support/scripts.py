"""A tiny model with a published chat template, which writes what a test tells it to."""

import re
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import numpy as np

from ggufsmith.container import read_gguf
from ggufsmith.runtime.sampling import Sampler
from ggufsmith.text import keys
from ggufsmith.text.tokenizer import Tokenizer
from support import peers
from support.running import altered_file
from support.tiny import tiny

# The published vocabularies have these as control tokens, and the tags as tokens that print.
_CONTROL = re.compile(
    r"<[|｜][^\s<>'\"{}]{1,40}[|｜]>|<\|(?:turn|tool)>|<(?:turn|tool)\|>|</?s>|<end_of_\w+>|<sep>"
    r"|\[e~\[|</assistant>|<SPECIAL_12>"
    r"|\[/?(?:INST|TOOL_\w+|ARGS|CALL_ID|THINK|AVAILABLE_TOOLS|SYSTEM_PROMPT)\]|<seed:[be]os>"
)
_PRINTING = re.compile(r'</?(?:think|tool_call)>|<\|"\|>|<\|\w+>|<\w+\|>')
_ENDS = ("</s>", "<|call|>", "<|return|>", "<|eom_id|>", "<|tool_response>", "<|calls|>")
_FIRST, _ROWS = 512, 640


def template_names():
    return sorted(path.stem for path in (peers.source() / "models/templates").glob("*.jinja"))


def template(name):
    return (peers.source() / "models/templates" / f"{name}.jinja").read_text()


@cache
def file_with(name):
    """Its vocabulary has the template's markers, and ends a turn where that does."""
    model, text = tiny("qwen2", vocab_size=_ROWS, max_position_embeddings=16384), template(name)
    metadata = read_gguf(model.gguf()).metadata
    tokens, types = list(metadata[keys.TOKENS]), metadata[keys.TYPES].copy()
    controls = ["<s>", "</s>", *_CONTROL.findall(text), *["<|constrain|>"] * ("gpt-oss" in name)]
    kinds = dict.fromkeys(_PRINTING.findall(text), keys.TokenType.USER_DEFINED)
    kinds |= dict.fromkeys(controls, keys.TokenType.CONTROL)
    for id, token in zip(range(_FIRST, _ROWS), sorted(kinds.keys() - set(tokens)), strict=False):
        tokens[id], types[id] = token, kinds[token]
    changes = {
        keys.OWN_UNNAMED: None,
        keys.TOKENS: tokens,
        keys.TYPES: types,
        keys.CHAT_TEMPLATE: text,
    }
    changes |= {
        f"tokenizer.ggml.{x}_token_id": tokens.index(y)
        for x, y in [("bos", "<s>"), ("eos", "</s>")]
    }
    path = altered_file(model.folder.with_name(f"{name}-open.gguf"), model.gguf(), changes)
    stops = {tokens.index(token) for token in _ENDS if token in tokens} | _turn_end(path, tokens)
    changes = {keys.OWN_STOP_IDS: np.array(sorted(stops), np.int32)}
    return altered_file(model.folder.with_name(f"{name}.gguf"), path, changes)


def _turn_end(path, tokens):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Gladly"}]
    try:
        rest = Tokenizer(read_gguf(path)).render_chat(chat, False).rpartition("Gladly")[2]
    except Exception:
        return set()
    ends = [
        x
        for x in _CONTROL.findall(rest)
        if not re.search(r"END_(TEXT|RESP)|close|\|sep|_message", x)
    ]
    return {tokens.index(end) for end in ends[:1] if end in tokens}


@contextmanager
def writing(tokenizer, *texts, longest=True):
    """The model writes these, one for each completion, and then ends. It fails on a text that its
    grammar does not allow. Without `longest`, it spells a text in the shortest tokens there are."""
    spelled = [tokenizer.token_bytes(id) for id in range(len(tokenizer))]
    controls = {id for id in range(len(spelled)) if not tokenizer.decode([id], skip_special=True)}
    controls |= tokenizer.stop_ids
    waiting, left = [text.encode() for text in texts], {}

    def pick(sampler, logits):
        if sampler not in left:
            left[sampler] = waiting.pop(0)
        rest, allowed = left[sampler], np.flatnonzero(np.isfinite(logits)).tolist()
        control = [id for id in controls if spelled[id] and rest.startswith(spelled[id])]
        fitting = control or [id for id in allowed if spelled[id] and rest.startswith(spelled[id])]
        fitting = [id for id in (fitting if rest else tokenizer.stop_ids) if id in allowed]
        assert fitting, f"the grammar does not allow {rest!r}"
        token = (max if longest else min)(fitting, key=lambda id: len(spelled[id]))
        left[sampler] = rest[len(spelled[token]) :]
        return token

    with patch.object(Sampler, "pick", pick):
        yield
