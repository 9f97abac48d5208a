"""Print a command's results and the library's log."""

import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click
from tqdm import tqdm

if TYPE_CHECKING:
    from ..detector.streams import Result


def is_main_process() -> bool:
    """Return whether this process prints. Of those that `accelerate launch` starts, only the first does."""
    return os.environ.get("RANK", "0") == "0"


def printable(line: str) -> str:
    """Escape a line that holds terminal control codes, as a user's text can."""
    return line if line.isprintable() else ascii(line)


def print_line(line: str) -> None:
    click.echo(printable(line))


class StderrHandler(logging.Handler):
    """Print each log message to the standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write("\n".join(map(printable, self.format(record).split("\n"))), file=sys.stderr)


@contextmanager
def printing_logs() -> Iterator[None]:
    """Print the library's log from INFO up. Under `accelerate launch`, other processes print only errors."""
    logger, handler = logging.getLogger("glyphsafe"), StderrHandler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if is_main_process() else logging.ERROR)
    logger.propagate = False  # some libraries add a root handler, which would print each line again
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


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
