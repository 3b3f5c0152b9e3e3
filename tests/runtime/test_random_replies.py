"""However tokens cut a reply, its parts are the same, and its calls fit their schemas.

A reply is drawn under the real grammars, from the markers of its format and pieces of them.
"""

import json
import random
from dataclasses import astuple
from functools import cache
from itertools import pairwise

import jsonschema
import numpy as np
import pytest

from ggufsmith.container import read_gguf
from ggufsmith.runtime.constraints import Vocabulary
from ggufsmith.runtime.replies import Guide, Reply
from ggufsmith.text.replies.arguments import loaded
from ggufsmith.text.replies.forms import ID, MARK, NAME, NUMBER
from ggufsmith.text.replies.learning import learn_format
from ggufsmith.text.replies.schemas import as_parameters
from ggufsmith.text.replies.tools import Offer, Tool
from ggufsmith.text.tokenizer import Tokenizer
from support.fuzzing import seeds
from support.scripts import file_with, template_names

TEMPLATES = [
    "Qwen-Qwen3-0.6B",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "meta-llama-Llama-3.1-8B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "ibm-granite-granite-3.3-2B-Instruct",
    "openai-gpt-oss-120b",
    "google-gemma-4-31B-it",
    "deepseek-ai-DeepSeek-V3.2",
]
WORDS = (
    *(" ", " ", "\n", "\n\n", " " * 17, "\t", "\xa0", "\x1c", "a", "é", "😀", "<", "</", ">"),
    *('"', '"', "\\", '\\"', "\\u00e9", "{", "}", "}", "[", "]", "]", ",", ":"),
    *("1", "-0.5", "2e3", "true", "True", "null", "None"),
)
NAMES, KEYS = ("get", "get_all", "g.x", "é"), ("a", "ab", "B", "a b", "é", "a-1")
CONSTANTS = ("", "a", "ab", " a", "a\n", "1", "true", "None", "<", 1, 12, 0.5, True, None, [], [1])


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    match rng.randrange(9 if depth else 6):
        case 0 | 1:
            return {"type": "string"}
        case 2:
            bounds = {"maxLength": 3}, {"minLength": 2}, {"pattern": "^[a1\\n]+$"}
            return {"type": "string"} | rng.choice(bounds)
        case 3:
            return {"enum": rng.sample(CONSTANTS, rng.randint(1, 3))}
        case 4:
            types = rng.sample(["string", "integer", "number", "boolean", "null", "object"], 2)
            return {"type": rng.choice([types, types[0]])}
        case 5:
            return {}
        case 6:
            return {"anyOf": [inner(), inner()]}
        case 7:
            return {"type": "array", "items": inner(), "maxItems": 3}
    return random_object(rng, depth - 1)


def random_object(rng, depth):
    properties = {key: random_schema(rng, depth) for key in rng.sample(KEYS, rng.randrange(4))}
    required = [key for key in properties if rng.random() < 0.6]
    return {"type": "object", "properties": properties, "required": required}


def texts_in(value):
    if isinstance(value, tuple):
        return [text for part in value for text in texts_in(part)]
    return [value] if isinstance(value, str) and value else []


