"""KL divergence against file size, as SVG. A plotting library would double the base install."""

import html
import math
from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

from ggufsmith.quantities import human_bytes

_WIDTH, _LEAST_HEIGHT, _HEIGHT_FOR_A_POINT = 720, 400, 18
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 20, 44, 52  # the margins around the area that holds the points
_LETTER, _LINE = 7.2, 14  # a label's size. `textLength` holds every font to this width
_LEAST_KL = 1e-6  # the axis is logarithmic, and a lossless file has 0
# A page's theme need not be the browser's, which is all that an image learns of. So it brings its
# own background, and can be read on either.
_STYLE = """<style>
.back{fill:#fff;stroke:#d0d7de} .grid{stroke:#e4e8ec} .lead{stroke:#8c959f} text{fill:#1f2328}
.tick{fill:#57606a} .curve{stroke:#9cc7f0} circle{fill:#0969da}
@media (prefers-color-scheme:dark){
.back{fill:#0f141c;stroke:#38404c} .grid{stroke:#272e39} .lead{stroke:#7d8590} text{fill:#e6edf3}
.tick{fill:#a5afba} .curve{stroke:#2f5f94} circle{fill:#58a6ff}}
</style>"""

Place = tuple[int, int]


class _Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: "_Box") -> bool:
        across = self.left < other.right and other.left < self.right
        return across and self.top < other.bottom and other.top < self.bottom

    def nearest(self, place: Place) -> Place:
        x, y = min(max(place[0], self.left), self.right), min(max(place[1], self.top), self.bottom)
        return round(x), round(y)

    def is_crossed(self, start: Place, end: Place) -> bool:
        (x0, y0), (x1, y1) = start, end
        if not self.overlaps(_Box(min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1))):
            return False
        corners = product((self.left, self.right), (self.top, self.bottom))
        return len({(x1 - x0) * (y - y0) > (y1 - y0) * (x - x0) for x, y in corners}) > 1


def plot(points: list[tuple[str, int, float]]) -> str:
    """Each point is a label, a size in bytes and a divergence, in order of size."""
    height = max(_LEAST_HEIGHT, _TOP + _BOTTOM + _HEIGHT_FOR_A_POINT * len(points))
    while not (parts := _drawn(points, height)):
        height += height // 2
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="12">'
    )
    back = f'<rect class="back" x=".5" y=".5" width="{_WIDTH - 1}" height="{height - 1}" rx="8"/>'
    return "\n".join([opening, _STYLE, back, *parts, "</svg>\n"])


def _drawn(points: list[tuple[str, int, float]], height: int) -> list[str] | None:
    """None if the labels do not fit."""
    area = _Box(_LEFT, _TOP, _WIDTH - _RIGHT, height - _BOTTOM)
    powers = [math.log10(max(kl, _LEAST_KL)) for *_, kl in points]
    lowest, highest = math.floor(min(powers)), math.floor(max(powers)) + 1
    room = max(0.04 * points[-1][1], 0.12 * (points[-1][1] - points[0][1]))
    smallest, largest = max(0, points[0][1] - room), points[-1][1] + room

    def x(size: float) -> int:
        return round(area.left + (area.right - _LEFT) * (size - smallest) / (largest - smallest))

    def y(power: float) -> int:
        return round(area.bottom - (area.bottom - _TOP) * (power - lowest) / (highest - lowest))

    parts = [
        _text(_LEFT, 26, "Mean KL divergence from the source (lower is better)", "start"),
        _text((area.left + area.right) / 2, height - 12, "File size", "middle"),
    ]
    for power in range(lowest, highest + 1):
        tick = "≤ " * (10.0**power <= _LEAST_KL) + f"{10.0**power:.{max(0, -power)}f}"
        parts.append(f'<path class="grid" d="M{_LEFT} {y(power)}H{area.right}"/>')
        parts.append(_text(_LEFT - 6, y(power) + 4, tick, "end", "tick"))
    for size in _round_sizes(smallest, largest):
        parts.append(f'<path class="grid" d="M{x(size)} {_TOP}V{area.bottom}"/>')
        middle = min(x(size), _WIDTH - 36)
        parts.append(_text(middle, area.bottom + 20, human_bytes(size), "middle", "tick"))

    places = [(x(size), y(power)) for (_, size, _), power in zip(points, powers, strict=True)]
    # Through the files that no smaller one beats.
    curve = [place for n, place in enumerate(places) if powers[n] <= min(powers[: n + 1])]
    line = " ".join(f"{across},{down}" for across, down in curve)
    parts.append(f'<polyline class="curve" points="{line}" fill="none" stroke-width="1.5"/>')
    names = [name if len(name) <= 24 else f"{name[:23]}…" for name, *_ in points]
    if not (boxes := _placed(names, places, list(pairwise(curve)), area)):
        return None
    for name, place, box in zip(names, places, boxes, strict=True):
        end = box.nearest(place)
        if math.dist(place, end) > 10 or sum(math.dist(end, other) < 20 for other in places) > 1:
            parts.append(f'<path class="lead" d="M{place[0]} {place[1]}L{end[0]} {end[1]}"/>')
        parts.append(
            f'<text x="{box.left + 2:.1f}" y="{box.bottom - 3:.1f}" font-family="monospace" '
            f'textLength="{_LETTER * len(name):.1f}">{html.escape(name)}</text>'
        )
    return parts + [f'<circle cx="{across}" cy="{down}" r="4"/>' for across, down in places]


