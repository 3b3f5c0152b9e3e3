"""A checkpoint's pieces and merges, from whichever of the four kinds of file it has."""

import functools
import gc
import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.arch.schema import conformed
from ggufsmith.checkpoint.tokenizer.schemas import PIPELINE_SCHEMA, TEKKEN_SCHEMA
from ggufsmith.checkpoint.tokenizer.tekken import tekken_pipeline, tekken_tokens
from ggufsmith.errors import Error
from ggufsmith.files import parse_json, read_bytes, read_json, read_text
from ggufsmith.text.merging import BYTE_ALPHABET
from ggufsmith.text.rules import SPACE

PIPELINE, TEKKEN, SENTENCEPIECE, VOCAB = VOCABULARY_FILES = (
    "tokenizer.json",  # it comes first, as it does for transformers
    "tekken.json",
    "tokenizer.model",
    "vocab.json",
)
FROM_THE_BASE = "from the model that this one was trained from"
MOST_TOKENS = 1 << 21
MOST_PIECE_CHARACTERS = 1 << 10  # in a file without merges, whose pieces we cut in every way
Merges = NDArray[np.uint32]  # [count, 3]: the ids of left, right and the two joined, in rank order


@dataclass(frozen=True)
class SentencePieceModel:
    scores: NDArray[np.float32]
    types: NDArray[np.int32]
    add_dummy_prefix: bool
    other_rules: list[str]  # in words: those that neither we nor llama.cpp apply


@dataclass(frozen=True)
class Pieces:
    path: Path
    tokens: list[str]  # by id; empty where an id has no token
    merges: Merges
    pipeline: Mapping[str, Any] | None = None  # tokenizer.json, less its vocabulary and merges
    sentencepiece: SentencePieceModel | None = None

    @functools.cached_property
    def byte_level(self) -> bool | None:
        """From how the tokens spell a space, which saving through a wrong class does not change."""
        starts = Counter(token[:1] for token in self.tokens)
        lead = starts[BYTE_ALPHABET[ord(" ")]] - starts[SPACE]
        return lead > 0 if lead else None


def vocabulary_files(folder: Path, byte_level_class: bool = False) -> list[Path]:
    """Those that the folder has, the one that counts first."""
    names = (PIPELINE, TEKKEN, VOCAB, SENTENCEPIECE) if byte_level_class else VOCABULARY_FILES
    if paths := [folder / name for name in names if (folder / name).exists()]:
        return paths
    cause = f"has no {', '.join(VOCABULARY_FILES[:-1])} or {VOCAB}"
    if versioned := sorted(folder.glob(SENTENCEPIECE + ".v*")):
        raise Error(cause, f"copy {versioned[-1].name} to {SENTENCEPIECE}", file=folder)
    raise Error(cause, f"copy the tokenizer files {FROM_THE_BASE}", file=folder)


def read_pieces(path: Path) -> Pieces:
    with parsing(path):
        if path.name == VOCAB:
            return _read_vocab_and_merges(path)
        read = {PIPELINE: _read_tokenizer_json, TEKKEN: _read_tekken}.get(path.name)
        return (read or _read_sentencepiece)(path, hashlib.sha256(read_bytes(path)).digest())


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turn whatever a file of the wrong shape trips over into one line."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as e:
        cause = f"damaged tokenizer data ({type(e).__name__}: {str(e)[:120]})"
        raise Error(cause, "fetch or save the tokenizer again", file=path) from e


def every_merge(tokens: Sequence[str], order: Sequence[int]) -> Merges:
    """Each way to make each token of `order` from two others of them, shortest left first."""
    ids = {tokens[id]: id for id in order}
    merges: list[int] = []
    for token, id in ids.items():
        for cut in range(1, len(token)):
            if token[:cut] in ids and token[cut:] in ids:
                merges += ids[token[:cut]], ids[token[cut:]], id
    return np.array(merges, np.uint32).reshape(-1, 3)


# A conversion reads its tokenizer twice, to write it and to check it. What is kept is small.
@functools.lru_cache(maxsize=1)
def _read_tokenizer_json(path: Path, digest: bytes) -> Pieces:
    data = read_bytes(path)
    if data.startswith(b"{"):
        # Two thirds of the file are indentation, and one emoji makes Python spend four bytes on
        # every character. JSON has no line break inside a string.
        for depth in (8, 6, 4):
            data = data.replace(b"\n" + b" " * depth, b"\n")
    with _without_collector():
        content = conformed(parse_json(data, path), PIPELINE_SCHEMA, path)
        del data
        model = content["model"]
        kind = model.get("type") or ("BPE" if "merges" in model else "untyped")
        affix = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        if kind != "BPE" or affix:
            raise Error(
                f"a {str(kind)[:40]} tokenizer{' with word affixes' if affix else ''} is not "
                "supported, only SentencePiece BPE and byte-level BPE",
                f"if it is not this model's own, copy the tokenizer files {FROM_THE_BASE}",
                file=path,
            )
        ids = conformed(model.pop("vocab"), {"*": int}, path, "model.vocab")
        tokens, merges = by_id(ids), _merge_ids(path, ids, model.pop("merges"))
    return Pieces(path, tokens, merges, pipeline=content)


