"""The plot of divergence against size."""

import re
from itertools import combinations
from xml.etree import ElementTree

from hypothesis import example, given, settings
from hypothesis import strategies as st

from ggufsmith.jobs.plot import plot
from ggufsmith.quant.mixes import MIXES

NAMES = [mix.name for mix in MIXES] + ["fit-24GB", "4500000000", "9" * 200]
SIZES = st.integers(10**5, 10**12) | st.integers(10**9, 10**9 + 10**7)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(NAMES), SIZES, st.floats(0, 9)), min_size=1, max_size=15))
@example([(name, 10**9, 0.0) for name in NAMES])
def test_no_label_covers_another_or_a_point(points):
    svg = ElementTree.fromstring(plot(sorted(points, key=lambda point: point[1])))

    def numbers(element, *names):
        return [float(element.get(name)) for name in names]

    labels = [numbers(t, "x", "y", "textLength") for t in svg.findall("{*}text[@textLength]")]
    labels = [(x, y - 10, x + length, y + 3) for x, y, length in labels]  # in a font of 12
    dots = [numbers(circle, "cx", "cy", "r") for circle in svg.findall("{*}circle")]
    dots = [(x - r, y - r, x + r, y + r) for x, y, r in dots]
    assert len(labels) == len(dots) == len(points)
    for a, b in [*combinations(labels, 2), *((label, dot) for label in labels for dot in dots)]:
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
    width, height = numbers(svg, "width", "height")
    assert all(0 < x0 < x1 < width and 0 < y0 < y1 < height for x0, y0, x1, y1 in labels + dots)


def test_it_has_the_contrast_of_wcag_on_its_own_background_in_both_themes():
    def luminance(colour):
        colour = colour if len(colour) == 6 else "".join(2 * digit for digit in colour)
        linear = [((part / 255 + 0.055) / 1.055) ** 2.4 for part in bytes.fromhex(colour)]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    style = ElementTree.fromstring(plot([("Q8_0", 10**9, 0.01)])).findtext("{*}style")
    light, dark = (
        {name: luminance(colour) for name, colour in re.findall(r"(\w+)\{fill:#(\w+)", theme)}
        for theme in style.split("prefers-color-scheme:dark")
    )
    for name in ("text", "tick", "circle"):
        assert min(light["back"] / light[name], dark[name] / dark["back"]) > 4.5
