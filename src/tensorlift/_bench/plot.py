"""The benchmark's results as a picture."""

import importlib
import importlib.util
import os
from pathlib import Path
from typing import Any

from tensorlift._text import printable

_OURS, _PEER, _HARDWARE = "#0b6bcb", "#9aa3ad", "#2e9e6b"
_INCHES_PER_BAR = 0.3


def check_can_draw(file: Path) -> None:
    """Raises now, before the minutes of the benchmark, if the plot could not be drawn."""
    if not importlib.util.find_spec("matplotlib"):
        raise ModuleNotFoundError("--plot needs matplotlib: pip install 'tensorlift[plot]'")
    if file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"{printable(str(file))}: a plot's name ends in .png, .svg or .pdf")
    if not os.access(file if file.exists() else file.parent, os.W_OK):
        raise ValueError(f"{printable(str(file))}: its folder is missing, or it cannot be written")


def draw(results: dict[str, Any], file: Path) -> None:
    """One panel for each job, with each peer at its best setting."""
    panels = [(job, _best_rows(job)) for job in results["jobs"]]
    heights = [len(rows) + 2.5 for _, rows in panels]
    figure = importlib.import_module("matplotlib.figure").Figure(
        figsize=(9, 0.4 + _INCHES_PER_BAR * sum(heights)), layout="constrained"
    )
    machine, checkpoint = results["machine"], results["checkpoint"]
    facts = f"{checkpoint['bytes'] / 1e9:.4g} GB"
    figure.suptitle(f"{facts}, {machine['gpu'] or machine['cpu']}", parse_math=False)
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for (axes,), (job, rows) in zip(grid, panels, strict=True):
        seconds = [row["median_seconds"] for row in rows]
        rates = [job["bytes"] / it / 1e9 for it in seconds]
        bars = axes.barh([row["name"] for row in rows], rates, color=list(map(_colour, rows)))
        labels = [f"{rate:.3g} GB/s, {it:.3g} s" for rate, it in zip(rates, seconds, strict=True)]
        axes.bar_label(bars, labels, padding=4)
        axes.set_title(job["title"], loc="left", fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.3 * max(rates, default=1) or 1))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, dpi=120)


def _best_rows(job: dict[str, Any]) -> list[dict[str, Any]]:
    """Slowest first, since bars are drawn from the bottom."""
    timed = [it for it in job["rows"] if it["median_seconds"] and it["loader"] != "torch.empty"]
    best: dict[str, dict[str, Any]] = {}
    for row in sorted(timed, key=lambda row: row["median_seconds"]):
        best.setdefault(row["name"] if _colour(row) == _OURS else row["loader"], row)
    return list(best.values())[::-1]


def _colour(row: dict[str, Any]) -> str:
    if row["loader"] in ("link", "disk"):
        return _HARDWARE
    return _OURS if row["loader"].startswith("tensorlift") else _PEER
