"""From a graph's ops to the stages of a program.

All the products of one input are a single stage, and quantize that input once. An activation, with
its gate, is part of the product that feeds it. Whatever lies between two products is one chain.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any

import numpy as np

from ggufsmith.container import Floats, Tensor
from ggufsmith.container.types import F16, F32, Q8_0
from ggufsmith.graph import Graph, ops
from ggufsmith.native.runner.binding import Kernels, routing_row_bytes
from ggufsmith.quant.codec import floats
from ggufsmith.runtime.backends.checks import MOST_POSITIONS
from ggufsmith.runtime.backends.cpu.matrices import Matrix
from ggufsmith.runtime.backends.cpu.program import (
    ARENA,
    AllVisits,
    Instruction,
    Product,
    Slot,
    Stage,
    lay_out_arena,
)
from ggufsmith.runtime.backends.cpu.states import StateLayout
from ggufsmith.runtime.backends.numpy import factor_of

# enum function
FUNCTIONS = {
    None: 0,
    "silu": 1,
    "gelu": 2,
    "relu": 3,
    "gelu_erf": 4,
    "clamped_silu": 5,
    "sigmoid": 6,
}
_ACROSS_ROWS = "ROUTE", "GATHER", "REGROUP", "MULTIPLY", "CONVOLVE", "DELTA", "ATTEND"


class Lowering:
    """Buffer 0 is the arena, and `external` lists the values that have the buffers after it."""

    def __init__(
        self,
        graph: Graph,
        matrices: Mapping[Tensor, Matrix],
        kernels: Kernels,
        states: StateLayout,
        in_blocks: Collection[ops.Attention],
        read: Callable[[Tensor], Floats] = floats,
    ) -> None:
        self._in_blocks, self._read = in_blocks, read
        self.stages: list[Stage] = []
        self.slots: dict[ops.Value, Slot] = {}
        self.external = list(dict.fromkeys([*(op.out for op in graph.sources), *graph.results]))
        self._matrices, self._kernels, self._states = matrices, kernels, states
        # Attention that is not causal needs its keys for one stage, so layers share their room.
        kinds = {op: op if op.causal else (op.kv_heads, op.head_width) for op in graph.attentions}
        owners = {kind: op for op, kind in kinds.items()}
        self.cached = list(owners.values())  # the attention that each cache is shaped for
        self._caches = {op: self.cached.index(owners[kind]) for op, kind in kinds.items()}
        self._angles: dict[tuple[bytes, bool, float, bool], Slot] = {}
        self._prepared: dict[tuple[ops.Value, int], Slot] = {}
        self._readers: defaultdict[ops.Value, list[ops.Op]] = defaultdict(list)
        for op in graph.ops:
            for x in op.operands().values():
                self._readers[x].append(op)
        for op in graph.ops:
            if op.out not in self.slots:  # or else it was part of an earlier product
                self._lower(op)

    def _lower(self, op: ops.Op) -> None:
        match op:
            case ops.Source():
                self._slot(op.out, selected=False)
            case ops.Linear():
                self._multiply(op.x)
            case ops.Experts():
                self._mix_experts(op)
            case ops.Columns():
                taken, among = op.out.width // op.groups, op.x.width // op.groups
                self._map("COPY", op, op.x, first=op.start, group=taken, head_width=among)
            case ops.Norm():
                vectors = {"weight": self._vector(op.weight), "bias": self._vector(op.bias)}
                form = {"group": op.group, "centered": op.kind == "layer", "epsilon": op.epsilon}
                self._map("NORM", op, op.x, **vectors, **form)
            case ops.Rope():
                self._rotate(op)
            case ops.Attention():
                self._store(op)
                self._attend(op, op)
            case ops.SharedAttention():
                self._attend(op, op.owner)
            case ops.Convolve():
                taps = np.ascontiguousarray(self._read(op.weight).T, np.float32)
                self._recur("CONVOLVE", op, weight=taps, taps=op.taps)
            case ops.DeltaRule():
                self._delta_rule(op)
            case ops.Activate():
                times = self.slots[op.times] if op.times else None
                function = FUNCTIONS[op.function]
                self._map("ACTIVATE", op, op.x, y=times, function=function, gated=bool(times))
            case ops.Add():
                self._map("ADD", op, op.x, y=self.slots[op.y])
            case ops.Scale():
                self._map("SCALE", op, op.x, factor=factor_of(op, self._read))
            case ops.ScaleRows():
                self._map("SCALE_BY", op, op.x, y=self.slots[op.factors])
            case ops.Softcap():
                self._map("SOFTCAP", op, op.x, cap=op.cap)
            case ops.Outputs():
                self._map("SELECT", op, op.x)
            case _:
                raise NotImplementedError(op)

    def _slot(self, value: ops.Value, selected: bool) -> Slot:
        buffer = 1 + self.external.index(value) if value in self.external else ARENA
        self.slots[value] = Slot(4 * value.width, selected, buffer)
        return self.slots[value]

    def _chain(self, instruction: Instruction) -> None:
        selected = instruction.slots()[0].selected
        last = self.stages[-1] if self.stages else None
        if not last or last.selected != selected or last.instructions[0].opcode in _ACROSS_ROWS:
            self.stages.append(Stage(selected))
        self.stages[-1].instructions.append(instruction)

    def _map(self, opcode: str, op: ops.Op, x: ops.Value, **settings: Any) -> None:
        out = self._slot(op.out, opcode == "SELECT" or self.slots[x].selected)
        self._chain(Instruction(opcode, op.out.width, out, self.slots[x], **settings))

    def _rotate(self, op: ops.Rope) -> None:
        frequencies = np.ascontiguousarray(op.frequencies, np.float32)
        pairing: dict[str, Any] = {"pairs": len(frequencies), "interleaved": op.interleaved}
        selected = self.slots[op.x].selected
        key = frequencies.tobytes(), op.interleaved, op.length, selected
        if key not in self._angles:
            width = 4 * len(frequencies)
            angles = self._angles[key] = Slot(4 * width, selected)
            self._chain(
                Instruction(
                    "ANGLES", width, angles, weight=frequencies, factor=op.length, **pairing
                )
            )
        self._map("ROPE", op, op.x, y=self._angles[key], head_width=op.head_width, **pairing)

    def _cache_of(self, op: ops.Attention) -> dict[str, Any]:
        heads = {"kv_heads": op.kv_heads, "head_width": op.head_width}
        return {
            "cache": self._caches[op],
            "type": (Q8_0 if op in self._in_blocks else F16).id,
            **heads,
        }

    def _store(self, op: ops.Attention) -> None:
        k, v = self.slots[op.k], self.slots[op.v]
        self._chain(Instruction("STORE", op.k.width, None, k, v, **self._cache_of(op)))

    def _attend(self, op: ops.Attention | ops.SharedAttention, owner: ops.Attention) -> None:
        q = self.slots[op.q]
        out = self._slot(op.out, q.selected)
        attend = Instruction("ATTEND", op.out.width, out, q, **self._cache_of(owner))
        attend.factor, attend.cap = owner.scale, owner.softcap or 0
        attend.bias, attend.bidirectional = self._vector(owner.sinks), not owner.causal
        attend.window = min(owner.window or 0, MOST_POSITIONS)
        self.stages.append(Stage(q.selected, [attend]))

    def _recur(self, opcode: str, op: ops.Recurrence, **settings: Any) -> None:
        settings |= zip("xyz", (self.slots[x] for x in op.operands().values()), strict=False)
        out, state = self._slot(op.out, selected=False), self._states.starts[op]
        instruction = Instruction(opcode, op.out.width, out, state=state, **settings)
        self.stages.append(Stage(False, [instruction]))

    def _delta_rule(self, op: ops.DeltaRule) -> None:
        vectors = {"weight": self._vector(op.rates), "bias": self._vector(op.step_bias)}
        heads = {"kv_heads": op.key_heads, "head_width": op.head_width}
        scaling = {"epsilon": ops.UNIT_EPSILON, "factor": op.head_width**-0.5}
        self._recur("DELTA", op, **vectors, **heads, **scaling)

    def _prepare(self, x: ops.Value, type: int) -> Slot:
        if (x, type) not in self._prepared:
            source, row_bytes = self.slots[x], self._kernels.prepared_row_bytes(type, x.width)
            prepared = self._prepared[x, type] = Slot(row_bytes, source.selected)
            self._chain(Instruction("PREPARE", x.width, prepared, source, type=type))
        return self._prepared[x, type]

    def _mix_experts(self, op: ops.Experts) -> None:
        selected, width, low_ranks = self.slots[op.x].selected, op.down.width, op.products
        gate, up, down = (self._matrices[stack] for stack in (op.gate, op.up, op.down))
        firsts = [low_ranks[name].down for name in ("gate", "up") if name in low_ranks]
        types = dict.fromkeys(self._matrices[stack].type.id for stack in (op.gate, op.up, *firsts))
        prepared = {type: self._prepare(op.x, type) for type in types}
        routing = Slot(routing_row_bytes(op.chosen), selected)
        route = Instruction("ROUTE", op.count, routing, self.slots[op.scores], chosen=op.chosen)
        route.normalized, route.weight = op.normalized, self._vector(op.scales)
        self.stages.append(Stage(selected, [route]))

        def of_visits(opcode: str, width: int, **settings: Any) -> Slot:
            """A stage of one instruction, which has a row for each visit."""
            type = settings.get("type")
            row_bytes = 4 * width if type is None else self._kernels.prepared_row_bytes(type, width)
            out = Slot(row_bytes, selected, visits=op.chosen)
            instruction = Instruction(opcode, width, out, y=routing, chosen=op.chosen, **settings)
            self.stages.append(Stage(selected, [instruction]))
            return out

        def by_value(opcode: str, x: Slot, y: Slot, **settings: Any) -> Slot:
            out = Slot(x.row_bytes, selected, visits=op.chosen)
            rows = AllVisits(out), AllVisits(x), AllVisits(y)
            self._chain(Instruction(opcode, rows[0].row_bytes // 4, *rows, **settings))
            return out

        def adapted(name: str, own: Product, input_as: Callable[[int], Slot]) -> Slot:
            """`input_as` gives the stack's input, prepared for a type."""
            outputs = getattr(op, name).shape[1]
            y = of_visits("MULTIPLY", outputs, products=(own,))
            if (product := low_ranks.get(name)) is None:
                return y
            a, b = (self._matrices[factor] for factor in product)
            low = of_visits("MULTIPLY", b.width, products=(Product(a, None, input_as(a.type.id)),))
            low = of_visits("REGROUP", b.width, x=low, type=b.type.id)
            gain = of_visits("MULTIPLY", outputs, products=(Product(b, None, low),))
            return by_value("ADD", y, gain)

        x = {type: of_visits("GATHER", op.x.width, x=prepared[type], type=type) for type in types}
        both = (
            Product(gate, self._vector(op.gate_bias), x[gate.type.id]),
            Product(up, self._vector(op.up_bias), x[up.type.id]),
        )
        gated: dict[str, Any] = {"function": FUNCTIONS[op.function], "gated": True}
        if firsts:  # which come between the products and their activation
            sums = adapted("gate", both[0], x.__getitem__), adapted("up", both[1], x.__getitem__)
            hidden = by_value("ACTIVATE", *sums, **gated)
        else:
            hidden = of_visits("MULTIPLY", width, products=both, **gated)
        hidden_as = cache(lambda type: of_visits("REGROUP", width, x=hidden, type=type))
        last = Product(down, self._vector(op.down_bias), hidden_as(down.type.id))
        each = adapted("down", last, hidden_as)
        out = self._slot(op.out, selected)
        mix = Instruction("MIX", op.out.width, out, each, routing, chosen=op.chosen)
        self.stages.append(Stage(selected, [mix]))  # a row's visits lie among those of other rows

    def _multiply(self, x: ops.Value) -> None:
        source = self.slots[x]
        linears = [op for op in self._readers[x] if isinstance(op, ops.Linear)]
        products: dict[ops.Value, Product] = {}
        for op in linears:
            matrix = self._matrices[op.weight]
            products[op.out] = Product(
                matrix, self._vector(op.bias), self._prepare(x, matrix.type.id)
            )
        for reader in self._readers[x]:  # now, while x is in the cache
            if isinstance(reader, ops.Experts) and reader.x is x:
                for stack in reader.gate, reader.up:
                    self._prepare(x, self._matrices[stack].type.id)

        stage = Stage(source.selected)

        def emit(result: ops.Value, factors: list[ops.Value], function: int) -> None:
            out = self._slot(result, source.selected)
            parts = tuple(products.pop(factor) for factor in factors)
            instruction = Instruction("MULTIPLY", result.width, out, products=parts)
            instruction.function, instruction.gated = function, len(parts) == 2
            stage.instructions.append(instruction)
            self.slots.update(dict.fromkeys(factors, out))  # nothing else reads them

        for op in linears:
            for reader in self._readers[op.out]:
                if isinstance(reader, ops.Activate):
                    factors = list(reader.operands().values())
                    if all(each in products and self._is_private(each) for each in factors):
                        emit(reader.out, factors, FUNCTIONS[reader.function])
        for result in list(products):
            emit(result, [result], FUNCTIONS[None])
        self.stages.append(stage)

    def _is_private(self, value: ops.Value) -> bool:
        return len(self._readers[value]) == 1 and value not in self.external

    def _vector(self, tensor: Tensor | None) -> Floats | None:
        return None if tensor is None else np.require(self._read(tensor), np.float32, ["C", "A"])


def arena_row_bytes(graph: Graph, kernels: Kernels) -> tuple[int, int]:
    """For each token of a step, and for each of its outputs, without reading a weight.

    Matrices count as F32, whose products take the largest copy of their input.
    """
    matrices = {m: Matrix(np.empty(0, np.uint8), F32, m.width, 0, True) for m in graph.matrices()}
    states = StateLayout(graph.recurrences, kernels.panel)
    lowering = Lowering(
        graph, matrices, kernels, states, (), lambda t: np.zeros((1, 1), np.float32)
    )
    for_tokens = lay_out_arena([stage for stage in lowering.stages if not stage.selected])
    return for_tokens, lay_out_arena([stage for stage in lowering.stages if stage.selected])
