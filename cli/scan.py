"""`glyphsafe scan` gives a verdict on the text in each image."""

from collections import Counter
from pathlib import Path
from typing import Any

import click

from . import flags
from .output import print_verdicts


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=Path)
@flags.as_json
@click.option(
    "--redact",
    metavar="DIR",
    type=flags.FOLDER,
    help="Write copies of the images to this folder, with offensive words covered and no metadata.",
)
@flags.policy
@flags.ocr
@flags.protocol
@flags.classifier
@flags.device
@flags.unmasked
def scan(paths: tuple[Path, ...], as_json: bool, redact: Path | None, unmasked: bool, **options: Any) -> None:
    """Check the text in images for offensive words.

    Each PATH is an image or a folder. Each image is read by OCR, and gets a verdict: clean, flagged or error.

    Exits with 0 if all is clean, 1 if anything is flagged, and 2 if anything could not be checked.
    """
    from ..detector.detector import Detector
    from ..detector.folders import real_path, scan_paths

    skipped = Counter[str]()

    def skip(file: Path) -> None:
        copied = redact and real_path(file).is_relative_to(real_path(redact))
        skipped["an earlier copy or other file in the --redact folder" if copied else "not an image"] += 1

    results = scan_paths(Detector(**options), paths, redact, skip, not unmasked)
    try:
        print_verdicts(results, as_json, not unmasked)
    finally:
        for why, count in skipped.items():
            click.echo(f"Skipped {count:,} {'file' if count == 1 else 'files'}: {why}.", err=True)
