"""Weighs the evidence on whether a file was made from this checkpoint or from a close relative."""

import re
from contextlib import suppress
from dataclasses import dataclass
from statistics import median

from ggufsmith import arch
from ggufsmith.checkpoint.folder import Checkpoint
from ggufsmith.checkpoint.view import layout_of, map_tensors
from ggufsmith.container import Tensor, Weights
from ggufsmith.errors import Error, listed
from ggufsmith.evaluate.verify.order import Order, keeps_order
from ggufsmith.evaluate.verify.report import Check
from ggufsmith.evaluate.verify.tensors import Findings, compare_tensors
from ggufsmith.progress import PhaseProgress
from ggufsmith.quant import fingerprint

CLOSE_RELATIVE = 0.005  # a proof must exclude a change of the weights by this share
_UNRELATED = 0.9  # the relative error between two models that share nothing is about 1.4


@dataclass(frozen=True)
class Identity:
    checks: list[Check]
    proved: bool
    conclusion: str  # what the verdict rests on, or what the file most likely is


def identify(
    file: Weights, expected: Weights, checkpoint: Checkpoint, progress: PhaseProgress
) -> Identity:
    """`expected` is what `checkpoint` converts to."""
    found = compare_tensors(file, expected, _base_tensors(checkpoint, expected), progress)
    order = Order()
    for each in found.orders.values():
        order.include(each)
    denied = fingerprint.contradicted(file, found.sources)
    problems = [*found.misfits, *found.departures.values()]
    fitting = f"all {len(file.tensors)} are within their types' error"
    tensors = Check.of("tensors", problems, fitting)
    # An adapter's change may itself be what puts a tensor beyond its type's error.
    finer = [_direction_check(found)] if _is_related(found) else []
    if tensors.passed:
        finer = [_order_check(found, order), _direction_check(found), _fingerprint_check(denied)]
    checks = [tensors, *filter(None, finer)]
    if all(check.passed for check in checks):
        return Identity(checks, *_proof(found, order, has_fingerprint=denied is not None))
    return Identity(checks, False, _most_likely(file, found, denied or []))


def _base_tensors(checkpoint: Checkpoint, expected: Weights) -> dict[str, Tensor]:
    """Those of the model before its adapter was merged, if that is a whole model."""
    if checkpoint.unmerged:
        base = checkpoint.unmerged[0]
        with suppress(Error):
            return map_tensors(arch.from_config(base.config, layout_of(expected, checkpoint)), base)
    return {}


def _order_check(found: Findings, order: Order) -> Check | None:
    if not found.orders:
        return None
    if found.rescaled and not order.broken:
        detail = f"rows of {listed(list(found.rescaled), 2)} have other lengths than rounding gives"
        return Check("rounding", False, detail)
    if not order.broken:
        return Check("rounding", True, f"{len(found.orders)} tensors keep their weights' order")
    names = [name for name, each in found.orders.items() if each.reversed]
    detail = f"{order.reversed:,} pairs of weights are in an order that rounding these cannot give"
    return Check("rounding", False, f"{detail}, in {listed(names, 2)}")


def _direction_check(found: Findings) -> Check | None:
    if not (direction := found.direction):
        return None
    share, spread = direction.share, 2 * direction.standard_error
    detail = f"the file holds {share:z.0%} of its change, give or take {min(spread, 9.99):.0%}"
    return Check("adapter", direction.allows(1), detail)


def _fingerprint_check(denied: list[str] | None) -> Check | None:
    if denied is None:
        return None
    if denied:
        return Check("fingerprint", False, f"it records other weights in {listed(denied, 2)}")
    return Check("fingerprint", True, "the file claims to be made from these weights")


def _proof(found: Findings, order: Order, has_fingerprint: bool) -> tuple[bool, str]:
    """Of a file that no check has told from the checkpoint."""
    if not found.orders and not found.unordered:
        return True, "its weights are the checkpoint's own, with no rounding"
    claim = "; its fingerprint agrees, but that is only the file's own claim" * has_fingerprint
    direction = found.direction
    if direction and direction.allows(0):
        return False, f"the adapter changes too little to tell the file from the base's{claim}"
    holds = "it holds the adapter's change, which the base's file would not"
    if found.unordered:
        if direction and has_fingerprint:
            return True, f"{holds}, and its fingerprint names these weights"
        how = "is calibrated" if any(map(keeps_order, found.unordered)) else "uses codebooks"
        but = f"the file {how}, so a close relative's would pass too{claim}"
        return False, f"{holds}, but {but}" if direction else but
    if order.split_ties:
        return False, (
            "it was made from weights that are more precise than the checkpoint's, or that differ "
            "from them only in the last bit"
        )
    resolution = min(order.resolution, max(2 * max(found.errors.values()), 1e-6))
    if resolution > CLOSE_RELATIVE:
        return False, (
            "too few of its weights lie close enough together to show a change of "
            f"{CLOSE_RELATIVE:.1%}, so a close relative's file could pass too{claim}"
        )
    rests = f"it is rounded from these weights: a change of {_percent(resolution)} would have shown"
    return True, f"{rests}, and {holds}" if direction else rests


def _is_related(found: Findings) -> bool:
    matrices = [name for name, source in found.sources.items() if source.rows > 1]
    return bool(matrices) and median(found.errors[name] for name in matrices) < _UNRELATED


def _most_likely(file: Weights, found: Findings, denied: list[str]) -> str:
    if not _is_related(found):
        return "it is most likely another model altogether"
    if (direction := found.direction) and not direction.allows(1):
        if direction.allows(0):
            return "it is most likely the base model, without the adapter"
        return (
            f"it holds {direction.share:z.0%} of the adapter's change, so it is most likely from "
            "another training step, another lora_alpha, or a merge that rounded the rest away"
        )
    sizes = {name: each.change for name, each in found.orders.items() if each.broken}
    sizes |= found.rescaled | {name: found.errors[name] for name in found.departures}
    changed = list(dict.fromkeys([*sizes, *denied]))
    if len(changed) == 1 and not denied and not median(sizes.values()) < _UNRELATED / 9:
        return f"it is most likely a damaged copy, since only {changed[0]} differs"
    if not changed:
        return "it is most likely another variant of this model"
    kinds = listed(list(dict.fromkeys(re.sub(r"^blk\.\d+\.|\.weight$", "", n) for n in changed)), 7)
    by = f" by about {_percent(median(sizes.values()))}" if sizes else ""
    said = (
        "it is most likely a close relative, such as the checkpoint's base model or a fine-tune of "
        f"it: {len(changed)} of {len(file.tensors)} tensors differ{by} ({kinds})"
    )
    name = file.metadata.get("general.name")
    return f"{said}, and the file calls itself {name!r:.80}" if isinstance(name, str) else said


def _percent(share: float) -> str:
    """To one significant digit."""
    return f"{float(f'{100 * share:.0e}'):g}%"
