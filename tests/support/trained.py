"""Real checkpoints as GGUF files and as transformers models, each made once for a test run."""

import tempfile
from functools import cache
from pathlib import Path

from ggufsmith.convert import convert
from support import peers
from support.tiny import FIXTURES, transformers_logits

_scratch = tempfile.TemporaryDirectory(prefix="ggufsmith-trained-")


@cache
def gguf(repo, type):
    path = Path(_scratch.name) / f"{Path(repo).name}-{type}.gguf"
    convert(peers.checkpoint(repo), path, type=type)
    return path


@cache
def model(repo):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(
        peers.checkpoint(repo), dtype=torch.float32, attn_implementation="eager"
    )


@cache
def tokenizer(repo):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(peers.checkpoint(repo))


@cache
def reference(repo):
    """300 ids of ordinary prose, and transformers' logits for them."""
    ids = tokenizer(repo).encode((FIXTURES / "prose.txt").read_text())[:300]
    assert len(ids) == 300
    return ids, transformers_logits(model(repo), ids)
