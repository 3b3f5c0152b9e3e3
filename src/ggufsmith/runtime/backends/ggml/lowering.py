"""Turns our ops into ggml's, for one shape of batch.

ggml lists sizes from the fastest-varying one, so its [width, rows] is our [rows, width]. Comments
here use our order. The value of every op is a contiguous F32 matrix.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import NamedTuple

from ggufsmith.container import F16, F32, TensorType
from ggufsmith.graph import Graph, ops
from ggufsmith.runtime.backends.blocks import BLOCK_WIDTH
from ggufsmith.runtime.backends.ggml.cache import Cache
from ggufsmith.runtime.backends.ggml.devices import Device
from ggufsmith.runtime.backends.ggml.library import I32, I64, Handle, Library
from ggufsmith.runtime.backends.ggml.limits import lacks_flash_kernel
from ggufsmith.runtime.backends.ggml.nodes import Nodes
from ggufsmith.runtime.backends.ggml.recurrent import TENSORS_PER_GROUP, LoweredRecurrence
from ggufsmith.runtime.backends.ggml.states import Group, States
from ggufsmith.runtime.backends.ggml.weights import LoadedWeights

_ROPE_INTERLEAVED, _ROPE_HALVES = 0, 2
# From so many on, ggml's CPU device has a far faster attention, which takes only floats.
_TILED_QUERIES = 64
_GATED = {"silu": "swiglu", "gelu": "geglu", "gelu_erf": "geglu_erf", "relu": "reglu"}


class Shape(NamedTuple):
    """All that a ggml graph depends on."""

    tokens: int
    outputs: int
    spans: tuple[tuple[int | None, range], ...]  # for each window, the cache cells that are read
    groups: tuple[Group, ...]  # the batch's runs, if the graph has recurrences
    flash: bool  # whether a GPU may use flash attention


@dataclass(frozen=True)
class LoadedGraph:
    """A graph with its weights, its cache and its states in place."""

    ggml: Library
    graph: Graph
    homes: Mapping[ops.Op, Device]
    weights: LoadedWeights
    cache: Cache
    states: States
    selected: frozenset[ops.Value]  # those with a row for each output, not for each token
    sent_stored: Collection[ops.Op]  # the look-ups whose rows a GPU decodes

    @cached_property
    def attended(self) -> frozenset[ops.Value]:
        """What ropes and attentions read. A norm or rope that makes one enters the graph only with
        its reader, since GPUs fuse a norm, a rope and the store if they come in a row."""
        readers = (op for op in self.graph.ops if isinstance(op, ops.Rope | ops.Attention))
        return frozenset(x for op in readers for x in op.operands().values())

    @cached_property
    def only_gpu(self) -> Device | None:
        """The GPU that is the home of every op, if there is one."""
        first, *others = set(self.homes.values())
        return first if first.is_gpu and not others else None

    def most_tensors(self, shape: Shape) -> int:
        """A bound on a ggml graph's nodes and leaves."""
        recurring = TENSORS_PER_GROUP * len(shape.groups) * len(self.graph.recurrences)
        return self._tensors_of_any_shape + recurring

    @cached_property
    def _tensors_of_any_shape(self) -> int:
        """A norm makes 7, plain attention 24 and 17 more on blocks, and experts 29 with two more
        for each that is chosen and five for each product of an adapter."""
        graph = self.graph
        mixtures = (op for op in graph.ops if isinstance(op, ops.Experts))
        mixing = sum(22 + 2 * op.chosen + 5 * len(op.products) for op in mixtures)
        attending = 35 * sum(
            isinstance(op, ops.Attention | ops.SharedAttention) for op in graph.ops
        )
        return 8 * len(graph.ops) + attending + mixing + len(graph.results) + 10


