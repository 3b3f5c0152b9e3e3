"""A GGUF's tokenizer keys, checked, with llama.cpp's defaults for those that are absent."""

from dataclasses import fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.container import Weights, scalar
from ggufsmith.errors import Error, warn
from ggufsmith.text import keys
from ggufsmith.text.keys import Flag, TokenType
from ggufsmith.text.rules import SPACE_PREFIXES, UNKNOWNS, Rules
from ggufsmith.text.splits import ALIASES, SPLITS


class TokenTable:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.source = weights.source
        model = scalar(weights, keys.MODEL, str)
        if model not in (keys.SENTENCEPIECE, keys.GEMMA4, keys.BYTE_LEVEL, keys.WORD_PIECE):
            found = f"a tokenizer of the kind {model[:40]!r}" if model else "no tokenizer"
            raise Error(
                f"has {found}, and only SentencePiece (llama, gemma4), byte-level BPE (gpt2) and "
                "WordPiece (bert) are supported",
                "convert the model from its checkpoint",
                file=self.source,
            )
        if (scalar(weights, keys.OWN_VERSION, int) or 0) > keys.VERSION:
            raise Error("its tokenizer keys are too new", "update ggufsmith", file=self.source)
        self.model: str = model
        self.byte_level = model == keys.BYTE_LEVEL
        self.word_piece = model == keys.WORD_PIECE
        self.lists_merges = model in (keys.BYTE_LEVEL, keys.GEMMA4)
        is_ours, is_gemma4 = keys.OWN_VERSION in weights.metadata, model == keys.GEMMA4
        own_stops = keys.GEMMA4_STOPS if is_gemma4 else frozenset()
        self.well_known_stops = keys.WELL_KNOWN_STOPS | own_stops

        self.tokens = self._strings(keys.TOKENS)
        if not self.tokens:
            raise self._damaged(keys.TOKENS, "is missing or empty")
        self.types = self._per_token(keys.TYPES, "iu", TokenType.NORMAL)
        # llama.cpp mends what old converters mistyped.
        if control := own_stops if is_ours else own_stops | keys.ALWAYS_CONTROL:
            ids = [id for id, token in enumerate(self.tokens) if token in control]
            self.types = self.types.copy()
            self.types[ids] = TokenType.CONTROL
        self.flags = self._per_token(keys.OWN_FLAGS, "iu", 0)
        if not is_ours and self._is_named_phi3():
            ids = self.ids_of_type(*keys.ADDED_TYPES)
            ids = [id for id in ids if self.tokens[id] not in keys.PHI3_UNSTRIPPED]
            self.flags = self.flags.copy()
            self.flags[ids] |= Flag.RSTRIP.value
        self.scores = self._per_token(keys.SCORES, "iuf", 0)
        self.merges = self._strings(keys.MERGES)
        if self.lists_merges and keys.MERGES not in weights.metadata:
            raise self._damaged(keys.MERGES, "is missing")
        self.merge_ids = self._ids(keys.OWN_MERGES)
        if self.merge_ids is not None and len(self.merge_ids) % 2:
            raise self._damaged(keys.OWN_MERGES, "does not hold pairs")
        self.rules = self._rules()
        self.lowercase = self.word_piece and self._switch(keys.LOWERCASE, True)
        self.strip_accents = self.word_piece and self._switch(keys.STRIP_ACCENTS, self.lowercase)

        self.named = self._named()
        self.unnamed = self._strings(keys.OWN_UNNAMED)
        self.add_bos = self._switch(keys.ADD_BOS, self.rules.usually_has_bos)
        self.add_bos |= is_gemma4 and not is_ours  # llama.cpp overrules the key
        self.add_bos |= self.word_piece  # likewise
        self.add_eos = self.word_piece or self._switch(keys.ADD_EOS, False)
        ends = self.named.get("eos_token"), self._id(keys.EOT_ID), self._id(keys.EOM_ID)
        self.end_ids = {id for id in ends if id is not None}
        self.recorded_stop_ids = self._ids(keys.OWN_STOP_IDS)
        self.chat_template = scalar(weights, keys.CHAT_TEMPLATE, str) or ""

    def ids_of_type(self, *types: TokenType) -> list[int]:
        return np.flatnonzero(np.isin(self.types, types)).tolist()

    def added_ids(self) -> dict[str, int]:
        """By the token's text."""
        return {self.tokens[id]: id for id in self.ids_of_type(*keys.ADDED_TYPES)}

    def named_tokens(self) -> dict[str, str]:
        """Each role's text."""
        return {role: self.tokens[id] for role, id in self.named.items()}

    def _named(self) -> dict[str, int]:
        usual = {keys.SENTENCEPIECE: keys.SENTENCEPIECE_IDS, keys.WORD_PIECE: keys.WORD_PIECE_IDS}
        defaults = usual.get(self.model, {})
        names = keys.NAMED_IDS | ({"eos_token": keys.SEPARATOR_ID} if self.word_piece else {})
        named = {role: self._id(key, defaults.get(role)) for role, key in names.items()}
        for role in keys.WORD_PIECE_IDS if self.word_piece else ():
            if named[role] is None:
                raise self._damaged(names[role], "is missing")
        return {role: id for role, id in named.items() if id is not None}

    def _is_named_phi3(self) -> bool:
        name = self._weights.metadata.get("general.name")
        named = isinstance(name, str) and keys.PHI3_NAME.search(name)
        return bool(named) and keys.has_phi3_tokens(self.tokens)

    def _rules(self) -> Rules:
        pre = self._pre() if self.byte_level else ""
        rules = Rules.standard(self.model, pre, self._switch(keys.ADD_SPACE_PREFIX, True))
        for field in fields(Rules):
            value = scalar(self._weights, keys.OWN + field.name, type(field.default))  # type: ignore[type-var]
            if value is not None:
                rules = replace(rules, **{field.name: value})  # type: ignore[arg-type]
        for name, known in ("space_prefix", SPACE_PREFIXES), ("unknown", UNKNOWNS):
            if getattr(rules, name) not in known:
                raise self._damaged(keys.OWN + name, "has an unknown value")
        if rules.pre not in (SPLITS if self.byte_level else ("",)):
            raise self._unknown_split(rules.pre)
        return rules

    def _pre(self) -> str:
        pre = scalar(self._weights, keys.PRE, str)
        if not pre:  # files from before May 2024
            is_qwen = str(self._weights.metadata.get("general.architecture")).startswith("qwen")
            pre = "llama-bpe" if "<|begin_of_text|>" in self.tokens else "gpt-2"
            pre = "qwen2" if is_qwen else pre
            warn(
                f"{self.source}: names no pre-tokenizer; assuming {pre}; `ggufsmith upgrade` with "
                "--tokenizer takes the right one from its checkpoint"
            )
        pre = ALIASES.get(pre, pre)
        if pre not in SPLITS:
            raise self._unknown_split(pre)
        return pre

    def _unknown_split(self, pre: str) -> Error:
        cause = f"the pre-tokenizer {pre[:40]!r} is not supported"
        return Error(cause, "run this file with llama.cpp", file=self.source)

    def _switch(self, key: str, default: bool) -> bool:
        value = scalar(self._weights, key, bool)
        return default if value is None else value

    def _id(self, key: str, default: int | None = None) -> int | None:
        """llama.cpp passes over an id outside the vocabulary, so files that have one are about."""
        candidates = scalar(self._weights, key, int), default
        return next((i for i in candidates if i is not None and 0 <= i < len(self.tokens)), None)

    def _strings(self, key: str) -> list[str]:
        value = self._weights.metadata.get(key, [])
        if not isinstance(value, list):
            raise self._damaged(key, "is no array of strings")
        return value

    def _numbers(self, key: str, kinds: str) -> NDArray[Any] | None:
        value = self._weights.metadata.get(key)
        if value is None or (isinstance(value, np.ndarray) and value.dtype.kind in kinds):
            return value
        raise self._damaged(key, "is no array of the right kind of number")

    def _per_token(self, key: str, kinds: str, default: int) -> NDArray[Any]:
        values = self._numbers(key, kinds)
        if values is None:
            return np.full(len(self.tokens), default, np.int32)
        if len(values) != len(self.tokens):
            raise self._damaged(key, f"has {len(values)} values for {len(self.tokens)} tokens")
        return values

    def _ids(self, key: str) -> NDArray[Any] | None:
        ids = self._numbers(key, "iu")
        if ids is not None and ids.size and not 0 <= ids.min() <= ids.max() < len(self.tokens):
            raise self._damaged(key, "holds an id outside the vocabulary")
        return ids

    def _damaged(self, key: str, cause: str) -> Error:
        return Error(f"the key {key} {cause}", "download or convert it again", file=self.source)
