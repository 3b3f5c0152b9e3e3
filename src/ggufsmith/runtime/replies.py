"""Follows a completion token by token: what may come next, and which part of a reply each is."""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.errors import Error
from ggufsmith.runtime.params import CONSTRAINTS
from ggufsmith.text.replies.forms import CallForm, JsonArguments, ReplyFormat
from ggufsmith.text.replies.parser import Delta, Expectation, Phase, ReplyParser
from ggufsmith.text.replies.schemas import loosened
from ggufsmith.text.replies.tools import Offer, Schema, Tool, ToolCall
from ggufsmith.text.tokenizer import StreamDecoder

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from ggufsmith.runtime.constraints import Vocabulary

# Above a temperature of 1, a model that has drawn some nonsense goes on with nonsense, and hardly
# ever ends its string. It is lost once so many tokens surprise it by so much on average, which is
# over twice what sound text does; and then the string is closed.
_LOST_AFTER, _LOST_SURPRISE = 24, 7
PLAIN = ReplyFormat({}, None, (), (), lists_tools=False, writes_calls=False)


class Guide:
    """The grammars for the completions of one call: one for each phase in which it has any."""

    def __init__(
        self,
        options: Mapping[str, Any],
        vocabulary: Callable[[], "Vocabulary"],
        format: ReplyFormat = PLAIN,
        offer: Offer = Offer(),  # noqa: B008
        opening: Phase = "answer",
    ) -> None:
        given = [name for name in CONSTRAINTS if options.get(name) is not None]
        if len(given) > 1:
            raise Error(f"{' and '.join(given)} cannot both hold", "give only one")
        self.matchers: dict[Phase, LLMatcher] = {}
        self._format, self.has_schema = format, given == ["json_schema"]
        if given or offer.tools:
            self.vocabulary = vocabulary()
        if offer.tools:
            offer = self._compile_calls(offer)
        self.expectation = Expectation(format, offer, opening, bool(given) or offer.required)
        if self.expectation.is_bound:
            self._compile_starts({name: options[name] for name in given})

    @property
    def is_needed(self) -> bool:
        return bool(self.matchers or self.expectation.format.thought)

    def _compile_starts(self, given: Mapping[str, Any]) -> None:
        from ggufsmith.runtime.constraints import ANSWER, constraint_of
        from ggufsmith.text.replies.grammar import calls_rule
        from ggufsmith.text.replies.lark import Lark

        format, offer, opening = self._format, self.expectation.offer, self.expectation.opening
        compiled = self.vocabulary.compiled
        answer = next((constraint_of(*each) for each in given.items()), None)
        if answer:
            self.matchers["answer"] = compiled(answer.lark, answer.option)
        if opening == "answer":
            return
        lark, thought, forms = Lark(format), format.thought, format.calls if offer.tools else ()
        calls = {form: calls_rule(lark, form, offer) for form in forms}

        def ways(gap: str) -> str:
            spaces = {
                form: "" if gap else form.start.removesuffix(form.start.lstrip()) for form in forms
            }
            found = [f"{lark.literal(gap + spaces[form])} {calls[form]}" for form in forms]
            if answer and not offer.required:
                found.append(f"{lark.literal(gap + ''.join(format.answer_starts[:1]))} {ANSWER}")
            return " | ".join(found)

        starts: dict[Phase, str] = {"start": ways("")}
        if thought:
            starts["after"] = ways(thought.gap)
            starts["start"] += f" | {lark.literal(thought.start)}" * (opening == "start")
        for phase, rule in starts.items():
            self.matchers[phase] = compiled(lark.text(rule), "the reply", answer)

    def _compile_calls(self, offer: Offer) -> Offer:
        """Returns the offer as it is enforced."""
        try:
            self.matchers |= {
                form: self._calls(form, offer, "tools") for form in self._format.calls
            }
        except Error:
            offer = offer._replace(tools=tuple(map(self._enforceable, offer.tools)))
            self.matchers |= {
                form: self._calls(form, offer, "tools") for form in self._format.calls
            }
        return offer

    def _enforceable(self, tool: Tool) -> Tool:
        """Unless it is strict, each parameter whose schema fails may have any value."""

        def works(parameters: Schema) -> bool:
            try:
                alone = Offer((tool._replace(parameters=parameters),))
                self._calls(self._format.calls[0], alone, f"the parameters of {tool.name}")
            except Error:
                if tool.strict:
                    raise
                return False
            return True

        return (
            tool
            if works(tool.parameters)
            else tool._replace(parameters=loosened(tool.parameters, works))
        )

    def _calls(self, form: CallForm, offer: Offer, what: str) -> "LLMatcher":
        from ggufsmith.text.replies.grammar import calls_rule
        from ggufsmith.text.replies.lark import Lark

        lark = Lark(self._format)
        return self.vocabulary.compiled(lark.text(calls_rule(lark, form, offer)), what)


class Reply:
    """One completion's."""

    def __init__(self, guide: Guide, decoder: StreamDecoder, end_ids: Collection[int]) -> None:
        self._guide, self._decoder, self._end_ids = guide, decoder, list(end_ids)
        self._marks = guide.expectation.format.marks
        self._parser = ReplyParser(guide.expectation, self._enter)
        self.matcher: LLMatcher | None = None
        if guide.expectation.is_bound:
            decoder.keep_space()
        opening = guide.expectation.opening
        self._is_json = False
        self._surprises = deque[float](maxlen=_LOST_AFTER)  # of the last tokens, in nats
        self._enter("start" if opening == "closed" else opening, "")

    @property
    def calls(self) -> list[ToolCall]:
        return self._parser.calls

    @property
    def is_whole(self) -> bool:
        """Whether its grammar lets nothing follow."""
        return (
            self.matcher is not None and self.matcher.is_stopped() and self.matcher.is_accepting()
        )

    def allowed(self, size: int) -> NDArray[np.bool_] | None:
        """Which of `size` tokens may come next; None for all."""
        if self.matcher:
            from ggufsmith.runtime.constraints import allowed_by

            allowed = allowed_by(self.matcher, size, self._end_ids)
            if self._is_json and sum(self._surprises) > _LOST_AFTER * _LOST_SURPRISE:
                self._surprises.clear()
                closing = allowed & self._guide.vocabulary.starts_with_quote
                return closing if closing.any() else allowed
            return allowed
        if not self._guide.expectation.is_bound:
            return None
        allowed = np.ones(size, np.bool_)
        allowed[self._end_ids] = False  # it is reasoning, and still owes its answer
        return allowed

    def note_surprise(self, nats: float) -> None:
        """Of a token that was drawn hot, by the model's own probabilities."""
        self._surprises.append(nats)

    def push(self, token: int) -> Delta:
        if self.matcher:
            self.matcher.consume_token(token)
        return self._parser.push(self._marks.get(token) or self._decoder.push(token))

    def finish(self) -> Delta:
        return self._parser.push(self._decoder.flush(), last=True)

    def _enter(self, phase: Phase, text: str) -> bool:
        matcher = self._guide.matchers.get(phase)
        if matcher:
            matcher = matcher.deep_copy()
            if text and not matcher.consume_tokens(self._guide.vocabulary.ids(text, self._marks)):
                return False
            self._decoder.flush()  # half a character, which the grammar has not seen
        self.matcher = matcher
        self._is_json = (
            isinstance(phase.arguments, JsonArguments)
            if isinstance(phase, CallForm)
            else self._guide.has_schema
        )
        self._surprises.clear()
        return True
