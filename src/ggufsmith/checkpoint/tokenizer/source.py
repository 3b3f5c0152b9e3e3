"""A checkpoint's tokenizer, put together from its files the way that transformers does it.

transformers 5 takes only the vocabulary, the merges and the post-processor from tokenizer.json
when the tokenizer has a class of its own; the class supplies the other steps.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.arch.embedder import POOLED_BY
from ggufsmith.arch.registry import architectures
from ggufsmith.arch.wrappers import WRAPPED_IN
from ggufsmith.checkpoint.tokenizer.added import AddedTokens, read_added_tokens
from ggufsmith.checkpoint.tokenizer.pieces import (
    FROM_THE_BASE,
    PIPELINE,
    TEKKEN,
    VOCAB,
    Merges,
    Pieces,
    every_merge,
    parsing,
    read_pieces,
    vocabulary_files,
)
from ggufsmith.checkpoint.tokenizer.schemas import read_settings
from ggufsmith.checkpoint.tokenizer.steps import (
    QWEN_SPLITS,
    Steps,
    byte_level_steps,
    class_steps,
    flattened,
    sentencepiece_steps,
)
from ggufsmith.checkpoint.tokenizer.unknown import Fallback, fallback_of
from ggufsmith.checkpoint.tokenizer.word_pieces import (
    BERT_CLASSES,
    BERT_TOKENS,
    read_word_pieces,
    word_piece_steps,
)
from ggufsmith.errors import Error, warn
from ggufsmith.files import read_text
from ggufsmith.text.keys import TokenType
from ggufsmith.text.splits import SPLITS

_END_OF_TEXT = "<|endoftext|>"
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT)
_QWEN_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT)
# The classes that bring their own steps, with the tokens that they name unless told otherwise.
_CLASS_TOKENS = {
    "Llama": _LLAMA_TOKENS,
    "CodeLlama": _LLAMA_TOKENS,
    "Gemma": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    "GPT2": _GPT2_TOKENS,
    "GPTNeoX": _GPT2_TOKENS | {"pad_token": "<|padding|>"},
    **dict.fromkeys(QWEN_SPLITS, _QWEN_TOKENS),
}
BYTE_LEVEL_CLASSES = ("GPT2", "GPTNeoX", *QWEN_SPLITS)
_PLAIN_CLASSES = ("PreTrained", "TokenizersBackend")  # which take the files as they are
# For these model types AutoTokenizer takes the files as they are, whatever class they declare.
_PLAIN_TYPES = (
    *("granite", "granitemoe", "olmo2", "olmo3", "phi3"),
    *("ministral", "ministral3", "mistral", "mistral3", "mixtral"),
)
# And for these it takes a class of its own choice. qwen3_5_text is not among them.
_FORCED_CLASSES = {
    "qwen2": "Qwen2",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5"),
}
# It has no class for these, unless they declare one.
_GEMMA4_TYPES = ("gemma4_text", "gemma4_unified_text", "gemma4")
_TEKKEN_MARKERS = ["<s>", "</s>", "[INST]", "[/INST]"]  # ids 1 to 4 in each of its versions
FIX_SPLIT = "fix_mistral_regex"
_INFILLING_TOKENS = {
    "prefix_token": "▁<PRE>",
    "middle_token": "▁<MID>",
    "suffix_token": "▁<SUF>",
    "eot_token": "▁<EOT>",
}


@dataclass(frozen=True)
class SourceTokenizer:
    pieces: Pieces
    merges: Merges
    steps: Steps  # as transformers runs them
    saved_steps: Steps  # as tokenizer.json has them, where there is one
    added: AddedTokens
    fallback: Fallback
    before: list[int]  # the ids that are put around a text
    after: list[int]
    settings: Mapping[str, Any]  # tokenizer_config.json
    class_name: str  # a key of _CLASS_TOKENS or Bert; empty where the files are taken as they are
    picked_class: str  # the key that AutoTokenizer would pick, if any
    declared_class: str  # the one that the settings name, without "Tokenizer"
    mends_split: bool  # the file has Llama 3's split in the place of tekken's
    is_gemma4: bool  # llama.cpp's kind of that name fits it
    is_embedder: bool = False  # it writes no text, and may well close each one that it reads

    @property
    def overrules_transformers(self) -> bool:
        """Whether the class does not fit the vocabulary, or the saved steps did not."""
        pipeline = self.pieces.pipeline
        is_mended = bool(pipeline and Steps.of(pipeline).byte_level != self.steps.byte_level)
        return is_mended or self.class_name != self.picked_class


def read_source(folder: Path, config: Mapping[str, Any]) -> SourceTokenizer:
    settings = read_settings(folder / "tokenizer_config.json")
    model_config = Config(str(folder / "config.json"), config)
    declared = settings.get("tokenizer_class") or model_config.get("tokenizer_class", str, "")
    declared = declared.removesuffix("Fast").removesuffix("Tokenizer")
    model_type = model_config.get("model_type", str, "")
    if _family_class(model_type) == "Bert":
        return _word_piece_source(folder, settings, declared)
    picked = _picked_class(model_config.get(WRAPPED_IN, str, model_type), model_type, declared)
    pieces = read_pieces(vocabulary_files(folder, (picked or declared) in BYTE_LEVEL_CLASSES)[0])
    with parsing(pieces.path):
        saved = Steps.of(pieces.pipeline) if pieces.pipeline else None
        name, saved = _fitting_class(pieces, saved, picked, declared)
        mends_split = not name and _has_wrong_tekken_split(pieces, saved, settings)
        if saved and mends_split:
            saved = replace(
                saved, pre_tokenizers=byte_level_steps(SPLITS["tekken"].patterns, False)
            )
    with parsing(folder):
        defaults, merges = _CLASS_TOKENS.get(name, {}), pieces.merges
        if name:
            steps = class_steps(name, settings)
        elif saved:
            steps = saved
        elif model := pieces.sentencepiece:
            steps = sentencepiece_steps(model.add_dummy_prefix, settings.get("legacy", True))
            order = np.argsort(-model.scores, kind="stable")
            normal = order[model.types[order] == TokenType.NORMAL]
            merges = every_merge(pieces.tokens, normal.tolist())
            defaults = _present(_LLAMA_TOKENS, pieces)
        else:
            steps = class_steps("GPT2", settings)
        if name == "CodeLlama":
            defaults = defaults | _present(_INFILLING_TOKENS, pieces)
        elif pieces.path.name == TEKKEN:
            defaults = _present(_LLAMA_TOKENS | {"pad_token": "<pad>"}, pieces)
        added = read_added_tokens(pieces, settings, defaults, rebuilt=bool(name))
        before, after = _surrounding_ids(pieces, settings, added.named, name)
        fallback = fallback_of(pieces, steps, added.named, rebuilt=bool(name))
        is_gemma4 = model_type in _GEMMA4_TYPES and steps.only_escapes_spaces
        # The chat models leave the BOS to their template, and write nonsense in a text without it.
        if is_gemma4 and not before and "bos_token" in added.named:
            before = [added.named["bos_token"]]
    return SourceTokenizer(
        pieces, merges, steps, saved or steps, added, fallback, before, after, settings,
        name, picked, declared, mends_split, is_gemma4, POOLED_BY in config,
    )  # fmt: skip


def _word_piece_source(folder: Path, settings: Mapping[str, Any], declared: str) -> SourceTokenizer:
    pieces, name = read_word_pieces(folder), "" if declared in _PLAIN_CLASSES else "Bert"
    if name and declared not in ("", *BERT_CLASSES):
        config = Config(str(folder / "tokenizer_config.json"), settings)
        raise config.unsupported(f"the class {declared:.40}Tokenizer", "BertTokenizer")
    with parsing(pieces.path):
        steps = word_piece_steps(pieces, settings, from_class=bool(name))
        defaults = BERT_TOKENS if name else {}
        added = read_added_tokens(pieces, settings, defaults, rebuilt=bool(name))
        fallback = fallback_of(pieces, steps, added.named, rebuilt=bool(name))
        if name:
            before, after = [added.named["cls_token"]], [added.named["sep_token"]]
        else:
            before, after = _surrounding_ids(pieces, settings, added.named, name)
    if not (before and after and "unk_token" in added.named):
        cause = "lacks [CLS] before a text, [SEP] after it or [UNK], all of which GGUF needs"
        raise Error(cause, f"copy the tokenizer files {FROM_THE_BASE}", file=pieces.path)
    return SourceTokenizer(
        pieces, pieces.merges, steps, steps, added, fallback, before, after, settings,
        name, name, declared, mends_split=False, is_gemma4=False, is_embedder=True,
    )  # fmt: skip


def read_chat_templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """By name; the one that a chat uses is "default"."""
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        paths["default"] = folder / "chat_template.jinja"
    saved = settings.get("chat_template")
    if paths:
        named = {name: read_text(path) for name, path in paths.items()}
        if isinstance(saved, str) and saved.split() != named.get("default", saved).split():
            warn(
                f"{paths['default']}: overrules another chat template in tokenizer_config.json, "
                "as it does in transformers; if it is left over from an earlier save, delete it"
            )
        return named
    saved = saved or read_settings(folder / "chat_template.json").get("chat_template") or {}
    with parsing(folder / "tokenizer_config.json"):
        if isinstance(saved, list):
            saved = {entry["name"]: entry["template"] for entry in saved}
        named = {"default": saved} if isinstance(saved, str) else saved
        return {name.encode().decode(): text.encode().decode() for name, text in named.items()}


def _picked_class(outer_type: str, model_type: str, declared: str) -> str:
    """The class that AutoTokenizer picks, as a key of _CLASS_TOKENS; or else nothing.

    `outer_type` is that of the wrapper, or else `model_type` again.
    """
    if outer_type in _PLAIN_TYPES:
        return ""
    if outer_type in _FORCED_CLASSES:
        return _FORCED_CLASSES[outer_type]
    if declared or model_type in _GEMMA4_TYPES:
        return declared if declared in _CLASS_TOKENS else ""
    return _family_class(model_type)


def _family_class(model_type: str) -> str:
    classes = {type: cls.tokenizer_class for cls in architectures() for type in cls.model_types}
    return (classes | {"gemma": "Gemma"}).get(model_type, "")


def _fitting_class(
    pieces: Pieces, saved: Steps | None, picked: str, declared: str
) -> tuple[str, Steps | None]:
    """The class to follow, and the file's steps unless they are those of another tokenizer."""
    if pieces.path.name == VOCAB and not picked and declared in BYTE_LEVEL_CLASSES:
        picked = declared  # without a class, transformers would run these files with no steps
    by_file = saved.byte_level if saved else not pieces.sentencepiece
    byte_level = by_file if pieces.byte_level is None else pieces.byte_level
    # A class of the other kind cannot be what the model was trained with.
    fits = picked and (picked in BYTE_LEVEL_CLASSES) == byte_level
    if byte_level != by_file and (not saved or saved.spells_spaces):
        if fits:
            return picked, None
        kinds = ("SentencePiece", "byte-level BPE")
        raise Error(
            f"has a {kinds[byte_level]} vocabulary with the steps of {kinds[by_file]}, which "
            "lose every space: saving it through the wrong tokenizer class has dropped its own",
            f"copy {PIPELINE} and tokenizer_config.json {FROM_THE_BASE}",
            file=pieces.path,
        )
    # Qwen3.5 declares Qwen2's class, and saving through that one replaces its split.
    if picked == "Qwen3_5" and saved and saved.splits_as("qwen2"):
        return picked, None
    # transformers ignores what a Qwen model declares, so that no setting would bring its split.
    own_split = QWEN_SPLITS.get(picked, "qwen2")
    insists = declared in _PLAIN_CLASSES and saved and not saved.splits_as(own_split)
    return picked if fits and not insists and pieces.path.name != TEKKEN else "", saved


