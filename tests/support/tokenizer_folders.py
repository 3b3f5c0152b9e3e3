"""Tokenizer folders as people have them, and the three ways to get ids out of one."""

import base64
import itertools
import json
import re
import shutil
import subprocess
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from ggufsmith.arch.config import Config
from ggufsmith.arch.wrappers import text_config
from ggufsmith.checkpoint.tokenizer.check import check_token_ids
from ggufsmith.checkpoint.tokenizer.vocabulary import read_vocabulary
from ggufsmith.container.reader import read_gguf
from ggufsmith.container.weights import Weights
from ggufsmith.container.writer import write_gguf
from ggufsmith.errors import notices
from ggufsmith.evaluate.verify.releases import is_early
from ggufsmith.evaluate.verify.text import check_text
from ggufsmith.files import read_json
from ggufsmith.text.tokenizer import Tokenizer
from support import peers

FIXTURES = Path(__file__).parents[2] / "fixtures" / "tokenizers"
CORPUS = (FIXTURES / "corpus.txt").read_text(encoding="utf-8")
CONFIGS = {
    "llama": {"model_type": "llama", "eos_token_id": 2},
    "gemma": {"model_type": "gemma2", "eos_token_id": [1, 7]},
    "gpt2": {"model_type": "gptj", "eos_token_id": 511},
    "opt": {"model_type": "opt", "eos_token_id": 2},
}
TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Folder:
    """A checkpoint without weights. Each method that changes it returns it."""

    def __init__(self, path, family=None, rows=512):
        self.path, self.rows = Path(path) / "checkpoint", rows
        if family in CONFIGS:
            shutil.copytree(FIXTURES / family, self.path)
            self.write("config.json", CONFIGS[family])
        else:
            weights = shutil.ignore_patterns("*.safetensors", "*.bin")
            shutil.copytree(peers.checkpoint(family), self.path, ignore=weights)
            self.rows = self.read("config.json")["vocab_size"]

    def read(self, name):
        return read_json(self.path / name)

    def write(self, name, content):
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        (self.path / name).parent.mkdir(exist_ok=True)
        (self.path / name).write_text(text, encoding="utf-8")
        return self

    @contextmanager
    def editing(self, name):
        content = self.read(name)
        yield content
        self.write(name, content)

    def set(self, name, **values):
        return self.write(name, self.read(name) | values)

    def settings(self, **values):
        return self.set("tokenizer_config.json", **values)

    def without(self, *names):
        for name in names:
            (self.path / name).unlink()
        return self

    def unset(self, *keys):
        settings = self.read("tokenizer_config.json")
        return self.write(
            "tokenizer_config.json", {k: v for k, v in settings.items() if k not in keys}
        )

    def add(self, content, **flags):
        """As `add_tokens` and `resize_token_embeddings` leave it."""
        token = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized", "special"), False)
        token |= {"content": content, **flags}
        with self.editing("tokenizer_config.json") as settings:
            settings["added_tokens_decoder"][str(self.rows)] = token
        if (self.path / "tokenizer.json").exists():
            with self.editing("tokenizer.json") as saved:
                saved["added_tokens"].append({"id": self.rows, **token})
        self.rows += 1
        return self

    def resave(self, tokenizer_class=None, **options):
        """Load the tokenizer with transformers, and save it over these files."""
        import transformers

        loader = getattr(transformers, tokenizer_class or "AutoTokenizer")
        loader.from_pretrained(self.path, **options).save_pretrained(self.path)
        return self

    def keys(self):
        return read_vocabulary(self.path, self.read("config.json"), self.rows)

    def check(self, keys=None):
        check_token_ids(self.path, self.read("config.json"), keys or self.keys())

    def gguf(self):
        path = self.path.with_name("vocabulary.gguf")
        write_gguf(path, Weights("", {"general.architecture": "llama", **self.keys()}, {}))
        return path

    def ours(self):
        return Tokenizer(read_gguf(self.gguf()))

    def reference(self):
        """Under an early transformers, whose AutoTokenizer picks other classes, it is verify's."""
        from transformers import AutoTokenizer

        from ggufsmith.evaluate.verify.tokenizer import load_tokenizer

        if not is_early():
            return AutoTokenizer.from_pretrained(self.path)
        with notices():
            return load_tokenizer(checkpoint_of(self))


def split_by(pattern, behavior="Isolated"):
    """A byte-level pre-tokenizer. OLMo's and Phi-4's remove what does not match."""
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior}
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    steps = [split | {"invert": behavior == "Removed"}, to_bytes | {"use_regex": False}]
    return {"type": "Sequence", "pretokenizers": steps}


def write_tekken(folder, pattern=TEKKEN_PATTERN, markers=("[INST]", "[/INST]"), version="v7"):
    """In place of its tokenizer: 512 tokens, of which 24 are special, and 20 spare ones after."""
    for path in folder.glob("tokenizer*"):
        path.unlink()
    words = [word.encode() for word in re.findall(" ?[a-zA-Z]+|[0-9]+", CORPUS + " 1234567")]
    counts = Counter(w[a:b] for w in words for a, b in itertools.combinations(range(len(w) + 1), 2))
    longer = [run for run, _ in counts.most_common() if len(run) > 1][:247]
    runs = [bytes([byte]) for byte in range(256)] + [b"23", b"34", b"234", b"eN", b"zzzz"] + longer
    config = {"pattern": pattern, "version": version, "num_vocab_tokens": len(runs)}
    content = {
        "config": config | {"default_vocab_size": 512, "default_num_special_tokens": 24},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(run).decode(), "token_str": None}
            for rank, run in enumerate(dict.fromkeys(runs))
        ],
    }
    if markers:
        content["special_tokens"] = [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(["<unk>", "<s>", "</s>", *markers])
        ]
    (folder / "tekken.json").write_text(json.dumps(content))


def tokenizer_of(keys):
    return Tokenizer(Weights("test.gguf", keys, {}))


def standard_keys(keys):
    return {key: value for key, value in keys.items() if not key.startswith("ggufsmith.")}


def stock_ids(gguf, text):
    text_file = gguf.with_suffix(".txt")
    text_file.write_bytes(text.encode())
    options = "--ids", "--no-escape", "--log-disable"
    return json.loads(
        peers.run(peers.stock_tool("llama-tokenize"), "-m", gguf, "-f", text_file, *options)
    )


def published(name):
    """One of the vocabulary-only files that llama.cpp tests itself with."""
    return peers.source() / "models" / f"ggml-vocab-{name}.gguf"


def template(name):
    return (peers.source() / "models" / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


def checkpoint_of(folder, name="tuned"):
    config = text_config(Config("config.json", folder.read("config.json")))
    paths = {"folder": folder.path, "tokenizer_folder": folder.path, "adapter": None}
    return SimpleNamespace(**paths, config=config, name=name, source="")


def written(folder, metadata):
    path = folder.path.with_name("named.gguf")
    write_gguf(path, Weights("", {"general.architecture": "llama", **metadata}, {}))
    return path


def stock_stops(gguf):
    command = [peers.stock_tool("llama-tokenize"), "-m", gguf, "-p", "a"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {int(id) for id in re.findall(r"EOG token += (\d+)", log)}


def verified(folder, metadata):
    from ggufsmith.evaluate.verify.tokenizer import load_tokenizer  # which imports transformers

    expected, reference = Weights("", folder.keys(), {}), load_tokenizer(checkpoint_of(folder))
    checks = check_text(Weights("", metadata, {}), expected, reference, CORPUS)
    return {check.name: (check.passed, check.warning) for check in checks}
