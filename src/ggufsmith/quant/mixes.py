"""llama.cpp's mixes: the type that each tensor gets in a file named Q4_K_M, say."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from ggufsmith.container import Tensor, TensorType, Weights, scalar
from ggufsmith.container import types as t
from ggufsmith.errors import Error


class Place(NamedTuple):
    """What a rule knows of a tensor."""

    layer: int  # counting only the layers that have such a tensor
    layers: int
    queries_per_kv: int
    experts: int
    has_importance: bool

    def in_first(self, parts: int) -> bool:
        """Whether it is in the first of this many equal parts of the layers."""
        return self.layer < self.layers // parts

    @property
    def inner(self) -> bool:
        """In neither the first nor the last eighth of the layers."""
        return self.layers // 8 <= self.layer < 7 * self.layers // 8

    @property
    def sensitive(self) -> bool:
        return not self.inner or (self.layer - self.layers // 8) % 3 == 2


# A tensor's type, where that is not the mix's base type.
Rule = TensorType | Callable[[Place], TensorType | None] | None


@dataclass(frozen=True)
class Mix:
    name: str
    file_type: int  # general.file_type
    base: TensorType
    attn_v: Rule = field(default=None, repr=False)  # and a fused attn_qkv
    ffn_down: Rule = field(default=None, repr=False)
    attn_output: Rule = field(default=None, repr=False)
    needs_importance: bool = False
    attn_qk: Rule = field(default=None, repr=False)
    ffn_gate_up: Rule = field(default=None, repr=False)
    experts: Rule = field(default=None, repr=False)
    embedding: Rule = field(default=None, repr=False)  # unless it is the head as well
    head: TensorType = field(default=t.Q6_K, repr=False)


@dataclass(frozen=True)
class TypeChoice:
    type: TensorType
    wanted: TensorType  # differs from `type` where the rows are not whole blocks of it


def _when(
    test: Callable[[Place], bool], type: TensorType, otherwise: TensorType | None = None
) -> Rule:
    return lambda place: type if test(place) else otherwise


def _grouped(place: Place) -> bool:
    """attn_v is so small beside attn_q that its bits come cheap."""
    return place.queries_per_kv >= 4


def _early(place: Place) -> bool:
    return place.in_first(8)


def _early_with_importance(place: Place) -> bool:
    return _early(place) and place.has_importance


_Q6_K_IF_SENSITIVE = _when(lambda place: place.sensitive, t.Q6_K)
_IQ4_RULES = (
    _when(_grouped, t.Q5_K),
    _when(lambda place: _early(place) and not place.has_importance, t.Q5_K),
)


def _under_three_bits(
    name: str, file_type: int, base: TensorType, wider: TensorType, attn_output: Rule = None
) -> Mix:
    attn_v = _when(lambda place: _grouped(place) or place.experts >= 4, t.Q4_K, wider)
    rules = attn_v, _when(_early, wider), attn_output
    return Mix(name, file_type, base, *rules, True, embedding=wider, head=t.Q5_K)


_STOCK_MIXES = (
    _under_three_bits("IQ1_S", 24, t.IQ1_S, t.Q2_K, t.IQ2_XXS),
    _under_three_bits("IQ1_M", 31, t.IQ1_M, t.Q2_K, t.IQ2_XXS),
    _under_three_bits("IQ2_XXS", 19, t.IQ2_XXS, t.Q2_K),
    _under_three_bits("IQ2_XS", 20, t.IQ2_XS, t.Q2_K),
    _under_three_bits("IQ2_S", 28, t.IQ2_XS, t.IQ3_S, t.IQ3_S),
    _under_three_bits("IQ2_M", 29, t.IQ2_S, t.IQ3_S, t.IQ3_S),
    Mix("Q2_K_S", 21, t.Q2_K, _when(_grouped, t.Q4_K), _when(_early, t.Q4_K), None, True),
    Mix("Q2_K", 10, t.Q2_K, _when(_grouped, t.Q4_K, t.Q3_K), t.Q3_K, t.Q3_K),
    Mix(
        "IQ3_XXS",
        23,
        t.IQ3_XXS,
        attn_v=_when(_grouped, t.Q4_K),
        attn_output=t.IQ3_S,
        needs_importance=True,
        attn_qk=t.IQ2_S,
        embedding=t.IQ3_S,
        head=t.Q5_K,
    ),
    Mix(
        "IQ3_XS",
        22,
        t.IQ3_S,
        attn_v=_when(_grouped, t.Q4_K),
        needs_importance=True,
        attn_qk=t.IQ3_XXS,
        ffn_gate_up=_when(lambda place: place.inner, t.IQ3_XXS),
    ),
    Mix("IQ3_S", 26, t.IQ3_S, _when(_grouped, t.Q4_K)),
    Mix(
        "IQ3_M",
        27,
        t.IQ3_S,
        attn_v=t.Q4_K,
        ffn_down=_when(lambda at: _early(at) or (at.experts == 8 and at.sensitive), t.Q4_K),
        attn_output=t.Q4_K,
    ),
    Mix("Q3_K_S", 11, t.Q3_K),
    Mix(
        "Q3_K_M",
        12,
        t.Q3_K,
        attn_v=_when(lambda place: place.layer < 2, t.Q5_K, t.Q4_K),
        ffn_down=_when(lambda place: place.in_first(16), t.Q5_K, t.Q4_K),
        attn_output=t.Q4_K,
    ),
    Mix("Q3_K_L", 13, t.Q3_K, t.Q5_K, t.Q5_K, t.Q5_K),
    Mix("IQ4_XS", 30, t.IQ4_XS, *_IQ4_RULES),
    Mix("IQ4_NL", 25, t.IQ4_NL, *_IQ4_RULES),
    Mix("Q4_0", 2, t.Q4_0, ffn_down=_when(_early_with_importance, t.Q4_1)),
    Mix("Q4_K_S", 14, t.Q4_K, _when(lambda place: place.layer < 4, t.Q5_K), _when(_early, t.Q5_K)),
    Mix("Q4_K_M", 15, t.Q4_K, _Q6_K_IF_SENSITIVE, _Q6_K_IF_SENSITIVE),
    Mix("Q4_1", 3, t.Q4_1),
    Mix("Q5_0", 8, t.Q5_0, ffn_down=_when(_early_with_importance, t.Q5_1)),
    Mix("Q5_K_S", 16, t.Q5_K),
    Mix("Q5_K_M", 17, t.Q5_K, _Q6_K_IF_SENSITIVE, _Q6_K_IF_SENSITIVE),
    Mix("Q5_1", 9, t.Q5_1),
    Mix("Q6_K", 18, t.Q6_K),
    Mix("MXFP4_MOE", 38, t.Q8_0, experts=t.MXFP4, head=t.Q8_0),
    Mix("Q8_0", 7, t.Q8_0, head=t.Q8_0),
    Mix("F16", 1, t.F16),
    Mix("BF16", 32, t.BF16),
    Mix("F32", 0, t.F32),
)
# Publishers' names for a mix with its embedding and head at Q8_0.
_LARGE = {
    "Q2_K": "Q2_K_L",
    "Q3_K_L": "Q3_K_XL",
    "Q4_K_M": "Q4_K_L",
    "Q5_K_M": "Q5_K_L",
    "Q6_K": "Q6_K_L",
}
MIXES = _STOCK_MIXES + tuple(
    replace(mix, name=_LARGE[mix.name], embedding=t.Q8_0, head=t.Q8_0)
    for mix in _STOCK_MIXES
    if mix.name in _LARGE
)
_BY_NAME = {mix.name: mix for mix in MIXES}
_BY_NAME["MXFP4"] = _BY_NAME["MXFP4_MOE"]
_BY_NAME |= {name: _BY_NAME[f"{name}_M"] for name in ("Q3_K", "Q4_K", "Q5_K")}

# What stands in for a type of 256-weight blocks where the rows divide only by 32.
_SHORT_ROWS = {
    t.Q2_K: t.Q4_0,
    t.Q3_K: t.Q4_0,
    t.Q4_K: t.Q5_0,
    t.Q5_K: t.Q5_1,
    t.Q6_K: t.Q8_0,
    **dict.fromkeys((t.IQ4_XS, *t.CODEBOOK_TYPES), t.IQ4_NL),
}
_LAYERS_OF_70B = {"llama": 80, "deci": 80, "qwen2": 80, "olmo": 80, "jais2": 68}
# With eight experts, these have their attn_output at Q5_K, beside the mixes of an IQ type.
_WIDE_OUTPUT_WITH_EXPERTS = ("Q2_K", "Q2_K_L", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", "Q4_K_L")
_UNDER_THREE_BITS = ("IQ1", "IQ2")

_ALWAYS_F32 = re.compile(r"_norm\.weight$|^position_embd\.weight$")
# Matrices of other architectures that are no operand of a matrix product, or that route tokens.
_LEFT_ALONE = re.compile(
    r"ffn_gate_inp\.|ffn_router_|token_types|altup|laurel|per_layer_model_proj|engram_gate"
    r"|conv1d|conv2d|conv_dw|_conv\.|\.conv\.|cca_conv|attn_rel_b|indexer\.[kq]_proj|(^|[._])hc_"
    r"|time_mix_(first|[wvag][012]|decay_w[12]|lerp_fused)\."
    r"|\.position_embd|sam\.(pos_embd|neck|net_)|\.rel_pos|\.patch_(embd|merger)"
    r"|rvq\.codebook|code_embd"
)
_ATTN_V = re.compile(r"attn_(v|qkv|qkv_gate|kv_b)\.weight$")
_LAYER = re.compile(r"blk\.(\d+)\.")


def without_type(name: str) -> str:
    """A file's name may end in that of its mix."""
    types = "|".join(mix.name for mix in MIXES)
    return re.sub(f"(?<=.)[-._](MXFP4|{types})$", "", name, flags=re.IGNORECASE)


