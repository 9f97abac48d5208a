"""Measure the time and the peak memory of a whole command."""

import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import click


class Cost(NamedTuple):
    seconds: float
    gigabytes: float  # resident, at the peak


def cost_of(*arguments: object, succeeds: tuple[int, ...] = (0,)) -> Cost:
    command, start = [sys.executable, "-m", "glyphsafe", *map(str, arguments)], time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log).pid, 0)
        if os.waitstatus_to_exitcode(status) not in succeeds:
            log.seek(0)
            raise click.ClickException(f"glyphsafe {arguments[0]} failed: {log.read()[-500:]}")
    return Cost(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9)
