"""Keep the adapter that a new one is about to replace, with its card and its report."""

import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from ..core.digests import digest_files
from ..core.errors import GlyphsafeError
from ..core.files import atomic
from ..toxicbench.report.stored import measured_digest, report_folders
from ..toxicbench.report.write import FILES, MARK, REPORT

EARLIER = "earlier"
CARD_FILES = "README.md", "plot.png", "sheet.png", REPORT


def keep_earlier(weights: Path, contents: bytes) -> Path | None:
    """Copy `weights` to a new folder beside it, unless it is absent or holds `contents`. Return that folder.

    Its card goes with it, as that would be wrong for the new adapter. Its report is copied.
    """
    if not weights.exists() or weights.read_bytes() == contents:
        return None
    home, digest = weights.parent, digest_files([weights])
    kept = next(path for number in count(1) if not (path := home / EARLIER / str(number)).exists())
    reports = [folder for folder in report_folders(home) if _measured(folder, digest)]
    has_card = home in reports and not (home / MARK).exists()  # a card comes with a copy of the report
    card = [home / name for name in CARD_FILES if has_card and (home / name).exists()]
    with atomic(kept) as draft:
        (draft / "report" if reports else draft).mkdir(parents=True)
        for file in (weights, *card):
            shutil.copy2(file, draft)
        for file in (folder / name for folder in reports[:1] for name in (*FILES, MARK)):
            if file.exists():
                shutil.copy2(file, draft / "report")
    for file in card:
        file.unlink()
    return kept


def _measured(folder: Path, digest: str) -> bool:
    with suppress(GlyphsafeError):
        return measured_digest(folder / REPORT) == digest
    return False
