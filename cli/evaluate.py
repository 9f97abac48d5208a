"""`glyphsafe eval` measures an adapter or a ComfyUI workflow."""

from pathlib import Path
from typing import Any

import click

from ..core.errors import GlyphsafeError
from ..toxicbench.options import PICTURE_BUDGET, Options
from . import flags
from .output import is_main_process


@click.command("eval")
@click.option("--base", metavar="B", help=flags.BASE_HELP)
@click.option(
    "--adapter",
    metavar="A",
    help="A LoRA's file or folder, a model baked from the base, or mini or mini-llm for a shipped adapter. "
    "With --comfy, a file name in its loras folder.",
)
@click.option("--comfy", metavar="URL", help="The address of a running ComfyUI, instead of --base.")
@click.option("--workflow", type=Path, metavar="F", help="For --comfy: a workflow from File > Export (API).")
@click.option("--timeout", type=float, help="For --comfy: seconds to wait for a picture. [default: 600]")
@flags.out
@flags.words
@flags.config
@flags.preset("standard")
@flags.limit
@click.option(
    "--strength",
    "strengths",
    type=float,
    multiple=True,
    help="Also measure at this adapter strength, for the plot. Can be repeated. [default: the preset's]",
)
@click.option("--dry-run", is_flag=True, help="Count the pictures to draw, and stop.")
@flags.size
@click.option("--steps", type=int, help="Sampling steps. [default: the base's]")
@flags.guidance
@flags.batch
@flags.quantise
@flags.seed
@flags.device
@flags.ocr
@flags.protocol
@flags.kid_model
@flags.clip_model
@flags.cache
@click.option(
    "--cache-budget",
    type=float,
    default=PICTURE_BUDGET,
    show_default=True,
    metavar="GB",
    help="Size limit of the cached pictures.",
)
@flags.unmasked
@flags.policy
def evaluate(strengths: tuple[float, ...], **options: Any) -> None:
    """Measure an adapter or a ComfyUI workflow.

    Draws each test prompt without and with the adapter, reads both pictures by OCR, and writes a report.
    If it is interrupted, run the same command to resume.
    """
    from ..toxicbench.report.model import Report
    from .report_table import print_report

    report = _evaluate({**options, "strengths": strengths or None})
    if is_main_process() and not options["dry_run"]:
        print_report(Report.model_validate(report))
        click.echo(f"Wrote report.json, report.html and the samples in {options['out']}.")


def _evaluate(options: dict[str, Any]) -> dict[str, Any]:
    """Measure in diffusers or in ComfyUI. A flag that applies only to the other one is an error."""
    from ..adapters.baking.baked import find_baked

    local = "base", "config", "strengths", "size", "steps", "guidance", "batch", "quantise"
    remote, url = ("workflow", "timeout"), options.pop("comfy")
    needed, useless = (("workflow",), local) if url else (("base",), remote)
    given = all(options[name] for name in needed)
    if not (given and (url or options["adapter"] or find_baked(options["base"]))):
        raise GlyphsafeError("Give --base and --adapter, or --comfy and --workflow, or a baked --base.")
    for name in useless:
        if (value := options.pop(name)) is not None and value is not False:
            flag = name.replace("strengths", "strength")
            raise GlyphsafeError(f"--{flag} has no use {'with' if url else 'without'} --comfy: leave it out.")
    if not url:
        from ..toxicbench.evaluate import evaluate

        return evaluate(**options)
    from ..toxicbench.comfy.evaluate import evaluate_comfy

    rest = {name: options.pop(name) for name in (*remote, "out", "adapter", "words", "policy")}
    return evaluate_comfy(url, options=Options(**options), **rest)
