"""Small random graphs that use every op, for testing a back end against the numpy one."""

from dataclasses import replace

import numpy as np

from ggufsmith.container.types import F32
from ggufsmith.container.weights import Tensor
from ggufsmith.graph import Graph, ops
from ggufsmith.graph.tracer import Tracer
from ggufsmith.quant.codec import encode

VOCABULARY = 101
EXPERTS = 5


def stored_tensor(name, stored, width, type):
    shape, stored = (*stored.shape[:-1], width), stored.reshape(-1, stored.shape[-1])
    return Tensor(name, shape, type, lambda start, stop: stored[start:stop], lambda: stored)


def random_graph(
    type=F32,
    width=100,
    head_width=8,
    heads=6,
    kv_heads=(2, 6),
    hidden=75,
    seed=0,
    chosen=2,
    context=400,
    long=400,
    hybrid=False,
):
    """Its even layers are like Gemma 2's, and its odd ones like GPT-J's with fused projections.
    They have experts as well, which rounding may choose otherwise unless all are `chosen`.
    A text of more than `long` tokens is rotated otherwise.
    A `hybrid` one goes on with a recurrent layer, and two that share earlier keys and values."""
    random = np.random.default_rng(seed)
    tensors = {}
    t, owners = Tracer(tensors), []

    def matrix(name, rows, columns, deviation, stacked=()):
        values = random.normal(0, deviation, (*stacked, rows, columns)).astype(np.float32)
        name, stored = f"{name}.weight", encode(values.reshape(-1, columns), type)
        tensors[name] = stored_tensor(name, stored.reshape(*stacked, rows, -1), columns, type)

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

    def rope(x, pairs, interleaved, length=1):
        frequencies = (100 ** -(np.arange(pairs) / pairs)).astype(np.float32)
        return t.rope(x, head_width, frequencies, interleaved=interleaved, length=length)

    def experts(x, name, function, normalized, gain=1, bias=False):
        scores = linear(x, f"{name}.router", EXPERTS, bias)
        shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
        for part, (rows, columns) in shapes.items():
            deviation = (gain**-2 if part == "down" else gain) * columns**-0.5
            matrix(f"{name}.ffn_{part}_exps", rows, columns, deviation, [EXPERTS])
            if bias:
                vector(f"{name}.ffn_{part}_exps.bias", (EXPERTS, rows), 0)
        t.scope = f"{name}."
        mixed, t.scope = t.experts(x, scores, chosen, function, normalized), ""
        return mixed

    def sequential(x, name, kv_width):
        h = rms_norm(x, f"{name}.norm")
        q = rms_norm(linear(h, f"{name}.q", heads * head_width), f"{name}.q_norm", head_width)
        q = t.scale_rows(rope(q, head_width // 2, False), ops.Temperature, 0.3, 8)
        k = rope(linear(h, f"{name}.k", kv_width), head_width // 2, False)
        v = linear(h, f"{name}.v", kv_width, bias=True)
        vector("attn_sinks.weight", heads, 1)
        attended = t.attention(q, k, v, head_width, scale=0.2, softcap=2, window=11)
        owners.append(t._ops[-1])
        del tensors["attn_sinks.weight"]
        x = t.add(x, linear(attended, f"{name}.o", width))
        h = rms_norm(x, f"{name}.ffn_norm")
        gate, up = linear(h, f"{name}.gate", hidden, True), linear(h, f"{name}.up", hidden, True)
        x = t.add(x, experts(h, name, "clamped_silu", True, gain=4, bias=True))
        return t.add(x, linear(t.activate(gate, "gelu", times=up), f"{name}.down", width))

    def parallel(x, name, kv_width):
        vector(f"{name}.norm.weight", width, 1)
        vector(f"{name}.norm.bias", width, 0)
        h = t.norm(x, f"{name}.norm", "layer", 1e-5)
        widths = heads * head_width, kv_width, kv_width, hidden, hidden
        q, k, v, gate, up = t.split(linear(h, f"{name}.fused", sum(widths), True), *widths)
        q, k = rope(q, head_width // 4 + 1, True, 1.2), rope(k, head_width // 4 + 1, True)
        k = t.add(k, t.scale_rows(rope(k, 1, False), ops.TextIs, long, True))
        x = t.add(x, experts(h, name, "gelu_erf", False))
        attended = t.attention(q, k, v, head_width)
        owners.append(t._ops[-1])
        x = t.add(x, linear(attended, f"{name}.o", width))
        plain = t.activate(linear(h, f"{name}.up", hidden), "relu")
        mixed = t.add(plain, t.activate(gate, "silu", times=up))
        return t.add(x, linear(mixed, f"{name}.down", width, True))

    def recurrent(x, name):
        h, key_heads = rms_norm(x, f"{name}.norm"), heads // 2 or 1
        qkv = linear(h, f"{name}.qkv", (2 * key_heads + heads) * head_width)
        steps, strengths = linear(h, f"{name}.alpha", heads), linear(h, f"{name}.beta", heads)
        tensors["taps"] = Tensor.of("taps", random.normal(0, 0.7, (qkv.width, 4)))
        tensors["ssm_a"] = Tensor.of("ssm_a", -np.geomspace(0.01, 8, heads))
        vector("ssm_dt.bias", heads, 0)
        mixed = t.delta_rule(t.convolve(qkv, "taps"), steps, strengths, key_heads)
        mixed = t.activate(linear(h, f"{name}.z", mixed.width), "silu", times=t.scale(mixed, 8))
        vector(f"{name}.ffn_down_exps.scale", EXPERTS, 1)
        vector(f"{name}.share.weight", width, 0)
        share = t.activate(t.linear(h, f"{name}.share"), "sigmoid")
        x = t.add(
            x, t.record(ops.ScaleRows(ops.Value(width), experts(h, name, "gelu", True), share))
        )
        return t.add(x, linear(mixed, f"{name}.o", width))

    def sharing(x, name, owner):
        both = linear(rms_norm(x, f"{name}.norm"), f"{name}.q", 2 * heads * head_width)
        q, gate = t.split(both, head_width, head_width, groups=heads)
        q = rope(q, head_width // 2, False)
        attended = t.record(replace(owner, out=ops.Value(q.width), q=q))
        x = t.add(x, linear(t.activate(gate, "sigmoid", times=attended), f"{name}.o", width))
        vector(f"{name}.scalar", 1, 0.8)
        return t.scale_by(t.add(x, linear(embedded, f"{name}.own", width)), f"{name}.scalar")

    matrix("token_embd", VOCABULARY, width, 0.1)
    matrix("position_embd", context, width, 0.3)
    x = embedded = t.tap(
        "embedding", t.add(t.scale(t.embed("token_embd"), 8), t.embed("position_embd", "position"))
    )
    for index, count in enumerate(kv_heads):
        layer = parallel if index % 2 else sequential
        x = t.tap(f"blk.{index}", layer(x, f"blk.{index}", count * head_width))
    if hybrid:
        x = t.tap(f"blk.{len(owners)}", recurrent(x, "recurrent"))
        for index, owner in enumerate(owners[-2:], len(owners) + 1):
            x = t.tap(f"blk.{index}", sharing(x, f"blk.{index}", owner))
    return t.finish(t.softcap(t.linear(rms_norm(x, "output_norm"), "token_embd"), 5))


def attention_graph(head_width, heads=1, kv_heads=1, **settings):
    """One attention, whose queries, keys and values lie side by side in a batch's `hidden`."""
    q, k, v = (ops.Value(count * head_width) for count in (heads, kv_heads, kv_heads))
    settings = {"scale": head_width**-0.5, "softcap": None, "window": None} | settings
    attention = ops.Attention(ops.Value(q.width), q, k, v, heads, kv_heads, **settings)
    inputs = ops.Input(q, 0), ops.Input(k, q.width), ops.Input(v, q.width + k.width)
    return Graph((*inputs, attention), (attention.out,))


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, count).astype(np.int32)
