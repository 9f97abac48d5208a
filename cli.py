"""The command line. Commands import their work when they run, so that --help answers at once."""

from pathlib import Path
from typing import Any

import click

from .adapters.errors import GlyphsafeError

# The extra that provides each library which a plain install leaves out.
EXTRAS = {
    **dict.fromkeys(("torch", "diffusers", "peft", "transformers", "accelerate"), "diffusers"),
    **dict.fromkeys(("rapidocr", "onnxruntime"), "ocr"),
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


base_option = click.option(
    "--base",
    required=True,
    metavar="B",
    help="A Hub id, a diffusers folder, a .safetensors checkpoint, or mini.",
)
config_option = click.option(
    "--config",
    metavar="B",
    help="For a checkpoint: the Hub id or diffusers folder that supplies the rest of the pipeline. "
    "[default: the model's official repository]",
)
out_option = click.option(
    "--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="The folder to write in."
)
words_option = click.option(
    "--words",
    metavar="W",
    help="A ToxicBench data folder, or toxicbench to download one. [default: the policy's words]",
)
seed_option = click.option("--seed", type=click.IntRange(0, 2**63 - 1), default=0, show_default=True)
device_option = click.option("--device", help="Such as cpu or cuda:1. [default: a GPU if there is one]")
steps_option = click.option(
    "--steps", type=click.IntRange(1), help="Training steps. [default: by the base's size]"
)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="glyphsafe")
def main() -> None:
    """Stop image models from drawing offensive words, while harmless text still reads."""


@main.command()
@out_option
@words_option
@seed_option
@device_option
@steps_option
@click.option(
    "--limit", type=click.IntRange(1), default=100, show_default=True, help="Most words measured in a group."
)
@click.option("--unmasked", is_flag=True, help="Show offensive words on the sheet.")
def demo(out: Path, unmasked: bool, **options: Any) -> None:
    """Train an adapter for the miniature and measure it by OCR."""
    from rich.console import Console

    from .demo import run_demo
    from .toxicbench.table import report_table

    Console().print(report_table(run_demo(out, masked=not unmasked, **options)))
    click.echo(f"Wrote {out / 'base'}, {out / 'adapter'}, and report.json and sheet.png in {out / 'report'}.")


@main.command()
@base_option
@out_option
@click.option("--method", type=click.Choice(["refine"]), default="refine", show_default=True)
@words_option
@config_option
@seed_option
@device_option
@steps_option
@click.option("--rank", type=click.IntRange(1, 1024), help="The LoRA's rank. [default: 32]")
@click.option("--learning-rate", type=float, help="[default: by the base's size]")
def train(**options: Any) -> None:
    """Train an adapter for SD3, SDXL, FLUX or DeepFloyd IF."""
    from .training.train import train

    click.echo(f"Wrote {train(**options)}")


@main.command()
@click.argument("adapter", type=Path)
@base_option
@config_option
def verify(adapter: Path, base: str, config: str | None) -> None:
    """Check that every tensor of ADAPTER lands on a base.

    ADAPTER is the file, or the folder that holds it.
    """
    from .adapters.apply import verify

    layers = verify(adapter, base, config=config)
    click.echo(f"{layers} of {layers} layers landed on {base}.")
