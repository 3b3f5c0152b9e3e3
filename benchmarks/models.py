"""The models that benchmarks run: real ones, and random ones of real shapes, kept in a cache."""

import json
import math
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from common import PEERS
from ggufsmith import arch
from ggufsmith.arch.config import Config
from ggufsmith.calibrate.importance import calibrate
from ggufsmith.checkpoint.hub import locate
from ggufsmith.container import F32, Tensor, Weights
from ggufsmith.convert import convert
from ggufsmith.quant.codec import encode
from ggufsmith.quant.mixes import choose_types, mix_named

FOLDER = PEERS / "models"
TRAINED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "gpt2": "openai-community/gpt2",
    "pythia": "EleutherAI/pythia-160m",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
# "The 1B model". Every random model has SmolLM2's tokenizer.
ONE_B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 22,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "vocab_size": 49152,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "torch_dtype": "bfloat16",
}


def checkpoint(name, config=ONE_B):
    """A trained checkpoint's folder, or one of random bf16 weights for `config`."""
    if name in TRAINED:
        return locate(TRAINED[name])
    folder = FOLDER / name
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_random_weights(folder / "model.safetensors", tensor_shapes(config))
        for file in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
            shutil.copyfile(checkpoint("smollm2") / file, folder / file)
        (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def gguf(name, type, config=ONE_B):
    path = FOLDER / f"{name}-{type}.gguf"
    if not path.exists():
        needs = {"imatrix": imatrix(name, config)} if mix_named(type).needs_importance else {}
        convert(checkpoint(name, config), path, type=type, **needs)
    return path


def imatrix(name, config):
    """From a few lines of our manual: enough for a file that is only timed."""
    path = FOLDER / f"{name}.imatrix"
    if not path.exists():
        text = Path(__file__).parents[1] / "docs" / "development.md"
        calibrate(gguf(name, "Q4_K_M", config), text, path, context=512, chunks=2)
    return path


@cache
def some_rows(width, type):
    return encode(np.random.default_rng(0).normal(0, 0.02, (251, width)).astype(np.float32), type)


def random_tensor(name, shape, type=F32):
    if len(shape) == 1:
        return Tensor.of(name, np.full(shape, -1 if name.endswith("ssm_a") else 1))  # a decay
    rows = some_rows(shape[-1], type)
    return Tensor(name, shape, type, lambda start, stop: rows[np.arange(start, stop) % len(rows)])


def random_model(config, vocabulary, tokenizer_keys, mix):
    """In memory, at no cost: each matrix repeats a few rows."""
    family = arch.from_config(Config("random", config))
    rows = family.written_rows().values()
    tensors = {row.name: random_tensor(row.name, row.shape_for(vocabulary)) for row in rows}
    weights = Weights("random", family.metadata() | tokenizer_keys, tensors)
    quantized = {
        name: random_tensor(name, tensors[name].shape, choice.type)
        for name, choice in choose_types(weights, mix_named(mix)).items()
    }
    return replace(weights, tensors=quantized)


def tensor_shapes(config):
    """A checkpoint's tensors, as transformers would save them."""
    # The tables of these change no shape, but for the experts'.
    if config["model_type"] in ("llama", "deci", "gptj", "gemma3_text", "qwen3_moe"):
        shapes = {}
        for row in arch.from_config(Config("config", config), "native").written_rows().values():
            shape = tuple(config["vocab_size"] if size < 0 else size for size in row.shape)
            if len(shape) == 3:
                layer, part = row.sources[0].rpartition(".")[0], row.name.split("_")[1]
                shapes |= {f"{layer}.{i}.{part}_proj.weight": shape[1:] for i in range(shape[0])}
            elif row.sources:
                shapes[row.sources[0]] = shape
        return shapes
    import torch
    import transformers

    with torch.device("meta"):
        settings = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModelForCausalLM.from_config(settings)
    scalars = [each for each in model.named_buffers() if each[0].endswith("layer_scalar")]
    return {name: tuple(tensor.shape) for name, tensor in [*model.named_parameters(), *scalars]}


def safetensors_header(shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write_random_weights(path, shapes):
    # Windows into one pool of normal values: drawing them all would take longer than converting.
    rng, window = np.random.default_rng(0), 1 << 22
    pool = _bf16(0.02 * rng.standard_normal(4 * window, np.float32))
    with path.open("wb") as file:
        file.write(safetensors_header(shapes))
        for name, shape in shapes.items():
            if len(shape) == 1 and name.endswith(("weight", "layer_scalar")):
                file.write(_bf16(np.ones(shape, np.float32)))
                continue
            for left in range(math.prod(shape), 0, -window):
                start = rng.integers(len(pool) - window)
                file.write(pool[start : start + min(left, window)])


def _bf16(values):
    return (values.view(np.uint32) >> 16).astype(np.uint16)
