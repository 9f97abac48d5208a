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
    help="A family, such as flux, on its official base; or all. Repeat it for more.",
)
@click.option("--base", metavar="B", help=f"In place of --family. {flags.BASE_HELP}")
@flags.config
@click.option(
    "--out", type=flags.FOLDER, default="releases", show_default=True, help="Gets a folder for each family."
)
@click.option("--dry-run", is_flag=True, help="Only run the checks, and print the plan.")
@click.option("--no-publish", is_flag=True, help="Stop after the card. Needs no token that may write.")
@click.option("--ignore-estimates", is_flag=True, help="Go on though disk or memory looks too small.")
@flags.private
@flags.tag
@flags.below_bar
@flags.licence
@flags.method(method for method in METHODS.values() if method.releasable)
@flags.words
@flags.recipe
@click.option(
    "--hours",
    type=click.FloatRange(0, min_open=True),
    default=1.0,
    show_default=True,
    help="What a gate's release may take on a 24 GB card. Pictures, and then training, are cut to fit.",
)
@flags.size
@flags.guidance
@click.option("--sampling-steps", type=click.IntRange(1), help="[default: the base's]")
@click.option(
    "--steps",
    type=click.IntRange(1),
    help="Beside --size or --guidance, short for --sampling-steps. Otherwise, training steps.",
)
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
    """Train, tune, measure and publish an adapter. Run it again to resume.

    Without NAME, each repository is OWNER/glyphsafe-FAMILY.
    """
    from ..toxicbench.options import Options
    from .jobs.release import Release, ReleaseOptions, choose_bases

    if bool(families) == bool(base):
        raise GlyphsafeError("Give --family, or --base, but not both.")
    bases, own = [base] if base else choose_bases(families), flags.take(ReleaseOptions, options)
    steps = options.pop("sampling_steps")
    if not steps and (options["size"], options["guidance"]) != (None, None):
        steps, options["steps"] = options["steps"], None
    training = flags.training_options(options)
    shared = {name: getattr(training.run, name) for name in ("seed", "device", "cache")}
    Release(target, own, training, Options(**shared, **options, steps=steps)).run(bases, config)
