"""The tokenizer that a GGUF's keys describe."""

import codecs
import functools
import itertools
import json
import operator
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ggufsmith.container import Weights, scalar
from ggufsmith.errors import Error
from ggufsmith.text.encoder import Encoder
from ggufsmith.text.keys import ADDED_TYPES, CHAT_TEMPLATE, SPECIAL_TYPES, TokenType
from ggufsmith.text.merging import BYTE_ALPHABET
from ggufsmith.text.rules import SPACE
from ggufsmith.text.stops import stop_ids_of
from ggufsmith.text.table import TokenTable
from ggufsmith.text.template import render_template

Messages = Sequence[Mapping[str, Any]]
Variables = Mapping[str, Any]

_BYTE_OF = {symbol: byte for byte, symbol in enumerate(BYTE_ALPHABET)}
_PRIVATE_USE = re.compile("[\U000f0000-\U000ffffd]")
_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """Text to token ids and back, and chats to prompts. Threads may share one."""

    def __init__(self, weights: Weights) -> None:
        self._table = table = TokenTable(weights)
        self._strips_space = not table.byte_level and table.rules.space_prefix != "none"
        self.bos_id: int | None = table.named.get("bos_token")
        self.eos_id: int | None = table.named.get("eos_token")
        self.stop_ids: frozenset[int] = stop_ids_of(table)
        self.has_chat_template: bool = bool(table.chat_template)
        self._tool_template = scalar(weights, f"{CHAT_TEMPLATE}.tool_use", str)

    def __len__(self) -> int:
        return len(self._table.tokens)

    def encode(self, text: str, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """`add_special` adds the BOS and EOS that the model expects around a text.

        Without `parse_special`, a control token that the text spells out stays text.
        """
        ids = self._encoder.encode(check_unicode(text), parse_special)
        if add_special and self._table.add_bos and self.bos_id is not None:
            ids.insert(0, self.bos_id)
        if add_special and self._table.add_eos and self.eos_id is not None:
            ids.append(self.eos_id)
        return ids

    def decode(self, ids: Iterable[int], skip_special: bool = False) -> str:
        """Bytes that are no UTF-8 become U+FFFD."""
        data = b"".join(map(self._printed if skip_special else self.token_bytes, ids))
        return (data.removeprefix(b" ") if self._strips_space else data).decode(errors="replace")

    def token_bytes(self, id: int) -> bytes:
        """What a token stands for, which may be part of a character. A placeholder has none."""
        id = operator.index(id)
        if not 0 <= id < len(self):
            raise Error(
                f"has no token {id}", f"ids are 0 to {len(self) - 1}", file=self._table.source
            )
        token, type = self._table.tokens[id], self._table.types.item(id)
        if type == TokenType.UNUSED:
            return b""
        if type not in ADDED_TYPES:
            if not self._table.byte_level:
                if type == TokenType.BYTE and (byte := _BYTE_PIECE.fullmatch(token)):
                    return bytes.fromhex(byte[1])
                token = token.replace(SPACE, " ")
            elif all(symbol in _BYTE_OF for symbol in token):
                return bytes(_BYTE_OF[symbol] for symbol in token)
        return token.encode(errors="surrogateescape")

    def decoder(self, context: Sequence[int] = ()) -> "StreamDecoder":
        """For the ids that follow `context`, such as a prompt."""
        decoder = StreamDecoder(self._printed, self._strips_space)
        for id in printed_tail(self, context):
            decoder.push(id)
        return decoder

    def render_chat(
        self,
        messages: Messages,
        add_generation_prompt: bool = True,
        *,
        variables: Variables | None = None,
    ) -> str:
        """The prompt that the file's own template makes of `messages`.

        `variables` are any others that the template reads, such as Qwen3's `enable_thinking`.
        """
        return self._render(*self._plain(messages, variables), add_generation_prompt)

    def encode_chat(
        self,
        messages: Messages,
        add_generation_prompt: bool = True,
        *,
        variables: Variables | None = None,
    ) -> list[int]:
        """The ids of `render_chat`: control tokens are those that the template itself wrote."""
        return ChatPrompt.of(self, messages, add_generation_prompt, variables).ids(self)

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._table)

    def _printed(self, id: int) -> bytes:
        data = self.token_bytes(id)
        return b"" if self._table.types.item(id) in SPECIAL_TYPES else data

    def _plain(self, messages: Messages, variables: Variables | None) -> tuple[Any, Any]:
        if not self.has_chat_template:
            cause = "has no chat template, so it is probably a base model"
            way_out = "give it a plain prompt, or add one with `ggufsmith upgrade --chat-template`"
            raise Error(cause, way_out, file=self._table.source)
        if not (
            isinstance(messages, Sequence)
            and messages
            and all(isinstance(m, Mapping) and isinstance(m.get("role"), str) for m in messages)
        ):
            raise Error('a chat is a list of messages such as {"role": "user", "content": "Hi"}')
        if not isinstance(variables, Mapping | None):
            raise Error('a template\'s variables are a dict such as {"enable_thinking": False}')
        try:
            given = [_with_text(message) for message in messages], dict(variables or {})
            return tuple(json.loads(json.dumps(given)))
        except (TypeError, ValueError, RecursionError) as error:
            raise Error(f"a chat may hold only what JSON can ({error})") from error

    def _render(self, messages: Any, variables: Variables, add_generation_prompt: bool) -> str:
        table = self._table
        named = {role: x for role, x in table.named_tokens().items() if role not in table.unnamed}
        template = (variables.get("tools") and self._tool_template) or table.chat_template
        return render_template(
            template, messages, named, add_generation_prompt, table.source, variables
        )


