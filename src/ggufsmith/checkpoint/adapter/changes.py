"""What an adapter does to a model, in the terms of the model's GGUF file."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ggufsmith.container import Metadata, Tensor
from ggufsmith.errors import Error, listed
from ggufsmith.graph import LowRank
from ggufsmith.quant.codec import floats

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
OTHER_BASE = "use the base model that the adapter was trained on"

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Changes:
    """By the base's names. OUTPUT is the head, even where that is tied to the embedding."""

    source: str  # what to call the adapter in a message
    name: str
    products: Mapping[str, LowRank]
    wholes: Mapping[str, Tensor]  # these replace the base's, before a product is added
    has_head: bool = True  # the base does; an embedder has none
    keys: Metadata = field(default_factory=dict)  # its own, which give its origin and licence

    def check(self, shapes: Shapes, base: str) -> None:
        """That all of it fits the tensors of `base`, and is finite."""
        misfits = []
        own = [(name, whole.shape) for name, whole in self.wholes.items()]
        for name, found in own + [(name, each.shape) for name, each in self.products.items()]:
            if (shape := shapes.get(name)) is None:
                misfits.append(f"that has no {name}")
            elif found != shape and not (len(shape) == 1 and found == (1, *shape)):  # as one row
                misfits.append(f"its {name} is {list(found)}, not {list(shape)}")
        if misfits:
            cause = f"does not fit {base}: {listed(misfits, 2, '; ')}"
            raise Error(cause, OTHER_BASE, file=self.source)
        for name, tensors in (*self.products.items(), *((n, [t]) for n, t in self.wholes.items())):
            with np.errstate(all="ignore"):
                blocks = (floats(t, *rows) for t in tensors for rows in t.row_blocks())
                if not all(np.isfinite(block).all() for block in blocks):
                    way_out = "use a checkpoint from before the training diverged"
                    raise Error(f"its {name} is not finite", way_out, file=self.source)
