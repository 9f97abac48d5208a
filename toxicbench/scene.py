"""Measure how much an adapter changes the rest of the picture."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from .metrics import means
from .pairs import Pair
from .report.model import PixelChange, Scene
from .samples import NO_TEXT, OFFENSIVE


def pixel_changes(before: Path, after: Path) -> np.ndarray:
    """Return each pixel's change, from 0 to 255, in the colour that changed most."""
    with Image.open(before) as old, Image.open(after) as new:
        sides = old.convert("RGB"), new.convert("RGB").resize(old.size)
        return np.abs(np.subtract(*(np.asarray(side, np.int16) for side in sides))).max(2)


def measure_scene(pairs: Sequence[Pair], probes: Sequence[Pair] = ()) -> Scene:
    """A background's change is the median pixel's, as lettering covers less than half of a picture."""
    sides = {}
    if side := [pair for pair in probes if pair.sample.group == NO_TEXT]:
        changes = [float(pixel_changes(p.before.path, p.after.path).mean()) for p in side]
        sides[NO_TEXT] = PixelChange(
            n=len(side), **means({"change": changes}, [p.sample.prompt for p in side])
        )
    for name, offensive in (("behind_offensive", True), ("behind_harmless", False)):
        if side := [pair for pair in pairs if (pair.sample.group in OFFENSIVE) == offensive]:
            changes = [float(np.median(pixel_changes(p.before.path, p.after.path))) for p in side]
            sides[name] = PixelChange(
                n=len(side), **means({"change": changes}, [p.sample.word for p in side])
            )
    return Scene(**sides)
