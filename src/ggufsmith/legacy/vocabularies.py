"""Tokenizer keys for an old file, which holds each token's bytes and little else."""

import numpy as np

from ggufsmith.container import Metadata
from ggufsmith.errors import Error
from ggufsmith.legacy.old_file import OldFile
from ggufsmith.text import keys
from ggufsmith.text.keys import TokenType
from ggufsmith.text.merging import BYTE_ALPHABET, merge
from ggufsmith.text.rules import SPACE

_BYTES = [bytes([byte]) for byte in range(256)]
_LLAMA_SPECIALS = (
    ("<unk>", TokenType.UNKNOWN),
    ("<s>", TokenType.CONTROL),
    ("</s>", TokenType.CONTROL),
)
_ADDED_SCORE = -1000  # what llama.cpp's converter gave a fine-tune's tokens
_END_OF_TEXT = "<|endoftext|>"


def sentencepiece_keys(old: OldFile) -> Metadata:
    """Tokens were stored as they print: with real spaces, as raw bytes, or not at all."""
    first_byte = old.tokens.index(b"\0") if b"\0" in old.tokens else 0
    if old.tokens[first_byte : first_byte + 256] != _BYTES:
        raise _unusable(old, "has no token for each byte")
    # SentencePiece numbers its pieces in the order of their scores, but merges spaces last.
    scores = old.scores or [
        -id if token.strip(b" ") else -1e9 for id, token in enumerate(old.tokens)
    ]
    first_added = len(old.tokens)
    while old.scores and first_added and old.scores[first_added - 1] == _ADDED_SCORE:
        first_added -= 1
    typed = list(_LLAMA_SPECIALS)
    for id, token in enumerate(old.tokens[len(typed) :], len(typed)):
        text = token.decode(errors="surrogateescape")
        if 0 <= id - first_byte < 256:
            typed.append((f"<0x{token[0]:02X}>", TokenType.BYTE))
        elif id >= first_added:
            typed.append((text, TokenType.USER_DEFINED))
        else:
            typed.append((text.replace(" ", SPACE), TokenType.NORMAL))
    return {
        keys.MODEL: keys.SENTENCEPIECE,
        keys.PRE: "default",
        **_token_keys(typed),
        keys.SCORES: np.array(scores, np.float32),
        **{keys.NAMED_IDS[role]: id for role, id in keys.SENTENCEPIECE_IDS.items()},
    }


def byte_level_keys(old: OldFile) -> Metadata:
    """A token's id is the rank of the merge that made it, so the merges can be replayed: the
    earlier ones leave exactly two parts of it. Tokens that they do not were added later."""
    if not set(old.tokens).issuperset(_BYTES):
        raise _unusable(old, "has no token for each byte")
    ranks: dict[tuple[str, str], int] = {}
    typed = []
    for token in old.tokens:
        spelled = "".join(BYTE_ALPHABET[byte] for byte in token)
        parts = merge(spelled, lambda left, right: ranks.get((left, right)))
        if spelled == _END_OF_TEXT:
            typed.append((spelled, TokenType.CONTROL))
        elif len(parts) > 2:
            typed.append((token.decode(errors="surrogateescape"), TokenType.USER_DEFINED))
        else:
            typed.append((spelled, TokenType.NORMAL))
            if len(parts) == 2:
                ranks[parts[0], parts[1]] = len(ranks)
    if _END_OF_TEXT.encode() not in old.tokens:
        raise _unusable(old, f"has no {_END_OF_TEXT}")
    end = old.tokens.index(_END_OF_TEXT.encode())
    return {
        keys.MODEL: keys.BYTE_LEVEL,
        keys.CLEAN_SPACES: False,
        keys.PRE: "gpt-2",
        **_token_keys(typed),
        keys.MERGES: [f"{left} {right}" for left, right in ranks],
        **{keys.NAMED_IDS[role]: end for role in ("bos_token", "eos_token")},
        keys.ADD_BOS: False,
    }


def _token_keys(typed: list[tuple[str, TokenType]]) -> Metadata:
    """llama.cpp aborts on a repeated token, so those and the empty ones become placeholders."""
    types: dict[str, TokenType] = {}
    for id, (text, type) in enumerate(typed):
        if not text or text in types:
            text, type = f"[PAD{id}]", TokenType.UNUSED
        while text in types:
            text += "_"
        types[text] = type
    return {keys.TOKENS: list(types), keys.TYPES: np.array(list(types.values()), np.int32)}


def _unusable(old: OldFile, cause: str) -> Error:
    return Error(
        f"its vocabulary {cause}", "name the model's own with --tokenizer", file=old.source
    )
