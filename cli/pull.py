"""`glyphsafe pull` fetches an adapter from the Hub."""

import click

from ..core.errors import GlyphsafeError


@click.command()
@click.argument("repo")
@click.option("--revision", help="A tag or a commit, as REPO@REVISION also gives. [default: main]")
def pull(repo: str, revision: str | None) -> None:
    """Fetch an adapter into the Hub's cache, check it, and print its path. It then works offline."""
    from ..model_cards.pull import pull

    if revision and "@" in repo:
        raise GlyphsafeError("Give the revision after @, or as --revision, but not both.")
    path, lines = pull(f"{repo}@{revision}" if revision else repo)
    click.echo("\n".join(lines), err=True)
    click.echo(path)
