"""The tensors that one packed matrix is saved as."""

import math

from ggufsmith.container import FLOAT_TYPES, Tensor

WAY_OUT = (
    "convert the 16-bit model that it was made from, with --lora if it was fine-tuned in this form"
)
FLOATS = tuple(type.name for type in FLOAT_TYPES)


class Undecodable(Exception):
    """`cause` ends the sentence "the module is quantized with this method and ..."."""

    def __init__(self, cause: str, way_out: str = WAY_OUT) -> None:
        super().__init__(cause)
        self.way_out = way_out


class Parts:
    """The tensors of one module. What a decoder takes is gone from the checkpoint."""

    def __init__(self, tensors: dict[str, Tensor], module: str) -> None:
        self._tensors, self.module = tensors, module

    def type(self, part: str) -> str:
        """The name of its element type, which is empty if there is no such part."""
        tensor = self._tensors.get(f"{self.module}.{part}")
        return tensor.type.name if tensor else ""

    def has(self, part: str) -> bool:
        return bool(self.type(part))

    def take(self, part: str, *types: str, size: int | None = None) -> Tensor:
        """`types` are by default the floats."""
        if not self.has(part):
            raise Undecodable(f"lacks its {part}")
        tensor = self._tensors.pop(f"{self.module}.{part}")
        count = math.prod(tensor.shape)
        if tensor.type.name not in (types or FLOATS) or not count or size not in (None, count):
            raise misfit(tensor)
        return tensor

    def matrix(self, part: str, *types: str) -> Tensor:
        tensor = self.take(part, *types)
        if len(tensor.shape) != 2:
            raise misfit(tensor)
        return tensor


def misfit(tensor: Tensor) -> Undecodable:
    part = tensor.name.rpartition(".")[2]
    return Undecodable(f"has a {part} of {tensor.type} {list(tensor.shape)}, which does not fit")
