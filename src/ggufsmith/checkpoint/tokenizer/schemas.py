"""The types of all that is read from a tokenizer's JSON files."""

from pathlib import Path
from typing import Any

from ggufsmith.arch.schema import Schema, conformed
from ggufsmith.files import optional_json

_TOKEN = {
    "content": str,
    "id": int,
    **dict.fromkeys(("special", "lstrip", "rstrip", "single_word", "normalized"), bool),
}
_SPELLED = (str, _TOKEN)
_ROLES = ("bos", "eos", "unk", "pad", "sep", "cls", "mask", "prefix", "middle", "suffix", "eot")
_LISTINGS = ("additional_special_tokens", "extra_special_tokens")
_SWITCHES = ("add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "fix_mistral_regex")

_SETTINGS = {
    **{f"{role}_token": (*_SPELLED, None) for role in _ROLES},
    **dict.fromkeys(_LISTINGS, ([_SPELLED], {"*": _SPELLED}, None)),
    **dict.fromkeys(_SWITCHES, (bool, None)),
    "added_tokens_decoder": ({"*": _SPELLED}, None),
    "chat_template": (str, [{"name": str, "template": str}], {"*": str}, None),
    "tokenizer_class": (str, None),
}

# A normalizer, a pre-tokenizer or a post-processor.
_STEP: dict[str, Schema] = {
    **dict.fromkeys(("type", "behavior", "content", "prepend", "prepend_scheme"), str),
    **dict.fromkeys(("add_prefix_space", "individual_digits", "invert", "split"), bool),
    **dict.fromkeys(("trim_offsets", "use_regex"), bool),
    "cls": [(str, int)],
    "sep": [(str, int)],
    "replacement": str,
    "pattern": {"*": str},
    "single": [{"*": {"id": str}}],
    "special_tokens": {"*": {"ids": [int]}},
}
_STEP |= {name: [_STEP] for name in ("normalizers", "pretokenizers", "processors")}

PIPELINE_SCHEMA = {
    "added_tokens": ([_TOKEN], None),
    **dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor"), (_STEP, None)),
    "model": {
        **dict.fromkeys(("type", "continuing_subword_prefix", "end_of_word_suffix"), (str, None)),
        **dict.fromkeys(("ignore_merges", "byte_fallback", "fuse_unk"), (bool, None)),
        "unk_token": (str, None),
        "merges": list,
    },
}
TEKKEN_SCHEMA = {
    "config": {
        **dict.fromkeys(("default_num_special_tokens", "default_vocab_size"), int),
        **dict.fromkeys(("pattern", "version"), str),
    },
    "special_tokens": ([{"rank": int, "token_str": str}], None),
    "vocab": [{"rank": int, "token_bytes": str}],
}


def read_settings(path: Path) -> dict[str, Any]:
    """Of tokenizer_config.json, or of a file that holds a part of it. It need not exist."""
    values = optional_json(path)
    # transformers takes any other name that ends so for a token, if its value could be one.
    own = {k: _TOKEN for k, v in values.items() if k.endswith("_token") and isinstance(v, dict)}
    return conformed(values, own | _SETTINGS, path)
