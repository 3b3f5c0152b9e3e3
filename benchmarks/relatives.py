"""The smallest change to the weights that `verify` catches at each type, and its false alarms.

python benchmarks/relatives.py TEXT SCRATCH [--model REPO] [--types Q8_0,Q4_K_M]

A LoRA and a full fine-tune are trained on TEXT for a few steps, and each change is then scaled to
the sizes below. Only the checks of the weights are run, since no other can tell such relatives.
SCRATCH gets about 12 GB, which a second run uses again.
"""

import argparse
import bisect
import shutil
from functools import cache
from pathlib import Path

import peft
import torch
import transformers

from common import GGUFSMITH, PEERS, THEIR_CONVERTER, print_header, print_row, run
from ggufsmith.checkpoint.folder import open_checkpoint
from ggufsmith.checkpoint.hub import locate
from ggufsmith.checkpoint.view import as_weights
from ggufsmith.container import read_gguf
from ggufsmith.convert import convert
from ggufsmith.errors import notices
from ggufsmith.evaluate.verify.identity import identify
from ggufsmith.files import read_text

SIZES = (0.0001, 0.0003, 0.001, 0.003, 0.01)  # of the change, over that of the matrices it is in
STEPS, CHUNK, CALIBRATION_TOKENS = 6, 128, 2048


def train(model, ids):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-4)
    for chunk in ids[: STEPS * CHUNK].reshape(STEPS, 1, CHUNK):
        model(chunk, labels=chunk).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def length(tensors):
    return sum(float(tensor.detach().square().sum()) for tensor in tensors) ** 0.5


def make_relatives(base, text, home):
    """home/KIND-SIZE for the kinds lora, merged (by PEFT, in F32) and full (in BF16)."""

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)

    def save(model, name, state):
        model.save_pretrained(home / name, state_dict=state)
        for path in base.iterdir():
            if path.suffix != ".safetensors" and not (home / name / path.name).exists():
                shutil.copy(path, home / name)

    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(base).encode(text[:20_000]))
    model = load()
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    for name, parameter in model.named_parameters():  # norms are stored exactly, and would tell
        parameter.requires_grad = parameter.ndim == 2 and "embed" not in name
    train(model, ids)
    moves = {n: p.detach() - before[n] for n, p in model.named_parameters() if p.requires_grad}
    for size in SIZES:
        factor = size * length(before[name] for name in moves) / length(moves.values())
        state = {n: (x + factor * moves.get(n, 0)).bfloat16() for n, x in before.items()}
        save(model, f"full-{size}", state)

    model = peft.get_peft_model(load(), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    train(model, ids)
    layers = [module for module in model.modules() if isinstance(module, peft.tuners.lora.Linear)]
    for size in SIZES:
        factor = size * length(layer.weight for layer in layers)
        factor /= length(layer.get_delta_weight("default") for layer in layers)
        for layer in layers:
            layer.lora_B["default"].weight.data *= factor
        model.save_pretrained(home / f"lora-{size}")
        merged = peft.PeftModel.from_pretrained(load(), home / f"lora-{size}").merge_and_unload()
        save(merged, f"merged-{size}", None)


def make_files(source, types, text, home):
    """By maker and type. The imatrix is the first source's."""
    half, imatrix = home / "theirs.gguf", home.with_name("imatrix.gguf")
    ours = {
        "ours": {},
        "ours, imatrix": {"imatrix": imatrix},
        "ours, calibrated": {"calibrate": text, "calibration_tokens": CALIBRATION_TOKENS},
    }
    theirs = {"llama.cpp": [], "llama.cpp, imatrix": ["--imatrix", imatrix]}
    files = {(maker, t): home / maker / f"model-{t}.gguf" for maker in ours | theirs for t in types}
    if all(path.exists() for path in files.values()):
        return files
    for path in files.values():
        path.parent.mkdir(parents=True, exist_ok=True)
    if not imatrix.exists():
        chunks = CALIBRATION_TOKENS // 512
        run(*GGUFSMITH, "calibrate", source, "--text", text, "--chunks", chunks, "-o", imatrix)
    for maker, options in ours.items():
        convert(source, home / maker, type=",".join(types), name="model", force=True, **options)
    run(*THEIR_CONVERTER, source, "--outfile", half)
    for maker, options in theirs.items():
        for type in types:
            run(
                PEERS / "stock" / "bin" / "llama-quantize", *options, half, files[maker, type], type
            )
    return files


@cache
def opened(folder):
    checkpoint = open_checkpoint(folder)
    return as_weights(checkpoint), checkpoint


def verdict(path, folder):
    identity = identify(read_gguf(path), *opened(folder), lambda *_: None)
    passed = all(check.passed for check in identity.checks)
    return "proved" if identity.proved else "passed" if passed else "failed"


def smallest_caught(path, kind, home):
    def is_caught(size):
        return verdict(path, home / f"{kind}-{size}") == "failed"

    index = bisect.bisect_left(SIZES, True, key=is_caught)
    return f"{100 * SIZES[index]:g}%" if index < len(SIZES) else "none"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--types", default="Q8_0,Q6_K,Q5_K_M,Q4_K_M,Q4_0,Q3_K_M,Q2_K")
    arguments = parser.parse_args()
    base, types = locate(arguments.model), arguments.types.split(",")
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    home = arguments.scratch
    lora, merged = (home / f"{kind}-{SIZES[-1]}" for kind in ("lora", "merged"))
    with notices():
        if not merged.exists():
            make_relatives(base, read_text(arguments.text), home)
        plain, tuned = (
            make_files(source, types, arguments.text, home / name)
            for name, source in (("plain", base), ("tuned", merged))
        )
        kinds = "lora", "merged", "full"
        print_header("Made by", "Type", *kinds, "Tuned against base", "True pairs")
        for (maker, type), path in plain.items():
            own = tuned[maker, type]
            true_pairs = [verdict(path, base), verdict(own, lora), verdict(own, merged)]
            smallest = [smallest_caught(path, kind, home) for kind in kinds]
            print_row(maker, type, *smallest, verdict(own, base), ", ".join(true_pairs))


if __name__ == "__main__":
    main()