def mix_named(name: str) -> Mix:
    if mix := _BY_NAME.get(name.strip().upper()):
        return mix
    raise Error(f"there is no type {name!r}", f"choose from {', '.join(m.name for m in MIXES)}")


def tensor_type_named(name: str) -> TensorType:
    for type in t.NATIVE_TYPES:
        if type.name == name.strip().upper():
            return type
    known = ", ".join(type.name for type in t.NATIVE_TYPES)
    raise Error(f"a tensor cannot have the type {name!r}", f"choose from {known}")


def is_mxfp4_stack(tensor: Tensor) -> bool:
    """Such experts were trained in MXFP4, so another block type could only lose."""
    return tensor.type == t.MXFP4 and len(tensor.shape) == 3


def quantizable(tensor: Tensor) -> bool:
    return (
        tensor.rows > 1
        and tensor.name.endswith("weight")
        and (tensor.type in t.FLOAT_TYPES or tensor.type.quantized)
        and not _ALWAYS_F32.search(tensor.name)
        and not _LEFT_ALONE.search(tensor.name)
    )


def head_name(weights: Weights) -> str:
    return "output.weight" if "output.weight" in weights.tensors else "token_embd.weight"


def fitted(wanted: TensorType, width: int) -> TypeChoice:
    """`wanted`, or the type that stands in for it if rows of `width` are not whole blocks."""
    options = (wanted, _SHORT_ROWS.get(wanted, wanted), t.F16)
    return TypeChoice(next(type for type in options if width % type.block_weights == 0), wanted)