class ChatPrompt(NamedTuple):
    """A rendered chat, in which `mark` breaks each control token that a message spelled out."""

    text: str
    mark: str

    @classmethod
    def of(
        cls, tokenizer: Tokenizer, messages: Messages, opens: bool, variables: Variables | None
    ) -> "ChatPrompt":
        """`opens` adds the start of the answer."""
        plain, template = tokenizer._plain(messages, variables), tokenizer._table.chat_template
        mark = _unused_character(template + json.dumps(plain, ensure_ascii=False))
        defuse = functools.cache(lambda text: tokenizer._encoder.defuse(text, mark))
        chat, extra = _map_strings(plain, defuse)
        return cls(check_unicode(tokenizer._render(chat, extra, opens)), mark)

    def ids(self, tokenizer: Tokenizer) -> list[int]:
        return tokenizer._encoder.encode(self.text, parse_special=True, mark=self.mark)


def printed_tail(tokenizer: Tokenizer, ids: Sequence[int]) -> list[int]:
    """The last ids that print: enough to hold a character that they leave unfinished."""
    return list(itertools.islice(filter(tokenizer._printed, reversed(ids)), 3))[::-1]


def opening_bos(tokenizer: Tokenizer) -> int | None:
    """The BOS, if the model expects one in front of every text."""
    return tokenizer.bos_id if tokenizer._table.add_bos else None


def encode_prompt(tokenizer: Tokenizer, text: str, closed: bool = True) -> list[int]:
    """A text that spells out its BOS, as a rendered chat does, gets no second one.

    Only a `closed` text gets the EOS that a few tokenizers add.
    """
    ids = tokenizer.encode(text)
    if not closed and tokenizer._table.add_eos and tokenizer.eos_id is not None:
        ids.pop()
    return ids[1:] if ids[:2] == [opening_bos(tokenizer)] * 2 else ids


def encode_continuation(tokenizer: Tokenizer, before: Sequence[int], text: str) -> list[int]:
    """SentencePiece's space in front of a text is left out, unless nothing has printed yet."""
    continues = any(map(tokenizer._printed, before))
    return tokenizer._encoder.encode(check_unicode(text), parse_special=True, continues=continues)


class StreamDecoder:
    """Turns ids into text as they come, and never gives half a character.

    Control tokens and placeholders print nothing.
    """

    def __init__(self, bytes_of: Callable[[int], bytes], strip_space: bool) -> None:
        self._bytes_of, self._strip_space = bytes_of, strip_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, id: int) -> str:
        data = self._bytes_of(id)
        if data and self._strip_space:
            data, self._strip_space = data.removeprefix(b" "), False
        return self._utf8.decode(data)

    def keep_space(self) -> None:
        """That of a text's first token too, which SentencePiece would drop."""
        self._strip_space = False

    def flush(self) -> str:
        """U+FFFD if the ids ended inside a character, and otherwise nothing."""
        return self._utf8.decode(b"", final=True)


def check_unicode(text: str) -> str:
    if not isinstance(text, str):
        raise Error(f"the text to tokenize must be a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Error(f"character {error.start} of the text is not Unicode", "use UTF-8") from error
    return text


def _with_text(message: Mapping[str, Any]) -> dict[str, Any]:
    """Templates take the content as one string, where OpenAI's clients may send parts."""
    parts = message.get("content")
    if not isinstance(parts, list | tuple):
        return dict(message)
    for part in parts:
        kind = part.get("type", "text") if isinstance(part, Mapping) else part
        if not (isinstance(part, Mapping) and kind == "text" and isinstance(part.get("text"), str)):
            raise Error(f"a message has a part of the type {kind!r:.40}", "send only text")
    return {**message, "content": "\n".join(part["text"] for part in parts)}


def _unused_character(text: str) -> str:
    """One of the private-use plane, picked at random so that a template cannot spell it."""
    used = set(_PRIVATE_USE.findall(text))
    start = secrets.randbelow(0xFFFE)
    for offset in range(0xFFFE):
        if (mark := chr(0xF0000 + (start + offset) % 0xFFFE)) not in used:
            return mark
    raise Error("these messages hold every private-use character", "remove some")


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
