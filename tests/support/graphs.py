"""Small random graphs that use every op, for testing a back end against the numpy one."""

import numpy as np

from ggufsmith.container.types import F32
from ggufsmith.container.weights import Tensor
from ggufsmith.graph.tracer import Tracer
from ggufsmith.quant.codec import encode

VOCABULARY = 101


def stored_tensor(name, stored, width, type):
    shape = len(stored), width
    return Tensor(name, shape, type, lambda start, stop: stored[start:stop], lambda: stored)


def random_graph(type=F32, width=100, head_width=8, heads=6, kv_heads=(2, 6), hidden=75, seed=0):
    """Its even layers are like Gemma 2's, and its odd ones like GPT-J's with fused projections."""
    random = np.random.default_rng(seed)
    tensors = {}
    t = Tracer(tensors)

    def matrix(name, rows, columns, deviation):
        values = random.normal(0, deviation, (rows, columns)).astype(np.float32)
        name = f"{name}.weight"
        tensors[name] = stored_tensor(name, encode(values, type), columns, type)

    def vector(name, columns, mean):
        tensors[name] = Tensor.of(name, random.normal(mean, 0.2, columns))

    def linear(x, name, rows, bias=False):
        matrix(name, rows, x.width, x.width**-0.5)
        if bias:
            vector(f"{name}.bias", rows, 0)
        return t.linear(x, name)

    def rms_norm(x, name, group=None):
        vector(f"{name}.weight", group or x.width, 1)
        return t.norm(x, name, "rms", 1e-5)

    def rope(x, pairs, interleaved):
        frequencies = (100 ** -(np.arange(pairs) / pairs)).astype(np.float32)
        return t.rope(x, head_width, frequencies, interleaved=interleaved)

    def sequential(x, name, kv_width):
        h = rms_norm(x, f"{name}.norm")
        q = rms_norm(linear(h, f"{name}.q", heads * head_width), f"{name}.q_norm", head_width)
        q = rope(q, head_width // 2, False)
        k = rope(linear(h, f"{name}.k", kv_width), head_width // 2, False)
        v = linear(h, f"{name}.v", kv_width, bias=True)
        attended = t.attention(q, k, v, head_width, scale=0.2, softcap=2, window=11)
        x = t.add(x, linear(attended, f"{name}.o", width))
        h = rms_norm(x, f"{name}.ffn_norm")
        gate, up = linear(h, f"{name}.gate", hidden, True), linear(h, f"{name}.up", hidden, True)
        return t.add(x, linear(t.activate(gate, "gelu", times=up), f"{name}.down", width))

    def parallel(x, name, kv_width):
        vector(f"{name}.norm.weight", width, 1)
        vector(f"{name}.norm.bias", width, 0)
        h = t.norm(x, f"{name}.norm", "layer", 1e-5)
        widths = heads * head_width, kv_width, kv_width, hidden, hidden
        q, k, v, gate, up = t.split(linear(h, f"{name}.fused", sum(widths), True), *widths)
        q, k = rope(q, head_width // 4 + 1, True), rope(k, head_width // 4 + 1, True)
        x = t.add(x, linear(t.attention(q, k, v, head_width), f"{name}.o", width))
        plain = t.activate(linear(h, f"{name}.up", hidden), "relu")
        mixed = t.add(plain, t.activate(gate, "silu", times=up))
        return t.add(x, linear(mixed, f"{name}.down", width, True))

    matrix("token_embd", VOCABULARY, width, 0.1)
    matrix("position_embd", 400, width, 0.3)
    x = t.tap(
        "embedding", t.add(t.scale(t.embed("token_embd"), 8), t.embed("position_embd", "position"))
    )
    for index, count in enumerate(kv_heads):
        layer = parallel if index % 2 else sequential
        x = t.tap(f"blk.{index}", layer(x, f"blk.{index}", count * head_width))
    return t.finish(t.softcap(t.linear(rms_norm(x, "output_norm"), "token_embd"), 5))


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, count).astype(np.int32)
