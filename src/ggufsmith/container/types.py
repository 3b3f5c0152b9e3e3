"""GGUF's tensor types: how many weights a block holds, and in how many bytes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TensorType:
    name: str
    id: int
    block_weights: int
    block_bytes: int

    def __str__(self) -> str:
        return self.name

    @property
    def quantized(self) -> bool:
        return self.block_weights > 1 or self == F8_E4M3

    @property
    def holds_weights(self) -> bool:
        """Integers do not, nor do the blocks in which ggml keeps activations."""
        return self in FLOAT_TYPES or (self.quantized and self.name not in ("Q8_1", "Q8_K"))

    def row_bytes(self, width: int) -> int:
        return width // self.block_weights * self.block_bytes


F32 = TensorType("F32", 0, 1, 4)
F16 = TensorType("F16", 1, 1, 2)
BF16 = TensorType("BF16", 30, 1, 2)
Q4_0 = TensorType("Q4_0", 2, 32, 18)
Q4_1 = TensorType("Q4_1", 3, 32, 20)
Q5_0 = TensorType("Q5_0", 6, 32, 22)
Q5_1 = TensorType("Q5_1", 7, 32, 24)
Q8_0 = TensorType("Q8_0", 8, 32, 34)
Q2_K = TensorType("Q2_K", 10, 256, 84)
Q3_K = TensorType("Q3_K", 11, 256, 110)
Q4_K = TensorType("Q4_K", 12, 256, 144)
Q5_K = TensorType("Q5_K", 13, 256, 176)
Q6_K = TensorType("Q6_K", 14, 256, 210)
IQ4_NL = TensorType("IQ4_NL", 20, 32, 18)
IQ4_XS = TensorType("IQ4_XS", 23, 256, 136)
IQ1_S = TensorType("IQ1_S", 19, 256, 50)
IQ1_M = TensorType("IQ1_M", 29, 256, 56)
IQ2_XXS = TensorType("IQ2_XXS", 16, 256, 66)
IQ2_XS = TensorType("IQ2_XS", 17, 256, 74)
IQ2_S = TensorType("IQ2_S", 22, 256, 82)
IQ3_XXS = TensorType("IQ3_XXS", 18, 256, 98)
IQ3_S = TensorType("IQ3_S", 21, 256, 110)
MXFP4 = TensorType("MXFP4", 39, 32, 17)
TQ1_0 = TensorType("TQ1_0", 34, 256, 54)
TQ2_0 = TensorType("TQ2_0", 35, 256, 66)
NVFP4 = TensorType("NVFP4", 40, 64, 36)
Q1_0 = TensorType("Q1_0", 41, 128, 18)
Q2_0 = TensorType("Q2_0", 42, 64, 18)
F8_E4M3 = TensorType("F8_E4M3", 43, 1, 1)

FLOAT_TYPES = (F32, F16, BF16)
# The types of our encoders that round each weight by itself.
GRID_TYPES = (
    *FLOAT_TYPES,
    *(Q4_0, Q4_1, Q5_0, Q5_1, Q8_0),
    *(Q2_K, Q3_K, Q4_K, Q5_K, Q6_K),
    *(IQ4_NL, IQ4_XS, MXFP4),
)
# These round several weights together, to a point of a codebook.
CODEBOOK_TYPES = (IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S)
# The types that our own code encodes and decodes.
NATIVE_TYPES = (*GRID_TYPES, *CODEBOOK_TYPES)
# Those that an older ggml, or the gguf package, may not know.
NEWEST_TYPES = (NVFP4, Q1_0, Q2_0, F8_E4M3)
# The types that the cpu back end multiplies.
KERNEL_TYPES = (*NATIVE_TYPES, TQ1_0, TQ2_0, NVFP4, Q1_0, Q2_0)
_BY_ID = {type.id: type for type in (*KERNEL_TYPES, *NEWEST_TYPES)}


def type_with_id(type_id: int) -> TensorType | None:
    if type_id in _BY_ID:
        return _BY_ID[type_id]
    import gguf  # a tenth of a second, which common files need not pay

    for known, (block_weights, block_bytes) in gguf.GGML_QUANT_SIZES.items():
        if known == type_id:
            return TensorType(known.name, type_id, block_weights, block_bytes)
    return None
