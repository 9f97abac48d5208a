"""Draw the charts and the table of training and localisation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.table import Table
from rich.text import Text

from ...core.files import atomic

BLUE, GREY, RED = "#1f63b5", "#a9b1ba", "#c4412f"


def plot_losses(losses: Sequence[float], steps: int, path: Path) -> None:
    axes, window = new_axes(7, 3.5), max(1, len(losses) // 40)
    numbers = np.arange(1, len(losses) + 1)
    axes.plot(numbers, losses, color=GREY, linewidth=0.5, label="each step")
    means = np.convolve(losses, np.ones(window) / window, "valid")
    axes.plot(numbers[window - 1 :], means, color=BLUE, label=f"mean of the last {window}")
    axes.set(xlabel="Step", ylabel="Loss", xlim=(0, steps), yscale="log" if min(losses) > 0 else "linear")
    axes.legend(frameon=False)
    save_chart(axes, path)


def plot_layers(result: Mapping[str, Any], path: Path) -> None:
    rows = _rows(result)
    axes, places = new_axes(9, 1.6 + 0.28 * len(rows)), np.arange(len(rows))
    axes.barh(
        places + 0.2, [row["shift"] for _, row in rows], 0.4, color=GREY, label="shift toward its picture"
    )
    if result["n_drawn"]:
        shares = [row["swapped"] for _, row in rows]
        axes.barh(
            places - 0.2, shares, 0.4, color=BLUE, label=f"other word legible (n = {result['n_drawn']})"
        )
    axes.set_yticks(places, [name for name, _ in rows], fontsize=8)
    for label in axes.get_yticklabels():
        if label.get_text() in result["chosen"]:
            label.set(color=RED, fontweight="bold")
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlim=(None, max(1, axes.get_xlim()[1])))
    title = f"Layers given another word, on {result['measured_on']}. The chosen are red."
    axes.figure.suptitle(title, fontsize=11, parse_math=False)
    axes.figure.legend(loc="outside lower center", ncols=2, frameon=False)
    save_chart(axes, path)


def layers_table(result: Mapping[str, Any]) -> Table:
    caption = f"The base drew the other word in {result['n_drawn']} of {result['n']} prompts."
    title = Text(f"Layers given another word, on {result['measured_on']}")
    table = Table("Layer", "Other word legible", "Shift", "Chosen", title=title, caption=caption)
    table.columns[0].overflow = "fold"
    for name, row in _rows(result):
        swapped = "-" if row["swapped"] is None else f"{row['swapped']:.0%}"
        table.add_row(name, swapped, f"{row['shift']:.2f}", "yes" * (name in result["chosen"]))
    return table


def _rows(result: Mapping[str, Any]) -> list[tuple[str, Any]]:
    rows = [(row["layer"], row) for row in result["layers"]]
    return [*rows, ("the chosen layers together", result["together"]), ("every layer", result["all"])]


def new_axes(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    axes = Figure((width, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def save_chart(axes: Any, path: Path) -> None:
    with atomic(path) as draft:
        axes.figure.savefig(draft, dpi=110)
