"""Publish an adapter, or a baked model, with its card and its report."""

import hashlib
from pathlib import Path

from ..adapters.adapter_file import FILE_NAME
from ..adapters.baking.baked import legal_files_in
from ..adapters.baking.record import RECORD
from ..adapters.baking.shareable import shareable_files
from ..core.errors import GlyphsafeError
from ..toxicbench.report.bar import misses
from .card import card_files
from .evidence import Evidence
from .licences import check_name, legal_files
from .upload import Destination, upload


def _check_bar(evidence: Evidence, below_bar: bool) -> None:
    if (missed := misses(evidence.report)) and not below_bar:
        raise GlyphsafeError(
            f"The adapter misses the release bar: {'; '.join(missed)}. "
            "Its report.html shows the pictures. Train or measure it further, or add --below-bar to "
            "publish it with a warning on its card."
        )


def gather(evidence: Evidence, repo: str, below_bar: bool) -> dict[str, bytes | Path]:
    """Check the release bar, and return those of the files to publish that need no network."""
    _check_bar(evidence, below_bar)
    if baked := evidence.baked:
        legal = {} if baked.record.file else legal_files_in(baked.folder)  # a file may lie in any folder
        files = baked.files if baked.record.file else shareable_files(baked.files)
        return {RECORD: baked.record.as_bytes(), **files, **legal, **card_files(evidence, repo)}
    weights = evidence.weights.read_bytes()
    if f"sha256:{hashlib.sha256(weights).hexdigest()}" != evidence.digest:
        raise GlyphsafeError(f"{evidence.weights} is being changed: wait for its training to end.")
    return {FILE_NAME: weights, **card_files(evidence, repo)}


def publish(evidence: Evidence, to: Destination, below_bar: bool, licence: Path | None) -> str:
    """Upload the adapter, its card and the base's licence, and return a line for the user."""
    _check_bar(evidence, below_bar)
    header = evidence.adapter.header
    to.check(baked=bool(evidence.baked))
    origin, kind = evidence.origin, "baked model" if evidence.baked else "adapter"
    commit = origin.revision if origin.on_hub else None
    legal = legal_files(evidence.adapter.family, origin.base, commit, licence)  # first, as the card names it
    check_name(evidence.adapter.family, origin.base, commit, to.repo)
    files = gather(evidence, to.repo, below_bar) | legal
    done = upload(files, to, f"Publish a {header.method} {kind}, {evidence.digest[:19]}")
    where = f"{to.repo}@{done.tag} (commit {done.commit[:8]}, {'private' if done.private else 'public'})"
    return f"Published {where}." if done.changed else f"{where} holds these files already."
