"""The loss plot, and the style that all of the project's charts share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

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


def new_axes(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    axes = Figure((width, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def save_chart(axes: Any, path: Path) -> None:
    with atomic(path) as draft:
        axes.figure.savefig(draft, dpi=110)
