"""Each family's part of a card, and the licence files that go with an adapter."""

import re
import tomllib
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download

from ..adapters.base import MINI
from ..adapters.errors import GlyphsafeError
from ..adapters.hub import hub_advice
from ..toxicbench.listfile import read_text

LEGAL = re.compile(r"(LICEN[CS]E|NOTICE)[\w.-]*", re.IGNORECASE)
# A licence quotes the notice that copies must carry, and its wording changes from one edition to the next.
ATTRIBUTION = re.compile(
    r'["\u201c]([^"\u201c\u201d]{1,80} is licensed (?:under|by) [^"\u201c\u201d]{1,600})["\u201d]'
)
NOTICE = "NOTICE"


@dataclass(frozen=True)
class Licence:
    bases: str  # a pattern for the names of the bases that have it
    id: str  # on the Hub
    terms: str
    name: str | None = None  # on the Hub, where `id` is "other"
    credit: str | None = None  # a line that it asks for
    needs_copy: bool = False


@dataclass(frozen=True)
class Part:
    limits: list[str]
    licences: list[Licence]

    def licence(self, base: str, on_hub: bool) -> Licence | None:
        """A file on somebody's disk may have any name, so its name proves nothing."""
        known = (each for each in self.licences if re.fullmatch(each.bases, base, re.IGNORECASE))
        return next(known, None) if on_hub or base == MINI else None


def family_part(family: str) -> Part:
    part = tomllib.loads(files(__package__).joinpath(f"families/{family}.toml").read_text(encoding="utf-8"))
    return Part(part["limits"], [Licence(**licence) for licence in part["licences"]])


def legal_files(family: str, base: str, commit: str | None, fallback: Path | None) -> dict[str, bytes]:
    """The base's own licence and notices or, if it has none, `fallback`; and a NOTICE of what was changed."""
    found = {}
    if commit:
        with hub_advice(base):
            names = (entry.path for entry in HfApi().list_repo_tree(base, revision=commit))
            for name in filter(LEGAL.fullmatch, names):
                found[name] = Path(hf_hub_download(base, name, revision=commit)).read_bytes()
    licence = family_part(family).licence(base, bool(commit))
    if not any(name.upper().startswith("LICEN") for name in found):
        if fallback:
            found["LICENSE"] = read_text(fallback).encode()
        elif licence and licence.needs_copy:
            raise GlyphsafeError(
                f"{base}'s licence must go with the adapter, but that repository has no licence file: "
                "save the text that you accepted, and give it as --license FILE."
            )
    if not found:
        return {}
    text = " ".join(b"\n".join(found.values()).decode(errors="replace").split())
    lines = [
        found.get(NOTICE, b"").decode(errors="replace").strip(),
        *dict.fromkeys(ATTRIBUTION.findall(text)),
        licence and licence.credit,
        f"This is a modification of {base}: a LoRA, made with glyphsafe, that changes how it draws text. "
        "The base's makers did not make it, and do not endorse it.",
    ]
    return {**found, NOTICE: "\n".join(f"{line}\n" for line in lines if line).encode()}
