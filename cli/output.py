"""These functions decide what a command prints, and which process prints it."""

import json
import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from ..detector.streams import Result


def is_main_process() -> bool:
    """Tell whether this is the one process that prints, of those that `accelerate launch` starts."""
    return os.environ.get("RANK", "0") == "0"


def print_line(line: str) -> None:
    click.echo(line if line.isprintable() else ascii(line))  # a user's text can hold terminal codes


def print_verdicts(results: Iterable["Result"], as_json: bool, masked: bool) -> None:
    """Print each verdict as it comes, and then exit with the status of the worst."""
    status = 0
    for source, verdict in results:
        if as_json:
            click.echo(json.dumps(source | verdict.as_json(masked)))
        else:
            print_line(f"{source.get('path') or source['line']}: {verdict.as_text(masked)}")
        status = max(status, 2 if verdict.error else 1 if verdict.findings else 0)
    sys.exit(status)
