"""Tiny random embedders, laid out as sentence-transformers saves them. They have no logits."""

import json
import shutil
import string
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from ggufsmith.evaluate.verify.releases import is_early
from support.tiny import FIXTURES, PROSE, fixture

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PROMPTS = {"query": "Find the passage that answers this question.\nQuery: ", "document": ""}
# The last is over any limit, and longer than one step.
TEXTS = [
    "Hello world",
    "",
    " Naïve CAFÉ, 你好! ",
    "a",
    PROSE.read_text()[:200],
    PROSE.read_text() * 3,
]
LIMIT = 560

_SIZES = {"vocab_size": 512, "max_position_embeddings": 600}
_CONFIGS = {
    "bert": {
        "architectures": ["BertModel"],
        "model_type": "bert",
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
        "layer_norm_eps": 0.01,
    },
    "qwen3": fixture("qwen3")["config"] | {"tie_word_embeddings": False},
}
_scratch = tempfile.TemporaryDirectory(prefix="ggufsmith-embedders-")


def embedder(folder, family="bert", pooling="mean", normalized=True):
    """A copy to edit."""
    shutil.copytree(_saved(family), folder, dirs_exist_ok=True)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(paths.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules[: 2 + normalized]))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    switches = {"mean": "mean_tokens", "cls": "cls_token", "last": "lasttoken"}
    modes = {f"pooling_mode_{name}": mode == pooling for mode, name in switches.items()}
    edit(folder / "1_Pooling" / "config.json", word_embedding_dimension=64, **modes)
    edit(folder / "sentence_bert_config.json", max_seq_length=LIMIT)
    edit(folder / "config_sentence_transformers.json", prompts=PROMPTS)
    return folder


def edit(path, **changes):
    saved = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(saved | changes))


def reference(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu")


def cosines(first, second):
    lengths = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return (first * second).sum(-1) / lengths


def minilm():
    from huggingface_hub import snapshot_download

    from support import peers

    try:
        return Path(snapshot_download(MINILM, allow_patterns=["*.json", "*.txt", "model.safe*"]))
    except OSError as error:
        peers.missing(str(error))


@cache
def _saved(family):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    folder, config = Path(_scratch.name, family), _CONFIGS[family] | _SIZES
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_vector = parameter.ndim == 1
        parameter.data = parameter + 0.3 * noise if is_vector else noise / noise.shape[1] ** 0.5
    model.save_pretrained(folder)
    (_write_word_pieces if family == "bert" else _write_closing_tokenizer)(folder)
    return folder


def _write_word_pieces(folder):
    letters = string.ascii_letters + string.digits + "éï"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, "你", *letters]
    tokens += [f"##{piece}" for piece in (*letters, "ing", "ed")]
    words = (word for word in PROSE.read_text().lower().split() if word.isalpha())
    tokens = list(dict.fromkeys([*tokens, *words, *(f"[unused{i}]" for i in range(512))]))
    (folder / "vocab.txt").write_text("".join(f"{token}\n" for token in tokens[:512]))
    edit(folder / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    if is_early():  # in 5.0 the default is false
        edit(folder / "tokenizer_config.json", do_lower_case=True)


def _write_closing_tokenizer(folder):
    """As Qwen3-Embedding's: each text ends with a token that is not its eos_token."""
    import tokenizers
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(FIXTURES / "tokenizers" / "qwen")
    end = "<|endoftext|>"
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"$A {end}", special_tokens=[(end, tokenizer.convert_tokens_to_ids(end))]
    )
    tokenizer.save_pretrained(folder)
