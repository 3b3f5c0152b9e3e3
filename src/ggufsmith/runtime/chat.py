"""From a chat, with its tools, to a prompt and to what the reply may hold."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ggufsmith.errors import Error
from ggufsmith.text.replies.forms import ReplyFormat
from ggufsmith.text.replies.history import prompt_of
from ggufsmith.text.replies.parser import Phase
from ggufsmith.text.replies.schemas import as_parameters, plain
from ggufsmith.text.replies.tools import Offer, ToolChoice, offered
from ggufsmith.text.tokenizer import ChatPrompt, Messages, Tokenizer, Variables


class Turn(NamedTuple):
    prompt: ChatPrompt
    format: ReplyFormat
    offer: Offer
    opening: Phase
    ends_with_question: bool


@dataclass(frozen=True)
class Chat:
    messages: Messages
    variables: Variables | None = None
    tools: Any = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True
    continue_final_message: bool = False

    def turn(self, tokenizer: Tokenizer, format: ReplyFormat, stops: Any = ()) -> Turn:
        listed, offer = offered(self.tools, self.tool_choice, self.parallel_tool_calls is not False)
        own = (
            t._replace(parameters=as_parameters(plain(t.parameters, t.name))) for t in offer.tools
        )
        offer, continues = offer._replace(tools=tuple(own)), bool(self.continue_final_message)
        if continues and offer.required:
            raise Error("continue_final_message cannot require a tool", "leave one of them out")
        prompt = prompt_of(tokenizer, format, self.messages, listed, self.variables, continues)
        stops = stops if isinstance(stops, list | tuple | set) else [stops]
        if format.thought and any(
            format.spelled(format.thought.end) in str(stop) for stop in stops
        ):
            format = replace(format, thought=None)  # the caller is after the reasoning itself
        last = self.messages[-1] if isinstance(self.messages[-1], Mapping) else {}
        opening = _opening(
            str(last.get("content")) if continues else prompt.text, format, continues
        )
        return Turn(prompt, format, offer, opening, last.get("role") == "user")


def _opening(prompt: str, format: ReplyFormat, continues: bool) -> Phase:
    """Many templates open the reasoning themselves, and close it again to turn it off.
    Of a chat that `continues`, the prompt is its last message."""
    if not format.thought:
        return "answer" if continues else "start"
    start, end = map(format.spelled, (format.thought.start, format.thought.end))
    _, opened, rest = prompt.rpartition(start)
    if continues:
        return "thought" if opened and end not in rest else "answer"
    if opened and rest.strip() in ("", end):
        return "closed" if rest.strip() else "thought"
    return "start"
