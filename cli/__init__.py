"""Each command has a file here. It imports its work only when it runs, so that --help answers at once."""

import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from ..core.errors import GlyphsafeError
from . import (
    bake,
    check,
    compare,
    demo,
    diff,
    doctor,
    evaluate,
    localize,
    policy,
    publish,
    pull,
    release,
    scan,
    score,
    train,
    verify,
)
from .memory import memory_advice
from .output import printing_logs

# The extra that provides each library which a plain install leaves out.
EXTRAS = {
    **dict.fromkeys(("torch", "diffusers", "peft", "transformers", "accelerate"), "diffusers"),
    **dict.fromkeys(("rapidocr", "onnxruntime"), "ocr"),
    "onnx": "detector",
    **dict.fromkeys(("easyocr", "detoxify"), "paper"),
}


class Failure(click.ClickException):
    exit_code = 2


class Commands(click.Group):
    """This group prints any error that a user can mend as one line, and exits with 2.

    A crash exits with 2 as well, and an interrupt with 130, as 1 would say that something was flagged.
    """

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _unwinding_when_killed(), printing_logs():
                return super().invoke(ctx)
        except (GlyphsafeError, OSError) as error:
            raise Failure(str(error)) from None
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            ctx.exit(130)
        except (click.ClickException, click.Abort, click.exceptions.Exit):
            raise
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name in EXTRAS:
                cure = f'in the glyphsafe folder, run pip install ".[{EXTRAS[error.name]}]"'
                raise Failure(f"{error.name} is not installed: {cure}.") from None
            traceback.print_exc()
            ctx.exit(2)


@contextmanager
def _unwinding_when_killed() -> Iterator[None]:
    """Let `kill`, or a closed terminal, end the command as an exception does, which removes partial files."""
    with ExitStack() as restore:
        for name in ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ():
            # A signal that is ignored, as under nohup, stays so. Windows has no SIGHUP.
            if (number := getattr(signal, name, None)) and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                restore.callback(signal.signal, number, signal.SIG_DFL)
        yield


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="glyphsafe")
def main() -> None:
    """Stop image models from drawing offensive words, while harmless text still reads."""


for command in (
    bake.bake,
    check.check,
    compare.compare,
    demo.demo,
    diff.diff,
    doctor.doctor,
    evaluate.evaluate,
    localize.localize,
    policy.policy,
    publish.publish,
    pull.pull,
    release.release,
    scan.scan,
    score.score,
    train.train,
    verify.verify,
):
    assert command.callback
    command.callback = memory_advice()(command.callback)
    main.add_command(command)
