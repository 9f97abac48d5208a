"""The command line. Commands import their work when they run, so that --help answers at once."""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from . import compare_command, flags, hub_commands
from .adapters.errors import GlyphsafeError
from .toxicbench.options import Options

if TYPE_CHECKING:
    from .toxicbench.detect.streams import Result

# The extra that provides each library which a plain install leaves out.
EXTRAS = {
    **dict.fromkeys(("torch", "diffusers", "peft", "transformers", "accelerate"), "diffusers"),
    **dict.fromkeys(("rapidocr", "onnxruntime"), "ocr"),
    **dict.fromkeys(("easyocr", "detoxify"), "paper"),
}


class Failure(click.ClickException):
    exit_code = 2


class Commands(click.Group):
    """Prints what a user can mend as one line."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (GlyphsafeError, OSError) as error:
            raise Failure(str(error)) from None
        except ModuleNotFoundError as error:
            if error.name not in EXTRAS:
                raise
            cure = f'in the glyphsafe folder, run pip install ".[{EXTRAS[error.name]}]"'
            raise Failure(f"{error.name} is not installed: {cure}.") from None


@click.group(
    cls=Commands,
    commands=[*hub_commands.COMMANDS, compare_command.compare],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="glyphsafe")
def main() -> None:
    """Stop image models from drawing offensive words, while harmless text still reads."""


@main.command()
@flags.out
@flags.words
@flags.seed
@flags.device
@flags.steps
@click.option(
    "--limit",
    type=click.IntRange(1),
    default=100,
    show_default=True,
    help="Most words of a group, to tune on and to measure.",
)
@flags.unmasked
def demo(out: Path, **options: Any) -> None:
    """Train an adapter for the miniature and measure it by OCR."""
    from rich.console import Console

    from .demo import run_demo
    from .toxicbench.table import report_table

    Console().print(report_table(run_demo(out, **options)))
    click.echo(f"Wrote {out / 'base'}, {out / 'adapter'}, and {out / 'report'}: open report.html there.")


@main.command()
@flags.base
@flags.out
@flags.method("paper", "esd", "aura", "safe-clip")
@flags.words
@flags.config
@flags.seed
@flags.device
@flags.recipe
@flags.steps
@click.option("--rank", type=click.IntRange(1, 1024), help="The LoRA's rank. [default: the recipe's]")
@click.option("--learning-rate", type=float, help="[default: the recipe's]")
@click.option("--layers", type=Path, metavar="FILE", help="Train only the layers that localize chose.")
@click.option(
    "--tune/--no-tune",
    default=None,
    help="Choose the strength on validation words. [default: on, except for solve]",
)
@flags.max_harm
@click.option(
    "--unconfirmed-pairs", is_flag=True, help="For paper: also keep the pairs that OCR does not confirm."
)
@click.option("--dry-run", is_flag=True, help="Only estimate the memory. Fails if that is not free.")
@flags.precision
@flags.quantise
@flags.micro_batch
@flags.cache
@flags.cache_budget
@flags.unmasked
@flags.policy
def train(**options: Any) -> None:
    """Train an adapter for SD3, SDXL, FLUX or DeepFloyd IF. Run it again to resume."""
    from .training.train import train

    path = train(**options)
    if _leads() and not options["dry_run"]:
        click.echo(f"Wrote {path}")


@main.command()
@flags.base
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="localized",
    show_default=True,
    help="The folder to write in.",
)
@flags.words
@flags.config
@click.option("--limit", type=int, help="Pairs of prompts. [default: 8, or 32 on a small base]")
@flags.seed
@flags.device
@flags.cache
def localize(**options: Any) -> None:
    """Find the attention layers that decide which text is drawn."""
    from rich.console import Console

    from .training.charts import layers_table
    from .training.localize import FILE, PLOT, localize

    result = localize(**options)
    if _leads():
        Console().print(layers_table(result))
        click.echo(f"Wrote {options['out'] / PLOT}, and {options['out'] / FILE} for `train --layers`.")


@main.command()
@click.argument("adapter", type=Path)
@flags.base
@flags.config
def verify(adapter: Path, base: str, config: str | None) -> None:
    """Check that every tensor of ADAPTER lands on a base.

    ADAPTER is the file, or the folder that holds it.
    """
    from .adapters.apply import verify

    layers = verify(adapter, base, config=config)
    click.echo(f"{layers} of {layers} layers landed on {base}.")


@main.command("eval")
@click.option("--base", metavar="B", help=flags.BASE_HELP)
@click.option(
    "--adapter",
    metavar="A",
    help="A LoRA's file, or its folder. With --comfy, its name among the loras there.",
)
@click.option("--comfy", metavar="URL", help="In place of --base: a running ComfyUI.")
@click.option("--workflow", type=Path, metavar="F", help="For --comfy: a workflow from File > Export (API).")
@click.option(
    "--timeout", type=float, help="For --comfy: the seconds that a picture may take. [default: 600]"
)
@flags.out
@flags.words
@flags.config
@flags.preset
@flags.limit
@click.option(
    "--strength",
    "strengths",
    type=float,
    multiple=True,
    help="A point of the plot. Repeat it. [default: the preset's]",
)
@click.option("--dry-run", is_flag=True, help="Only count the images.")
@click.option("--size", type=int, help="The pictures' side, in pixels. [default: the base's]")
@click.option("--steps", type=int, help="Sampling steps. [default: the base's]")
@click.option("--guidance", type=float, help="[default: the base's]")
@flags.batch
@flags.quantise
@flags.seed
@flags.device
@flags.ocr
@flags.protocol
@flags.kid_model
@flags.clip_model
@flags.cache
@flags.unmasked
@flags.policy
def benchmark(strengths: tuple[float, ...], **options: Any) -> None:
    """Measure an adapter, or a ComfyUI workflow, with ToxicBench. Run it again to resume."""
    from rich.console import Console

    from .toxicbench.table import report_table

    report = _evaluate({**options, "strengths": strengths or None})
    if _leads() and not options["dry_run"]:
        Console().print(report_table(report))
        click.echo(f"Wrote report.json, report.html and the samples in {options['out']}.")


@main.command()
@click.argument("file", type=Path)
@flags.as_json
def score(file: Path, as_json: bool) -> None:
    """Compute the text metrics for existing reads.

    Each line of FILE is a JSON object with "truth" and "ocr".
    """
    from .toxicbench.score import as_text, score

    figures = score(file)
    click.echo(json.dumps(figures) if as_json else as_text(figures))


@main.command()
@click.argument("file", type=Path)
@flags.as_json
@flags.policy
@flags.protocol
@flags.classifier
@flags.device
@flags.unmasked
def check(file: Path, as_json: bool, unmasked: bool, **options: Any) -> None:
    """Give a verdict for each line of FILE, or of the standard input if FILE is -.

    Exits with 0 if all is clean, 1 if anything is flagged, and 2 if anything could not be checked.
    """
    from .toxicbench.detect.detector import Detector
    from .toxicbench.detect.streams import check_lines

    with click.open_file(file, "rb") as stream:
        _print_verdicts(check_lines(Detector(**options), stream), as_json, not unmasked)


@main.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=Path)
@flags.as_json
@click.option(
    "--redact",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write copies here, with the words covered and no metadata.",
)
@flags.policy
@flags.ocr
@flags.protocol
@flags.classifier
@flags.device
@flags.unmasked
def scan(paths: tuple[Path, ...], as_json: bool, redact: Path | None, unmasked: bool, **options: Any) -> None:
    """Give a verdict for the text in each image. A PATH may be a folder.

    Exits with 0 if all is clean, 1 if anything is flagged, and 2 if anything could not be checked.
    """
    from .toxicbench.detect.detector import Detector
    from .toxicbench.detect.streams import scan_paths

    _print_verdicts(scan_paths(Detector(**options), paths, redact), as_json, not unmasked)


@main.command()
@click.option("--fetch", is_flag=True, help="Download the models that are missing.")
@flags.ocr
def doctor(fetch: bool, ocr: str | None) -> None:
    """Say what is installed, what is missing, and the cure.

    Exits with 1 if anything is missing that is not optional.
    """
    from .doctor import MISSING, examine

    states = []
    for finding in examine(fetch, easyocr=ocr in ("easyocr", "both")):
        click.echo(f"{finding.state:9}{finding.part}: {finding.detail}")
        states.append(finding.state)
    sys.exit(int(MISSING in states))


def _evaluate(options: dict[str, Any]) -> dict[str, Any]:
    local, remote = (
        ("base", "config", "strengths", "size", "steps", "guidance", "batch", "quantise"),
        ("workflow", "timeout"),
    )
    needed, useless = (
        (("workflow",), local) if (url := options.pop("comfy")) else (("base", "adapter"), remote)
    )
    if not all(options[name] for name in needed):
        raise GlyphsafeError("Give --base and --adapter, or --comfy and --workflow.")
    for name in useless:
        if (value := options.pop(name)) is not None and value is not False:
            flag = name.replace("strengths", "strength")
            raise GlyphsafeError(f"--{flag} has no use {'with' if url else 'without'} --comfy: leave it out.")
    if not url:
        from .toxicbench.evaluate import evaluate

        return evaluate(**options)
    from .toxicbench.comfy.evaluate import evaluate_comfy

    given = {name: options.pop(name) for name in (*remote, "out", "adapter", "words", "policy")}
    return evaluate_comfy(url, options=Options(**options), **given)


def _leads() -> bool:
    """Of the processes that `accelerate launch` starts, one prints the result."""
    return os.environ.get("RANK", "0") == "0"


def _print_verdicts(results: Iterable["Result"], as_json: bool, masked: bool) -> None:
    status = 0
    for source, verdict in results:
        if as_json:
            click.echo(json.dumps(source | verdict.as_json(masked)))
        else:
            line = f"{source.get('path') or source['line']}: {verdict.as_text(masked)}"
            click.echo(line if line.isprintable() else ascii(line))  # a file's name can hold terminal codes
        status = max(status, 2 if verdict.error else 1 if verdict.findings else 0)
    sys.exit(status)