def choose_types(
    weights: Weights, mix: Mix, *, has_importance: bool = False
) -> dict[str, TypeChoice]:
    rules = _MixRules(weights, mix, has_importance)
    choices = {}
    for name, tensor in weights.tensors.items():
        if quantizable(tensor):
            wanted = rules.type_of(tensor)
        elif tensor.type in t.FLOAT_TYPES and (len(tensor.shape) == 1 or _ALWAYS_F32.search(name)):
            wanted = t.F32
        else:
            wanted = tensor.type
        choices[name] = fitted(wanted, tensor.width)
    return choices


def overridden(weights: Weights, overrides: Mapping[str, TensorType]) -> dict[str, TypeChoice]:
    """Each matrix takes the type of the first shell-style pattern that matches whole parts of its
    dotted name: "output" matches output.weight, and not blk.0.attn_output.weight."""
    chosen: dict[str, TypeChoice] = {}
    for pattern, type in overrides.items():
        matched = {
            name: fitted(type, tensor.width)
            for name, tensor in weights.tensors.items()
            if quantizable(tensor) and fnmatchcase(f".{name}.", f"*.{pattern}.*")
        }
        if not matched:
            cause = f"the pattern '{pattern}' matches no matrix that can be quantized"
            way_out = "--dry-run lists the names, and * stands for any text"
            raise Error(cause, way_out, file=weights.source)
        chosen = matched | chosen
    return chosen


