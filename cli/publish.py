"""`glyphsafe publish` sends an adapter and its card to the Hub."""

from pathlib import Path

import click

from . import flags


@click.command()
@click.argument("folder", metavar="DIR", type=Path)
@click.argument("repo")
@click.option("--report", type=Path, metavar="DIR", help="eval's folder. [default: report, in or beside DIR]")
@click.option("--dry-run", is_flag=True, help="Only check, and print the card. Needs no network or token.")
@flags.private
@flags.tag
@flags.below_bar
@flags.licence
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
    """Upload an adapter and its model card to the Hugging Face Hub.

    DIR holds an adapter or a baked model that eval has measured. REPO is owner/name.
    """
    from ..model_cards.card import CARD
    from ..model_cards.evidence import load_evidence
    from ..model_cards.publish import gather, publish
    from ..model_cards.upload import Destination

    to, evidence = Destination(repo, private, tag), load_evidence(folder, report)
    if not dry_run:
        click.echo(publish(evidence, to, below_bar, licence))
        return
    files = gather(evidence, repo, below_bar)
    click.echo(files[CARD])
    sizes = {
        name: len(body) if isinstance(body, bytes) else body.stat().st_size for name, body in files.items()
    }
    listing = ", ".join(f"{name} ({size:,} bytes)" for name, size in sizes.items())
    click.echo(f"Nothing was sent. {repo} would get {listing}, and the base's licence files.", err=True)