class Writer:
    def __init__(self, name):
        self.tokenizer = Tokenizer(read_gguf(file_with(name)))
        self.format, self.vocabulary = learn_format(self.tokenizer), Vocabulary(self.tokenizer)
        self._marks = {x: id for id, x in self.format.marks.items()}
        self._ids = {data: id for id, data in enumerate(self.vocabulary.tokens)}

    def random_guide(self, rng):
        names = rng.sample(NAMES, rng.choice([0, 1, 2, 2, 3]))
        tools = tuple(Tool(name, as_parameters(random_object(rng, 2)), False) for name in names)
        offer = Offer(tools, bool(tools) and rng.random() < 0.3, rng.random() < 0.8)
        options = {"choice": ["a", " a\n"]} if rng.random() < 0.1 else {}
        openings = ["start", "start", *["closed", "thought"] * bool(self.format.thought)]
        openings += [] if offer.required else ["answer"]
        return Guide(options, lambda: self.vocabulary, self.format, offer, rng.choice(openings))

    def reply(self, guide):
        return Reply(guide, self.tokenizer.decoder(), self.tokenizer.stop_ids)

    def draw(self, guide, rng):
        """A marked text that the grammars allow, and whether they would let it end there."""
        reply, decoder, text = self.reply(guide), self.tokenizer.decoder(), ""
        wanted, free_words = "", rng.randrange(12)
        for _ in range(250):
            allowed = reply.allowed(len(self.tokenizer))
            if reply.matcher and reply.matcher.is_accepting() and rng.random() < 0.4:
                return text, True
            if reply.is_whole or not (
                reply.matcher or wanted or (free_words := free_words - 1) > -1
            ):
                return text, True
            for _ in range(8):
                wanted = wanted or self._word(guide, rng)
                ids, wanted = self._first(wanted)
                if not reply.matcher or reply.matcher.validate_tokens(ids) == len(ids):
                    break
                wanted = ""
            else:
                allowed[list(self.tokenizer.stop_ids)] = False
                ids = [int(rng.choice(np.flatnonzero(allowed)))]
            for id in ids:
                reply.push(id)
                text += self.format.marks.get(id) or decoder.push(id)
        return text, False

    def _first(self, marked):
        """The ids of its first character, and the rest."""
        if marked[0] in self._marks:
            return [self._marks[marked[0]]], marked[1:]
        return [self._ids[bytes([byte])] for byte in marked[0].encode()], marked[1:]

    def _word(self, guide, rng):
        format = self.format
        names = [tool.name for tool in guide.expectation.offer.tools] or NAMES
        form = rng.choice(format.calls)
        if (kind := rng.random()) < 0.5:
            return rng.choice(WORDS)
        around = (format.answer_starts, format.thought and astuple(format.thought))
        word = rng.choice(texts_in(astuple(form)) + 2 * texts_in(around))
        if kind < 0.6:
            word = form.start + NAME + texts_in(astuple(form.arguments))[0]
        for slot, filled in (NAME, rng.choice(names)), (ID, "abcdefgh1"), (NUMBER, "0"):
            word = word.replace(slot, filled)
        word = word[: rng.randint(1, len(word))] if rng.random() < 0.2 else word
        stops = {ord(format.marks[id]): None for id in self.tokenizer.stop_ids & set(format.marks)}
        return word.translate(stops) or "a"

    def parts(self, guide, text, cuts):
        """Reasoning, answer, whole calls, and each call as it was streamed."""
        parser = self.reply(guide)._parser
        deltas = [parser.push(text[a:b]) for a, b in pairwise([0, *cuts, len(text)])]
        deltas.append(parser.push("", last=True))
        streamed = []
        for piece in (piece for delta in deltas for piece in delta.calls):
            streamed += [[piece.name, ""]] if piece.name else []
            streamed[piece.place][1] += piece.arguments
        reasoning, answer = (
            "".join(getattr(x, key) for x in deltas) for key in ("reasoning", "text")
        )
        return reasoning, answer, [[call.name, call.arguments] for call in parser.calls], streamed


writer_of = cache(Writer)


def checked_parts(writer, guide, text, is_ended, rng):
    parts = reasoning, answer, calls, streamed = writer.parts(guide, text, [])
    places = range(1, len(text))
    some = (sorted(rng.sample(places, len(places) // n)) for n in (2, 3, 5, 9))
    for cuts in [places, *([place] for place in places), *some]:
        assert writer.parts(guide, text, cuts) == parts, f"cut at {cuts}"
    assert not MARK.search(json.dumps([reasoning, answer, streamed], ensure_ascii=False))
    assert len(streamed) - len(calls) in ((0,) if is_ended else (0, 1))
    assert [[name, loaded(given)] for name, given in streamed[: len(calls)]] == calls
    schemas = {tool.name: tool.parameters for tool in guide.expectation.offer.tools}
    for name, arguments in calls:
        jsonschema.Draft202012Validator(schemas[name]).validate(arguments)
    return parts


def checked_calls(name, seed):
    writer, rng = writer_of(name), random.Random(f"{name} {seed}")
    guide = writer.random_guide(rng)
    text, is_ended = writer.draw(guide, rng)
    try:
        return checked_parts(writer, guide, text, is_ended, rng)[2]
    except Exception as error:
        error.add_note(f"{name}, seed {seed}: {writer.format.spelled(text)!r}")
        raise


@pytest.mark.parametrize("name", TEMPLATES)
def test_fuzzed_replies_have_the_same_parts_at_every_cut(name):
    assert [call for seed in seeds(20) for call in checked_calls(name, seed)]


def test_fuzzed_replies_of_any_template():
    names = template_names()
    assert [call for seed in seeds(16) for call in checked_calls(names[seed % len(names)], seed)]
