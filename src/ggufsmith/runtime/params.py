"""The options of a generation: what a caller may give, and their checked values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, TypedDict

import numpy as np

from ggufsmith.container import Floats, Metadata
from ggufsmith.errors import Error, refuse_unknown_keywords
from ggufsmith.quantities import checked, within
from ggufsmith.text.keys import SAMPLING_KEYS, SUPPRESSED_IDS

DEFAULT_MAX_TOKENS = 256
CONSTRAINTS = ("json_schema", "regex", "choice", "grammar")
MOST_CHOICES = 10_000  # compiling takes time by the square of their number


class Options(TypedDict, total=False):
    """docs/python.md describes each. None means the default, but no limit for `max_tokens`."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | Sequence[int | None] | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    ignore_eos: bool
    logprobs: int | None
    prompt_logprobs: int | None
    logits: bool
    prompt_logits: bool
    json_schema: Mapping[str, Any] | type | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None


def _ranged(default: float | None, kind: type, lowest: float, highest: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (kind, lowest, highest)})


@dataclass(frozen=True)
class SamplingParams:
    """The ranges keep logits finite in float32."""

    max_tokens: int | None = _ranged(None, int, 0)
    temperature: float = _ranged(0, float, 0, 1e6)
    top_k: int = _ranged(0, int, 0)
    top_p: float = _ranged(1, float, 0, 1)
    min_p: float = _ranged(0, float, 0, 1)
    repetition_penalty: float = _ranged(1, float, 1e-6, 1e6)
    presence_penalty: float = _ranged(0, float, -1e6, 1e6)
    frequency_penalty: float = _ranged(0, float, -1e6, 1e6)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int | None = _ranged(None, int, 0)
    prompt_logprobs: int | None = _ranged(None, int, 0)
    logits: bool = False
    prompt_logits: bool = False

    @cached_property
    def bias_columns(self) -> tuple[np.ndarray, Floats]:
        return columns(self.logit_bias)


def columns(values: Mapping[int, float]) -> tuple[np.ndarray, Floats]:
    return np.fromiter(values.keys(), np.intp), np.fromiter(values.values(), np.float32)


_RANGES = {each.name: each.metadata["range"] for each in fields(SamplingParams) if each.metadata}


def file_defaults(metadata: Metadata) -> dict[str, Any]:
    """What the checkpoint's generation config asked for. A value out of range says nothing."""
    found = {name: metadata.get(key) for name, (key, _) in SAMPLING_KEYS.items()}
    ids = np.ravel(metadata.get(SUPPRESSED_IDS, ()))
    suppressed = ids.tolist() if ids.dtype.kind in "iu" else []
    sound = {name: value for name, value in found.items() if within(value, *_RANGES[name])}
    return sound | {"suppressed": suppressed}


def resolve(
    options: Options, defaults: Mapping[str, Any], vocabulary: int, n: int
) -> SamplingParams:
    refuse_unknown_keywords(options, Options.__optional_keys__)
    given: dict[str, Any] = dict(defaults)
    banned = {id: -math.inf for id in given.pop("suppressed", ()) if 0 <= id < vocabulary}
    asked = {name: value for name, value in options.items() if value is not None}
    if given.get("temperature") == 0 and (n > 1 or asked.keys() & {"top_k", "top_p", "min_p"}):
        del given["temperature"]  # the file prefers greedy, but the caller does not
    given |= asked
    # Greedy, as in transformers, unless something was asked for that only sampling gives.
    if n > 1 or given.keys() & {"top_k", "top_p", "min_p", "seed"}:
        given.setdefault("temperature", 1)
    given = {name: value for name, value in given.items() if name not in ("seed", *CONSTRAINTS)}
    for name in given.keys() & _RANGES.keys():
        given[name] = checked(name, given[name], *_RANGES[name])

    stop = given.get("stop", ())
    given["stop"] = tuple(stop) if isinstance(stop, list | tuple | set) else (stop,)
    if not all(isinstance(text, str) and text for text in given["stop"]):
        raise Error(f"cannot stop at {stop!r:.80}", "give a string or a list of them, none empty")
    if not isinstance(biases := given.get("logit_bias", {}), Mapping):
        raise Error(f"logit_bias cannot be {biases!r:.40}", "give a dict from token ids to numbers")
    given["logit_bias"] = banned | {
        checked("an id in logit_bias", id, int, 0, vocabulary - 1): (
            checked("a value in logit_bias", bias, float, -math.inf, 1e6)
        )
        for id, bias in biases.items()
    }
    return SamplingParams(**given)
