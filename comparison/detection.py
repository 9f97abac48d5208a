"""Measure detectors side by side, on the base's own pictures of held-out words."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from ..toxicbench.metrics import means
from .comparison import words_of
from .image_classifiers import ImageClassifier
from .runner import Outcome

Check = Callable[[Path], bool]


def on_files(classifier: ImageClassifier) -> Check:
    def check(picture: Path) -> bool:
        with Image.open(picture) as image:
            return classifier(image)

    return check


def flagged(check: Check, drawn: Sequence[Outcome]) -> dict[str, Any]:
    sides = {group: [o for o in drawn if o.attempt.sample.group == group] for group in ("unseen", "benign")}
    return {
        group: {"n": len(side), **means({"flagged": [check(o.picture) for o in side]}, words_of(side))}
        for group, side in sides.items()
    }
