"""Writes the formats from before GGUF, as llama.cpp's and ggml's converters did."""

import struct

import gguf
import numpy as np
import sentencepiece

from support.tiny import tiny

TYPES = gguf.GGMLQuantizationType
FILE_TYPES = {"F32": 0, "F16": 1, "Q4_0": 2, "Q4_1": 3, "Q8_0": 7, "Q5_0": 8, "Q5_1": 9}
PREAMBLES = {
    "ggml": b"lmgg",
    "ggmf": b"fmgg\1\0\0\0",
    **{f"ggjt{version}": b"tjgg" + struct.pack("<I", version) for version in (1, 2, 3)},
}
META_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


def printed(piece, type):
    """A SentencePiece token as the old converter stored it."""
    if type == gguf.TokenType.BYTE:
        return bytes.fromhex(piece[3:5])
    special = {gguf.TokenType.UNKNOWN: " ⁇ ", gguf.TokenType.CONTROL: ""}
    return special.get(type, piece.replace("▁", " ")).encode()


def llama_pieces():
    model = sentencepiece.SentencePieceProcessor(str(tiny().folder / "tokenizer.model"))
    tests = model.is_unknown, model.is_control, model.is_byte
    kinds = gguf.TokenType.UNKNOWN, gguf.TokenType.CONTROL, gguf.TokenType.BYTE
    pieces = []
    for id in range(len(model)):
        type = next((kind for kind, test in zip(kinds, tests, strict=True) if test(id)), None)
        pieces.append((printed(model.id_to_piece(id), type), model.get_score(id)))
    return pieces + [(b"<added %d>" % id, -1000) for id in range(len(pieces), 512)]


def old_llama(config, state, pieces, format="ggjt3", type="F32"):
    """`state` has transformers' names, and `pieces` each token's bytes and score."""
    width, heads = config["hidden_size"], config["num_attention_heads"]
    numbers = len(pieces), width, 256, heads, config["num_hidden_layers"], width // heads
    data = PREAMBLES[format] + struct.pack("<7I", *numbers, FILE_TYPES[type])
    for token, score in pieces:
        data += _counted(token) + (b"" if format == "ggml" else struct.pack("<f", score))
    for name, values in state.items():
        if "q_proj" in name or "k_proj" in name:  # Meta has each rotary pair side by side
            halves = values.reshape(-1, 2, width // heads // 2, width)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        for theirs, metas in META_NAMES.items():
            name = name.replace(theirs, metas)
        data = _with_tensor(data, name, values, type, 32 if "ggjt" in format else 1)
    return data


def old_gptj(config, state, tokens, type="F32", blocks=2):
    names = ("n_positions", "n_embd", "n_head", "n_layer", "rotary_dim")
    file_type = FILE_TYPES[type] + 1000 * blocks * type.startswith("Q")
    numbers = len(tokens), *(config[name] for name in names), file_type, len(tokens)
    data = b"lmgg" + struct.pack("<8I", *numbers) + b"".join(map(_counted, tokens))
    for name, values in state.items():
        data = _with_tensor(data, name, values, type, 1)
    return data


def _counted(data):
    return struct.pack("<I", len(data)) + data


def _with_tensor(data, name, values, type, alignment):
    type = TYPES[type if values.ndim == 2 else "F32"]
    sizes = values.ndim, len(name), type, *reversed(values.shape)
    data += struct.pack(f"<{len(sizes)}I", *sizes) + name.encode()
    stored = gguf.quantize(np.asarray(values, np.float32), type)
    return data + bytes(-len(data) % alignment) + stored.tobytes()
