"""The commands that send an adapter to the Hub, or fetch one."""

from pathlib import Path
from typing import Any

import click

from . import flags
from .adapters.errors import GlyphsafeError

FOLDER = click.Path(file_okay=False, path_type=Path)
private = click.option("--private", is_flag=True, help="Make the repository private.")
tag = click.option("--tag", help="The version. [default: the next of v1, v2, ...]")
below_bar = click.option(
    "--below-bar", is_flag=True, help="Publish though the figures miss the release bar. The card says so."
)
licence = click.option(
    "--license", "licence", type=Path, metavar="FILE", help="For a base whose repository has no licence file."
)


@click.command()
@click.argument("folder", metavar="DIR", type=Path)
@click.argument("repo")
@click.option(
    "--report", type=Path, metavar="DIR", help="Where eval wrote. [default: report, in or beside DIR]"
)
@click.option("--dry-run", is_flag=True, help="Only check, and print the card. Needs no network or token.")
@private
@tag
@below_bar
@licence
def publish(
    folder: Path,
    repo: str,
    report: Path | None,
    dry_run: bool,
    private: bool,
    tag: str | None,
    below_bar: bool,
    licence: Path | None,
) -> None:
    """Publish the adapter in DIR as REPO, which is owner/name, with its card and its report."""
    from .model_cards.card import CARD
    from .model_cards.evidence import load_evidence
    from .model_cards.publish import gather, publish
    from .model_cards.upload import Destination

    to, evidence = Destination(repo, private, tag), load_evidence(folder, report)
    if not dry_run:
        click.echo(publish(evidence, to, below_bar, licence))
        return
    files = gather(evidence, repo, below_bar)
    click.echo(files[CARD].decode())
    listing = ", ".join(f"{name} ({len(body):,} bytes)" for name, body in files.items())
    click.echo(f"Nothing was sent. {repo} would get {listing}, and the base's licence files.", err=True)


@click.command()
@click.argument("target", metavar="OWNER[/NAME]")
@click.option(
    "--family",
    "families",
    multiple=True,
    metavar="F",
    help="sd3, sdxl, flux, deepfloyd or all, each on the base of its recipe. Repeat it for more.",
)
@click.option("--base", metavar="B", help=f"In place of --family. {flags.BASE_HELP}")
@flags.config
@click.option(
    "--out", type=FOLDER, default="releases", show_default=True, help="Gets a folder for each family."
)
@click.option("--dry-run", is_flag=True, help="Only run the checks.")
@click.option("--no-publish", is_flag=True, help="Stop after the card. Needs no token that may write.")
@click.option("--ignore-estimates", is_flag=True, help="Go on though disk or memory looks too small.")
@private
@tag
@below_bar
@licence
@flags.method("paper")
@flags.words
@flags.recipe
@flags.steps
@flags.max_harm
@flags.precision
@flags.quantise
@flags.micro_batch
@flags.preset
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
    from .release import Release, choose_bases

    if bool(families) == bool(base):
        raise GlyphsafeError("Give --family, or --base, but not both.")
    Release(target, **options).run([base] if base else choose_bases(families), config)


@click.command()
@click.argument("repo")
@click.option("--revision", help="A tag or a commit, as REPO@REVISION also gives. [default: main]")
def pull(repo: str, revision: str | None) -> None:
    """Fetch an adapter into the Hub's cache, check it, and print its path. It then works offline."""
    from .model_cards.pull import pull

    if revision and "@" in repo:
        raise GlyphsafeError("Give the revision after @, or as --revision, but not both.")
    path, lines = pull(f"{repo}@{revision}" if revision else repo)
    click.echo("\n".join(lines), err=True)
    click.echo(path)


COMMANDS = [publish, release, pull]
