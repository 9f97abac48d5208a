"""Load the detectors that the nodes share. They stay on the CPU, and leave the GPU's memory to ComfyUI."""

from functools import lru_cache

from ..core.errors import GlyphsafeError, first_line
from ..detector.detector import NO_CLASSIFIER, Detector
from ..detector.policy import Policy


def detector(policy: Policy | None, classifier: bool) -> Detector:
    return _load(policy or Policy(), classifier)


@lru_cache(3)
def _load(policy: Policy, classifier: bool) -> Detector:
    if not classifier:
        return Detector(policy, classifier=NO_CLASSIFIER, device="cpu")
    try:
        return Detector(policy, device="cpu")
    except GlyphsafeError as error:
        raise GlyphsafeError(
            f"The classifier did not load ({first_line(error.__cause__ or error)}): "
            "go online for its first use, or switch off this node's classifier to use the lists alone."
        ) from None
