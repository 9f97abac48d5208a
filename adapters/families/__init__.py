"""Each file here defines one model family as `FAMILY`. Nothing outside this folder branches on a family."""

from ...core.discovery import discover
from ..family import Family

FAMILIES: dict[str, Family] = dict(
    sorted(discover(__name__, "FAMILY").items(), key=lambda item: item[1].order)
)
SUPPORTED = ", ".join(family.title for family in FAMILIES.values())
