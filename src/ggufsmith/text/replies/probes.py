"""Asks a chat template how it writes an assistant's message, and cuts the answers into pieces."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from ggufsmith.errors import Error
from ggufsmith.text.replies.forms import FIRST_MARK, MARK, MOST_MARKS
from ggufsmith.text.template import TOO_SLOW
from ggufsmith.text.tokenizer import Tokenizer

QUESTION, ANSWER, THOUGHT = "Zqquestion", "Zqanswer", "Zqthought"
NAMES, IDS = ("zqfirst", "zqsecond"), ("zqidfirst", "zqidlater")
KEYS = "zqkeyb", "zqkeya"  # not in alphabetical order
_LONGEST = 4000  # characters, from the question on
# A marker is never cut, though two of them may start alike.
_ATOM = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]|\w+|.", re.DOTALL)
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool.",
            "parameters": {
                "type": "object",
                "properties": {key: {"type": "string", "description": "A text."} for key in KEYS},
                "required": [],
            },
        },
    }
    for name in NAMES
]


class Prober:
    """Each text that it gives is marked, and is None where the template refuses."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.marks: dict[int, str] = {}
        self.spellings: dict[str, str] = {}
        self._is_endless = False
        self.lists_tools = NAMES[1] in (self._render([], True, True) or "")

    def after_question(self, *messages: dict[str, Any], opens: bool = False) -> str | None:
        text = self._render(messages, opens, self.lists_tools) or ""
        _, question, rest = text.rpartition(QUESTION)
        return self.marked(rest) if question and len(rest) <= _LONGEST else None

    def marked(self, text: str) -> str:
        tokenizer = self.tokenizer
        ids = set(tokenizer.encode(text, add_special=False))
        silent = {id for id in ids if id in tokenizer.stop_ids or not tokenizer._printed(id)}
        for id in sorted(silent, key=lambda id: (-len(tokenizer.token_bytes(id)), id)):
            spelling = tokenizer.token_bytes(id).decode(errors="replace")
            if spelling and spelling in text and len(self.marks) < MOST_MARKS:
                mark = self.marks.setdefault(id, chr(FIRST_MARK + len(self.marks)))
                self.spellings[mark], text = spelling, text.replace(spelling, mark)
        return text

    def before_stop(self, text: str) -> str:
        stops = {mark for id, mark in self.marks.items() if id in self.tokenizer.stop_ids}
        return "".join(takewhile(lambda character: character not in stops, text))

    def _render(self, messages: Sequence[Any], opens: bool, tools: bool) -> str | None:
        variables = {"enable_thinking": True, **({"tools": _TOOLS} if tools else {})}
        chat = [{"role": "user", "content": QUESTION}, *messages]
        try:
            return (
                None
                if self._is_endless
                else self.tokenizer.render_chat(chat, opens, variables=variables)
            )
        except Error as error:
            self._is_endless = TOO_SLOW in error.cause
            return None


def assistant(content: str = "", **fields: Any) -> dict[str, Any]:
    return {"role": "assistant", "content": content, **fields}


def atoms(text: str) -> list[str]:
    return _ATOM.findall(text)


def is_marker(atom: str) -> bool:
    return bool(MARK.match(atom)) or (len(atom) > 2 and atom[0] in "<[")


def common_start(*texts: str) -> str:
    return _common(list(map(atoms, texts)))


def common_end(*texts: str) -> str:
    return _common([[atom[::-1] for atom in reversed(atoms(text))] for text in texts])[::-1]


def around(text: str | None, *sentinels: str) -> list[str]:
    """What lies before, between and after them. Raises ValueError unless they come in order."""
    pieces, rest = [], text or ""
    for sentinel in sentinels:
        piece, rest = rest.split(sentinel, 1)
        pieces.append(piece)
    return [*pieces, rest]


def _common(lists: list[list[str]]) -> str:
    alike = takewhile(lambda column: len(set(column)) == 1, zip(*lists, strict=False))
    return "".join(column[0] for column in alike)
