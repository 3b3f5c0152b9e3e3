"""The KL divergence of a file, run in stock llama.cpp, from its checkpoint run in transformers."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np

from common import compiled_with_llama, run

LENGTH = 384  # tokens of each passage
UNSCORED = 32  # the first ones, which have too little before them to be typical


def log_softmax(logits):
    logits = logits - logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


class Scorer:
    def __init__(self, repo, passages, folder, threads):
        """`passages` are lists by kind of text. `folder` keeps transformers' results."""
        self.repo, self.passages, self.folder, self.threads = repo, passages, folder, threads

    def divergences(self, model):
        """The mean for each kind of text, which is kept beside the file."""
        saved = model.with_suffix(".json")
        if not saved.exists():
            program = compiled_with_llama("../tests/support/stock_logits.c")
            chunks = zip(self._ids, self._reference, strict=True)
            with ThreadPoolExecutor(self.threads) as pool:
                found = list(pool.map(lambda one: _divergence(program, model, *one), chunks))
            saved.write_text(
                json.dumps(np.reshape(found, (len(self.passages), -1)).mean(1).tolist())
            )
        return json.loads(saved.read_text())

    @cached_property
    def _ids(self):
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self.repo)
        return [tokenizer.encode(text)[:LENGTH] for kind in self.passages.values() for text in kind]

    @cached_property
    def _reference(self):
        path = self.folder / "reference.npy"
        if not path.exists():
            import torch
            from transformers import AutoModelForCausalLM

            torch.set_num_threads(self.threads)
            model = AutoModelForCausalLM.from_pretrained(self.repo, dtype=torch.float32)
            with torch.no_grad():
                logits = (model(torch.tensor([ids])).logits[0, UNSCORED:] for ids in self._ids)
                np.save(path, [log_softmax(each.numpy()) for each in logits])
        return np.load(path, mmap_mode="r")


def _divergence(program, model, ids, truth):
    with tempfile.TemporaryDirectory() as folder:
        run(program, model, out := Path(folder, "logits"), len(ids), *ids)
        logits = np.fromfile(out, np.float32).reshape(len(ids), -1)[UNSCORED:]
    return float(np.vecdot(np.exp(truth), truth - log_softmax(logits)).mean())