@functools.lru_cache(maxsize=1)
def _read_tekken(path: Path, digest: bytes) -> Pieces:
    with _without_collector():
        content = conformed(read_json(path), TEKKEN_SCHEMA, path)
        special, ranked = tekken_tokens(content, MOST_TOKENS)
    tokens = special + ranked
    "".join(tokens).encode()  # JSON can spell half a surrogate pair
    if len(set(tokens) - {""}) < len(tokens) or max(map(len, tokens)) > MOST_PIECE_CHARACTERS:
        raise ValueError(f"a token is empty, repeated or over {MOST_PIECE_CHARACTERS} bytes long")
    merges = every_merge(tokens, range(len(special), len(tokens)))
    merges = merges[np.lexsort((merges[:, 0], merges[:, 2]))]  # transformers' order among equals
    return Pieces(path, tokens, merges, pipeline=tekken_pipeline(content, special))


def _read_vocab_and_merges(path: Path) -> Pieces:
    lines = read_text(path.with_name("merges.txt")).split("\n")
    if lines == [""]:
        raise Error("is empty", "fetch it again", file=path.with_name("merges.txt"))
    merges = [line.strip(" \t") for line in lines if not line.startswith("#version")]
    ids = conformed(read_json(path), {"*": int}, path)
    return Pieces(path, by_id(ids), _merge_ids(path, ids, list(filter(None, merges))))


@contextmanager
def _without_collector() -> Iterator[None]:
    """Half a million merges are as many lists, and the collector would walk them many times."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def by_id(ids: Mapping[str, int]) -> list[str]:
    for token, id in ids.items():
        if not 0 <= id < MOST_TOKENS:
            raise ValueError(f"the id of {token[:40]!r} is {id!r}, not an integer in range")
    "".join(ids).encode()  # JSON can spell half a surrogate pair
    tokens = [""] * (max(ids.values()) + 1)
    for token, id in ids.items():
        if tokens[id]:
            raise ValueError(f"{tokens[id]!r} and {token!r} both have the id {id}")
        tokens[id] = token
    return tokens


def _merge_ids(path: Path, ids: Mapping[str, int], merges: Sequence[Any]) -> Merges:
    """A merge is "left right", or since transformers 4.45 a pair."""
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in merges)
    flat: list[int] = []
    try:
        for left, right in pairs:
            flat += ids[left], ids[right], ids[left + right]
    except (KeyError, TypeError, ValueError) as error:
        raise Error(
            f"the merge {str(merges[len(flat) // 3])[:80]!r} is not two tokens that make a third",
            "take the vocabulary and the merges from the same model",
            file=path,
        ) from error
    return np.array(flat, np.uint32).reshape(-1, 3)


@functools.lru_cache(maxsize=1)
def _read_sentencepiece(path: Path, digest: bytes) -> Pieces:
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

    data = read_bytes(path)
    if re.match(rb"[\w+/]+=* 0\r?\n", data):
        raise Error(
            "is tiktoken's list of ranks, which says neither the split nor the special tokens",
            f"copy {PIPELINE} and tokenizer_config.json {FROM_THE_BASE}",
            file=path,
        )
    try:
        proto = ModelProto.FromString(data)
    except DecodeError as error:
        raise ValueError("it is cut short, or is no SentencePiece model") from error
    tokens, normalizer = [piece.piece for piece in proto.pieces], proto.normalizer_spec
    if not all(piece.HasField("piece") and type(piece.piece) is str for piece in proto.pieces):
        raise ValueError("a piece is missing or is no UTF-8")
    if not tokens or not proto.trainer_spec.ByteSize() or len(set(tokens)) < len(tokens):
        raise ValueError("it is cut short, repeats a piece, or is no SentencePiece model")
    if max(map(len, tokens)) > MOST_PIECE_CHARACTERS:
        raise ValueError(f"a piece is longer than {MOST_PIECE_CHARACTERS} characters")
    other_rules = {
        "unigram segmentation": proto.trainer_spec.model_type != TrainerSpec.BPE,
        "a table of character replacements": normalizer.precompiled_charsmap,
        "the removal of extra spaces": normalizer.remove_extra_whitespaces,
    }
    model = SentencePieceModel(
        np.array([piece.score for piece in proto.pieces], np.float32),
        np.array([piece.type for piece in proto.pieces], np.int32),
        add_dummy_prefix=normalizer.add_dummy_prefix,
        other_rules=[rule for rule, present in other_rules.items() if present],
    )
    return Pieces(path, tokens, every_merge(tokens, range(len(tokens))), sentencepiece=model)