def _placed(
    names: list[str], places: list[Place], lines: list[tuple[Place, Place]], area: _Box
) -> list[_Box] | None:
    """Each label gets the nearest spot that covers no label and no point. Crossing a line, or lying
    as close to another point, counts as being farther away."""
    dots = [_Box(x - 5, y - 5, x + 5, y + 5) for x, y in places]
    boxes: list[_Box] = []
    for name, place in zip(names, places, strict=True):
        best, least = None, math.inf
        others = [
            _Box(x - 2, y - 2, x + 2, y + 2) for x, y in places if math.dist((x, y), place) > 3
        ]
        for distance, box in _spots(place, _LETTER * len(name) + 4, area):
            if distance >= least:
                break
            if any(map(box.overlaps, dots + boxes)):
                continue
            end = box.nearest(place)
            faults = sum(box.is_crossed(*line) for line in lines)
            faults += sum(other.is_crossed(place, end) for other in boxes)
            faults += any(dot.is_crossed(place, end) for dot in others)
            faults += any(math.dist(box.nearest(p), p) < 9 for p in places if p != place)
            if distance + 40 * faults < least:
                best, least = box, distance + 40 * faults
        if not best:
            return None
        boxes.append(best)
        lines = [*lines, (place, best.nearest(place))]
    return boxes


def _spots(place: Place, width: float, area: _Box) -> Iterator[tuple[int, _Box]]:
    """Outwards in rings. Up and to the right comes first, since the curve falls."""
    for distance in range(8, round(area.right + area.bottom), 6):
        for degrees in (45, 0, 225, 180, 90, 270, 315, 135, 20, 70, 200, 250):
            across, up = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
            left = place[0] + round(distance * across) - width / 2 * (1 - _sign(across))
            top = place[1] - round(distance * up) - _LINE / 2 * (1 + _sign(up))
            box = _Box(left, top, left + width, top + _LINE)
            is_within = area.left <= left and box.right <= _WIDTH - 4
            if is_within and area.top - 8 <= top and box.bottom <= area.bottom + 6:
                yield distance, box


def _sign(value: float) -> int:
    return (value > 0.01) - (value < -0.01)


def _round_sizes(smallest: float, largest: float) -> list[float]:
    """Up to seven, a round step apart."""
    unit = 10.0 ** math.floor(math.log10((largest - smallest) / 6))
    step = next(unit * n for n in (1, 2, 5, 10) if 6 * unit * n >= largest - smallest)
    return [step * n for n in range(math.ceil(smallest / step), math.floor(largest / step) + 1)]


def _text(x: float, y: float, text: str, anchor: str, kind: str = "title") -> str:
    return f'<text class="{kind}" x="{x:g}" y="{y:g}" text-anchor="{anchor}">{text}</text>'
