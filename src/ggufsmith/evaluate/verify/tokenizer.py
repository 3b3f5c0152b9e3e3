"""transformers' tokenizer for a checkpoint."""

import json
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from ggufsmith.arch.wrappers import WRAPPED_IN
from ggufsmith.checkpoint.folder import Checkpoint
from ggufsmith.checkpoint.tokenizer.pieces import PIPELINE, TEKKEN, VOCAB
from ggufsmith.checkpoint.tokenizer.source import FIX_SPLIT, SourceTokenizer, read_source
from ggufsmith.checkpoint.tokenizer.tekken import listed_special_tokens
from ggufsmith.evaluate.verify.blame import blaming
from ggufsmith.evaluate.verify.releases import is_early, too_early
from ggufsmith.files import read_json
from ggufsmith.text.splits import SPLITS

# A prompt's control tokens are parsed, whatever was set for training.
_OPTIONS = {"trust_remote_code": False, "local_files_only": True, "split_special_tokens": False}


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """AutoTokenizer's, except where its pick is known to be wrong or depends on the machine."""
    source = read_source(checkpoint.tokenizer_folder, checkpoint.config.values)
    tokenizer = _load(checkpoint, source)
    if source.mends_split:  # fix_mistral_regex does this only where config.json is older than 5.0
        steps, (pattern,) = tokenizers.pre_tokenizers, SPLITS["tekken"].patterns
        split = steps.Split(tokenizers.Regex(pattern), "isolated")
        as_bytes = steps.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.backend_tokenizer.pre_tokenizer = steps.Sequence([split, as_bytes])
    if source.is_gemma4 and source.before:  # its chat models' files ask for no BOS
        tokenizer.add_bos_token, tokenizer.add_eos_token = True, bool(source.after)
    return tokenizer


def _load(checkpoint: Checkpoint, source: SourceTokenizer) -> Any:
    folder, settings = checkpoint.tokenizer_folder, checkpoint.config.values
    path, name = source.pieces.path, source.class_name
    if is_early() and not name and path.name not in (PIPELINE, VOCAB):
        raise too_early("may misread it", path)
    if is_early() and name and not hasattr(transformers, f"{name}Tokenizer"):
        raise too_early(f"has no {name}Tokenizer", path)
    # Of several files without a tokenizer.json, transformers takes the first that the disk lists.
    options = _OPTIONS if path.name == PIPELINE else _OPTIONS | {"vocab_file": str(path)}
    if name == "Qwen3_5" and path.name == VOCAB:  # this class looks for neither of the two files
        options = options | {"merges": str(path.with_name("merges.txt")), "vocab": str(path)}
    if source.mends_split:
        options = options | {FIX_SPLIT: True}  # or it warns of what we mend
    with blaming(checkpoint, "tokenizer"):
        if path.name == TEKKEN:
            return _load_tekken(source)
        # Where Mistral's library is installed, it takes over any folder with a tekken.json.
        if is_early() or source.overrules_transformers or (folder / TEKKEN).exists():
            chosen = getattr(transformers, f"{name}Tokenizer" if name else "TokenizersBackend")
            return chosen.from_pretrained(folder, **options)
        # The config has a say in the class. An adapter's folder lacks it, and DeciLM's is code.
        model_type = settings.get(WRAPPED_IN) or settings.get("model_type")
        known = model_type in transformers.CONFIG_MAPPING
        config = (
            transformers.CONFIG_MAPPING[model_type] if known else transformers.PreTrainedConfig
        )()
        config.tokenizer_class = settings.get("tokenizer_class")
        return transformers.AutoTokenizer.from_pretrained(folder, config=config, **options)


def _load_tekken(source: SourceTokenizer) -> Any:
    """With what transformers leaves to Mistral's library: the BOS, and an old file's markers."""
    content = read_json(source.pieces.path)
    content["special_tokens"] = listed_special_tokens(content)
    usual = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    unsaid = {key: value for key, value in usual.items() if key not in source.settings}
    with tempfile.TemporaryDirectory() as scratch:
        whole = Path(scratch, TEKKEN)
        whole.write_text(json.dumps(content))
        return transformers.TokenizersBackend.from_pretrained(
            source.pieces.path.parent, vocab_file=str(whole), **unsaid, **_OPTIONS
        )
