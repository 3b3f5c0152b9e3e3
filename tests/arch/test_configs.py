"""Every well-known size gets the right keys and tensors, with no weight read."""

import json
import math
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from ggufsmith import arch
from ggufsmith.arch.config import Config
from ggufsmith.checkpoint.folder import Checkpoint
from ggufsmith.checkpoint.view import map_tensors
from ggufsmith.container.types import F16, F32
from ggufsmith.container.weights import Tensor, Weights
from support.tiny import FIXTURES

DECI_6B = [4, *[2] * 9, *[1] * 20, 4, 4]
DECI_7B = [*[4] * 5, *[2] * 5, 4, *[2] * 9, *[1] * 11, 4]
KEYS = (
    "block_count",
    "embedding_length",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "feed_forward_length",
    "context_length",
)
# general.architecture, the number of tensors, and KEYS.
MODELS = {
    "gpt-j-6b": ("phi2", 313, 28, 4096, 16, 16, 256, 16384, 2048),
    "opt-125m": ("mpt", 160, 12, 768, 12, 12, 64, 3072, 2048),
    "opt-350m": ("opt", 388, 24, 1024, 16, 16, 64, 4096, 2048),
    "opt-1.3b": ("mpt", 316, 24, 2048, 32, 32, 64, 8192, 2048),
    "opt-2.7b": ("mpt", 420, 32, 2560, 32, 32, 80, 10240, 2048),
    "opt-6.7b": ("mpt", 420, 32, 4096, 32, 32, 128, 16384, 2048),
    "opt-13b": ("mpt", 524, 40, 5120, 40, 40, 128, 20480, 2048),
    "opt-30b": ("mpt", 628, 48, 7168, 56, 56, 128, 28672, 2048),
    "opt-66b": ("mpt", 836, 64, 9216, 72, 72, 128, 36864, 2048),
    "decilm-6b": ("deci", 291, 32, 4096, 32, DECI_6B, 128, 11008, 4096),
    "decilm-7b": ("deci", 291, 32, 4096, 32, DECI_7B, 128, 14336, 8192),
    "gemma-2-2b": ("gemma2", 288, 26, 2304, 8, 4, 256, 9216, 8192),
    "gemma-2-9b": ("gemma2", 464, 42, 3584, 16, 8, 256, 14336, 8192),
    "gemma-2-27b": ("gemma2", 508, 46, 4608, 32, 16, 128, 36864, 8192),
    "llama-2-7b": ("llama", 291, 32, 4096, 32, 32, 128, 11008, 4096),
    "llama-2-70b": ("llama", 723, 80, 8192, 64, 8, 128, 28672, 4096),
}
RMS_EPSILON = "attention.layer_norm_rms_epsilon"
OTHER_KEYS = {
    "phi2": {"rope.dimension_count": 64, "attention.layer_norm_epsilon": 1e-5},
    "mpt": {"attention.layer_norm_epsilon": 1e-5, "hidden_activation": "relu"},
    "opt": {"norm_before_residual": False, "final_norm": False, "token_embedding_length": 512},
    "deci": {RMS_EPSILON: 1e-5, "rope.freq_base": 1e4, "rope.scaling.factor": None},
    "llama": {RMS_EPSILON: 1e-5, "rope.freq_base": 1e4, "rope.dimension_count": 128},
    "gemma2": {
        RMS_EPSILON: 1e-6,
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
        "attention.sliding_window": 4096,
    },
}


@cache
def checkpoint_of(name):
    """The tensors that transformers would save, whose matrices cannot be read."""
    import torch

    from ggufsmith.evaluate.verify.models import build_model

    config = json.loads((FIXTURES / "configs" / f"{name}.json").read_text())
    with torch.device("meta"):
        model = build_model(config, config.get("model_type", "deci"))
    model.tie_weights()  # which transformers 5.0 leaves undone on this device
    tensors = {
        name: Tensor(name, tuple(x.shape), F16, None)
        if x.ndim == 2
        else Tensor.of(name, np.ones(x.shape))
        for name, x in model.named_parameters()
    }
    return Checkpoint(name, Path(name), Config(name, config), tensors)


def weights_of(name, layout="stock"):
    architecture = arch.from_config(checkpoint_of(name).config, layout)
    return Weights(name, architecture.metadata(), map_tensors(architecture, checkpoint_of(name)))


def parameters(tensors):
    return sum(math.prod(tensor.shape) for tensor in tensors.values())


@pytest.mark.parametrize("name", MODELS)
def test_keys_and_tensors(name):
    weights, (prefix, count, *values) = weights_of(name), MODELS[name]
    assert weights.metadata["general.architecture"] == prefix
    wanted = dict(zip(KEYS, values, strict=True)) | OTHER_KEYS[prefix]
    assert {k: np.array(weights.metadata.get(f"{prefix}.{k}")).tolist() for k in wanted} == wanted
    assert len(weights.tensors) == count
    # No published size needs a matrix widened, so the file is as large as the checkpoint.
    assert {t.type for t in weights.tensors.values() if t.rows > 1} == {F16}
    assert len(arch.trace(weights).attentions) == values[0]


@pytest.mark.parametrize("name", MODELS)
def test_the_native_layout_holds_just_the_checkpoints_weights(name):
    dropped = 2 * MODELS[name][3] if name.startswith("opt") else 0  # two rows of positions
    held = parameters(weights_of(name, "native").tensors)
    assert held == parameters(checkpoint_of(name).tensors) - dropped


@pytest.mark.parametrize(("size", "scalar"), [("2b", 256), ("9b", 256), ("27b", 144)])
def test_gemma2_scales_caps_and_windows(size, scalar):
    attentions = arch.trace(weights_of(f"gemma-2-{size}")).attentions
    assert {(op.scale, op.softcap) for op in attentions} == {(scalar**-0.5, 50)}
    assert [op.window for op in attentions] == [4096, None] * (len(attentions) // 2)


def test_gemma2_9b_with_the_scalar_of_early_configs_gets_q_in_f32():
    checkpoint = checkpoint_of("gemma-2-9b")
    config = Config("config", checkpoint.config.values | {"query_pre_attn_scalar": 224})
    tensors = map_tensors(arch.from_config(config), checkpoint)
    assert (tensors["blk.0.attn_q.weight"].type, tensors["blk.0.attn_k.weight"].type) == (F32, F16)


def test_native_gptj_is_laid_out_as_the_communitys_files_are():
    weights = weights_of("gpt-j-6b", "native")
    assert weights.metadata["gptj.rope.dimension_count"] == 64
    assert "ggufsmith.architecture" not in weights.metadata
    assert {name.removeprefix("blk.0.") for name in weights.tensors if "blk.0." in name} == {
        *(f"attn_{part}.weight" for part in ("q", "k", "v", "output")),
        *(
            f"{x}.{part}"
            for x in ("attn_norm", "ffn_up", "ffn_down")
            for part in ("weight", "bias")
        ),
    }
    assert weights.tensors["output.bias"].shape == (50400,)
