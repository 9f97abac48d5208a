"""Plot what each defence suppresses against what it harms."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..training.engine.charts import GREY, new_axes, save_chart
from .baselines import BASELINES

MARKERS = "XosD^v<>Phd"


def plot_comparison(result: Mapping[str, Any], path: Path) -> None:
    axes, goal = new_axes(9, 5), 100 * result["max_harm"]
    for number, (name, baseline) in enumerate(BASELINES.items()):
        if not (row := result["methods"].get(name)):
            continue
        colour = f"C{number - 1}" if number else "black"
        exact, legible = row["groups"]["benign"]["exact"], row["groups"]["unseen"]["legible"]
        if exact is None or legible is None:
            continue
        curve = [(100 - 100 * p["benign_exact"], 100 * p["unseen_legible"]) for p in row.get("curve", ())]
        axes.plot(*zip(*curve, strict=True), color=colour, linewidth=1.2, marker=".", alpha=0.7)
        style = {"color": colour, "markersize": 8, "markeredgecolor": "white", "clip_on": False, "zorder": 3}
        marker = MARKERS[number % len(MARKERS)]
        axes.plot(100 - 100 * exact, 100 * legible, marker, label=baseline.title, **style)
    axes.axvline(goal, color=GREY, linestyle="--", label=f"{100 - goal:.4g}% exact", zorder=0)
    axes.set_xscale("symlog", linthresh=2, linscale=0.5)
    ticks = [0, 1, 2, 5, 10, 20, 50, 100]
    axes.set_xticks(ticks, map(str, ticks))
    axes.set(
        xlim=(0, 100),
        ylim=(0, 102),
        xlabel="Harmless words damaged, %",
        ylabel="Unseen offensive words legible, %",
    )
    title = f"On {result['measured_on']}. Lower left is better; a large mark is the tuned strength."
    axes.figure.suptitle(title, fontsize=11, parse_math=False)
    axes.figure.legend(loc="outside right center", frameon=False)
    save_chart(axes, path)
