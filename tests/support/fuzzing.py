"""What is fuzzed: each kind of untrusted file, with valid samples, a use, and ways to damage it.

A use may succeed or raise `ggufsmith.Error`; anything else is a fault. The seeded test and the
coverage-guided run share all this. Tests that make their own cases take only `seeds`.
"""

import json
import math
import os
import re
import struct
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ggufsmith
from ggufsmith import arch
from ggufsmith.arch.config import Config
from ggufsmith.calibrate.imatrix import read_imatrix, write_imatrix
from ggufsmith.checkpoint.elements import numbers
from ggufsmith.checkpoint.folder import open_checkpoint
from ggufsmith.checkpoint.general import general_keys, sampling_keys
from ggufsmith.checkpoint.safetensors import read_safetensors
from ggufsmith.checkpoint.view import map_tensors
from ggufsmith.container import types
from ggufsmith.container.reader import read_gguf
from ggufsmith.container.weights import Tensor, Weights
from ggufsmith.container.writer import FileLayout
from ggufsmith.convert import quantize, upgrade
from ggufsmith.evaluate.describe import describe
from support.old_formats import old_gptj, old_llama
from support.tiny import FIXTURES, NAMES

# A sample of a model is only its header, so that no mutation is wasted on weights. These bytes
# follow it; they are about 1 in every float type.
WEIGHTS = b"\x80\x3f" * 300_000
TOKENS = ["<unk>", "<s>", "</s>", "<0x0A>", "▁", "a", "b", "ab", "▁a", "<|im_end|>", "Ġ", "Ġa"]
ODD_NUMBERS = (0, 1, 2, 3, 7, 31, 33, 255, 256, 1 << 16, (1 << 31) - 1, 1 << 31, (1 << 32) - 1)
ODD_JSON = (
    *(None, True, "", "x", "\ud800", "../x", [], [[]], [1, "a"], {}, {"a": None}),
    *(-1, 0.5, 1e308, 1e-320, math.nan, math.inf, 10**400, *ODD_NUMBERS),
)
ODD_VALUES = (
    *(True, "", "x", "\x1b[2J", [], ["a"], -1.0, 1e38, 1e-40, math.nan, np.int32(-1), *ODD_NUMBERS),
    *(np.uint64(1 << 63), np.float64(1e300), np.zeros(0, np.int32), np.array([1, 0, 2], np.int32)),
    *(np.full(len(TOKENS), 6, np.int32), np.full(len(TOKENS), np.nan, np.float32)),
)
_JSON_VALUE = re.compile(
    rb'(?<=[ \[])(?:"[^"]*"(?!:)|[-\d.e]+|true|false|null|\[[^][]*\]|\{[^{}]*\})'
)


def seeds(count):
    """One round of `count` cases; or for scripts/fuzz-seeded, the rounds that it asks for."""
    first, rounds = map(int, os.environ.get("FUZZ_ROUNDS", "0 1").split())
    return range(first * count, (first + rounds) * count)


class Target(NamedTuple):
    samples: list[bytes]
    use: Callable[[bytes], None]


