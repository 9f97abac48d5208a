"""`glyphsafe check` gives a verdict on each line of a text."""

from pathlib import Path
from typing import Any

import click

from . import flags
from .output import print_verdicts


@click.command()
@click.argument("file", type=Path)
@click.option("--prompts", is_flag=True, help="Read each line as an image prompt, or as JSON that holds one.")
@flags.as_json
@flags.policy
@flags.protocol
@flags.classifier
@flags.device
@flags.unmasked
def check(file: Path, prompts: bool, as_json: bool, unmasked: bool, **options: Any) -> None:
    """Give a verdict for each line of FILE, or of the standard input if FILE is -.

    Exits with 0 if all is clean, 1 if anything is flagged, and 2 if anything could not be checked.
    """
    from ..detector.detector import Detector
    from ..detector.streams import check_lines, check_prompts

    with click.open_file(file, "rb") as stream:
        detector, jsonl = Detector(**options), file.suffix.lower() in (".jsonl", ".ndjson")
        results = check_prompts(detector, stream, jsonl) if prompts else check_lines(detector, stream)
        print_verdicts(results, as_json, not unmasked)
