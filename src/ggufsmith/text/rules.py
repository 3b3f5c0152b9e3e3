"""What happens to a text before merging."""

from dataclasses import dataclass

from ggufsmith.text.keys import GEMMA4, WORD_PIECE
from ggufsmith.text.splits import SPLITS

SPACE = "▁"  # how SentencePiece writes a space

# Which stretches of text between added tokens get a space in front.
SPACE_PREFIXES = (
    "none",
    "first",  # the one that starts the text, unless it starts with a space
    "missing",  # each that does not start with a space
    "always",
)
# What becomes of characters that no piece spells.
UNKNOWNS = (
    "dropped",  # before merging, so that their neighbours meet
    "each",  # becomes the unknown token
    "fused",  # a run of them becomes one
)


@dataclass(frozen=True)
class Rules:
    pre: str = ""  # a key of SPLITS, or empty for SentencePiece
    space_prefix: str = "none"
    late_prefix: bool = False  # besides "always": what follows a normalized token gets one too
    nfc: bool = False  # compose accents first
    whole_words: bool = False  # a word in the vocabulary is taken without merging
    early_escape: bool = False  # spaces are U+2581 by the time that normalized tokens are sought
    cut_at_spaces: bool = False  # SentencePiece: no piece runs across a space
    cut_at_newlines: bool = False  # likewise, and a run of them that is a piece is taken whole
    byte_fallback: bool = True  # SentencePiece: a character with no piece is spelled in bytes
    unknown: str = "fused"

    @property
    def usually_has_bos(self) -> bool:
        """Whether llama.cpp puts a BOS before a text when no key says so."""
        return not self.pre or SPLITS[self.pre].add_bos

    @classmethod
    def standard(cls, model: str, pre: str, add_space_prefix: bool) -> "Rules":
        """What llama.cpp makes of the standard keys."""
        if pre:
            return cls(pre, whole_words=SPLITS[pre].whole_words, unknown="dropped")
        if model == WORD_PIECE:
            return cls(space_prefix="first")  # which only decoding sees
        if model == GEMMA4:
            return cls(early_escape=True, cut_at_newlines=True)
        return cls(space_prefix="always" if add_space_prefix else "none", early_escape=True)
