"""transformers' model for a config. A checkpoint's own code never runs.

DeciLM exists only as such code, so it is put together here from Llama's parts. This reads the
config by itself, so that a mistake in arch/deci.py is not made twice.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP

from ggufsmith.arch.embedder import POOLED_BY
from ggufsmith.evaluate.verify.releases import is_early, too_early


def build_model(config: Mapping[str, Any], model_type: str) -> Any:
    """With no real weights, in float32, and with the eager attention that alone has softcaps.

    `model_type` serves for DeciLM, and for a config that has none.
    """
    if model_type == "deci":
        return _deci({k: v for k, v in config.items() if k != "model_type"}).eval()
    is_bert = model_type == "bert"
    is_bare = is_bert or POOLED_BY in config
    model = (transformers.AutoModel if is_bare else transformers.AutoModelForCausalLM).from_config(
        build_config(config, model_type),
        attn_implementation="eager",
        experts_implementation="eager",  # which reads one expert at a time
        dtype=torch.float32,
        trust_remote_code=False,
        **({"add_pooling_layer": False} if is_bert else {}),
    )
    return model.eval()


def build_config(config: Mapping[str, Any], model_type: str) -> Any:
    """What the config means, where transformers would refuse it or forget a part of it."""
    dropped = ("model_type", "auto_map", "quantization_config", "dtype", "torch_dtype")
    settings = {k: copy.deepcopy(v) for k, v in config.items() if k not in dropped}
    settings = {k: v for k, v in settings.items() if "attn_implementation" not in k}
    model_type = config.get("model_type") or model_type
    base = (settings.get("rope_parameters") or {}).get("rope_theta")
    if base and settings.get("rope_theta") is None:  # or rope_scaling would displace it
        settings["rope_theta"] = base
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if model_type == "gpt_neox" and "partial_rotary_factor" in rope:  # 5.0 reads only the old name
        settings["rotary_pct"] = rope["partial_rotary_factor"]
    if (kinds := settings.get("layer_types")) is not None:
        layers = settings.get("num_hidden_layers") or settings["n_layer"]
        settings["layer_types"] = [*kinds, *["full_attention"] * layers][:layers]
        if model_type == "mistral":  # as AutoConfig does with a folder
            model_type = "ministral"
            width, heads = settings["hidden_size"], settings["num_attention_heads"]
            settings["head_dim"] = settings.get("head_dim") or width // heads
    if (
        model_type in ("ministral", "gemma2", "gemma3_text", "olmo3", "gpt_oss")
        and settings.get("sliding_window", 1) is None
    ):
        settings["sliding_window"] = 1 << 30  # they make a mask of it in any case
    if is_early():
        _refuse_if_lacking(model_type, rope)
    return transformers.AutoConfig.for_model(model_type, **settings)


def _refuse_if_lacking(model_type: str, rope: Mapping[str, Any]) -> None:
    if model_type not in transformers.CONFIG_MAPPING:
        raise too_early(f"has no {model_type}")
    has_one_rope = "rope_type" in transformers.Olmo3Config().rope_parameters
    if model_type == "olmo3" and has_one_rope and rope and rope.get("rope_type") != "default":
        raise too_early("gives OLMo 3's sliding layers the rope of the others")


def _deci(settings: dict[str, Any]) -> Any:
    blocks = settings.pop("block_configs", None)
    kv_heads = settings.pop("num_key_value_heads_per_layer", None)
    settings = {name: value for name, value in settings.items() if value is not None}
    # transformers' cache takes its length from layer 0, which may have no attention.
    model = build_model(settings | {"use_cache": False}, "llama")
    for i, layer in enumerate(model.model.layers):
        own = copy.copy(model.config)
        if blocks is None:
            own.num_key_value_heads = kv_heads[i]
            layer.self_attn = LlamaAttention(own, i)
        else:
            _set_attention(layer, blocks[i]["attention"], own, i)
            _set_ffn(layer, blocks[i]["ffn"], own)
    return model


class _LinearAttention(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear_attn = torch.nn.Linear(width, width, bias=False)  # which PEFT may replace

    def forward(self, hidden_states: Any, **_: Any) -> tuple[Any, None]:
        return self.linear_attn(hidden_states), None


def _set_attention(layer: Any, attention: Mapping[str, Any], config: Any, index: int) -> None:
    if attention.get("no_op"):
        layer.input_layernorm, layer.self_attn = torch.nn.Identity(), torch.nn.Module()
        layer.self_attn.forward = lambda hidden_states, **_: (0 * hidden_states, None)
    elif attention.get("replace_with_linear"):
        layer.self_attn = _LinearAttention(config.hidden_size)
    else:
        config.num_key_value_heads = config.num_attention_heads // attention["n_heads_in_group"]
        layer.self_attn = LlamaAttention(config, index)


def _set_ffn(layer: Any, ffn: Mapping[str, Any], config: Any) -> None:
    if ffn.get("no_op"):
        layer.post_attention_layernorm, layer.mlp = torch.nn.Identity(), torch.nn.Module()
        layer.mlp.forward = torch.zeros_like
    else:
        config.intermediate_size = (int(2 * ffn["ffn_mult"] * config.hidden_size / 3) + 255) & ~255
        layer.mlp = LlamaMLP(config)
