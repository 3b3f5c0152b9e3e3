"""Random models with the widths, heads and vocabularies of real ones. The large ones are cut down
to a few layers."""

from models import ONE_B

_TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "torch_dtype": "bfloat16"}
_QWEN35 = _TOKENS | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "rope_theta": 1e7,
    "vocab_size": 248320,
    "tie_word_embeddings": True,
}

CONFIGS = {
    "1b": ONE_B,
    "tiny": ONE_B
    | {
        "num_hidden_layers": 2,
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_attention_heads": 4,
        "vocab_size": 512,
    },
    "llama2-7b": ONE_B
    | {
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_key_value_heads": 32,
        "vocab_size": 32000,
    },
    "qwen3-30b-a3b": _TOKENS
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 12,  # of 48
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "vocab_size": 151936,
    },
    "gptj-6b": _TOKENS
    | {
        "architectures": ["GPTJForCausalLM"],
        "model_type": "gptj",
        "n_layer": 2,
        "n_embd": 4096,
        "n_head": 16,
        "rotary_dim": 64,
        "n_positions": 2048,
        "vocab_size": 50400,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": False,
    },
    "opt-6.7b": _TOKENS
    | {
        "architectures": ["OPTForCausalLM"],
        "model_type": "opt",
        "num_hidden_layers": 2,
        "hidden_size": 4096,
        "word_embed_proj_dim": 4096,
        "ffn_dim": 16384,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "vocab_size": 50272,
        "do_layer_norm_before": True,
        "activation_function": "relu",
    },
    # The real vocabularies of these two, 32,000, are smaller than the tokenizer that they get here.
    "decilm-7b": ONE_B
    | {
        "architectures": ["DeciLMForCausalLM"],
        "model_type": "deci",
        "num_hidden_layers": 3,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_key_value_heads_per_layer": [4, 2, 1],
    },
    "llama2-70b": ONE_B
    | {
        "num_hidden_layers": 2,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    },
    "gemma2-9b": _TOKENS
    | {
        "architectures": ["Gemma2ForCausalLM"],
        "model_type": "gemma2",
        "num_hidden_layers": 2,
        "hidden_size": 3584,
        "intermediate_size": 14336,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6,
        "vocab_size": 256000,
    },
    "qwen3.5-0.8b": _QWEN35 | {"hidden_size": 1024, "intermediate_size": 3584},
    "qwen3.5-2b": _QWEN35 | {"hidden_size": 2048, "intermediate_size": 6144},
    "gemma4-e2b": _TOKENS
    | {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "num_hidden_layers": 35,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_kv_shared_layers": 20,
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 256,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
        "final_logit_softcapping": 30.0,
        "vocab_size": 262144,
    },
}
