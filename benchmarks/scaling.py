"""Processor time at a usual count and at ten times that, for each count that users raise.

The model is tiny, so that its arithmetic hides nothing. A ratio near 10 is linear.
"""

import argparse
import json
import resource
import shutil
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

import ggufsmith
import models
from common import GGUFSMITH, print_header, print_row, run
from ggufsmith.convert import convert
from ggufsmith.errors import notices

TOKENIZER = Path(__file__).parents[1] / "fixtures" / "tokenizers" / "gpt2"
TINY = models.ONE_B | {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 512}
ANSWER = {"max_tokens": 16, "ignore_eos": True}


def checkpoint(home, **changes):
    folder, config = Path(shutil.copytree(TOKENIZER, home / "source")), TINY | changes
    rng, shapes = np.random.default_rng(0), models.tensor_shapes(config)
    weights = {name: rng.standard_normal(shape, np.float32) / 8 for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def loaded(home, **options):
    model = ggufsmith.load(*convert(checkpoint(home), home / "m.gguf"), threads=1, **options)
    model.generate("Hello", **ANSWER)
    return model


# Each of these sets its case up, and returns the work to time.


def sessions(home, count):
    model = loaded(home)
    return lambda: [session.feed([1, 2, 3]) for session in [model.session() for _ in range(count)]]


def prompts_in_a_call(home, count):
    model = loaded(home)
    return lambda: model.generate([f"Prompt {number}" for number in range(count)], **ANSWER)


def completions_of_a_prompt(home, count):
    model = loaded(home)
    return lambda: model.generate("Once upon a time " * 20, n=count, **ANSWER)


def sequences_in_a_step(home, count):
    model = loaded(home, parallel=count)
    return lambda: model.generate([f"{number} is a prompt" for number in range(count)], **ANSWER)


def open_streams(home, count):
    model = loaded(home)
    return lambda: list(map(list, [model.stream(f"{number}", **ANSWER) for number in range(count)]))


def stop_strings(home, count):
    model, stops = loaded(home), [f"the stop {number}" for number in range(count)]
    return lambda: model.generate("Hello", stop=stops, max_tokens=500, ignore_eos=True)


def added_tokens(home, count):
    folder = checkpoint(home, vocab_size=512 + count)
    tokens = {512 + i: {"content": f"<|added_{i}|>", "special": bool(i % 2)} for i in range(count)}
    with edited(folder / "tokenizer.json") as saved:
        saved["added_tokens"] += [{"id": id, **token} for id, token in tokens.items()]
    with edited(folder / "tokenizer_config.json") as saved:
        saved["added_tokens_decoder"] |= tokens
        saved["additional_special_tokens"] = [t["content"] for t in tokens.values() if t["special"]]
    return lambda: ggufsmith.load(*convert(folder, home / "m.gguf")).generate("Hello", **ANSWER)


def checkpoint_shards(home, count):
    folder = checkpoint(home, num_hidden_layers=count // 9)
    weights, homes = load_file(folder / "model.safetensors"), {}
    for number, (name, values) in enumerate(weights.items(), 1):
        homes[name] = f"model-{number:05}-of-{len(weights):05}.safetensors"
        save_file({name: values}, folder / homes[name])
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return lambda: convert(folder, home / "m.gguf")


def gguf_shards(home, count):
    folder = checkpoint(home, num_hidden_layers=count)  # a layer has 148 kB
    return lambda: ggufsmith.load(convert(folder, home / "m.gguf", split_max_size="200kB")[0])


def models_in_a_job(home, count):
    source = json.dumps(str(checkpoint(home)))
    tables = (f'[[model]]\nsource = {source}\nname = "m{number}"\n' for number in range(count))
    (home / "jobs.toml").write_text('types = ["Q8_0"]\n' + "".join(tables))
    return lambda: run(*GGUFSMITH, "batch", home / "jobs.toml")


USUAL = {
    sessions: 300,
    prompts_in_a_call: 300,
    completions_of_a_prompt: 300,
    sequences_in_a_step: 64,
    open_streams: 300,
    stop_strings: 1000,
    added_tokens: 5000,
    checkpoint_shards: 200,
    gguf_shards: 40,
    models_in_a_job: 20,
}


@contextmanager
def edited(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


def processor_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def measure(case, count):
    with tempfile.TemporaryDirectory() as home, notices():
        work, start = case(Path(home), count), processor_seconds()
        work()
        return processor_seconds() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="by default, all")
    asked = parser.parse_args().cases
    measure(added_tokens, 2)  # which pays for the imports
    print_header("Count of", "From", "Seconds", "At ten times", "Ratio")
    for case, count in USUAL.items():
        if not asked or case.__name__ in asked:
            few, many = measure(case, count), measure(case, 10 * count)
            name = case.__name__.replace("_", " ")
            print_row(name, f"{count:,}", f"{few:.2f}", f"{many:.2f}", f"{many / few:.1f}")


if __name__ == "__main__":
    main()
