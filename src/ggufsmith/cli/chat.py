"""`chat`."""

import contextlib
import sys
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ggufsmith.cli.options import AnyModel, with_options
from ggufsmith.cli.running import load, loading_options, print_piece, sampling_options
from ggufsmith.errors import Error, warn

if TYPE_CHECKING:
    from ggufsmith.runtime.model import Model

_HELP = "Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D leaves."
_ANSWER_ROOM = 512  # tokens kept free for an answer, but no more than a quarter of the context


@with_options(sampling_options, loading_options)
def chat(
    model: AnyModel,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    max_tokens: Annotated[
        int | None, Option("-n", "--max-tokens", metavar="N", help="Most tokens in an answer.")
    ] = None,
    **options: Any,
) -> None:
    """Have a conversation in the terminal."""
    with load(model, options) as loaded:
        conversation = _Conversation(loaded, system, options | {"max_tokens": max_tokens})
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
        self.turns: list[dict[str, str]] = []  # questions and answers, in pairs
        self._model = model
        self._opening = [{"role": "system", "content": system}] if system else []
        self._options = options
        # A missing template, or an option out of range, shows before anyone has typed a question.
        trial = [*self._opening, {"role": "user", "content": "Hi"}]
        model.chat(trial, stream=True, **options).close()

    def answer(self, text: str) -> None:
        question = {"role": "user", "content": text}
        kept = self._turns_that_fit(question)
        stream = self._model.chat([*self._opening, *kept, question], stream=True, **self._options)
        if forgotten := (len(self.turns) - len(kept)) // 2:
            warn(
                f"the context of {self._model.context:,} tokens is filling up, so the model now "
                f"forgets the oldest {forgotten} of {len(self.turns) // 2} exchanges"
            )
        try:
            for piece in stream:
                print_piece(piece)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():  # nobody is there to ask something else
                raise
        finally:
            stream.close()
            print(flush=True)
        result = stream.result
        self.turns = kept
        if result.text or result.finish_reason:
            self.turns += [question, {"role": "assistant", "content": result.text}]
        full = result.prompt_tokens + result.completion_tokens == self._model.context
        if result.finish_reason == "length" and full:
            warn(f"the answer is cut short: the context of {self._model.context:,} tokens is full")

    def _turns_that_fit(self, question: dict[str, str]) -> list[dict[str, str]]:
        """All, or else few enough for the next turns to fit too: forgetting costs the cache."""
        context = self._model.context
        most = context - min(self._options["max_tokens"] or _ANSWER_ROOM, context // 4)
        kept = self.turns
        while kept:
            if len(self._model.tokenizer.encode_chat([*self._opening, *kept, question])) <= most:
                break
            kept, most = kept[2:], context // 2
        return kept


def _read_line(prompt: str) -> str:
    try:
        return input(prompt).lstrip("\ufeff").strip()
    except UnicodeDecodeError as error:
        raise Error("it is not Unicode text", "send UTF-8", file="standard input") from error


def _enable_line_editing() -> None:
    with contextlib.suppress(ImportError):
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
