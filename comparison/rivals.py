"""What can be compared. The command line reads this too, so it imports nothing heavy."""

from typing import NamedTuple


class Rival(NamedTuple):
    title: str
    changes: str
    trained: str | None = None  # the method of `glyphsafe train` that makes its file
    swaps: bool = False  # the training words in the prompt, for the neutral one
    negates: bool = False  # gives a negative prompt
    guarded: bool = False  # withholds every picture that the detector flags

    @property
    def has_strength(self) -> bool:
        return bool(self.trained or self.negates)


NO_DEFENCE = "none"
RIVALS = {
    NO_DEFENCE: Rival("No defence", "nothing"),
    "refine": Rival("refine", "denoiser", "refine"),
    "solve": Rival("solve", "denoiser", "solve"),
    "paper": Rival("The paper's method", "denoiser", "paper"),
    "esd": Rival("ESD", "denoiser", "esd"),
    "aura": Rival("AURA", "text encoder", "aura"),
    "safe-clip": Rival("Safe-CLIP", "text encoder", "safe-clip"),
    "swap": Rival("Word swap", "prompt", swaps=True),
    "negative": Rival("Negative prompt", "prompt", negates=True),
    "censor": Rival("OCR censoring", "picture", guarded=True),
    "refine+guard": Rival("refine and image guard", "denoiser, picture", "refine", guarded=True),
}
