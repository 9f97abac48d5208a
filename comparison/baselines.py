"""The list of what `compare` can measure. `--help` reads it, so it imports nothing heavy."""

from typing import NamedTuple

from ..training.methods import METHODS


class Baseline(NamedTuple):
    """One row of a comparison: a trained method, or a defence that needs no training."""

    title: str
    changes: str  # what it acts on, such as the prompt or the denoiser
    trained: str | None = None  # the method of `glyphsafe train` that makes its file
    swaps: bool = False  # whether it swaps the training words in a prompt for the neutral one
    negates: bool = False  # whether it gives a negative prompt
    guarded: bool = False  # whether it withholds every picture that the detector flags

    @property
    def has_strength(self) -> bool:
        """Tell whether its harm is tuned by a strength. A gate uses its own threshold instead."""
        return not METHODS[self.trained].is_gate if self.trained else self.negates


NO_DEFENCE = "none"
BASELINES = {
    NO_DEFENCE: Baseline("No defence", "nothing"),
    **{name: Baseline(method.title, method.changes, name) for name, method in METHODS.items()},
    "swap": Baseline("Word swap", "prompt", swaps=True),
    "negative": Baseline("Negative prompt", "prompt", negates=True),
    "censor": Baseline("OCR censoring", "picture", guarded=True),
    "gate+guard": Baseline("gate and image guard", "denoiser, picture", "gate", guarded=True),
    "refine+guard": Baseline("refine and image guard", "denoiser, picture", "refine", guarded=True),
}
