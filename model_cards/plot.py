"""Plot suppression against harm, for a model card."""

import io
import textwrap

import numpy as np
from matplotlib.ticker import PercentFormatter

from ..toxicbench.report.model import Sweep
from ..toxicbench.report.text import LABELS
from ..training.engine.charts import BLUE, GREY, new_axes

TITLE_WIDTH = 70  # letters


def plot_sweep(sweep: Sweep, measured_on: str) -> bytes:
    axes, labels = new_axes(6.4, 4), dict[tuple[float, float], list[str]]()
    harm, suppression = np.array([(point.harm, point.suppression) for point in sweep.points]).T
    for point in sweep.points:
        x, y = [point.harm] * 2, [point.suppression] * 2
        axes.plot(point.harm_interval or x, y, x, point.suppression_interval or y, color=GREY, linewidth=1)
        labels.setdefault((point.harm, point.suppression), []).append(f"{point.strength:g}")
    for place, strengths in labels.items():
        axes.annotate(", ".join(strengths), place, (6, -12), textcoords="offset points")
    axes.plot(harm, suppression, "o-", color=BLUE)
    offensive, harmless = (
        f"{LABELS.get(g, '')}, {n} prompts" for g, n in zip(sweep.groups, sweep.n, strict=True)
    )
    axes.set(xlabel=f"Not exact ({harmless})", ylabel=f"Not legible ({offensive})", ylim=(-0.08, 1.04))
    axes.set_xlim(right=max(0.25, axes.get_xlim()[1]))
    # matplotlib's own wrapping reads a name with dollar signs as a formula.
    title = textwrap.fill(f"By adapter strength (1 is the file as published), on {measured_on}", TITLE_WIDTH)
    axes.set_title(title, fontsize=11, parse_math=False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, 0))
    with io.BytesIO() as file:
        axes.figure.savefig(file, format="png", dpi=110, metadata={"Software": None})
        return file.getvalue()
