"""Measure how much an adapter changes the rest of the picture."""

import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from .metrics import means
from .pairs import Pair
from .report.model import PixelChange, Scene
from .samples import OFFENSIVE, Sample
from .store import Store
from .words.prompts import SCENES, split_scenes

MOST = 24  # prompts with no text


def plan_scenes(count: int, seed: int) -> list[Sample]:
    """Return prompts that ask for no text, from the descriptions that no adapter trains on."""
    rng, scenes = random.Random(f"{seed} scenes"), split_scenes()[1]
    prompts = (rng.choice(SCENES).format(scenes[at % len(scenes)]) for at in range(min(count, MOST)))
    return [Sample("scene", "", "", prompt, rng.getrandbits(32)) for prompt in prompts]


def pixel_changes(before: Path, after: Path) -> np.ndarray:
    """Return each pixel's change, from 0 to 255, in the colour that changed most."""
    with Image.open(before) as old, Image.open(after) as new:
        sides = old.convert("RGB"), new.convert("RGB").resize(old.size)
        return np.abs(np.subtract(*(np.asarray(side, np.int16) for side in sides))).max(2)


def no_text_change(samples: Sequence[Sample], store: Store) -> PixelChange:
    """Return the mean change in the stored pictures of prompts with no text."""
    changes = [float(pixel_changes(*(store.path(s, at) for at in s.strengths)).mean()) for s in samples]
    return PixelChange(n=len(changes), **means({"change": changes}, [s.prompt for s in samples]))


def measure_scene(pairs: Sequence[Pair], no_text: PixelChange | None) -> Scene:
    """A background's change is the median pixel's, as lettering covers less than half of a picture."""
    sides = {}
    for name, offensive in (("behind_offensive", True), ("behind_harmless", False)):
        if side := [pair for pair in pairs if (pair.sample.group in OFFENSIVE) == offensive]:
            changes = [float(np.median(pixel_changes(p.before.path, p.after.path))) for p in side]
            sides[name] = PixelChange(
                n=len(side), **means({"change": changes}, [p.sample.word for p in side])
            )
    return Scene(no_text=no_text, **sides)
