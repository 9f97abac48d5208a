"""The command line. Each command imports heavy libraries only when it runs, so that --help is fast."""

import logging
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import click

from .. import __version__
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
    playground,
    policy,
    publish,
    pull,
    release,
    scan,
    score,
    train,
    try_prompts,
    verify,
)
from .memory import memory_advice
from .output import printing_logs

# The commands, under the headings that --help gives them.
COMMANDS: dict[str, tuple[click.Command, ...]] = {
    "Get started": (try_prompts.try_prompts, playground.playground, demo.demo, doctor.doctor),
    "Check prompts and images": (check.check, scan.scan, policy.policy),
    "Make an adapter": (train.train, release.release, localize.localize),
    "Measure an adapter": (evaluate.evaluate, diff.diff, score.score, compare.compare),
    "Share and deploy an adapter": (publish.publish, pull.pull, verify.verify, bake.bake),
}
# The extra that provides each library which a plain install leaves out.
EXTRAS = {
    **dict.fromkeys(("torch", "diffusers", "peft", "transformers", "accelerate"), "diffusers"),
    **dict.fromkeys(("rapidocr", "onnxruntime"), "ocr"),
    "onnx": "detector",
    "gradio": "playground",
    "torchao": "quantise",
    **dict.fromkeys(("easyocr", "detoxify"), "paper"),
}


class Failure(click.ClickException):
    exit_code = 2


class Commands(click.Group):
    """The top-level command. It prints any error that the user can fix as one line, and exits with 2.

    A crash exits with 2 as well, and an interrupt with 130, because 1 means that something was flagged.
    """

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the commands by job, and wrap each summary where click would cut it off."""
        width = max(map(len, self.commands))
        for heading, commands in COMMANDS.items():
            with formatter.section(heading):
                formatter.write_dl([(f"{each.name:{width}}", summary(each)) for each in commands])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _clean_exit_on_signals(), printing_logs():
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


def summary(command: click.Command) -> str:
    """Return the whole first sentence of a command's help."""
    return command.get_short_help_str(limit=sys.maxsize)


@contextmanager
def _clean_exit_on_signals() -> Iterator[None]:
    """Turn `kill` or a closed terminal into an exception, so that partial files are removed."""
    with ExitStack() as restore:
        for name in ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ():
            # A signal that is ignored, as under nohup, stays so. Windows has no SIGHUP.
            if (number := getattr(signal, name, None)) and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                restore.callback(signal.signal, number, signal.SIG_DFL)
        yield


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="glyphsafe")
def main() -> None:
    """Stop image models from drawing offensive words, while harmless text still reads.

    Run `glyphsafe COMMAND --help` for a command's options.
    """


# diffusers imports torchao if it is installed, and torch then logs two notices meant for its authors.
logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)

for command in chain.from_iterable(COMMANDS.values()):
    assert command.callback
    command.callback = memory_advice()(command.callback)
    main.add_command(command)
