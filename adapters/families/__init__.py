"""One file for each model family. Nothing outside this folder branches on a family."""

from .deepfloyd import DeepFloyd
from .family import Family
from .flux import Flux
from .sd3 import SD3
from .sdxl import SDXL

FAMILIES: dict[str, Family] = {family.name: family for family in (SD3(), SDXL(), Flux(), DeepFloyd())}
SUPPORTED = ", ".join(family.title for family in FAMILIES.values())
