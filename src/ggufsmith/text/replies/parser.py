"""Sets a reply's reasoning, answer and tool calls apart as it is written, however it is cut."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from ggufsmith.text.replies.arguments import loaded, read_arguments
from ggufsmith.text.replies.forms import MARK, CallForm, JsonArguments, ReplyFormat
from ggufsmith.text.replies.probes import atoms, is_marker
from ggufsmith.text.replies.reader import SPACES, Reader, Reading, pattern_of
from ggufsmith.text.replies.tools import Offer, ToolCall, new_call_id

# Where a reply stands: at its start, or at one where the prompt has closed the reasoning; in its
# reasoning, or just after that; in its answer; or in calls of some form.
Phase = Literal["start", "closed", "thought", "after", "answer"] | CallForm
# Is told of each new phase, and of the text that has been written in it so far. It answers whether
# that text is sound.
Gate = Callable[[Phase, str], bool]


class CallPiece(NamedTuple):
    place: int  # among the reply's calls
    arguments: str  # the next part of their JSON
    id: str | None = None  # these two come with a call's first piece
    name: str | None = None


@dataclass
class Delta:
    """What one token adds."""

    text: str = ""
    reasoning: str = ""
    calls: list[CallPiece] = field(default_factory=list)


@dataclass(frozen=True)
class Expectation:
    """What the replies to one prompt may hold."""

    format: ReplyFormat
    offer: Offer
    opening: Phase  # "answer": past any heading, as when the prompt has its first words
    is_bound: bool  # a grammar holds from the start, and so the answer is taken as it is

    @cached_property
    def triggers(self) -> dict[str, CallForm]:
        """Patterns by which a call is known at the start of a message."""
        return {
            SPACES + pattern_of(trigger): form
            for form in (self.format.calls if self.offer.tools else ())
            for trigger in self._triggers(form)
        }

    @cached_property
    def inner_triggers(self) -> dict[str, CallForm]:
        """Those with a marker, which count in the middle of an answer too."""
        forms = self.triggers.items()
        return {
            pattern: form for pattern, form in forms if _marker(form.start) or form.start[0] == "<"
        }

    @cached_property
    def thought_triggers(self) -> dict[str, CallForm]:
        """Models with tagged arguments may go from their reasoning straight into a call."""
        forms = self.format.calls[:1] if self.offer.tools else ()
        return {
            SPACES + pattern_of(form.start.lstrip()): form
            for form in forms
            if not isinstance(form.arguments, JsonArguments) and len(atoms(form.start.strip())) > 1
        }

    def _triggers(self, form: CallForm) -> list[str]:
        format, start, marker = self.format, form.start.lstrip(), _marker(form.start)
        others = [*format.answer_starts, *([format.thought.start] if format.thought else [])]
        if marker and not any(other.startswith(marker) for other in others):
            return [marker]
        if start.startswith(("{", "[")) or any(other.startswith(start) for other in others):
            # An answer may start so too.
            own = form.arguments
            following = own.before if isinstance(own, JsonArguments) else own.first
            return [start + tool.name + following[:1] for tool in self.offer.tools]
        return [start]


class ReplyParser:
    def __init__(self, expectation: Expectation, gate: Gate) -> None:
        self.calls: list[ToolCall] = []  # those that are whole
        self._expectation, self._format, self._gate = expectation, expectation.format, gate
        self._reader, self._delta = Reader(), Delta()
        self._closing_tags: list[str] = []  # of an answer that opened with one
        self._reading = self._reply()

    def push(self, marked: str, last: bool = False) -> Delta:
        self._reader.text += marked
        self._reader.is_over = last
        self._delta = Delta()
        next(self._reading, None)
        return self._delta

    def _reply(self) -> Reading[None]:
        phase = self._expectation.opening
        while not isinstance(phase, CallForm):
            if phase == "thought":
                phase = yield from self._thought()
            elif phase == "answer":
                phase = yield from self._answer()
            else:
                phase = yield from self._heading(phase)
        yield from self._calls(phase)

    def _heading(self, phase: Phase) -> Reading[Phase]:
        expectation, reader, thought = self._expectation, self._reader, self._format.thought
        starts: dict[str, Phase] = {
            SPACES + pattern_of(x): "answer" for x in self._format.answer_starts
        }
        if thought and (phase == "start" or not expectation.is_bound):
            starts[SPACES + pattern_of(thought.start)] = "thought"
        starts |= expectation.triggers
        if not expectation.is_bound and phase == "after":
            yield from reader.skip_blank_lines()
            if thought and thought.answer_tags:
                opening, *closing = map(pattern_of, thought.answer_tags)
                if length := (yield from reader.starts_with([opening]))[1]:
                    reader.take(length)
                    self._closing_tags = closing
        pattern, length = yield from reader.starts_with(starts)
        if pattern is None and self._has_odd_heading():
            _, length = yield from reader.until([self._format.answer_starts[0][-1]], lambda _: None)
        found = starts.get(pattern or "", "answer")
        if isinstance(found, CallForm):
            return found if self._enters_calls(found) else "answer"
        reader.take(length)
        return found

    def _has_odd_heading(self) -> bool:
        """One that opens with the control token of an answer's, and is none that we know."""
        usual = "".join(self._format.answer_starts[:1])
        is_bracketed = len(usual) > 1 and MARK.match(usual) and MARK.match(usual[-1])
        return bool(is_bracketed) and self._reader.text.startswith(usual[0])

    def _thought(self) -> Reading[Phase]:
        reader, thought = self._reader, self._format.thought
        assert thought
        self._gate("thought", "")
        yield from reader.skip_blank_lines()
        calls = self._expectation.thought_triggers
        while True:
            ends = [SPACES + pattern_of(thought.end), *calls]
            pattern, length = yield from reader.until(ends, self._reason)
            if pattern not in calls:
                break
            if self._enters_calls(calls[pattern]):
                return calls[pattern]
            self._reason(reader.take(length))
        reader.take(length)
        if not self._gate("after", reader.text):  # the same token went on with something else
            reader.text = ""
            self._gate("after", "")
        if self._expectation.is_bound:
            yield from reader.one_of([thought.gap])
        return "after"

    def _answer(self) -> Reading[Phase]:
        reader, format, ends = self._reader, self._format, dict[str, Phase]()
        if not self._expectation.is_bound:
            ends |= self._expectation.inner_triggers
            ends |= dict.fromkeys(self._closing_tags, "answer")
            if (thought := format.thought) and thought.recurs:
                ends |= {pattern_of(thought.start): "thought", pattern_of(thought.end): "answer"}
            elif thought and format.answer_starts:  # its end ends any message, then
                ends[pattern_of(thought.end)] = "after"
        while True:
            pattern, length = yield from reader.until(ends, self._say)
            if not isinstance(found := ends[pattern], CallForm):
                reader.take(length)
                return found
            if self._enters_calls(found):
                return found
            self._say(reader.take(length))  # it only mentions the marker

    def _enters_calls(self, form: CallForm) -> bool:
        if enters := self._gate(form, self._reader.text.lstrip()):
            self._reader.text = self._reader.text.lstrip()
        return enters

    def _calls(self, form: CallForm) -> Reading[None]:
        reader, tools = self._reader, {tool.name: tool for tool in self._expectation.offer.tools}
        yield from reader.one_of([form.start.lstrip()])
        while True:
            name = yield from reader.one_of(tools)
            id, pieces = new_call_id(), list[str]()
            self._delta.calls.append(CallPiece(len(self.calls), "", id, name))

            def write(text: str, pieces: list[str] = pieces) -> None:
                pieces.append(text)
                self._delta.calls += [CallPiece(len(self.calls), text)] if text else []

            yield from read_arguments(reader, form.arguments.of(name), tools[name], write)
            self.calls.append(ToolCall(id, name, loaded("".join(pieces))))
            after = form.arguments.after if isinstance(form.arguments, JsonArguments) else ""
            yield from reader.one_of([after + form.between] if form.between else [])

    def _say(self, text: str) -> None:
        self._delta.text += MARK.sub("", text)

    def _reason(self, text: str) -> None:
        self._delta.reasoning += MARK.sub("", text)


def _marker(start: str) -> str:
    """The control token or tag that a form starts with, if it has one."""
    first = atoms(start.lstrip())[0]
    return first if is_marker(first) else ""
