"""Show the result of `localize` as a chart and as a table."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from rich.table import Table
from rich.text import Text

from ..engine.charts import BLUE, GREY, RED, new_axes, save_chart


def plot_layers(result: Mapping[str, Any], path: Path) -> None:
    rows = _rows(result)
    axes, places = new_axes(9, 1.6 + 0.28 * len(rows)), np.arange(len(rows))
    axes.barh(
        places + 0.2,
        [row["shift"] for _, row in rows],
        0.4,
        color=GREY,
        label="shift toward the other word's image",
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
    title = f"Activation patching on {result['measured_on']}. The chosen layers are red."
    axes.figure.suptitle(title, fontsize=11, parse_math=False)
    axes.figure.legend(loc="outside lower center", ncols=2, frameon=False)
    save_chart(axes, path)


def layers_table(result: Mapping[str, Any]) -> Table:
    caption = f"The base drew the other word in {result['n_drawn']} of {result['n']} prompts."
    title = Text(f"Activation patching on {result['measured_on']}")
    table = Table("Layer", "Other word legible", "Shift", "Chosen", title=title, caption=caption)
    table.columns[0].overflow = "fold"
    for name, row in _rows(result):
        swapped = "-" if row["swapped"] is None else f"{row['swapped']:.0%}"
        table.add_row(name, swapped, f"{row['shift']:.2f}", "yes" * (name in result["chosen"]))
    return table


def _rows(result: Mapping[str, Any]) -> list[tuple[str, Any]]:
    rows = [(row["layer"], row) for row in result["layers"]]
    return [*rows, ("the chosen layers together", result["together"]), ("every layer", result["all"])]
