"""What sentence-transformers' files, and BERT's config, may say: each is obeyed or refused."""

import json

import numpy as np
import pytest

from ggufsmith import arch
from ggufsmith.arch.embedder import Embedder
from ggufsmith.checkpoint.sources import open_weights
from ggufsmith.container import Weights
from ggufsmith.errors import Error
from support.command import refusal
from support.embedders import edit, embedder
from support.tiny import tiny

POOLING, MODULE = "1_Pooling/config.json", "sentence_bert_config.json"
MODEL = "config_sentence_transformers.json"


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        (POOLING, {"include_prompt": False}, "include_prompt"),
        (POOLING, {"pooling_mode_max_tokens": True}, "max with mean"),
        (POOLING, {"pooling_mode": "weightedmean"}, "weightedmean"),
        (MODULE, {"modality_config": {"message": {}}}, "modality_config"),
        (MODULE, {"tokenizer_args": {"model_max_length": 8}}, "tokenizer_args"),
        (MODULE, {"max_seq_length": "long"}, "max_seq_length"),
        (MODEL, {"truncate_dim": 8}, "truncate_dim"),
        (MODEL, {"default_prompt_name": "question"}, "question"),
        ("tokenizer_config.json", {"truncation_side": "left"}, "truncation_side"),
        ("tokenizer_config.json", {"tokenize_chinese_chars": False}, "tokenize_chinese_chars"),
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapanese"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act"),
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, "Classification"),
        ("config.json", {"architectures": ["MPNetModel"], "model_type": "mpnet"}, "MPNet"),
        ("config.json", {"architectures": ["BertModel"], "model_type": "roberta"}, "roberta"),
    ],
)
def test_a_setting_is_refused_by_name(file, changes, named, tmp_path):
    edit(embedder(tmp_path) / file, **changes)
    assert named in refusal("convert", tmp_path, "--dry-run")


@pytest.mark.parametrize(
    ("module", "named"),
    [
        ({"type": "sentence_transformers.models.Dense"}, "module Dense"),
        ({"type": "mine.Normalize"}, "mine.Normalize"),
        ({"type": "sentence_transformers.cross_encoder.modules.LogitScore"}, "is a reranker"),
        ({"type": "sentence_transformers.models.Normalize", "path": "../up"}, "../up"),
    ],
)
def test_a_module_is_refused_by_name(module, named, tmp_path):
    path = embedder(tmp_path, normalized=False) / "modules.json"
    path.write_text(json.dumps([*json.loads(path.read_text()), module]))
    assert named in refusal("convert", tmp_path, "--dry-run")


def test_other_decoders_and_rerankers_are_refused(tmp_path):
    assert "family llama" in refusal("convert", tiny().copy(embedder(tmp_path / "llama")))
    folder = tiny("qwen3").copy(tmp_path / "qwen3")
    (folder / "README.md").write_text("---\npipeline_tag: text-ranking\n---\n")
    assert "is a reranker" in refusal("convert", folder)


def test_a_head_that_was_saved_is_left_out(tmp_path):
    folder = embedder(tmp_path, "qwen3", "last")
    weights = tiny("qwen3", tie_word_embeddings=False).folder / "model.safetensors"
    (folder / weights.name).write_bytes(weights.read_bytes())
    assert "output.weight" not in open_weights(folder).tensors


def test_the_newer_layout_and_none_at_all(tmp_path, caplog):
    """From version 6 on, the pooling has one key, and the limit is the tokenizer's."""
    (embedder(tmp_path) / MODULE).unlink()
    (tmp_path / MODEL).unlink()
    edit(tmp_path / POOLING, pooling_mode="cls")
    edit(tmp_path / "tokenizer_config.json", model_max_length=40)
    assert arch.embedder_of(open_weights(tmp_path)) == Embedder("cls", True, 40)
    (tmp_path / "modules.json").unlink()
    assert arch.embedder_of(open_weights(tmp_path)) == Embedder("mean", False, 40)
    assert "has no modules.json" in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ggufsmith.embedding.version": 2}, "too new"),
        ({"ggufsmith.embedding.max_tokens": 0}, "max_tokens"),
        ({"ggufsmith.embedding.default_prompt": "question"}, "default_prompt"),
        ({"bert.pooling_type": np.uint32(4)}, "reranker"),
        ({"bert.pooling_type": np.uint32(0)}, "no pooling_type"),
        ({"bert.attention.causal": True}, "attention.causal"),
    ],
)
def test_a_files_keys_are_checked(keys, message, tmp_path):
    weights = open_weights(embedder(tmp_path))
    with pytest.raises(Error, match=message):
        arch.embedder_of(Weights("model.gguf", weights.metadata | keys, weights.tensors))
