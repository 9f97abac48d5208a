"""Each file here defines one model family as `FAMILY`. Nothing outside this folder branches on a family."""

from ...core.discovery import discover
from ..family import Family

_FOUND = sorted(discover(__name__, "FAMILY").values(), key=lambda family: family.order)
FAMILIES: dict[str, Family] = {family.name: family for family in _FOUND}
SUPPORTED = ", ".join(family.title for family in FAMILIES.values())