class Lowered:
    """A ggml graph, not yet allocated. It lives in the arena of `nodes`.

    Its inputs are named by the value of a Source op, or "outputs", "every row", ("stored", value),
    ("cells", window), ("positions", selected) or ("mask", window, selected), where `selected` says
    that there is a row for each output and not for each token; or as LoweredRecurrence says. A
    result with no rows is None.
    """

    def __init__(self, loaded: LoadedGraph, shape: Shape) -> None:
        self._loaded, self._shape = loaded, shape
        self.nodes = self._node = Nodes(loaded.ggml, loaded.most_tensors(shape))
        self._values: dict[ops.Value, Handle] = {}
        self._moved: dict[tuple[ops.Value, Device], Handle] = {}
        self._heads: dict[tuple[ops.Value, int], Handle] = {}  # values as they were before _flatten
        self.may_overflow = False  # whether a GPU's flash attention is among the nodes
        try:
            for op in loaded.graph.ops:
                if self._rows(op.out):
                    self._values[op.out] = self._lower(op)
                    if not (isinstance(op, ops.Norm | ops.Rope) and op.out in loaded.attended):
                        self._node.append(self._values[op.out])
        except BaseException:
            self.nodes.arena.close()
            raise
        makers = {op.out: op for op in loaded.graph.ops}
        self.results = [self._result(makers[value]) for value in loaded.graph.results]
        self.witness = self._witness() if self.may_overflow else None
        if loaded.only_gpu:  # or each would be copied into the host's scratch memory first
            for tensor in self.nodes.inputs.values():
                self.nodes.pin(tensor, loaded.only_gpu)

    def _lower(self, op: ops.Op) -> Handle:
        node, values = self._node, self._values
        match op:
            case ops.Embed() if op in self._loaded.sent_stored:
                tokens, type = self._shape.tokens, op.table.type
                stored = node.input(("stored", op.out), type.id, tokens, op.out.width)
                rows = node("get_rows", stored, node.input("every row", I32, 1, tokens))
                return node.pin(rows, self._loaded.homes[op])
            case ops.Source():
                return self._node.input(op.out, F32.id, self._shape.tokens, op.out.width)
            case ops.Linear():
                product = self._multiply(self._loaded.weights[op, "weight"], values[op.x])
                return self._biased(product, op)
            case ops.Experts():
                return self._experts(op)
            case ops.Columns():
                return self._columns(op)
            case ops.Norm():
                return self._norm(op)
            case ops.Rope():
                return self._rope(op)
            case ops.Attention():
                self._store(op)
                return self._attention(op, op)
            case ops.SharedAttention():
                return self._attention(op, op.owner)
            case ops.Recurrence():
                loaded = self._loaded
                place = loaded.states.pools[op].rows, loaded.homes[op]
                lowered = LoweredRecurrence(node, op, loaded.weights, *place)
                return lowered.result(values, self._shape.groups)
            case ops.Activate(times=None):
                return node(op.function, values[op.x])
            case ops.Activate(times=ops.Value() as times):
                return self._gated(op.function, values[op.x], values[times])
            case ops.Add():
                return node("add", values[op.x], values[op.y])
            case ops.Scale():
                return self._scale(op)
            case ops.ScaleRows():
                return node("mul", values[op.x], values[op.factors])
            case ops.Softcap():
                return node("scale", node("tanh", node("scale", values[op.x], 1 / op.cap)), op.cap)
            case ops.Outputs():
                rows = self._node.input("outputs", I32, 1, self._shape.outputs)
                return node("get_rows", values[op.x], rows)
        raise NotImplementedError(op)

    def _columns(self, op: ops.Columns) -> Handle:
        sizes = op.out.width // op.groups, self._rows(op.out) * op.groups
        stride, offset = 4 * op.x.width // op.groups, 4 * op.start
        x = self._on_device(op.x, self._loaded.homes[op])
        part = self._node("cont", self._node("view_2d", x, *sizes, stride, offset))
        return self._flatten(part, op.out) if op.groups > 1 else part

    def _on_device(self, x: ops.Value, device: Device) -> Handle:
        """An input lies on the host, and ggml would send all of it again for each view."""
        if not (device.is_gpu and x in self._node.inputs):
            return self._values[x]
        if (x, device) not in self._moved:
            self._moved[x, device] = self._node.pin(self._node("cont", self._values[x]), device)
        return self._moved[x, device]

    def _scale(self, op: ops.Scale) -> Handle:
        if op.weight is None:
            return self._node("scale", self._values[op.x], op.factor)
        x = self._node("mul", self._values[op.x], self._loaded.weights[op, "weight"])
        return x if op.factor == 1 else self._node("scale", x, op.factor)

    def _gated(self, function: ops.Activation, x: Handle, times: Handle) -> Handle:
        if function == "clamped_silu":
            return self._node("swiglu_oai", x, times, ops.CLAMPED_SLOPE, ops.CLAMP)
        if function == "sigmoid":
            return self._node("mul", self._node("sigmoid", x), times)
        return self._node(f"{_GATED[function]}_split", x, times)

    def _experts(self, op: ops.Experts) -> Handle:
        node, weights, rows = self._node, self._loaded.weights, self._rows(op.out)
        scores = self._values[op.scores]
        chosen = node("argsort_top_k", scores, op.chosen)  # [rows, chosen]

        def picked(x: Handle) -> Handle:
            return node("get_rows", node("reshape_3d", x, 1, op.count, rows), chosen)

        def multiply(name: str, x: Handle) -> Handle:
            y = node("mul_mat_id", weights[op, name], x, chosen)
            return node.ggml.precisely("mul_mat_id", y)

        def product(name: str, x: Handle) -> Handle:
            """[rows, chosen, outputs]"""
            y = multiply(name, x)
            if name in op.products:
                y = node("add", y, multiply(f"{name}_b", multiply(f"{name}_a", x)))
            has_bias = f"{name}_bias" in op.tensors()
            return node("add_id", y, weights[op, f"{name}_bias"], chosen) if has_bias else y

        if op.normalized:
            shares = node("soft_max", node("reshape_3d", picked(scores), op.chosen, 1, rows))
            shares = node("reshape_3d", shares, 1, op.chosen, rows)
        else:
            shares = picked(node("soft_max", scores))
        self._node.append(shares)  # first, so that a GPU is done with them before the CPU's experts
        if op.scales:
            scales = picked(node("repeat", weights[op, "scales"], scores))
            shares = self._node.append(node("mul", shares, scales))
        x = self._split(op.x, op.x.width)
        hidden = self._gated(op.function, product("gate", x), product("up", x))
        each, row_bytes = node("mul", product("down", hidden), shares), 4 * op.out.width
        sizes = op.out.width, rows, op.chosen * row_bytes
        # The views come first, since GPUs fuse the sums that come in a row.
        first, *others = (
            node.append(node("view_2d", each, *sizes, i * row_bytes)) for i in range(op.chosen)
        )
        return reduce(partial(node, "add"), others, first)

    def _norm(self, op: ops.Norm) -> Handle:
        grouped = op.group != op.x.width
        x = self._split(op.x, op.group) if grouped else self._values[op.x]
        x = self._node("rms_norm" if op.kind == "rms" else "norm", x, op.epsilon)
        if op.weight is not None:
            x = self._node("mul", x, self._loaded.weights[op, "weight"])
        x = self._biased(x, op)
        if not grouped:
            return x
        self._heads[op.out, op.group] = x
        return self._flatten(x, op.out)

    def _rope(self, op: ops.Rope) -> Handle:
        rotated = self._node(
            "rope_ext",
            self._split(op.x, op.head_width),
            self._node.input(
                ("positions", op.out in self._loaded.selected), I32, 1, self._rows(op.out)
            ),
            self._loaded.weights[op, "divisors"],
            2 * len(op.frequencies),
            _ROPE_INTERLEAVED if op.interleaved else _ROPE_HALVES,
            *(0, 1.0, 1.0),  # no original context, a base of 1, no scale
            *(0.0, op.length, 0.0, 0.0),  # no ramp of YaRN's
        )
        return self._flatten(rotated, op.out)

    def _store(self, op: ops.Attention) -> None:
        layer = self._loaded.cache.pools[op.window].layers[op]
        cells = self._node.input(("cells", op.window), I64, 1, self._shape.tokens)
        for cached, new in ((layer.keys, op.k), (layer.values, op.v)):
            rows = self._rotated(self._values[new], new, op)
            self._node.store(cached, rows, cells, self._loaded.homes[op])

    def _rotated(self, x: Handle, like: ops.Value, owner: ops.Attention) -> Handle:
        """As blocks.py rotates each block, if the cache is in blocks. It is its own inverse."""
        if not self._loaded.cache.pools[owner.window].layers[owner].type.quantized:
            return x
        count = like.width // BLOCK_WIDTH * self._rows(like)
        parts = self._node("reshape_3d", x, BLOCK_WIDTH, count, 1)
        return self._flatten(self._multiply(self._loaded.weights[owner, "rotation"], parts), like)

    def _attention(self, op: ops.Attention | ops.SharedAttention, owner: ops.Attention) -> Handle:
        """It runs where the cache is, whatever device the rest of its layer has."""
        node, device, window = self._node, self._loaded.homes[owner], owner.window
        layer, span = (
            self._loaded.cache.pools[window].layers[owner],
            dict(self._shape.spans)[window],
        )

        def by_head(x: Handle, type: TensorType, first: int) -> Handle:
            """[kv_heads, span, head_width]"""
            row, head = type.row_bytes(owner.k.width), type.row_bytes(owner.head_width)
            sizes = owner.head_width, len(span), owner.kv_heads
            return node("view_3d", x, *sizes, row, head, first * row)

        def in_place(x: Handle) -> Handle:
            return by_head(x, layer.type, span.start)

        def widened(x: Handle) -> Handle:
            if not layer.type.quantized:
                return in_place(x)
            row = layer.type.row_bytes(owner.k.width)
            blocks = node("view_2d", x, owner.k.width, len(span), row, span.start * row)
            return by_head(node.pin(node("cast", blocks, F32.id), device), F32, 0)

        is_tiled = not device.is_gpu and self._rows(op.out) >= _TILED_QUERIES
        keys, values = map(widened if is_tiled else in_place, (layer.keys, layer.values))
        q = self._rotated(self._values[op.q], op.q, owner)
        q = node("reshape_3d", q, owner.head_width, owner.heads, self._rows(op.q))
        q = node("permute", q, 0, 2, 1, 3)
        name = "mask", window, op.out in self._loaded.selected
        mask = self._node.input(name, F16.id, self._rows(op.out), len(span))
        out = node("flash_attn_ext", q, keys, values, mask, owner.scale, 0.0, owner.softcap or 0.0)
        self._loaded.ggml.precisely("flash_attn_ext", out)
        self._add_sinks("flash_attn_ext", out, owner)
        is_barred = device.is_gpu and not self._shape.flash
        if is_barred or lacks_flash_kernel(device.family, owner) or not device.supports(out):
            if not is_tiled:  # blocks cannot be transposed
                keys, values = widened(layer.keys), widened(layer.values)
            out = self._plain_attention(owner, q, keys, values, mask)
        else:
            node.pin(out, device)
            self.may_overflow |= device.is_gpu
        return self._rotated(self._flatten(out, op.out), op.out, owner)

    def _plain_attention(
        self, op: ops.Attention, q: Handle, keys: Handle, values: Handle, mask: Handle
    ) -> Handle:
        """[rows, heads, head_width], as from flash attention, but with every score stored."""
        node, device = self._node, self._loaded.homes[op]
        scores, scale = node.pin(self._multiply(keys, q), device), op.scale  # [heads, rows, span]
        if op.softcap is not None:
            scores, scale = node("tanh", node("scale", scores, scale / op.softcap)), op.softcap
        shares = node("soft_max_ext", scores, mask, scale, 0.0)
        self._add_sinks("soft_max", shares, op)
        transposed = node.pin(node("cont", node("transpose", values)), device)
        attended = node.pin(self._multiply(transposed, shares), device)
        return node("cont", node("permute", attended, 0, 2, 1, 3))

    def _add_sinks(self, kind: str, node: Handle, op: ops.Attention) -> None:
        if op.sinks:
            getattr(self._loaded.ggml, f"{kind}_add_sinks")(node, self._loaded.weights[op, "sinks"])

    def _result(self, op: ops.Op) -> Handle | None:
        if op.out not in self._values:
            return None
        result = self._values[op.out]
        # Marking a view or an input would not keep its bytes from being reused. The ops that
        # make logits give neither, and logits are too large to copy.
        if not isinstance(op, ops.Linear | ops.Add | ops.Scale | ops.Softcap):
            result = self._node.append(self._node("cont", result))
        self._loaded.ggml.set_output(result)
        return result

    def _witness(self) -> Handle | None:
        """[tokens, 1], of the last values that go into the cache, unless the results show every
        token. An overflow in any layer before reaches each of their columns."""
        if not self._loaded.selected or self._shape.outputs == self._shape.tokens:
            return None
        v = self._loaded.graph.attentions[-1].v
        column = self._node("view_2d", self._values[v], 1, self._shape.tokens, 4 * v.width, 0)
        witness = self._node.append(self._node("cont", column))
        self._loaded.ggml.set_output(witness)
        return witness

    def _multiply(self, matrix: Handle, x: Handle) -> Handle:
        return self._loaded.ggml.precisely("mul_mat", self._node("mul_mat", matrix, x))

    def _biased(self, x: Handle, op: ops.Linear | ops.Norm) -> Handle:
        return x if op.bias is None else self._node("add", x, self._loaded.weights[op, "bias"])

    def _split(self, x: ops.Value, width: int) -> Handle:
        """[rows, parts, width]."""
        if (x, width) in self._heads:
            return self._heads[x, width]
        return self._node("reshape_3d", self._values[x], width, x.width // width, self._rows(x))

    def _flatten(self, x: Handle, out: ops.Value) -> Handle:
        """A view, not a reshape: GPUs fuse a rope, a view and the store into the cache."""
        return self._node("view_2d", x, out.width, self._rows(out), 4 * out.width, 0)

    def _rows(self, value: ops.Value) -> int:
        return self._shape.outputs if value in self._loaded.selected else self._shape.tokens
