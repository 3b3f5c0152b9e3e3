"""Peak memory and time at full size: large models' shapes converted, and GPT-J 6B's run too.

    python benchmarks/large_models.py SCRATCH [CASE...]

The checkpoints are sparse files of zeros, so only the outputs take disk: 26 GB at the most. Zeros
cost the same memory as real weights, but an encoder may be quicker on them.
"""

import json
import math
import multiprocessing
import shutil
import sys
import tempfile
from pathlib import Path

from common import GGUFSMITH, cost, print_header, print_row
from models import safetensors_header, tensor_shapes

TOKENIZERS = Path(__file__).parents[1] / "fixtures" / "tokenizers"
LLAMA_70B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "vocab_size": 32000,
}
GPTJ_6B = {"model_type": "gptj", "n_layer": 28, "n_embd": 4096, "n_head": 16, "vocab_size": 50400}
QWEN3_235B = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 2,  # of 94
    "hidden_size": 4096,
    "moe_intermediate_size": 1536,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
}
TENSORS_A_FILE = 49  # 15 files for the 70B, as published


def cut(layers):
    return LLAMA_70B | {"num_hidden_layers": layers}


# Name -> the config, how it is saved, and the options of `convert`.
CASES = {
    "70b": (LLAMA_70B, "safetensors", ["-t", "Q2_K", "--split-max-size", "10GB"]),
    "8-layers": (cut(8), "safetensors", ["-t", "Q2_K"]),
    "2-layers": (cut(2), "safetensors", ["-t", "Q2_K"]),
    "three-types": (cut(2), "safetensors", ["-t", "Q2_K,Q4_K_M,Q8_0"]),
    "lora": (cut(2), "safetensors", ["-t", "Q8_0", "--lora", "adapter"]),
    "pickled": (cut(2), "pickled", ["-t", "Q8_0"]),
    "experts": (QWEN3_235B, "safetensors", ["-t", "Q4_K_M"]),
    "gptj": (GPTJ_6B, "safetensors", ["-t", "Q4_0"]),
}


def main(scratch, *names):
    print_header("Case", "Weights", "Output", "Peak memory", "CPU time", "CPU time a billion")
    for name in names or CASES:
        config, form, options = CASES[name]
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            folder, shapes = Path(folder), tensor_shapes(config)
            write_checkpoint(folder / name, config, shapes, form)
            write_adapter(folder / "adapter", shapes)
            billions = sum(map(math.prod, shapes.values())) / 1e9
            memory, seconds = spent(folder, "convert", name, *options, "-o", "out/")
            outputs = sorted((folder / "out").iterdir())
            size = f"{sum(path.stat().st_size for path in outputs) / 1e9:.1f} GB"
            rate = f"{seconds / billions:.2f} s"
            print_row(name, f"{billions:.1f} B", size, memory, f"{seconds:.0f} s", rate)
            if name == "gptj":
                memory, seconds = spent(folder, "run", outputs[0], "Once upon a time", "-n", 16)
                print_row("gptj, run for 16 tokens", "", "", memory, f"{seconds:.0f} s", "")


def spent(folder, *arguments):
    used = cost(*GGUFSMITH, *arguments, cwd=folder)
    return f"{used.mebibytes:.0f} MiB", used.cpu_seconds


def write_checkpoint(folder, config, shapes, form):
    shutil.copytree(TOKENIZERS / ("gpt2" if config in (GPTJ_6B, QWEN3_235B) else "llama"), folder)
    (folder / "config.json").write_text(json.dumps(config))
    if form == "pickled":  # elsewhere, since a child's peak starts from its parent's memory
        writer = multiprocessing.Process(target=write_pickled, args=(folder, shapes))
        writer.start()
        return writer.join()
    names = list(shapes)
    groups = [names[i : i + TENSORS_A_FILE] for i in range(0, len(names), TENSORS_A_FILE)]
    for number, group in enumerate(groups, 1):
        path = folder / f"model-{number:05}-of-{len(groups):05}.safetensors"
        write_sparse(path, {name: shapes[name] for name in group})
    return None


def write_pickled(folder, shapes):
    import torch

    state = {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    with torch.serialization.skip_data():
        torch.save(state, folder / "pytorch_model.bin")


def write_adapter(folder, shapes, rank=64):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    parts = {}
    for name, shape in shapes.items():
        if name.endswith("proj.weight"):
            parts[name.replace("weight", "lora_A.weight")] = (rank, shape[1])
            parts[name.replace("weight", "lora_B.weight")] = (shape[0], rank)
    write_sparse(folder / "adapter_model.safetensors", parts)


def write_sparse(path, shapes):
    with path.open("wb") as file:
        file.write(safetensors_header(shapes))
        file.truncate(file.tell() + 2 * sum(map(math.prod, shapes.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
