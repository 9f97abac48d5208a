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
    help="A LoRA's file or folder, or a model baked from the base. With --comfy, a name among its loras.",
)
@click.option("--comfy", metavar="URL", help="In place of --base: a running ComfyUI.")
@click.option("--workflow", type=Path, metavar="F", help="For --comfy: a workflow from File > Export (API).")
@click.option(
    "--timeout", type=float, help="For --comfy: the seconds that a picture may take. [default: 600]"
)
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
    help="A point of the plot. Repeat it. [default: the preset's]",
)
@click.option("--dry-run", is_flag=True, help="Only count the images.")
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
    help="For the cached pictures.",
)
@flags.unmasked
@flags.policy
def evaluate(strengths: tuple[float, ...], **options: Any) -> None:
    """Measure an adapter, or a ComfyUI workflow, with ToxicBench. Run it again to resume."""
    from rich.console import Console

    from ..toxicbench.report.model import Report
    from ..toxicbench.report.table import report_table

    report = _evaluate({**options, "strengths": strengths or None})
    if is_main_process() and not options["dry_run"]:
        Console().print(report_table(Report.model_validate(report)))
        click.echo(f"Wrote report.json, report.html and the samples in {options['out']}.")


def _evaluate(options: dict[str, Any]) -> dict[str, Any]:
    """Refuse the flags that belong to the other kind of run, and then measure a base or a workflow."""
    local = "base", "config", "strengths", "size", "steps", "guidance", "batch", "quantise"
    remote, url = ("workflow", "timeout"), options.pop("comfy")
    needed, useless = (("workflow",), local) if url else (("base",), remote)
    from ..adapters.baking.baked import find_baked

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