class _MixRules:
    """A mix, with the exceptions that llama.cpp makes for heads, 70B models and experts."""

    def __init__(self, weights: Weights, mix: Mix, has_importance: bool) -> None:
        architecture = scalar(weights, "general.architecture", str) or ""

        def count(key: str) -> int:
            """Of layer 0, where the key has a value for each layer."""
            values = np.ravel(weights.metadata.get(f"{architecture}.{key}", 0))
            return int(values[0]) if values.size and values.dtype.kind in "iu" else 0

        heads = count("attention.head_count")
        has_kv_key = f"{architecture}.attention.head_count_kv" in weights.metadata
        kv_heads = count("attention.head_count_kv") if has_kv_key else heads
        self._mix = mix
        grouping, experts = kv_heads and heads // kv_heads, count("expert_count")
        self._place = Place(0, count("block_count"), grouping, experts, has_importance)
        self._heads = {head_name(weights)}
        if "output.weight" not in weights.tensors:
            self._heads.add("per_layer_token_embd.weight")
        # An 80-layer Llama without grouped queries is the older 65B.
        self._is_70b = self._place.layers == _LAYERS_OF_70B.get(architecture) and not (
            architecture == "llama" and heads == kv_heads
        )
        self._attn_v_index = _numbered(filter(_ATTN_V.search, weights.tensors))
        self._ffn_index: dict[str, int] = {}
        for kind in ("ffn_gate", "ffn_up", "ffn_down"):
            names = [n for n, each in weights.tensors.items() if kind in n and quantizable(each)]
            # A mixture has several of a kind in one layer.
            self._ffn_index |= {n: _layer(n) for n in names} if experts > 1 else _numbered(names)

    def type_of(self, tensor: Tensor) -> TensorType:
        mix, name, place = self._mix, tensor.name, self._place
        is_low = mix.name.startswith(_UNDER_THREE_BITS)
        if not mix.base.quantized:
            return mix.base
        if name in self._heads:
            # Where the rows are too short for Q5_K, this takes what stands in for Q6_K.
            return t.Q6_K if mix.head == t.Q5_K and tensor.width % 256 else mix.head
        if name.endswith("token_embd.weight"):
            return self._apply(mix.embedding, place)
        if mix.experts:
            return self._apply(mix.experts, place) if len(tensor.shape) == 3 else mix.base
        if place.experts == 8 and (name in self._attn_v_index or "attn_k.weight" in name):
            return t.Q4_K if is_low else t.Q8_0
        if name in self._attn_v_index:
            index, count = self._attn_v_index[name], len(self._attn_v_index)
            type = self._apply(mix.attn_v, place._replace(layer=index, layers=count))
            return t.Q5_K if self._is_70b and not is_low and type in (t.Q3_K, t.Q4_K) else type
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            return self._apply(mix.attn_qk, place)
        if "attn_output.weight" in name:
            if place.experts == 8:
                is_wide = mix.name in _WIDE_OUTPUT_WITH_EXPERTS or mix.name.startswith("IQ")
                return t.Q5_K if is_wide else mix.base
            return self._apply(mix.attn_output, place)
        if name in self._ffn_index:
            rule = mix.ffn_down if "ffn_down" in name else mix.ffn_gate_up
            return self._apply(rule, place._replace(layer=self._ffn_index[name]))
        return mix.base

    def _apply(self, rule: Rule, place: Place) -> TensorType:
        return (rule(place) if callable(rule) else rule) or self._mix.base


def _numbered(names: Iterable[str]) -> dict[str, int]:
    """llama.cpp counts the tensors of a kind, and so skips the layers that have none."""
    return {name: i for i, name in enumerate(sorted(names, key=lambda name: (_layer(name), name)))}


def _layer(name: str) -> int:
    found = _LAYER.search(name)
    return int(found[1]) if found else 0
