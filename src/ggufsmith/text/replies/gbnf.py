"""llama.cpp's GBNF as a Lark grammar for llguidance, whose parser reads it.

GBNF goes character by character. llguidance is quick because it reads whole lexemes, each as far as
it goes, and never gives part of one back. So a grammar without recursion becomes a single lexeme,
which is exact. In any other, lexemes end at whitespace, which is read character by character.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import groupby
from typing import Any

from llguidance import gbnf_to_lark as nodes

from ggufsmith.text.replies.lark import Lark, escaped

_MOST_RULES = 1000
_CHARACTER = re.compile(r"(\\x\{\w+\}|\\.)|.", re.DOTALL)  # an escape, or any other
_BLANK = re.compile(r"(?: |\\[ntr])*|\[(?: |\\[ntr])+\]")  # a literal, or a class


def as_lark(gbnf: str) -> str:
    rules = _GbnfParser().parse(gbnf)
    if "root" not in rules:
        raise ValueError("it has no rule named root")
    if len(rules) > _MOST_RULES:
        raise ValueError(f"it has over {_MOST_RULES:,} rules")
    translation = _Translation({name: rule.alternatives for name, rule in rules.items()})
    root = nodes.RuleRefNode("root")
    write = translation.lexeme if translation.is_regular(root) else translation.rule
    return translation.lark.text(write(root))


class _GbnfParser(nodes.GrammarParser):
    def _parse_char(self, pos: Any) -> tuple[str, Any]:
        """As a pattern has it, since llguidance's own spelling loses digits."""
        character, after = super()._parse_char(pos)
        written = pos.text[pos.pos : after.pos]
        if len(written) > 2:
            return f"\\x{{{int(written[2:], 16):x}}}", after
        return escaped(character) if character in "&~\x7f" else character, after


class _Translation:
    def __init__(self, bodies: dict[str, Any]) -> None:
        self.lark, self._bodies = Lark(), bodies
        self._names: dict[tuple[str, bool], str] = {}
        self._reached = cache(self._reachable)
        # Rules may refer to each other so often that only remembering keeps these quick.
        self._recurs = cache(lambda name: any(x in self._reached(x) for x in self._reached(name)))
        self._rule_has_gap = cache(lambda name: self._has_gap(bodies[name]))

    def is_regular(self, node: Any) -> bool:
        return not any(map(self._recurs, _references(node)))

    def lexeme(self, node: Any) -> str:
        return self.lark.rule(self._written(node, True), terminal=True)

    def rule(self, node: Any) -> str:
        if self._is_lexeme(node):
            return self.lexeme(node)
        if not isinstance(node, nodes.SequenceNode):
            return self._written(node, False)
        parts: list[str] = []
        for is_lexeme, group in groupby(node.nodes, self._is_lexeme):
            run = list(group)
            parts += [self.lexeme(nodes.SequenceNode(run))] if is_lexeme else map(self.rule, run)
        return " ".join(parts)

    def _is_lexeme(self, node: Any) -> bool:
        return self.is_regular(node) and not self._has_gap(node)

    def _written(self, node: Any, in_lexeme: bool) -> str:
        inner: Callable[[Any], str] = (lambda x: self._written(x, True)) if in_lexeme else self.rule
        match node:
            case nodes.RuleRefNode(name=name):
                if (name, in_lexeme) not in self._names:
                    self._names[name, in_lexeme] = own = self.lark.rule(terminal=in_lexeme)
                    self.lark.complete(own, inner(self._bodies[name]))
                return self._names[name, in_lexeme]
            case nodes.RepetitionNode(max_times=0) | nodes.LiteralNode(value=""):
                return '""'
            case nodes.LiteralNode(value=text):
                return f"/{_CHARACTER.sub(lambda each: each[1] or escaped(each[0]), text)}/"
            case nodes.RepetitionNode(min_times=least, max_times=most):
                return f"({inner(node.node)}){{{least},{'' if most is None else most}}}"
            case nodes.SequenceNode():
                return " ".join(map(inner, node.nodes)) or '""'
            case nodes.AlternativeNode():
                return f"({' | '.join(map(inner, node.alternatives))})"
            case nodes.RegexNode(rx="."):
                return "/(?s:.)/"
        return str(node)

    def _has_gap(self, node: Any) -> bool:
        """Of a regular node: whether it has a run of whitespace, of a length that is open."""
        if isinstance(node, nodes.RuleRefNode):
            return self._rule_has_gap(node.name)
        is_open = isinstance(node, nodes.RepetitionNode | nodes.AlternativeNode)
        return (is_open and _is_blank(node)) or any(map(self._has_gap, node.children()))

    def _reachable(self, name: str) -> set[str]:
        found, waiting = set[str](), [name]
        while waiting:
            if (own := waiting.pop()) not in self._bodies:
                raise ValueError(f"it has no rule named {own}")
            new = set(_references(self._bodies[own])) - found
            found |= new
            waiting += new
        return found


def _references(node: Any) -> Iterator[str]:
    if isinstance(node, nodes.RuleRefNode):
        yield node.name
    for child in node.children():
        yield from _references(child)


def _is_blank(node: Any) -> bool:
    match node:
        case nodes.LiteralNode(value=text) | nodes.RegexNode(rx=text):
            return bool(_BLANK.fullmatch(text))
    return not isinstance(node, nodes.RuleRefNode) and all(map(_is_blank, node.children()))
