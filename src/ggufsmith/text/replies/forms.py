"""How a model writes the parts of a reply. One description serves the grammar and the parser.

Its texts are *marked*. A control token prints nothing and cannot be spelled, so each stands as one
surrogate, which no decoded text has. Three more surrogates stand for what varies from call to call.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

FIRST_MARK, MOST_MARKS = 0xDE00, 256
NAME, ID, NUMBER = "\udff0", "\udff1", "\udff2"  # the tool's, the call's, and its place
SLOT_PATTERNS = {ID: "[A-Za-z0-9]{9}", NUMBER: "[0-9]{1,4}"}
MARK = re.compile("([\ude00-\udfff])")


@dataclass(frozen=True)
class Thought:
    start: str  # neither has whitespace around it
    end: str
    gap: str  # the whitespace that follows
    answer_tags: tuple[str, ...] = ()  # the two that may enclose the answer after it
    recurs: bool = False  # the model may write `start` and `end` within its answer too


@dataclass(frozen=True)
class JsonArguments:
    """name, `before`, one JSON object, `after`."""

    before: str
    after: str

    def of(self, name: str) -> Self:
        return replace(self, before=self.before.replace(NAME, name))


@dataclass(frozen=True)
class TaggedArguments:
    """name, and then `none`, or else: `first`, key, value, `next`, key, value, ..., `last`."""

    none: str
    first: str
    next: str
    last: str
    text: tuple[str, str]  # around a string, which is written as it is
    other: tuple[str, str]  # around any other value
    quote: str  # if there is one, other values are not JSON: they have it, and bare keys
    sorts: bool  # keys come in alphabetical order, and not in the schema's

    def of(self, name: str) -> Self:
        return replace(
            self, none=self.none.replace(NAME, name), first=self.first.replace(NAME, name)
        )


@dataclass(frozen=True)
class CallForm:
    """`start`, call, `between`, call, ..., `end`. A call starts with the tool's name."""

    start: str
    arguments: JsonArguments | TaggedArguments
    between: str | None  # None: one call at a time
    end: str = ""


@dataclass(frozen=True)
class ReplyFormat:
    marks: Mapping[int, str]  # by token id
    thought: Thought | None
    answer_starts: tuple[str, ...]  # where a reply is a run of messages, each with a heading
    calls: tuple[CallForm, ...]  # the template's own comes first
    # What the template does with a chat. We do for it what it does not.
    lists_tools: bool
    writes_calls: bool
    reasoning_key: str = "reasoning_content"
    knows_calls: bool = False  # it may write a history's calls, even where we learn no form
    takes_json_text: bool = False  # as a call's arguments
    spellings: Mapping[str, str] = field(default_factory=dict)  # by mark

    def spelled(self, text: str) -> str:
        return MARK.sub(lambda mark: self.spellings.get(mark[0], ""), text)
