"""What sentence-transformers does around a model, from modules.json and the files that it names."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.embedder import Embedder
from ggufsmith.arch.schema import conformed
from ggufsmith.checkpoint.tokenizer.schemas import read_settings
from ggufsmith.errors import Error
from ggufsmith.files import optional_json, read_any_json, read_json

_MODULES = "modules.json"
_POOLINGS = {"mean": "mean", "cls": "cls", "lasttoken": "last"}  # by its names
# Before version 6, each had a switch, and the mean was on unless it was switched off.
_SWITCHES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_PLAIN_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
# Of the Transformer module. Each would change the tokens or the model.
_UNIMPLEMENTED = (
    *("model_args", "tokenizer_args", "config_args", "tokenizer_name_or_path"),
    *("model_kwargs", "processor_kwargs", "config_kwargs", "processing_kwargs"),
    *("query_length", "document_length", "query_expansion"),
)
_MOST_TOKENS = 1 << 30  # transformers writes 1e30 for no limit


def read_embedder(folder: Path, tokenizer_folder: Path) -> Embedder | None:
    """None if the folder lists no pooling."""
    path = folder / _MODULES
    modules = _read_modules(path) if path.exists() else []
    kinds = [kind for kind, _ in modules]
    if kinds in ([], ["Transformer"]):
        return None
    if "LogitScore" in kinds:
        raise reranker_refusal(path, f"remove {_MODULES}")
    for place, kind in enumerate(kinds):
        if [kind] != ["Transformer", "Pooling", "Normalize"][place : place + 1]:
            what = f"the module {kind:.80}, as step {place + 1},"
            raise Config(str(path), {}).unsupported(what, "Transformer, Pooling and Normalize")
    if modules[0][1] != folder:
        way_out = 'move that folder\'s files beside this one, and set its path to ""'
        raise Error(f"keeps the model in {modules[0][1].name}", way_out, file=path)
    for _, own in modules[2:]:
        for name in ("module_input_name", "module_output_name"):
            _config(own / "config.json").require(name, ["sentence_embedding"])
    embedder = Embedder(_pooling(modules[1][1] / "config.json"), normalized=len(modules) > 2)
    embedder = replace(embedder, max_tokens=_max_tokens(folder, tokenizer_folder))
    return _with_prompts(embedder, _config(folder / "config_sentence_transformers.json"))


def default_embedder(folder: Path, tokenizer_folder: Path) -> Embedder:
    """What sentence-transformers makes of an encoder that lists no modules."""
    return Embedder("mean", normalized=False, max_tokens=_max_tokens(folder, tokenizer_folder))


def reranker_refusal(file: object, how_to_generate: str) -> Error:
    return Error(
        "is a reranker, whose head for scores is not implemented",
        f"use llama.cpp's convert_hf_to_gguf.py; or, for a text generator, {how_to_generate}",
        file=file,
    )


def _config(path: Path) -> Config:
    return Config(str(path), optional_json(path))


def _read_modules(path: Path) -> list[tuple[str, Path]]:
    """Each one's class and folder. A class of another package keeps its whole name."""
    modules = []
    for module in conformed(read_any_json(path), [{"type": str, "path": str}], path, "modules"):
        kind, name = module.get("type", "with no type"), module.get("path", "")
        if not re.fullmatch(r"(\w[\w.-]{0,200})?", name):
            raise Error(f"names the folder {name!r:.60}", "name one beside it", file=path)
        modules.append((re.sub(r"^sentence_transformers\.(\w+\.)*", "", kind), path.parent / name))
    return modules


def _pooling(path: Path) -> str:
    if not path.exists():
        raise Error("is missing, and says how to pool", "copy it from the model's repo", file=path)
    config = Config(str(path), read_json(path))
    config.require("include_prompt", [True])
    given: Any = config.typed("pooling_mode", (str, [str]))
    on = [mode for key, mode in _SWITCHES.items() if config.optional(f"pooling_mode_{key}", bool)]
    modes = ([given] if isinstance(given, str) else given) or on or ["mean"]
    if len(modes) > 1 or modes[0] not in _POOLINGS:
        what = f"the pooling {' with '.join(modes):.80}"
        raise config.unsupported(what, f"one of {', '.join(_POOLINGS)}")
    return _POOLINGS[modes[0]]


def _max_tokens(folder: Path, tokenizer_folder: Path) -> int | None:
    """It also refuses whatever else the two files that give it would change."""
    module = _config(folder / "sentence_bert_config.json")
    path = tokenizer_folder / "tokenizer_config.json"
    tokenizer = Config(str(path), read_settings(path))
    tokenizer.require("truncation_side", ["right"])
    tokenizer.require("split_special_tokens", [False])
    module.require("transformer_task", ["feature-extraction"])
    module.require("module_output_name", ["token_embeddings"])
    module.require("modality_config", [_PLAIN_TEXT])
    for name in _UNIMPLEMENTED:
        if module.values.get(name):
            raise module.unsupported(name, f"no {name}")
    is_uncased = tokenizer.get("do_lower_case", bool, _has_bert_class(folder, tokenizer))
    if module.optional("do_lower_case", bool) and not is_uncased:
        raise module.unsupported("do_lower_case before a cased tokenizer", "an uncased one")
    most = module.optional("max_seq_length", int)
    source = module if most is not None else tokenizer
    most = tokenizer.optional("model_max_length", int) if most is None else most
    if most is not None and most < 2:
        raise Error(f"cuts every text to {most} tokens", "raise the limit", file=source.source)
    return most if most is not None and most < _MOST_TOKENS else None


def _has_bert_class(folder: Path, tokenizer: Config) -> bool:
    """Which lowers the case unless it is told not to."""
    model_type = _config(folder / "config.json").get("model_type", str, "")
    return "bert" in tokenizer.get("tokenizer_class", str, model_type).lower()


def _with_prompts(embedder: Embedder, config: Config) -> Embedder:
    if config.values.get("truncate_dim") is not None:
        way_out = "remove it, and ask for those dimensions when you embed"
        raise Error("truncate_dim is not implemented", way_out, file=config.source)
    saved = config.typed("prompts", {"*": (str, None)}) or {}
    prompts = {name: text or "" for name, text in saved.items()}
    try:
        "".join([*prompts, *prompts.values()]).encode()  # JSON can spell half a surrogate pair
    except UnicodeEncodeError as error:
        raise Error("a prompt is not Unicode", "correct it", file=config.source) from error
    default = config.optional("default_prompt_name", str)
    if default is not None and default not in prompts:
        cause = f"default_prompt_name is {default!r:.40}, which is none of its prompts"
        raise Error(cause, "correct it", file=config.source)
    return replace(embedder, prompts=prompts, default_prompt=default)
