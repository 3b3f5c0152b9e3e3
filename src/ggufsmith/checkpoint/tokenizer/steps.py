"""A tokenizer's steps, from its file or from its class, and the `Rules` that they amount to."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ggufsmith.text.rules import SPACE, Rules
from ggufsmith.text.splits import (
    BLOOM_WORDS,
    CONTRACTION,
    DIGIT,
    GPT2_WORDS,
    NUMBER,
    SPLITS,
    WHITESPACE,
)


@dataclass(frozen=True)
class Steps:
    """The normalizer and pre-tokenizer, in tokenizer.json's form and out of their sequences."""

    normalizers: list[dict[str, Any]]
    pre_tokenizers: list[dict[str, Any]]
    ignore_merges: bool = False

    @classmethod
    def of(cls, content: Mapping[str, Any]) -> "Steps":
        return cls(
            list(flattened(content.get("normalizer"), "normalizers")),
            list(flattened(content.get("pre_tokenizer"), "pretokenizers")),
            bool(content["model"].get("ignore_merges")),
        )

    @property
    def byte_level(self) -> bool:
        return any(step["type"] == "ByteLevel" for step in self.pre_tokenizers)

    @property
    def word_piece(self) -> bool:
        return any(step["type"] == "BertPreTokenizer" for step in self.pre_tokenizers)

    @property
    def spells_spaces(self) -> bool:
        """Whether they are of one of the two kinds at all."""
        metaspace = any(step["type"] == "Metaspace" for step in self.pre_tokenizers)
        return self.byte_level or metaspace or _ESCAPE_SPACES in self.normalizers

    @property
    def only_escapes_spaces(self) -> bool:
        """Whether they are SentencePiece's, and put no space in front of a text."""
        with suppress(UnknownRuleError):
            return not self.byte_level and recognize(self).space_prefix == "none"
        return False

    def splits_as(self, pre: str) -> bool:
        with suppress(UnknownRuleError):
            return recognize(self).pre == pre
        return False


class UnknownRuleError(Exception):
    """Steps that no `Rules` expresses. The message is their JSON."""

    def __init__(self, steps: object) -> None:
        super().__init__(json.dumps(steps, ensure_ascii=False)[:600])


def flattened(step: Any, children: str) -> Iterator[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        for child in step[children]:
            yield from flattened(child, children)
    elif step:
        yield step


_PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}
_ESCAPE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_NFC = {"type": "NFC"}
_PREFIXES = {"always": "missing", "first": "first", "never": "none"}  # by Metaspace's scheme
QWEN_SPLITS = {"Qwen2": "qwen2", "Qwen3_5": "qwen35"}  # by class
# Other ways in which files write parts of the same patterns.
_SPELLINGS = {
    "\r": r"\r",
    "\n": r"\n",
    DIGIT + "{1}": DIGIT,
    "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": CONTRACTION,
    "'(?i:[sdmt]|ll|ve|re)": CONTRACTION,
    r"]?+\p{L}": r"]?\p{L}",
    r"]++[\r\n]": r"]+[\r\n]",
    r"\s*[\r\n]|\s+(?!\S)|\s+": WHITESPACE,
    r" ?[^(\s|[.,!?…。，、।۔،])]+": BLOOM_WORDS,
}


def _metaspace(prepend_scheme: str) -> dict[str, Any]:
    return {
        "type": "Metaspace",
        "replacement": SPACE,
        "prepend_scheme": prepend_scheme,
        "split": False,
    }


def byte_level_steps(patterns: Sequence[str], add_prefix_space: bool) -> list[dict[str, Any]]:
    steps: list[dict[str, Any]] = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in patterns
        if pattern != GPT2_WORDS
    ]
    last = {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": True,
        "use_regex": GPT2_WORDS in patterns,
    }
    return [*steps, last]


