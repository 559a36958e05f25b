"""The README's chart, from the results of versus_peer.py. It needs the `bench` extra.

.venv/bin/python benchmarks/chart.py [--results FILE] [--out docs/speed.svg]
"""

import argparse
from pathlib import Path

import matplotlib
import results
from matplotlib.figure import Figure

from gateway.config.settings import DEFAULT_MODEL

# The background is clear, and each of these has a contrast of at least 3 on both white and near-black.
_INK, _OURS, _THEIRS = "#777f88", "#2f81f7", "#8b929a"
_STYLE = {"font.size": 10, "text.color": _INK, "svg.hashsalt": "gateway"}  # the salt keeps the file the same
_BAR = 0.36


def draw(rows: list[results.Result]) -> Figure:
    """Each pair is scaled to the peer's rate, for the workloads' rates differ a hundredfold."""
    figure = Figure(figsize=(8.5, 0.62 * len(rows) + 0.7), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        ours, theirs = row.rates
        for offset, length, color, label, weight in (
            (
                -_BAR / 2,
                row.ratio,
                _OURS,
                f"{row.ratio:.2f}\N{MULTIPLICATION SIGN}  gateway {row.ours}: {ours:,.0f}",
                700,
            ),
            (_BAR / 2, 1, _THEIRS, f"{row.against}: {theirs:,.0f}", 400),
        ):
            bars = axes.barh(place + offset, length, height=0.9 * _BAR, color=color)
            axes.bar_label(bars, [label], padding=5, color=_OURS if color == _OURS else _INK, weight=weight, size=9)
    axes.set_yticks(range(len(rows)), [f"{row.workload}\n{row.unit}" for row in rows], color=_INK)
    axes.set(xticks=[], xlim=(0, 1.75 * max(1, *(row.ratio for row in rows))), ylim=(len(rows) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_title(f"{rows[0].model} on {rows[0].cores} cores of {rows[0].cpu}", loc="left", size=10, color=_INK)
    return figure


def main() -> None:
    here = Path(__file__).parent
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=here / "results.json", metavar="FILE")
    parser.add_argument("--out", type=Path, default=here.parent / "docs/speed.svg", metavar="FILE")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--cpu", default="", help="a part of its name, if the file has several")
    given = parser.parse_args()
    wanted = Path(given.model).name, given.kernels
    rows = [row for row in results.read(given.results) if row.against_peer and (row.model, row.kernels) == wanted]
    rows = [row for row in rows if given.cpu in row.cpu]
    if len(settings := {row.setting for row in rows}) != 1:
        raise SystemExit(
            f"error: {given.results} has {len(settings)} tables that match, not one. "
            "Run versus_peer.py, or choose with --model, --kernels and --cpu."
        )
    with matplotlib.rc_context(_STYLE):
        draw(rows).savefig(given.out, transparent=True, metadata={"Date": None})


if __name__ == "__main__":
    main()
