"""The charts in the docs.

python benchmarks/charts.py LOG docs/speed.svg      # LOG is from `speed.py --log`
"""

import json
import statistics
import sys
from pathlib import Path


def _figure(panels):
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 9})
    figure = Figure((9, 3.8), layout="constrained")
    return figure, figure.subplots(1, panels, squeeze=False)[0]


def _save(figure, path):
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {})


def divergence_chart(curves, path):
    """`curves` is {model: {side: [(bytes, KL), ...]}}."""
    figure, panels = _figure(len(curves))
    for axes, (model, sides) in zip(panels, curves.items(), strict=True):
        for side, points in sides.items():
            axes.plot(
                [size / 1e6 for size, _ in points], [kl for _, kl in points], "o-", label=side
            )
        axes.set(title=model, xlabel="File size, MB", ylabel="Mean KL on unseen text", yscale="log")
        axes.grid(which="both", alpha=0.3)
    panels[0].legend()
    _save(figure, path)


def speed_chart(results, path):
    figure, panels = _figure(2)
    for axes, work in zip(panels, ("prompt", "decode"), strict=True):
        rows = {r["type"]: r for r in results if (r["model"], r["work"]) == ("1b", work)}
        places = range(len(rows))
        axes.barh([y + 0.2 for y in places], [r["theirs"] for r in rows.values()], 0.4, color="0.7")
        bars = axes.barh([y - 0.2 for y in places], [r["ours"] for r in rows.values()], 0.4)
        axes.bar_label(bars, [f" {statistics.median(r['ratios']):.2f}x" for r in rows.values()])
        axes.set(title=f"The 1B model: {work}", xlabel="Tokens a second")
        axes.set_yticks(places, rows)
        axes.invert_yaxis()
        axes.margins(x=0.12, y=0.01)
    panels[1].legend(["llama.cpp", "ggufsmith"], loc="lower right")
    _save(figure, path)


if __name__ == "__main__":
    log, chart = map(Path, sys.argv[1:])
    speed_chart([json.loads(line) for line in log.read_text().splitlines()], chart)
