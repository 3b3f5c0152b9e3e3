"""What happens to a text before merging."""

from dataclasses import dataclass

SPACE = "▁"  # how SentencePiece writes a space

GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"


def _llama3_words(number: str) -> str:
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + number
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def _tekken_words() -> str:
    """A word also ends where a capital follows a small letter."""
    lead, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"\p{Lu}\p{Lt}", r"\p{Ll}"
    upper, lower = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}]" for case in (upper, lower))
    rest = r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return f"{lead}{upper}*{lower}+|{lead}{upper}+{lower}*|{rest}"


# The pre-tokenizers of byte-level BPE, by llama.cpp's names. Each pattern in turn cuts the text
# at both ends of its matches. None may join a space to a visible character before it: the
# encoder cuts there first.
PRE_TOKENIZERS = {
    "gpt-2": (GPT2_WORDS,),
    "smollm": (DIGIT, GPT2_WORDS),
    "llama-bpe": (_llama3_words(DIGIT + "{1,3}"),),
    "smaug-bpe": (_llama3_words(DIGIT + "{1,3}"),),
    "qwen2": (_llama3_words(DIGIT),),
    "tekken": (_tekken_words(),),
}
# With these, llama.cpp takes a word that is in the vocabulary whole, and by default adds a BOS.
LIKE_LLAMA3 = ("llama-bpe", "tekken")
ALIASES = {
    **dict.fromkeys(("phi-2", "mpt", "olmo"), "gpt-2"),
    **dict.fromkeys(("starcoder", "refact", "command-r", "exaone", "minerva-7b"), "smollm"),
    **dict.fromkeys(("llama3", "llama-v3", "falcon3"), "llama-bpe"),
    **dict.fromkeys(("deepseek-r1-qwen", "megrez", "stablelm2"), "qwen2"),
    "dbrx": "smaug-bpe",
    "pixtral": "tekken",
}

# Which stretches of text between added tokens get a space in front.
SPACE_PREFIXES = (
    "none",
    "first",  # the one that starts the text, unless it starts with a space
    "missing",  # each that does not start with a space
    "always",
)


@dataclass(frozen=True)
class Rules:
    pre: str = ""  # a key of PRE_TOKENIZERS, or empty for SentencePiece
    space_prefix: str = "none"
    nfc: bool = False  # compose accents first
    whole_words: bool = False  # byte-level: a word in the vocabulary is taken without merging
    early_escape: bool = False  # spaces are U+2581 by the time that normalized tokens are sought
    cut_at_spaces: bool = False  # SentencePiece: no piece runs across a space

    @classmethod
    def standard(cls, pre: str, add_space_prefix: bool) -> "Rules":
        """What llama.cpp makes of the standard keys."""
        if pre:
            return cls(pre, whole_words=pre in LIKE_LLAMA3)
        return cls(space_prefix="always" if add_space_prefix else "none", early_escape=True)
