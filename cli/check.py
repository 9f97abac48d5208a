"""`glyphsafe check` gives a verdict on each line of a text."""

import os
from pathlib import Path
from typing import Any

import click

from ..core.errors import GlyphsafeError
from . import flags
from .output import print_verdicts


@click.command()
@click.argument("file", type=Path)
@click.option(
    "--prompts",
    is_flag=True,
    help="Check image prompts, not plain text: one prompt or JSON request per line, or a CSV or TSV table.",
)
@flags.as_json
@flags.policy
@flags.protocol
@flags.classifier
@flags.device
@flags.unmasked
def check(file: Path, prompts: bool, as_json: bool, unmasked: bool, **options: Any) -> None:
    """Check each line of a text file for offensive words.

    FILE may be - for the standard input. Each line gets a verdict: clean, flagged or error.

    Exits with 0 if all is clean, 1 if anything is flagged, and 2 if anything could not be checked.
    """
    from ..detector.detector import Detector
    from ..detector.streams import check_lines, check_prompts

    if str(file) != "-" and not os.path.exists(file):  # noqa: PTH110 - Path.exists raises on a long text
        # The argument is not repeated, as it may be an offensive text.
        raise GlyphsafeError(
            "There is no such file. To check a text, pipe it in: echo 'TEXT' | glyphsafe check -"
        )
    with click.open_file(file, "rb") as stream:
        detector = Detector(**options)
        results = check_prompts(detector, stream, file.suffix) if prompts else check_lines(detector, stream)
        print_verdicts(results, as_json, not unmasked)