class Targets:
    def __init__(self, folder: Path):
        self._folder, self._path = folder, folder / "input"
        sizes = dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], len(TOKENS))
        configs = [
            json.loads((FIXTURES / "tiny" / f"{n}.json").read_text())["config"] for n in NAMES
        ]
        configs = [config | sizes for config in configs]
        headers = [
            _model_header(config, layout, type)
            for config in configs
            for layout, type in (("stock", types.Q4_0), ("native", types.BF16))
        ]
        self._model_path = self._written(headers[0] + WEIGHTS, "model.gguf")
        self._model = ggufsmith.load(self._model_path, threads=1)
        self._checkpoint = folder / "checkpoint"
        self._config = next(c for c in configs if c["model_type"] == "llama")
        self._make_checkpoint()
        self.by_name = {
            "gguf": Target(headers, self._use_gguf),
            "safetensors": Target([_safetensors_header({"a": (2, 4), "b": ()})], self._use_header),
            "old format": Target(_old_files(), self._use_old_file),
            "imatrix": Target(self._imatrix_files(), self._use_imatrix),
            "session": Target([*map(self._session_file, ("f16", "q8_0"))], self._use_session),
            "config": Target([json.dumps(config).encode() for config in configs], self._use_config),
            "adapter": Target([json.dumps(_ADAPTER).encode()], self._use_adapter_config),
        }

    def attempt(self, name, data):
        """Whether it was accepted."""
        try:
            with warnings.catch_warnings(action="error", category=RuntimeWarning):
                self.by_name[name].use(data)
        except ggufsmith.Error as error:
            assert str(error).isprintable() and len(str(error)) < 10_000
            return False
        return True

    def mutated(self, name, data, random):
        """Damage that knows the format a little, which byte flips alone would seldom find."""
        as_json = name in ("config", "adapter", "safetensors") and random.random() < 0.9
        if as_json and (found := list(_JSON_VALUE.finditer(data))):
            start, end = random.choice(found).span()
            return data[:start] + json.dumps(random.choice(ODD_JSON)).encode() + data[end:]
        if data.startswith(b"GGUF") and random.random() < 0.6:
            with suppress(ggufsmith.Error):
                weights = read_gguf(self._written(data + WEIGHTS))
                header = _restructured(weights, random)
                return header if name == "gguf" else header + WEIGHTS[:4096]
        at = random.randrange(len(data) + 1)
        number = struct.pack("<I", random.choice(ODD_NUMBERS))
        return random.choice([data[:at], *[data[:at] + number + data[at + 4 :]] * 4])

    def _use_gguf(self, header):
        path = self._written(header + bytes(len(header) % 2) + WEIGHTS)
        json.dumps(describe(read_gguf(path)))
        with suppress(ggufsmith.Error):
            tokenizer = ggufsmith.load_tokenizer(path)
            tokenizer.decode(tokenizer.encode("ab a\n<s> é<|im_end|>"))
            tokenizer.decode(range(len(tokenizer)))
        with suppress(ggufsmith.Error):
            quantize(path, self._folder / "out.gguf", type="Q4_K_M", dry_run=True)
        with ggufsmith.load(path, threads=1) as model:
            model.logits([1, 5, 6])
            with suppress(ggufsmith.Error):  # a recurrent state overflows with such weights
                model.generate("a", max_tokens=2)

    def _use_header(self, header):
        data = struct.pack("<Q", len(header)) + header + WEIGHTS[:18]
        for tensor in read_safetensors(self._written(data)).values():
            if 0 not in tensor.shape:
                numbers(tensor)

    def _use_old_file(self, data):
        upgrade(self._written(data), self._folder / "out.gguf", force=True)

    def _use_imatrix(self, data):
        read_imatrix(path := self._written(data))
        quantize(
            self._model_path, self._folder / "out.gguf", type="F16", imatrix=path, dry_run=True
        )

    def _use_session(self, data):
        with self._model.session(self._written(data)) as session:
            session.feed([5])

    def _use_config(self, data):
        (self._checkpoint / "config.json").write_bytes(data)
        (self._checkpoint / "generation_config.json").write_bytes(data)
        self._read_checkpoint(None)

    def _use_adapter_config(self, data):
        (self._checkpoint / "config.json").write_text(json.dumps(self._config))
        (self._checkpoint / "generation_config.json").unlink(missing_ok=True)
        (self._folder / "adapter" / "adapter_config.json").write_bytes(data)
        self._read_checkpoint(self._folder / "adapter")

    def _read_checkpoint(self, adapter):
        checkpoint = open_checkpoint(self._checkpoint, lora=adapter)
        architecture = arch.from_config(checkpoint.config)
        metadata = architecture.metadata() | sampling_keys(checkpoint)
        FileLayout(metadata, [])
        tensors = map_tensors(architecture, checkpoint)
        FileLayout(general_keys(checkpoint, tensors, []), [])
        for tensor in tensors.values():
            tensor.read(0, 1)

    def _make_checkpoint(self):
        q = "base_model.model.model.layers.0.self_attn.q_proj"
        files = {
            "checkpoint/model": _source_shapes(self._config),
            "adapter/adapter_model": {f"{q}.lora_A.weight": (2, 64), f"{q}.lora_B.weight": (64, 2)},
        }
        for name, shapes in files.items():
            header, size = _safetensors_header(shapes), 2 * sum(map(math.prod, shapes.values()))
            data = struct.pack("<Q", len(header)) + header + WEIGHTS[:size]
            self._written(data, f"{name}.safetensors")

    def _imatrix_files(self):
        name = "blk.0.attn_q.weight"
        write_imatrix(self._path, {name: np.ones(64)}, {name: np.array([8])}, 1, 8, "text")
        entry = struct.pack("<i19sii", 19, b"blk.0.attn_q.weight", 1, 64) + WEIGHTS[:256]
        return [self._path.read_bytes(), struct.pack("<i", 1) + entry + b"\1\0\0\0\1\0\0\0t"]

    def _session_file(self, cache_type):
        model = ggufsmith.load(self._model_path, threads=1, cache_type=cache_type)
        with model, model.session() as session:
            session.feed([1, 5])
            session.save(self._folder / "session")
        return (self._folder / "session").read_bytes()

    def _written(self, data, name="input"):
        path = self._folder / name
        path.parent.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)  # an earlier model may still have it mapped
        path.write_bytes(data)
        return path


