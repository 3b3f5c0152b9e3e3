"""The GGUF keys that hold a tokenizer, and a model's defaults for sampling."""

import re
from collections.abc import Container
from enum import IntEnum, IntFlag
from typing import Any

import numpy as np

MODEL = "tokenizer.ggml.model"
PRE = "tokenizer.ggml.pre"
TOKENS = "tokenizer.ggml.tokens"
TYPES = "tokenizer.ggml.token_type"
SCORES = "tokenizer.ggml.scores"
MERGES = "tokenizer.ggml.merges"
ADD_BOS = "tokenizer.ggml.add_bos_token"
ADD_EOS = "tokenizer.ggml.add_eos_token"
ADD_SPACE_PREFIX = "tokenizer.ggml.add_space_prefix"
CLEAN_SPACES = "tokenizer.ggml.clean_spaces"
CHAT_TEMPLATE = "tokenizer.chat_template"
CHAT_TEMPLATE_NAMES = "tokenizer.chat_templates"
SUPPRESSED_IDS = "tokenizer.ggml.suppress_tokens"  # which are never sampled
EOT_ID = "tokenizer.ggml.eot_token_id"
EOM_ID = "tokenizer.ggml.eom_token_id"
SEPARATOR_ID = "tokenizer.ggml.seperator_token_id"  # so spelled; it closes a WordPiece text
LOWERCASE = "tokenizer.ggml.normalizer.lowercase"
STRIP_ACCENTS = "tokenizer.ggml.normalizer.strip_accents"
TYPE_COUNT = "tokenizer.ggml.token_type_count"  # the rows of BERT's token_types
# By the name that transformers and chat templates have for the token.
NAMED_IDS = {
    "bos_token": "tokenizer.ggml.bos_token_id",
    "eos_token": "tokenizer.ggml.eos_token_id",
    "unk_token": "tokenizer.ggml.unknown_token_id",
    "pad_token": "tokenizer.ggml.padding_token_id",
}

# By the name in generation_config.json, which is `generate`'s too; with llama.cpp's types.
SAMPLING_KEYS: dict[str, tuple[str, Any]] = {
    "temperature": ("general.sampling.temp", np.float32),
    "top_k": ("general.sampling.top_k", np.int32),
    "top_p": ("general.sampling.top_p", np.float32),
    "min_p": ("general.sampling.min_p", np.float32),
    "repetition_penalty": ("general.sampling.penalty_repeat", np.float32),
}

# The values of MODEL.
SENTENCEPIECE, BYTE_LEVEL = "llama", "gpt2"
GEMMA4 = "gemma4"  # SentencePiece's pieces, with MERGES in the place of SCORES
SENTENCEPIECE_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}  # where no key says otherwise
WORD_PIECE = "bert"
WORD_PIECE_IDS = {"pad_token": 0, "unk_token": 100, "bos_token": 101, "eos_token": 102}

# The standard keys have no list of stop tokens, so llama.cpp knows these by their spelling.
WELL_KNOWN_STOPS = frozenset({
    "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<EOT>", "<eos>", "</s>",
    "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<|return|>", "<|call|>",
    "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>",
})  # fmt: skip
# It makes control tokens of these, whatever a file says. For Qwen and Gemma, </s> is plain HTML.
_INFILLING = {"<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"}
ALWAYS_CONTROL = WELL_KNOWN_STOPS - {"</s>"} | _INFILLING
GEMMA4_STOPS = frozenset({"<turn|>", "<|tool_response>"})  # it does both with these too
# Control tokens print nothing, and a server needs these to find reasoning and calls in an answer.
GEMMA4_VISIBLE = frozenset({
    "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>",
    "<tool_response|>", '<|"|>',
})  # fmt: skip

# In a model with such a general.name, it lets every added token but three swallow the whitespace
# after it. It fails to load the file unless those three are there, and </s>.
PHI3_NAME = re.compile("(phi)-?3", re.IGNORECASE | re.ASCII)
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


def has_phi3_tokens(tokens: Container[str]) -> bool:
    return all(token in tokens for token in (*PHI3_UNSTRIPPED, "</s>"))


# Our own keys hold what transformers does and the standard ones cannot say; llama.cpp ignores
# them. Besides those below, each field of `Rules` may have one.
OWN = "ggufsmith.tokenizer."
OWN_VERSION, VERSION = OWN + "version", 1
OWN_MERGES = OWN + "merges"  # SentencePiece: left id, right id, left id, ... in rank order
OWN_FLAGS = OWN + "token_flags"  # one `Flag` a token
OWN_STOP_IDS = OWN + "stop_ids"
OWN_UNNAMED = OWN + "unnamed_tokens"  # those of NAMED_IDS that a chat template must not see


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


SPECIAL_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL)
ADDED_TYPES = (*SPECIAL_TYPES, TokenType.USER_DEFINED)  # cut out of a text before any merging


class Flag(IntFlag):
    """How an added token is found in a text. The first four are transformers' own."""

    LSTRIP = 1  # it swallows the whitespace before it
    RSTRIP = 2  # and after it
    SINGLE_WORD = 4  # it is not found inside a word
    NORMALIZED = 8  # it is looked for after normalizing, and is itself normalized
    RESPELLED = 16  # its spaces were U+2581 in the checkpoint
    ADDED = 32  # it is a piece that is cut out too, whatever its type
    NO_PIECE = 64  # it is only ever cut out, though a character or a word may be spelled alike
