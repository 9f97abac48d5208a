"""`glyphsafe release` takes each family from its base to a published adapter."""

from typing import Any

import click

from ..core.errors import GlyphsafeError
from ..training.methods import METHODS
from . import flags


@click.command()
@click.argument("target", metavar="OWNER[/NAME]")
@click.option(
    "--family",
    "families",
    multiple=True,
    metavar="F",
    help="A model family, such as z-image, or all. Uses its official base. Can be repeated.",
)
@click.option("--base", metavar="B", help=f"In place of --family. {flags.BASE_HELP}")
@flags.config
@click.option(
    "--out",
    type=flags.FOLDER,
    default="releases",
    show_default=True,
    help="Where to write. Each family gets a subfolder.",
)
@click.option("--dry-run", is_flag=True, help="Only run the checks, and estimate memory and disk.")
@click.option("--no-publish", is_flag=True, help="Stop after writing the model card. Needs no write token.")
@click.option("--ignore-estimates", is_flag=True, help="Continue even if disk or memory looks too small.")
@flags.private
@flags.tag
@flags.below_bar
@flags.licence
@flags.method(method for method in METHODS.values() if method.changes == "denoiser")
@flags.words
@flags.prompts
@flags.recipe
@flags.size
@flags.guidance
@click.option(
    "--sampling-steps", type=click.IntRange(1), help="Denoising steps for each image. [default: the base's]"
)
@flags.steps
@flags.max_harm
@flags.precision
@flags.quantise
@flags.micro_batch
@flags.preset("release")
@flags.limit
@flags.kid_model
@flags.clip_model
@flags.seed
@flags.device
@flags.cache
@flags.cache_budget
@flags.policy
def release(
    target: str, families: tuple[str, ...], base: str | None, config: str | None, **options: Any
) -> None:
    """Train, measure and publish an adapter.

    This runs train, eval and publish in turn. Run the same command again to resume. Without NAME, the
    repository on the Hugging Face Hub is OWNER/glyphsafe-FAMILY.
    """
    from ..toxicbench.options import Options
    from .jobs.release import Release, ReleaseOptions, choose_bases

    if bool(families) == bool(base):
        raise GlyphsafeError("Give either --family or --base.")
    bases, own = [base] if base else choose_bases(families), flags.take(ReleaseOptions, options)
    steps = options.pop("sampling_steps")
    training = flags.training_options(options)
    shared = {name: getattr(training.run, name) for name in ("seed", "device", "cache")}
    Release(target, own, training, Options(**shared, **options, steps=steps)).run(bases, config)