_ADAPTER = {
    "peft_type": "LORA",
    "r": 2,
    "lora_alpha": 4,
    "rank_pattern": {"q_proj": 2},
    "alpha_pattern": {"layers.0.*": 8},
    "use_rslora": False,
    "use_dora": False,
    "init_lora_weights": True,
    "modules_to_save": ["score"],
    "target_modules": ["q_proj"],
    "layers_to_transform": [0],
    "ensure_weight_tying": False,
}


def _blank(name, shape):
    return Tensor(name, tuple(len(TOKENS) if size < 0 else size for size in shape), types.F32, None)


def _model_header(config, layout, type):
    architecture = arch.from_config(Config("sample", config), layout)
    tensors = [_blank(row.name, row.shape) for row in architecture.written_rows().values()]
    tokenizer = {
        "model": "gpt2" if "gpt" in config["model_type"] else "llama",
        "pre": "gpt-2",
        "tokens": TOKENS,
        "token_type": np.array([2, 3, 3, 6, 1, 1, 1, 1, 1, 4, 1, 1], np.int32),
        "scores": -np.arange(len(TOKENS), dtype=np.float32),
        "merges": ["a b", "Ġ a"],
        "bos_token_id": 1,
        "eos_token_id": 2,
        "add_bos_token": True,
    }
    metadata = architecture.metadata() | {f"tokenizer.ggml.{k}": v for k, v in tokenizer.items()}
    metadata |= {"general.alignment": 32, "general.sampling.temp": 0.5, "general.sampling.top_k": 3}
    typed = [replace(t, type=type) if t.rows > 1 and t.width % 32 == 0 else t for t in tensors]
    return _header(metadata, typed)


def _header(metadata, tensors):
    return FileLayout(metadata, [(tensor, tensor.type) for tensor in tensors]).shards[0].header


def _restructured(weights: Weights, random):
    """The header with one key or one tensor removed, or changed into another valid one."""
    metadata, tensors = dict(weights.metadata), list(weights.tensors.values())
    if metadata and (not tensors or random.random() < 0.7):
        key = random.choice(list(metadata))
        del metadata[key]
        if random.random() < 0.9 and key != "general.alignment":
            metadata[key] = random.choice(ODD_VALUES)
    elif tensors:
        tensor = tensors.pop(random.randrange(len(tensors)))
        shapes = tensor.shape[::-1], (1, *tensor.shape)[-4:], tensor.shape[-1:], (1, tensor.width)
        other_type = types.type_with_id(random.randrange(40)) or types.F32
        changes = {"shape": random.choice(shapes)}, {"type": other_type}, {"name": "output.bias"}
        tensors.append(replace(tensor, **random.choice(changes)))
    return _header(metadata, tensors)


def _source_shapes(config):
    rows = arch.from_config(Config("sample", config), "native").written_rows().values()
    vocabulary = config["vocab_size"]
    return {
        row.sources[0]: tuple(vocabulary if size < 0 else size for size in row.shape)
        for row in rows
        if row.sources
    }


def _safetensors_header(shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [start, end]}
    return json.dumps(header).encode()


def _old_files():
    def state(config):
        return {name: np.ones(shape) for name, shape in _source_shapes(config).items()}

    tokens = [b"?", b"", b"", *(bytes([byte]) for byte in range(256)), b"ab", b"<|endoftext|>"]
    llama = {"model_type": "llama", "hidden_size": 2, "intermediate_size": 2}
    llama |= {"num_attention_heads": 1, "num_hidden_layers": 1, "vocab_size": len(tokens)}
    gptj = {"model_type": "gptj", "n_positions": 8, "n_embd": 2, "n_head": 1, "n_layer": 1}
    gptj |= {"rotary_dim": 2, "vocab_size": len(tokens)}
    pieces = [(token, 0.0) for token in tokens]
    return [
        *(old_llama(llama, state(llama), pieces, format, "F16") for format in ("ggml", "ggjt3")),
        old_gptj(gptj, state(gptj), tokens, "F16"),
    ]
