"""What is odd about a tokenizer that still converts, each with its cure."""

from collections.abc import Iterator
from contextlib import suppress

from ggufsmith.checkpoint.tokenizer.pieces import (
    FROM_THE_BASE,
    PIPELINE,
    TEKKEN,
    VOCAB,
    read_pieces,
    vocabulary_files,
)
from ggufsmith.checkpoint.tokenizer.source import BYTE_LEVEL_CLASSES, FIX_SPLIT, SourceTokenizer
from ggufsmith.checkpoint.tokenizer.steps import QWEN_SPLITS
from ggufsmith.errors import Error, listed
from ggufsmith.files import read_json
from ggufsmith.text import keys
from ggufsmith.text.merging import BYTE_ALPHABET, cutter
from ggufsmith.text.rules import Rules
from ggufsmith.text.splits import SPLITS

# A vocabulary's own split cuts next to none of its tokens. GPT-2's cuts a seventh of Qwen's.
_SAMPLE, _MOST_UNREACHABLE = 2000, 0.08
_ASCII = {ord(symbol): byte for byte, symbol in enumerate(BYTE_ALPHABET[:128])}


def oddities(source: SourceTokenizer, rules: Rules, saved: Rules) -> Iterator[str]:
    """`rules` are those that we follow, and `saved` those of the file."""
    path = source.pieces.path
    about_ends = () if source.is_embedder else _about_ends(source, rules)
    for advice in (*_about_steps(source, rules, saved), *about_ends):
        yield f"{path}: {advice}"
    yield from source.added.notices


def better_file(source: SourceTokenizer, rows: int) -> str:
    """Advice, if a file that was passed over fits the embedding better than the one in use."""
    used = source.pieces
    if source.steps.word_piece:
        return ""
    named = max(len(used.tokens), max(source.added.by_id, default=0) + 1)
    for path in vocabulary_files(used.path.parent):
        with suppress(Error):
            count = len(read_json(path) if path.name == VOCAB else read_pieces(path).tokens)
            if named < count <= rows or count == rows < len(used.tokens):
                return (
                    f"{path.name} has {count} tokens, but {used.path.name} overrules it: "
                    "delete that if it is left over from an earlier save"
                )
    return ""


def _about_steps(source: SourceTokenizer, rules: Rules, saved: Rules) -> Iterator[str]:
    path = source.pieces.path
    has_class = source.class_name or source.declared_class in BYTE_LEVEL_CLASSES
    # SmolLM's class drops its cut before digits, which shows only after a run of whitespace.
    if saved.pre != rules.pre and (saved.pre, rules.pre) != ("smollm", "gpt-2"):
        yield (
            f"splits text as {saved.pre} does, but transformers and ggufsmith follow its "
            f"tokenizer class and split as {rules.pre}; to use the file's rule, set "
            "tokenizer_class to PreTrainedTokenizerFast in tokenizer_config.json"
        )
    elif has_class and (share := _unreachable(source, saved.pre)) > _MOST_UNREACHABLE:
        yield (
            f"splits text as {saved.pre} does, which cuts through {share:.0%} of its tokens; if "
            "saving it through the wrong tokenizer class has dropped its own split, copy "
            f"{PIPELINE} and tokenizer_config.json {FROM_THE_BASE}"
        )
    if source.picked_class in QWEN_SPLITS and not source.class_name:
        name = source.picked_class.replace("_", ".")
        yield f"is followed as it stands, where transformers would put {name}'s steps in its place"
    if source.mends_split and not source.settings.get(FIX_SPLIT):
        yield (
            "has Llama 3's split for a Mistral vocabulary, a known mistake, so the converted file "
            f"gets Mistral's own, as transformers does with {FIX_SPLIT}=True; to keep the other, "
            "set that to false in tokenizer_config.json"
        )
    is_tekken = rules.pre.startswith("tekken")
    if rules.pre and not is_tekken and path.name == PIPELINE and path.with_name(TEKKEN).exists():
        yield (
            f"splits text as {rules.pre} does, unlike the {TEKKEN} beside it, which is what "
            f"Mistral's library reads; to follow that, delete {PIPELINE}"
        )
    if (model := source.pieces.sentencepiece) and model.other_rules:
        yield f"GGUF cannot express {listed(model.other_rules)}; converting without"


def _unreachable(source: SourceTokenizer, pre: str) -> float:
    """The share of merged tokens, in a sample, that this split would never leave whole."""
    made = source.merges[:: len(source.merges) // _SAMPLE + 1, 2].tolist()
    if not pre or not made:
        return 0
    cut = cutter(SPLITS[pre].patterns)
    texts = (source.pieces.tokens[id].translate(_ASCII) for id in made)
    return sum(text.isascii() and len(cut(text)) > 1 for text in texts) / len(made)


def _about_ends(source: SourceTokenizer, rules: Rules) -> Iterator[str]:
    asked = source.settings.get("add_bos_token")
    # Saving with add_eos_token=True alone also drops the BOS.
    implied = asked is None and rules.usually_has_bos
    has_bos = "bos_token" in source.added.named
    wants_bos = bool(source.before or (has_bos and (asked or implied)))
    if source.after:
        lost = " and no BOS before it" if wants_bos and not source.before else ""
        yield (
            f"puts an end token after every text{lost}, as a tokenizer saved for training does, "
            "so every prompt looks finished and llama-perplexity aborts; "
            + _cure(source, wants_bos)
        )
    elif wants_bos and not source.before and (asked or source.pieces.sentencepiece):
        why = "tokenizer_config.json asks for one" if asked else "most such models expect one"
        yield (
            f"adds no BOS although {why}, and like transformers the converted file will add none; "
            + _cure(source, wants_bos)
        )


def _cure(source: SourceTokenizer, bos: bool) -> str:
    switch = str(bos).lower()
    if source.pieces.path.name != PIPELINE:
        return f'set "add_bos_token": {switch}, "add_eos_token": false in tokenizer_config.json'
    return (
        f"load it with add_bos_token={bos}, add_eos_token=False and save it again, or mend the "
        f"file with `ggufsmith upgrade FILE -o NEW --set {keys.ADD_BOS}={switch} "
        f"--set {keys.ADD_EOS}=false`"
    )
