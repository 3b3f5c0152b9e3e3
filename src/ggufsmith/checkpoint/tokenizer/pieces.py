"""A checkpoint's pieces and merges, from whichever of the three kinds of file it has."""

import functools
import gc
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.errors import Error
from ggufsmith.files import parse_json, read_bytes, read_json, read_text

MOST_TOKENS = 1 << 21
MOST_PIECE_CHARACTERS = 1 << 10  # in a tokenizer.model, whose pieces we cut in every way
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


def read_pieces(folder: Path) -> Pieces:
    """tokenizer.json comes first, as it does for transformers."""
    if (path := folder / "tokenizer.json").exists():
        with parsing(path):
            return _read_tokenizer_json(path, hashlib.sha256(read_bytes(path)).digest())
    if (path := folder / "tokenizer.model").exists():
        with parsing(path):
            return _read_sentencepiece(path, hashlib.sha256(read_bytes(path)).digest())
    if (path := folder / "vocab.json").exists():
        lines = read_text(folder / "merges.txt").split("\n")
        merges = [line.strip(" \t") for line in lines if not line.startswith("#version")]
        if lines == [""]:
            raise Error("is empty", "fetch it again", file=folder / "merges.txt")
        with parsing(path):
            ids = read_json(path)
            return Pieces(path, _by_id(ids), _merge_ids(path, ids, list(filter(None, merges))))
    way_out = "copy the tokenizer files from the model that this one was trained from"
    raise Error("has no tokenizer.json, tokenizer.model or vocab.json", way_out, file=folder)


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
        content = parse_json(data, path)
        del data
        model = content["model"]
        kind = model.get("type") or ("BPE" if "merges" in model else "untyped")
        affix = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        if kind != "BPE" or affix:
            raise Error(
                f"a {str(kind)[:40]} tokenizer{' with word affixes' if affix else ''} is not "
                "supported, only SentencePiece BPE and byte-level BPE",
                "check that it belongs to this model",
                file=path,
            )
        ids = model.pop("vocab")
        tokens, merges = _by_id(ids), _merge_ids(path, ids, model.pop("merges"))
    return Pieces(path, tokens, merges, pipeline=content)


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


def _by_id(ids: Mapping[str, int]) -> list[str]:
    for token, id in ids.items():
        if type(id) is not int or not 0 <= id < MOST_TOKENS:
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
    except (KeyError, ValueError) as error:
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

    try:
        proto = ModelProto.FromString(read_bytes(path))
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
