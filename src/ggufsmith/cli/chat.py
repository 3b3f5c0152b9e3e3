"""`chat`."""

import contextlib
import json
import sys
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ggufsmith.cli.options import AnyModel, with_options
from ggufsmith.cli.running import (
    draft_options,
    load,
    loading_options,
    print_piece,
    sampling_options,
)
from ggufsmith.errors import Error, warn
from ggufsmith.files import read_any_json

if TYPE_CHECKING:
    from ggufsmith.runtime.generation import Result
    from ggufsmith.runtime.model import Model

_Message = dict[str, Any]

_HELP = "Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D leaves."
_ANSWER_ROOM = 512  # tokens kept free for an answer, but no more than a quarter of the context


@with_options(sampling_options, draft_options, loading_options)
def chat(
    model: AnyModel,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    max_tokens: Annotated[
        int | None, Option("-n", "--max-tokens", metavar="N", help="Most tokens in an answer.")
    ] = None,
    tools: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="A JSON list of tools in OpenAI's form. You type their results."
        ),
    ] = None,
    tool_choice: Annotated[
        str | None, Option(metavar="CHOICE", help="auto, required, or a tool's name.")
    ] = None,
    **options: Any,
) -> None:
    """Have a conversation in the terminal."""
    own = {
        "max_tokens": max_tokens,
        "tool_choice": tool_choice,
        "tools": tools and _read_tools(tools),
    }
    with load(model, options) as loaded:
        conversation = _Conversation(loaded, system, options | own)
        interactive = sys.stdin.isatty()
        if interactive:
            _enable_line_editing()
            print(_HELP, file=sys.stderr)
        while True:
            try:
                line = _read_line("\n> " if interactive else "")
                if line in ("/exit", "/quit"):
                    return
                if line == "/clear":
                    conversation.turns.clear()
                elif line in ("/help", "/?"):
                    print(_HELP, file=sys.stderr)
                elif line:
                    conversation.answer(line)
            except EOFError:
                print(end="\n" if interactive else "")
                return
            except (KeyboardInterrupt, Error) as trouble:
                if not interactive:
                    raise
                print(f"error: {trouble}" if isinstance(trouble, Error) else "", file=sys.stderr)


class _Conversation:
    def __init__(self, model: "Model", system: str | None, options: dict[str, Any]) -> None:
        self.turns: list[list[_Message]] = []  # each a question, and all up to its answer
        self._model = model
        self._opening = [{"role": "system", "content": system}] if system else []
        self._options = options
        # A missing template, or an option out of range, shows before anyone has typed a question.
        trial = [*self._opening, {"role": "user", "content": "Hi"}]
        model.chat(trial, stream=True, **options).close()

    def answer(self, text: str) -> None:
        """The user stands in for any tool that the model calls."""
        turn: list[_Message] = [{"role": "user", "content": text}]
        options = self._options
        while (result := self._reply(turn, options)).finish_reason == "tool_calls":
            turn.append(result.message)
            for call in result.tool_calls:
                print_piece(f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})\n")
                given = _read_line(f"result of {call.name}> " if sys.stdin.isatty() else "")
                turn.append({"role": "tool", "tool_call_id": call.id, "content": given})
            options = options | {"tool_choice": None}  # or it could never answer
        if result.text or result.finish_reason:
            self.turns.append([*turn, replace(result, tool_calls=[]).message])
        full = result.prompt_tokens + result.completion_tokens == self._model.context
        if result.finish_reason == "length" and full:
            warn(f"the answer is cut short: the context of {self._model.context:,} tokens is full")

    def _reply(self, turn: list[_Message], options: dict[str, Any]) -> "Result":
        kept = self._turns_that_fit(turn)
        stream = self._model.chat([*self._opening, *chain(*kept), *turn], stream=True, **options)
        if forgotten := len(self.turns) - len(kept):
            warn(
                f"the context of {self._model.context:,} tokens is filling up, so the model now "
                f"forgets the oldest {forgotten} of {len(self.turns)} exchanges"
            )
        self.turns, is_reasoning = kept, False
        try:
            for reasoning, text in stream.with_reasoning():
                is_reasoning = is_reasoning or bool(reasoning)
                print_piece(reasoning + "\n\n" * (is_reasoning and bool(text)), sys.stderr)
                is_reasoning = is_reasoning and not text
                print_piece(text)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():  # nobody is there to ask something else
                raise
        finally:
            stream.close()
            print_piece("\n" * is_reasoning, sys.stderr)
            print_piece("\n" * bool(stream.result.text or not stream.result.tool_calls))
        return stream.result

    def _turns_that_fit(self, turn: list[_Message]) -> list[list[_Message]]:
        """All, or else few enough for the next turns to fit too: forgetting costs the cache."""
        from ggufsmith.runtime.chat import Chat

        model, kept = self._model, self.turns
        most = model.context - min(self._options["max_tokens"] or _ANSWER_ROOM, model.context // 4)
        while kept:
            chat = Chat([*self._opening, *chain(*kept), *turn], tools=self._options["tools"])
            if len(chat.turn(model.tokenizer, model._format).prompt.ids(model.tokenizer)) <= most:
                break
            kept, most = kept[1:], model.context // 2
        return kept


def _read_tools(path: Path) -> Any:
    tools = read_any_json(path)
    return tools.get("tools", [tools]) if isinstance(tools, dict) else tools


def _read_line(prompt: str) -> str:
    try:
        return input(prompt).lstrip("\ufeff").strip()
    except UnicodeDecodeError as error:
        raise Error("it is not Unicode text", "send UTF-8", file="standard input") from error


def _enable_line_editing() -> None:
    with contextlib.suppress(ImportError):
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
