"""Finds the form of a template's tool calls, by what changes from one probe call to another."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ggufsmith.text.replies.forms import (
    ID,
    NAME,
    NUMBER,
    CallForm,
    JsonArguments,
    TaggedArguments,
    Thought,
)
from ggufsmith.text.replies.probes import (
    ANSWER,
    IDS,
    KEYS,
    NAMES,
    Prober,
    around,
    assistant,
    common_end,
    common_start,
)

_TEXTS, _NUMBERS = ("zqtextone", "zqtexttwo"), (70707, 80808)
_STRINGS = dict(zip(KEYS, _TEXTS, strict=True))
_PLACE = re.compile(r'(?<=[":])\d(?![\w:])')  # as in functions.name:0 and "index": "1"


class CallLearner:
    """Each step raises ValueError where the template does not write what it looks for."""

    def __init__(self, prober: Prober, heading: str, thought: Thought | None, key: str) -> None:
        self.arguments_as: Callable[[Any], Any] = dict
        self._prober, self._heading, self._thought, self._key = prober, heading, thought, key
        self._ending = (prober.after_question(assistant(ANSWER)) or "").partition(ANSWER)[2]

    def form(self) -> CallForm | None:
        for self.arguments_as in (dict, json.dumps):
            with suppress(ValueError, RecursionError):
                return self._form()
        self.arguments_as = dict
        return None

    def _form(self) -> CallForm:
        start, rest = self._written(_STRINGS).split(NAMES[0], 1)
        is_json = f'"{KEYS[0]}":' in rest
        if is_json:
            before, after = _around_json(rest, _STRINGS)
        else:
            after = around(rest, *self._in_order(rest, _TEXTS))[-1]
        if not start.strip():
            raise ValueError("nothing tells a call from an answer")
        # What follows the first of two calls starts as what follows the last one does.
        between, end = None, ""
        with suppress(ValueError):
            _, first, _ = around(self._written(_STRINGS, _STRINGS), *NAMES)
            order = self._in_order(first, _TEXTS)
            first = _around_json(first, _STRINGS)[1] if is_json else around(first, *order)[-1]
            closing = common_start(after, first)
            between, end = first.removeprefix(closing), after.removeprefix(closing)
        if is_json:
            arguments = JsonArguments(before.replace(NAMES[0], NAME), after.removesuffix(end))
            return CallForm(start, arguments, between, end)
        return CallForm(start, self._tags(end), between, end)

    def _tags(self, end: str) -> TaggedArguments:
        def pieces(values: tuple[Any, ...]) -> list[str]:
            text = self._call(dict(zip(KEYS, values, strict=True)), end)
            keys, texts = self._in_order(text, KEYS), self._in_order(text, tuple(map(str, values)))
            return around(text, keys[0], texts[0], keys[1], texts[1])

        first, text_start, after_text, _, last = pieces(_TEXTS)
        _, other_start, after_other, _, last_other = pieces(_NUMBERS)
        text_end = common_start(after_text, last).rstrip()
        other_end = common_start(after_other, last_other).rstrip()
        following, last = after_text.removeprefix(text_end), last.removeprefix(text_end)
        if not text_end or KEYS[0] in last or other_end + following != after_other:
            raise ValueError("an argument's end is not always the same")

        quote = text_end if text_start == other_start + text_end else ""
        listed = self._call({KEYS[0]: [_TEXTS[0]]}, end)
        if f"{KEYS[0]}{other_start}[{quote}" not in listed or quote in ("'", '"'):
            raise ValueError("its values have a notation of their own")
        text = self._call(_STRINGS, end)
        sorts = self._in_order(text, KEYS) != KEYS
        around_values = (text_start, text_end), (other_start, other_end)
        return TaggedArguments(
            self._call({}, end), first, following, last, *around_values, quote, sorts
        )

    def _call(self, arguments: dict[str, Any], end: str) -> str:
        """From after the name."""
        return (
            around(self._written(arguments), NAMES[0])[1].removesuffix(end).replace(NAMES[0], NAME)
        )

    def _written(self, *arguments: dict[str, Any]) -> str:
        """What the model would write for a call with each of these, up to its end token."""
        calls = [
            {
                "id": id,
                "type": "function",
                "function": {"name": name, "arguments": self.arguments_as(own)},
            }
            for id, name, own in zip(IDS, NAMES, arguments, strict=False)
        ]
        message = assistant(tool_calls=calls)
        text = self._prober.after_question(message)
        text = text or self._prober.after_question(message | {self._key: ""}) or ""
        text = text.removeprefix(common_start(text, self._heading))
        before = text.partition(NAMES[0])[0]
        if self._thought and self._thought.end in before:
            text = text.partition(self._thought.end)[2].removeprefix(self._thought.gap)
        whole = self._prober.before_stop(text)
        text = (
            text.removesuffix(common_end(text, self._ending)) if whole == text else whole
        ).rstrip()
        for id in IDS:
            text = text.replace(id, ID)
        return _PLACE.sub(NUMBER, text)

    @staticmethod
    def _in_order(text: str, sentinels: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted(sentinels, key=text.index))


def _around_json(text: str, value: dict[str, Any]) -> tuple[str, str]:
    start = text.rindex("{", 0, min(map(text.index, KEYS)))
    found, stop = json.JSONDecoder().raw_decode(text, start)
    if found != value:
        raise ValueError("the arguments are no JSON object")
    return text[:start], text[stop:]
