"""A chat's generation as OpenAI's message, or as the deltas that add up to one."""

from collections.abc import Iterable

from ggufsmith.runtime.generation import Generation
from ggufsmith.serve.choices import Choice, Json, spelling_of
from ggufsmith.serve.encoding import LongList
from ggufsmith.serve.requests import ChatBody
from ggufsmith.text.replies.parser import CallPiece
from ggufsmith.text.tokenizer import Tokenizer


class ChatChoice(Choice):
    def __init__(self, index: int, task: Generation, tokenizer: Tokenizer, body: ChatBody) -> None:
        super().__init__(index, task, tokenizer)
        self._streams, self._may_call = bool(body.stream), body.may_call
        self._shows_reasoning = body.include_reasoning is not False

    def _content(self, new: slice) -> Json:
        key, logprobs = "delta" if self._streams else "message", self._logprobs(new)
        if logprobs is None:
            return {key: self._message(new), "logprobs": None}
        entries = LongList(
            self._entry(entry.token, entry.logprob)
            | {"top_logprobs": [self._entry(*pair) for pair in entry.top.items()]}
            for entry in logprobs
        )
        return {key: self._message(new), "logprobs": {"content": entries}}

    def _message(self, new: slice) -> Json:
        task, tokens = self.task, range(new.start, new.stop)
        asides = [task.asides[i] for i in tokens if i in task.asides] if task.asides else []
        reasoning = "".join(aside.reasoning for aside in asides) if self._shows_reasoning else ""
        calls = _joined(piece for aside in asides for piece in aside.calls)
        if not self._streams:
            calls = calls[: len(task.tool_calls)]  # without one that the limit cut short
        # Clients add up the deltas, and one empty string would make a null content empty.
        may_be_null = bool(task.tool_calls) if self.finished else self._may_call or bool(reasoning)
        message: Json = {} if new.start else {"role": "assistant"}
        message["content"] = self._text(new) or (None if may_be_null else "")
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = LongList(map(self._call, calls))
        return message

    def _call(self, piece: CallPiece) -> Json:
        call: Json = {"index": piece.place} if self._streams else {}
        if piece.id is None:
            return call | {"function": {"arguments": piece.arguments}}
        function = {"name": piece.name, "arguments": piece.arguments}
        return call | {"id": piece.id, "type": "function", "function": function}

    def _entry(self, token: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token))
        return {"token": spelling_of(self._tokenizer, token), "logprob": logprob, "bytes": data}


def _joined(pieces: Iterable[CallPiece]) -> list[CallPiece]:
    """One for each call."""
    calls: dict[int, list[CallPiece]] = {}
    for piece in pieces:
        calls.setdefault(piece.place, []).append(piece)
    return [own[0]._replace(arguments="".join(x.arguments for x in own)) for own in calls.values()]
