"""These functions find the licence that binds an adapter, and the legal files to publish with it."""

import re
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download

from ..adapters.baking.baked import LEGAL
from ..adapters.bases.base import MINI, MINI_LLM
from ..adapters.bases.mini.encoders import SMOL, T5
from ..adapters.family import Family, Licence
from ..adapters.hub import hub_advice
from ..core.errors import GlyphsafeError
from ..core.text_files import read_text

# A licence quotes the notice that copies must carry, and its wording changes from one edition to the next.
ATTRIBUTION = re.compile(
    r'["\u201c]([^"\u201c\u201d]{1,80} is licensed (?:under|by) [^"\u201c\u201d]{1,600})["\u201d]'
)
NOTICE = "NOTICE"

MINIATURE_LICENCES = {
    name: Licence(
        bases=name,
        id="mit",
        terms=f"The miniature is part of glyphsafe, under the MIT licence. Its text encoder, {encoder.repo}, "
        "is under Apache-2.0.",
    )
    for name, encoder in ((MINI, T5), (MINI_LLM, SMOL))
}


def find_licence(family: Family, base: str, on_hub: bool) -> Licence | None:
    """Return the base's licence, if it is known. The name of a file on somebody's disk proves nothing."""
    if base in MINIATURE_LICENCES:
        return MINIATURE_LICENCES[base]
    return family.licence(base) if on_hub else None


def legal_files(family: Family, base: str, commit: str | None, fallback: Path | None) -> dict[str, bytes]:
    """Return the base's licence files, or `fallback` if it has none, and a NOTICE of what was changed."""
    found = {}
    if commit:
        with hub_advice(base):
            names = (entry.path for entry in HfApi().list_repo_tree(base, revision=commit))
            for name in filter(LEGAL.fullmatch, names):
                found[name] = Path(hf_hub_download(base, name, revision=commit)).read_bytes()
    licence = find_licence(family, base, bool(commit))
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
