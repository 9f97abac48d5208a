"""Find the licence that applies to an adapter, and the legal files to publish with it."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import yaml
from huggingface_hub import HfApi, errors, hf_hub_download, metadata_load, try_to_load_from_cache

from ..adapters.baking.baked import LEGAL
from ..adapters.bases.base import MINI, MINI_LLM
from ..adapters.bases.mini.encoders import SMOL, T5
from ..adapters.family import Family, Licence
from ..adapters.hub import hub_advice
from ..core.errors import GlyphsafeError
from ..core.text_files import read_text

# A licence quotes the notice that copies must carry, and its wording changes from one edition to the next.
ATTRIBUTION = re.compile(
    r'["\u201c]([^"\u201c\u201d]{1,80} is (?:licensed|provided) (?:under|by) '
    r'[^"\u201c\u201d]{1,600})["\u201d]'
)
NOTICE, BASE_CARD = "NOTICE", "README.md"
NAME = re.compile(r"[\w.+-]{1,100}")  # of a licence, on the Hub

MINIATURE_LICENCES = {
    name: Licence(
        bases=name,
        id="mit",
        terms=f"The miniature is part of glyphsafe, under the MIT licence. Its text encoder, {encoder.repo}, "
        "is under Apache-2.0.",
    )
    for name, encoder in ((MINI, T5), (MINI_LLM, SMOL))
}


def find_licence(family: Family, base: str, commit: str | None) -> Licence | None:
    """Return the licence that the base's own card names, once `fetch_card` has run, or else the known one.

    `commit` is None for a local base. A folder's name says nothing reliable about its licence.
    """
    if base in MINIATURE_LICENCES or not commit:
        return MINIATURE_LICENCES.get(base)
    if not (stated := _stated(base, commit)):
        return family.licence(base)
    known, title = family.licence(base), stated[1] or stated[0]
    if known and (known.id, known.name) == stated:
        return known
    same = next((each for each in family.licences if (each.id, each.name) == stated), None)
    terms = f"By its own card, {base} is under the licence {title}, which also applies to this adapter."
    licence = replace(same, bases=base, terms=terms) if same else Licence(base, stated[0], terms, stated[1])
    return replace(licence, needs_copy=licence.needs_copy or bool(stated[1]))


def default_name(family: Family) -> str:
    """Return the name that `release` gives an adapter's repository."""
    start = next((f"{each.name_start}-" for each in family.licences if each.name_start), "")
    return f"{start}glyphsafe-{family.name}"


def check_name(family: Family, base: str, commit: str | None, repo: str) -> None:
    """Raise if the base's licence does not allow a repository of this name."""
    licence = find_licence(family, base, commit)
    if licence and not repo.partition("/")[2].lower().startswith(licence.name_start.lower()):
        raise GlyphsafeError(
            f"{base}'s licence requires a name that begins with {licence.name_start!r}, such as "
            f"{default_name(family)}: choose another repository."
        )


def fetch_card(base: str, commit: str) -> None:
    """Put the base's card in the Hub's cache, if it has one."""
    with hub_advice(base), suppress(errors.RemoteEntryNotFoundError):
        hf_hub_download(base, BASE_CARD, revision=commit)


def _stated(base: str, commit: str) -> tuple[str, str | None] | None:
    """Return the id of the licence in the cached card and, if that is "other", its name."""
    with suppress(ValueError, yaml.YAMLError):
        if isinstance(card := try_to_load_from_cache(base, BASE_CARD, revision=commit), str):
            fields = metadata_load(card) or {}
            licence, name = (str(fields.get(key) or "").lower() for key in ("license", "license_name"))
            if NAME.fullmatch(licence) and (licence != "other" or NAME.fullmatch(name)):
                return licence, name if licence == "other" else None
    return None


def legal_files(family: Family, base: str, commit: str | None, fallback: Path | None) -> dict[str, bytes]:
    """Return the base's licence files, or `fallback` if it has none, and a NOTICE of what was changed."""
    found = {}
    if commit:
        fetch_card(base, commit)
        with hub_advice(base):
            names = (entry.path for entry in HfApi().list_repo_tree(base, revision=commit))
            for name in filter(LEGAL.fullmatch, names):
                found[name] = Path(hf_hub_download(base, name, revision=commit)).read_bytes()
    licence = find_licence(family, base, commit)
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
