"""`glyphsafe pull` fetches an adapter from the Hub."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import click

from ..core.errors import GlyphsafeError


@click.command()
@click.argument("repo")
@click.option("--revision", help="A tag or a commit. The same as REPO@REVISION. [default: main]")
def pull(repo: str, revision: str | None) -> None:
    """Download an adapter from the Hugging Face Hub.

    Checks the file against its published report, and prints its path. REPO then also works offline.
    """
    from ..adapters.hub import fetch_adapter

    if revision and "@" in repo:
        raise GlyphsafeError("Give the revision after @, or as --revision, but not both.")
    path = fetch_adapter(f"{repo}@{revision}" if revision else repo)
    click.echo("\n".join(_describe(path, repo.strip().partition("@")[0])), err=True)
    click.echo(path)


def _describe(path: Path, repo: str) -> Iterator[str]:
    from huggingface_hub import errors, hf_hub_download

    from ..adapters.adapter_file import read_adapter
    from ..adapters.hub import hub_advice
    from ..model_cards.evidence import load_evidence
    from ..toxicbench.report.bar import misses
    from ..toxicbench.report.write import REPORT

    adapter, commit, file = read_adapter(path), path.parent.name, None
    yield f"A {adapter.family.title} adapter of {len(adapter.layers)} layers, for {adapter.header.base!r}."
    with hub_advice(repo), suppress(errors.EntryNotFoundError):
        file = Path(hf_hub_download(repo, REPORT, revision=commit))
    if file:
        report = load_evidence(path, file).report
        if missed := misses(report):
            yield f"Measured on {report.measured_on!r}, it misses the release bar: {'; '.join(missed)}."
        else:
            caveat = "" if report.new_offensive else ", though new offensive text was not looked for"
            yield f"Measured on {report.measured_on!r}, it meets the release bar{caveat}."
        if report.planned:
            yield f"That evaluation stopped early, after {report.prompts} of {report.planned} prompts."
    else:
        yield "It has no report that could be downloaded, so its effect is unknown."
    yield f"To pin these weights, use {repo}@{commit}"