def class_steps(name: str, settings: Mapping[str, Any]) -> Steps:
    prefix = settings.get("add_prefix_space")
    if name in ("GPT2", "GPTNeoX"):
        return Steps(
            [_NFC] if name == "GPTNeoX" else [], byte_level_steps([GPT2_WORDS], bool(prefix))
        )
    if name in QWEN_SPLITS:
        return Steps([_NFC], byte_level_steps(SPLITS[QWEN_SPLITS[name]].patterns, bool(prefix)))
    if name == "Gemma":
        return Steps([_ESCAPE_SPACES], [])
    if prefix is not None and not prefix:
        return Steps([], [_metaspace("never")])
    legacy = name == "Llama" and settings.get("legacy")
    return Steps([], [_metaspace("always" if legacy else "first")])


def sentencepiece_steps(add_dummy_prefix: bool, legacy: bool) -> Steps:
    if add_dummy_prefix and legacy:
        return Steps([_PREPEND_SPACE, _ESCAPE_SPACES], [])
    return Steps([_ESCAPE_SPACES], [_metaspace("first")] if add_dummy_prefix else [])


def recognize(steps: Steps) -> Rules:
    rules = Rules(whole_words=steps.ignore_merges)
    for step in steps.normalizers:
        if step == _NFC:
            rules = replace(rules, nfc=True)
        elif step == _PREPEND_SPACE and not steps.byte_level and rules.space_prefix == "none":
            rules = replace(rules, space_prefix="always")
        elif step == _ESCAPE_SPACES and not steps.byte_level:
            rules = replace(rules, early_escape=True)
        else:
            raise UnknownRuleError(step)
    recognize_cuts = _recognize_byte_level if steps.byte_level else _recognize_sentencepiece
    return recognize_cuts(steps.pre_tokenizers, rules)


def _recognize_byte_level(steps: list[dict[str, Any]], rules: Rules) -> Rules:
    patterns = []
    for step in steps:
        if step["type"] == "ByteLevel" and step is steps[-1]:
            patterns += [GPT2_WORDS] if step.get("use_regex", True) else []
        elif step["type"] == "Digits":
            patterns.append(DIGIT if step.get("individual_digits") else NUMBER)
        elif step["type"] == "Split" and (pattern := _isolated(step)):
            patterns.append(pattern)
        else:
            raise UnknownRuleError(step)
    pre = next((name for name, split in SPLITS.items() if list(split.patterns) == patterns), None)
    prefixed = steps[-1].get("add_prefix_space")
    if pre is None or (prefixed and len(steps) > 1):  # there, every word would get a space
        raise UnknownRuleError(steps)
    return replace(rules, pre=pre, space_prefix="missing" if prefixed else "none")


def _isolated(step: Mapping[str, Any]) -> str:
    """The pattern of a split that keeps all the text, in our spelling; or nothing."""
    pattern = step["pattern"].get("Regex", "")
    for theirs, ours in _SPELLINGS.items():
        pattern = pattern.replace(theirs, ours)
    # Keeping only the matches is the same, where every character is in one.
    matches_all = pattern == GPT2_WORDS or (DIGIT in pattern and pattern.endswith(WHITESPACE))
    keeps_matches = step["behavior"] == "Removed" and step["invert"] and matches_all
    return pattern if step["behavior"] == "Isolated" or keeps_matches else ""


def _cuts_at_spaces(step: Mapping[str, Any]) -> bool:
    """And keeps all else."""
    is_cut = step["type"] == "Split" and step["pattern"] == {"String": " "}
    return is_cut and not (step["behavior"] == "Removed" and step["invert"])


def _recognize_sentencepiece(steps: list[dict[str, Any]], rules: Rules) -> Rules:
    if sum(step["type"] == "Metaspace" for step in steps) > 1:
        raise UnknownRuleError(steps)
    escaped = rules.early_escape
    for step in steps:
        if step["type"] == "Metaspace" and step["replacement"] == SPACE:
            escaped = True
            rules = replace(rules, cut_at_spaces=step.get("split", True))
            scheme = step.get("prepend_scheme", "always")
            prefix = _PREFIXES[scheme] if step.get("add_prefix_space", True) else "none"
            if rules.space_prefix == "none":
                rules = replace(rules, space_prefix=prefix)
            else:
                rules = replace(rules, late_prefix=prefix == "missing")
        elif not (escaped and _cuts_at_spaces(step)):  # as Gemma does, when none is left
            raise UnknownRuleError(step)
    if not escaped:
        raise UnknownRuleError({"pre_tokenizer": steps or None})
    return rules