def _has_wrong_tekken_split(
    pieces: Pieces, saved: Steps | None, settings: Mapping[str, Any]
) -> bool:
    """transformers once wrote Llama 3's pattern when it made a tokenizer.json of a tekken.json."""
    is_tekken = pieces.path.name == PIPELINE and pieces.tokens[1:5] == _TEKKEN_MARKERS
    wanted = settings.get(FIX_SPLIT) is not False
    return bool(is_tekken and wanted and saved and saved.splits_as("llama-bpe"))


def _present(tokens: Mapping[str, str], pieces: Pieces) -> dict[str, str]:
    return {role: token for role, token in tokens.items() if token in pieces.tokens}


def _surrounding_ids(
    pieces: Pieces, settings: Mapping[str, Any], named: Mapping[str, int], class_name: str
) -> tuple[list[int], list[int]]:
    """Where there is a tokenizer.json, its post-processor decides, and never the settings.

    Two classes put their own in its place.
    """
    has_file = pieces.path.name == PIPELINE
    if not (pieces.pipeline and has_file) or class_name in ("CodeLlama", "GPTNeoX"):
        # Mistral's library starts every text with a BOS, though tekken.json does not say so.
        usual = {"add_bos_token": class_name == "CodeLlama" or pieces.path.name == TEKKEN}
        switches = usual if has_file else {**usual, **settings}
        before, after = (
            [named[role]] if switches.get(f"add_{role}") and role in named else []
            for role in ("bos_token", "eos_token")
        )
        return before, after
    before, after = [], []
    steps = flattened(pieces.pipeline.get("post_processor"), "processors")
    adding = [step for step in steps if step["type"] != "ByteLevel"]
    # A second step takes the parts that the first has made for a pair of texts.
    copies = sum(
        sum("Sequence" in x for x in step.get("single", [{"Sequence"}])) for step in adding
    )
    if adding and (len(adding), copies) != (1, 1):
        raise Error(
            f"its post-processor has a text {copies} times, in {len(adding)} steps, and GGUF can "
            "only put a token on each side of one",
            f"leave one step and one $A in its post_processor, or copy {PIPELINE} {FROM_THE_BASE}",
            file=pieces.path,
        )
    for step in adding:
        if step["type"] == "TemplateProcessing":
            side = before
            for item in step["single"]:
                if "Sequence" in item:
                    side = after
                else:
                    side += map(int, step["special_tokens"][item["SpecialToken"]["id"]]["ids"])
        else:
            before.append(int(step["cls"][1]))
            after.append(int(step["sep"][1]))
    if len(before) > 1 or len(after) > 1:
        raise Error(
            f"its post-processor puts the ids {before} before a text and {after} after it, and "
            "GGUF has room for one on each side",
            "remove the others from its post_processor, and spell them in the prompt",
            file=pieces.path,
        )
    return before, after
