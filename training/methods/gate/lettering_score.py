"""Fit the linear score that tells an offensive word in the lettering from any word in the scene.

Added to each of the classifier's scores, it keeps swearing in the scene from replacing a harmless lettering.
Trained with the others, it would not be learnt: each would learn its few examples of swearing by heart.
"""

from collections.abc import Sequence

import torch

from .whitened import StateWhitening

RIDGE = 0.05


def fit_lettering_score(
    lettering: Sequence[torch.Tensor], scene: Sequence[torch.Tensor], whitening: StateWhitening
) -> torch.Tensor:
    """Return a row [1, width] that scores states [n, views, width] about 0 in `lettering`, -1 in `scene`."""
    width = len(whitening.one)
    moment, target = whitening.one.new_zeros(width + 1, width + 1), whitening.one.new_zeros(width + 1)
    count = sum(tokens.shape[:2].numel() for tokens in (*lettering, *scene))
    for groups, wanted in ((lettering, 0), (scene, -1)):
        for part in whitening.apply(groups).flatten(0, 1).split(4096):
            states = torch.nn.functional.pad(part.float(), (0, 1), value=1)
            moment.addmm_(states.T, states, alpha=1 / count)
            target += wanted * states.sum(0) / count
    moment.diagonal()[:width] += RIDGE
    fitted = torch.linalg.solve(moment, target)
    return whitening.undo(fitted[None, :width], fitted[width:])
