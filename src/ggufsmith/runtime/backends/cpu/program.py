"""The Python side of program.h, which says what each field means, and the arena's layout."""

from dataclasses import dataclass, field

from ggufsmith.container import Floats
from ggufsmith.quantities import round_up
from ggufsmith.runtime.backends.cpu.matrices import Matrix
from ggufsmith.runtime.backends.cpu.memory import LINE_BYTES

ARENA = 0


@dataclass(eq=False)
class Slot:
    """Room for one value."""

    row_bytes: int
    selected: bool  # it has a row for each of the batch's outputs, not for each token
    buffer: int = ARENA
    offset: int = 0
    visits: int = 1  # it has this many rows for each of those


class AllVisits(Slot):
    """The room of a value of visits, as one long row for each token. It serves the instructions
    that work value by value, to which the order of the visits does not matter."""

    def __init__(self, whole: Slot) -> None:
        super().__init__(whole.visits * whole.row_bytes, whole.selected)
        self.whole = whole


@dataclass(frozen=True)
class Product:
    matrix: Matrix
    bias: Floats | None
    x: Slot


@dataclass
class Instruction:
    opcode: str  # one of OPCODES
    width: int
    out: Slot | None
    x: Slot | None = None
    y: Slot | None = None
    z: Slot | None = None
    products: tuple[Product, ...] = ()
    weight: Floats | None = None
    bias: Floats | None = None
    function: int = 0
    gated: bool = False
    centered: bool = False
    interleaved: bool = False
    normalized: bool = False
    bidirectional: bool = False
    first: int = 0
    group: int = 0
    pairs: int = 0
    type: int = 0
    cache: int = 0
    kv_heads: int = 0
    head_width: int = 0
    taps: int = 0
    state: int = 0
    window: int = 0
    chosen: int = 0
    epsilon: float = 0
    factor: float = 0
    cap: float = 0

    def slots(self) -> list[Slot]:
        slots = self.out, self.x, self.y, self.z, *(product.x for product in self.products)
        return [slot for slot in slots if slot]


@dataclass
class Stage:
    selected: bool
    instructions: list[Instruction] = field(default_factory=list)


def lay_out_arena(stages: list[Stage]) -> int:
    """Give each slot of the arena an offset, and return the arena's bytes for one token.

    A slot's room is reused only after its last stage, since a stage's tasks run in any order.
    """
    named = [[slot for op in stage.instructions for slot in op.slots()] for stage in stages]
    used = [
        dict.fromkeys(getattr(slot, "whole", slot) for slot in slots if slot.buffer == ARENA)
        for slots in named
    ]
    last_stage = {slot: index for index, slots in enumerate(used) for slot in slots}
    live: dict[Slot, int] = {}  # to where it ends
    size = 0
    for index, slots in enumerate(used):
        for slot in slots:
            if slot not in live:
                room = round_up(slot.visits * slot.row_bytes, LINE_BYTES)
                slot.offset = _first_gap(live, room)
                live[slot] = slot.offset + room
                size = max(size, live[slot])
        live = {slot: end for slot, end in live.items() if last_stage[slot] > index}
    for view in (slot for slots in named for slot in slots if isinstance(slot, AllVisits)):
        view.offset = view.whole.offset
    return size


def _first_gap(live: dict[Slot, int], room: int) -> int:
    offset = 0
    for slot, end in sorted(live.items(), key=lambda item: item[1]):
        if slot.offset - offset >= room:
            break
        offset = end
    return offset
