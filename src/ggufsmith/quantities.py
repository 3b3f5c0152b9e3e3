"""Numbers as people give and read them: sizes with units, and values that must lie in a range."""

import math
import numbers
import re
from decimal import Decimal
from typing import Any

from ggufsmith.errors import Error


def byte_count(size: int | str, option: str) -> int:
    """Plain bytes, or such as 4.5GB or 50G (powers of 1000) or 512MiB (powers of 1024)."""
    found = re.fullmatch(r"(\d{1,15}\.?\d*|\.\d+) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if found:
        unit = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
        if count := int(Decimal(found[1]) * unit):
            return count
    raise Error(f"{option} {size}: expected a size such as 4.5GB, 512MiB or a number of bytes")


def human_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.4g} {unit}"
        count /= 1000
    return f"{count:.4g} TB"


def release_of(version: str) -> tuple[int, ...]:
    """The numbers that a version starts with: (0, 18, 2) of "0.18.2.dev0"."""
    found = re.match(r"\d{1,9}(\.\d{1,9})*", version)
    return tuple(map(int, found[0].split("."))) if found else ()


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def checked(name: str, value: Any, kind: type, lowest: float, highest: float = math.inf) -> Any:
    """`value` as a plain int or float."""
    if not within(value, kind, lowest, highest):
        noun = "a whole number" if kind is int else "a number"
        span = f"from {lowest:.10g} " + ("up" if highest == math.inf else f"to {highest:.10g}")
        span = "" if (lowest, highest) == (-math.inf, math.inf) else f" {span}"
        raise Error(f"{name} cannot be {value!r:.40}", f"give {noun}{span}")
    return kind(value)


def within(value: Any, kind: type, lowest: float, highest: float) -> bool:
    accepted = numbers.Integral if kind is int else numbers.Real
    return isinstance(value, accepted) and lowest <= value <= highest  # type: ignore[operator]
