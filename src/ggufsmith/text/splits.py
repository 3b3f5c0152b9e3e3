"""The pre-tokenizers of byte-level BPE, by the names that llama.cpp gives them.

The patterns are spelled as tokenizer.json has them, since that is how a split is recognized.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Split:
    patterns: tuple[str, ...]  # each in turn cuts the text at both ends of its matches
    # A piece may hold a space after a visible character, so the text cannot be cut there first.
    spans_spaces: bool = False
    # What llama.cpp assumes from the name.
    whole_words: bool = False
    add_bos: bool = False
    stock_name: str = ""  # the nearest of its names, for a split that it does not have


GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT, NUMBER = r"\p{N}", r"\p{N}+"
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
BLOOM_WORDS = r" ?[^(\s|.,!?…。，、।۔،)]+"
_UP_TO_THREE, _THREE = r"\p{N}{1,3}", "[0-9][0-9][0-9]"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(number: str, letters: str = r"\p{L}+", signs: str = _SIGNS) -> str:
    return f"{CONTRACTION}|{_LEAD}{letters}|{number}|{signs}|{WHITESPACE}"


def _cased_words(number: str, ending: str = "") -> str:
    """A word also ends where a capital follows a small letter."""
    upper, lower = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{WHITESPACE}"


_IDEOGRAPHS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# The letters that have a case. Some change if an editor normalizes them, hence the escapes.
_CASED = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134"
    "\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee"
    "\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    "\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_CASED}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _IDEOGRAPHS,
)
_DEEPSEEK_V3 = (
    _UP_TO_THREE,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"""
    r" ?[\p{P}\p{S}]+[\r\n]*|" + WHITESPACE,
)
_LLAMA3 = Split((_words(_UP_TO_THREE),))

# Of several with the same patterns, a conversion writes the first.
SPLITS = {
    "gpt-2": Split((GPT2_WORDS,)),
    "smollm": Split((DIGIT, GPT2_WORDS)),
    "llama-bpe": replace(_LLAMA3, whole_words=True, add_bos=True),
    "smaug-bpe": _LLAMA3,
    "glm4": replace(_LLAMA3, whole_words=True),
    "minicpm5": Split((_UP_TO_THREE, _words(NUMBER)), whole_words=True),
    "qwen2": Split((_words(DIGIT),)),
    "qwen35": Split((_words(DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)),
    "seed-coder": Split((_words(DIGIT, signs=r" ?[^\s\p{L}\p{N}\r\n]+"),)),
    "tekken": Split((_cased_words(DIGIT),), whole_words=True, add_bos=True),
    "tekken-num3": Split((_cased_words(_THOUSANDS),), whole_words=True, add_bos=True),
    "gpt-4o": Split((_cased_words(_UP_TO_THREE, CONTRACTION + "?"),)),
    "deepseek-coder": Split(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _IDEOGRAPHS, DIGIT), spans_spaces=True
    ),
    "deepseek-llm": Split((*_DEEPSEEK_LLM, NUMBER), spans_spaces=True),
    "deepseek-llm-digits": Split(
        (*_DEEPSEEK_LLM, DIGIT), spans_spaces=True, stock_name="deepseek-llm"
    ),
    "deepseek-v3": Split(_DEEPSEEK_V3),
    "bloom": Split((BLOOM_WORDS,), spans_spaces=True),
    "viking": Split((BLOOM_WORDS, DIGIT), spans_spaces=True),
    "falcon": Split((r"[\p{P}\$\+<=>\^~\|`]+", GPT2_WORDS, _THREE)),
    "default": Split((r"[\p{P}\$\+<=>\^~\|]+", GPT2_WORDS, NUMBER, _THREE)),
}
_OTHER_NAMES = {
    "gpt-2": "phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4",
    "smollm": "starcoder refact command-r codeshell exaone minerva-7b mellum2",
    "llama-bpe": "llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2",
    "smaug-bpe": "dbrx chatglm-bpe",
    "qwen2": "deepseek-r1-qwen megrez stablelm2 kormo f2llmv2 hunyuan solar-open grok-2 "
    "bailingmoe bailingmoe2 llada-moe domyn-edge",
    "tekken": "pixtral",
    "gpt-4o": "llama4 kanana2 minimax-m2 talkie",
    "deepseek-v3": "hunyuan-dense joyai-llm hy_v4",
    "bloom": "poro-chat gpt3-finnish",
}
ALIASES = {alias: name for name, aliases in _OTHER_NAMES.items() for alias in aliases.split()}
