"""What a tokenizer makes of a character that has no piece."""

from collections.abc import Mapping
from typing import NamedTuple

from ggufsmith.checkpoint.tokenizer.pieces import FROM_THE_BASE, PIPELINE, Pieces
from ggufsmith.checkpoint.tokenizer.steps import Steps
from ggufsmith.errors import Error
from ggufsmith.text.merging import BYTE_ALPHABET

BYTE_PIECES = frozenset(f"<0x{byte:02X}>" for byte in range(256))


class Fallback(NamedTuple):
    to_bytes: bool  # the pieces of its bytes come first, if there are such
    id: int | None  # the unknown token; without one, the character is dropped
    fused: bool = True  # one of those stands for a whole run

    @property
    def rule(self) -> str:
        """One of `UNKNOWNS` in text/rules.py."""
        return "dropped" if self.id is None else "fused" if self.fused else "each"


def fallback_of(pieces: Pieces, steps: Steps, named: Mapping[str, int], rebuilt: bool) -> Fallback:
    """The model in tokenizer.json decides, unless the tokenizer is `rebuilt` by its class."""
    to_bytes = not (steps.byte_level or steps.word_piece)
    usual = Fallback(to_bytes, None if steps.byte_level else named.get("unk_token"))
    if rebuilt or not pieces.pipeline or pieces.path.name != PIPELINE:
        return usual
    model = pieces.pipeline["model"]
    to_bytes &= bool(model.get("byte_fallback"))
    alphabet = frozenset(BYTE_ALPHABET) if steps.byte_level else BYTE_PIECES
    if (to_bytes or steps.byte_level) and not alphabet.difference(pieces.tokens):
        return usual  # no character is unknown
    token = model.get("unk_token")
    # The library fails at an unknown character if it lacks the token.
    id = pieces.tokens.index(token) if token and token in pieces.tokens else None
    if id is not None and id != named.get("unk_token", id):
        raise Error(
            f"its model's unk_token {token!r:.40} is not that of tokenizer_config.json, and GGUF "
            "has room for one",
            f"make them the same, or copy the tokenizer files {FROM_THE_BASE}",
            file=pieces.path,
        )
    if steps.word_piece:
        return usual
    return Fallback(to_bytes, id, bool(model.get("fuse_unk")))
