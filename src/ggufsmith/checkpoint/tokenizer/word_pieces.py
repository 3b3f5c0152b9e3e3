"""BERT's vocabulary and steps, from tokenizer.json or vocab.txt."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.arch.schema import conformed
from ggufsmith.checkpoint.tokenizer.pieces import FROM_THE_BASE, PIPELINE, Pieces, by_id, parsing
from ggufsmith.checkpoint.tokenizer.schemas import PIPELINE_SCHEMA
from ggufsmith.checkpoint.tokenizer.steps import Steps
from ggufsmith.errors import Error
from ggufsmith.files import read_json, read_text
from ggufsmith.text.word_pieces import GOES_ON, LONGEST_WORD

BERT_CLASSES = ("Bert", "DistilBert", "Electra")
BERT_TOKENS = {
    f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")
}
WORD_LIST = "vocab.txt"
_WORDS = {"type": "BertPreTokenizer"}


def read_word_pieces(folder: Path) -> Pieces:
    no_merges = np.zeros((0, 3), np.uint32)
    if (path := folder / PIPELINE).exists():
        with parsing(path):
            content = conformed(read_json(path), PIPELINE_SCHEMA, path)
            model = content["model"]
            kind = model.get("type") or ("WordPiece" if "max_input_chars_per_word" in model else "")
            if kind != "WordPiece":
                cause = f"a {kind or 'untyped':.40} tokenizer is not supported for BERT"
                raise Error(cause, "use a checkpoint with WordPiece", file=path)
            ids = conformed(model.pop("vocab"), {"*": int}, path, "model.vocab")
            return Pieces(path, by_id(ids), no_merges, pipeline=content)
    if not (path := folder / WORD_LIST).exists():
        way_out = f"copy the tokenizer files {FROM_THE_BASE}"
        raise Error(f"has no {PIPELINE} or {WORD_LIST}", way_out, file=folder)
    with parsing(path):
        lines = read_text(path).removesuffix("\n").split("\n")
        return Pieces(path, by_id({line: id for id, line in enumerate(lines)}), no_merges)


def word_piece_steps(pieces: Pieces, settings: Mapping[str, Any], from_class: bool) -> Steps:
    """BERT's class makes its steps of the settings, whatever tokenizer.json says."""
    if from_class or not pieces.pipeline:
        config = Config(str(pieces.path.with_name("tokenizer_config.json")), settings)
        config.require("tokenize_chinese_chars", [True])
        lowercase = config.not_null("do_lower_case", bool, True)
    else:
        saved, model = Steps.of(pieces.pipeline), pieces.pipeline["model"]
        config = Config(str(pieces.path), {**model, **next(iter(saved.normalizers), {})})
        kinds = [step["type"] for step in (*saved.normalizers, *saved.pre_tokenizers)]
        if kinds != ["BertNormalizer", _WORDS["type"]]:
            raise config.unsupported(f"WordPiece after {' and '.join(kinds):.100}", "BERT's steps")
        config.require("continuing_subword_prefix", [GOES_ON])
        config.require("max_input_chars_per_word", [LONGEST_WORD])
        config.require("clean_text", [True])
        config.require("handle_chinese_chars", [True])
        lowercase = config.get("lowercase", bool, True)
    normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
    case = {"lowercase": lowercase, "strip_accents": config.get("strip_accents", bool, lowercase)}
    return Steps([normalizer | case], [_WORDS])
