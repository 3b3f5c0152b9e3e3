"""Holds a completion to a schema, a pattern, a choice or a grammar, through llguidance's masks."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import llguidance
import numpy as np
from llguidance import LLMatcher
from llguidance.gbnf_to_lark import is_lark_syntax
from numpy.typing import NDArray

from ggufsmith.errors import Error
from ggufsmith.runtime.params import MOST_CHOICES
from ggufsmith.text.replies.forms import MARK
from ggufsmith.text.replies.gbnf import as_lark
from ggufsmith.text.replies.lark import Lark, json_rule
from ggufsmith.text.replies.schemas import closed, plain
from ggufsmith.text.tokenizer import Tokenizer, check_unicode

ANSWER = "@answer"  # in a Lark grammar: the constraint that is compiled with it
_MOST_CHARACTERS = 1 << 20
_MOST_GBNF = 1 << 17  # which is read in Python
_IN_OUR_WORDS = {
    "coerce_one_of": "a value may fit two branches of a oneOf, as only anyOf allows",
    "NoExtensionBias": "no text fits it",
}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Constraint(NamedTuple):
    option: str
    lark: str


def constraint_of(option: str, given: Any) -> Constraint:
    if option == "json_schema":
        return Constraint(option, f"start: {json_rule(closed(plain(given, option)))}")
    if option == "choice":
        if isinstance(given, str) or not (isinstance(given, Collection) and given):
            raise Error(f"choice cannot be {given!r:.40}", "give a list of strings")
        if len(given) > MOST_CHOICES:
            raise Error(f"choice has over {MOST_CHOICES:,} strings", "give fewer")
        lark = Lark()
        texts = " | ".join(lark.literal(_text(option, each)) for each in given)
        return Constraint(option, lark.text(lark.rule(texts, terminal=True)))
    if option == "regex":
        pattern = given.pattern if isinstance(given, re.Pattern) and given.flags == re.U else given
        with_plain_digits = llguidance.regex_to_lark(_text(option, pattern), "d")
        return Constraint(option, f"start: /{with_plain_digits}/")
    text = _text(option, given)
    if "::=" in text and len(text) > _MOST_GBNF:
        raise Error(f"the grammar has over {_MOST_GBNF:,} characters", "make it smaller")
    try:
        return Constraint(option, text if is_lark_syntax(text) else as_lark(text))
    except Exception as error:  # which is all that its parser raises
        raise Error(
            f"the grammar is neither GBNF nor Lark: {_line(error)}", "correct it"
        ) from error


class Vocabulary:
    """A tokenizer as llguidance reads one. No text stands for a control token or an end token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, ends = tokenizer, tokenizer.stop_ids
        printed = [b"" if id in ends else tokenizer._printed(id) for id in range(len(tokenizer))]
        # Which tokens end a text is for each completion to say, so llguidance gets one of its own.
        self.eos_token_id, self.bos_token_id = len(printed), None
        self.special_token_ids = [id for id, text in enumerate([*printed, b""]) if not text]
        self.tokens = [text or b"<%d>" % id for id, text in enumerate([*printed, b""])]
        self.starts_with_quote = np.array([text.startswith(b'"') for text in printed])
        self.native = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, text: str) -> list[int]:
        """Where a grammar leaves no choice of text, the model gets its usual tokens for it."""
        ids = self._tokenizer._encoder.encode(check_unicode(text), False, continues=True)
        is_exact = b"".join(self.tokens[id] for id in ids) == text.encode()
        return ids if is_exact or not hasattr(self, "native") else self.native.greedy_tokenize(text)

    def compiled(self, lark: str, what: str, answer: Constraint | None = None) -> LLMatcher:
        grammars = [{"name": "reply", "lark_grammar": lark}]
        grammars += [{"name": ANSWER[1:], "lark_grammar": answer.lark}] if answer else []
        text = json.dumps({"grammars": grammars})
        if len(text) > 8 * _MOST_CHARACTERS:
            raise Error(f"{what} is too large to enforce", "make it smaller")
        matcher = LLMatcher(self.native, text, log_level=0, limits=_LIMITS)
        (trial := matcher.deep_copy()).compute_bitmask()
        if trial.is_error():
            cause = f"{what} cannot be enforced: {_line(trial.get_error())}"
            raise Error(cause, "change that part, or leave it out")
        return matcher

    def ids(self, marked: str, marks: Mapping[int, str]) -> list[int]:
        by_mark = {mark: [id] for id, mark in marks.items()}
        pieces = filter(None, MARK.split(marked))
        return [id for x in pieces for id in by_mark.get(x) or self.native.greedy_tokenize(x)]


def allowed_by(matcher: LLMatcher, size: int, end_ids: Sequence[int]) -> NDArray[np.bool_]:
    """[size]: which tokens may come next."""
    bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    if matcher.is_error():
        cause = f"the grammar cannot go on: {_line(matcher.get_error())}"
        raise Error(cause, "make the schema or the grammar simpler")
    allowed = np.unpackbits(bits, count=size, bitorder="little").view(np.bool_)
    allowed[end_ids] = matcher.is_accepting()
    return allowed


def _text(option: str, given: Any) -> str:
    if not isinstance(given, str):
        raise Error(f"{option} cannot have {given!r:.40}", "give a string")
    if len(given) > _MOST_CHARACTERS:
        raise Error(f"{option} has over {_MOST_CHARACTERS:,} characters", "make it smaller")
    return check_unicode(given)


def _line(error: object) -> str:
    """Without llguidance's place in a grammar that the user never saw, or its copy of that."""
    lines = (line.strip() for line in str(error).splitlines())
    said = " ".join(line for line in lines if line and not re.match(r"\d* *\||\^", line))
    said = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", said)
    return next((words for sign, words in _IN_OUR_WORDS.items() if sign in said), said)[:300]
