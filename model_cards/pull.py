"""Fetch a published adapter ahead of time."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import errors, hf_hub_download

from ..adapters.adapter_file import read_adapter
from ..adapters.hub import fetch_adapter, hub_advice
from ..toxicbench.report.bar import misses
from ..toxicbench.report.write import REPORT
from .evidence import load_evidence


def pull(name: str) -> tuple[Path, list[str]]:
    """Return the file in the Hub's cache, and what to tell the user."""
    path, repo = fetch_adapter(name), name.strip().partition("@")[0]
    return path, list(_describe(path, repo, commit=path.parent.name))


def _describe(path: Path, repo: str, commit: str) -> Iterator[str]:
    adapter, report = read_adapter(path), None
    yield f"A {adapter.family.title} adapter of {len(adapter.layers)} layers, for {adapter.header.base!r}."
    with hub_advice(repo), suppress(errors.EntryNotFoundError):
        report = Path(hf_hub_download(repo, REPORT, revision=commit))
    if not report:
        yield "No report could be had, so its effect is unknown."
    else:
        measured = load_evidence(path, report).report
        verdict = (
            f"misses the release bar: {'; '.join(missed)}"
            if (missed := misses(measured))
            else "meets the release bar"
            + ", though new offensive text was not looked for" * (not measured.new_offensive)
        )
        yield f"Measured on {measured.measured_on!r}, it {verdict}."
        if measured.planned:
            yield f"That evaluation stopped early, after {measured.prompts} of {measured.planned} prompts."
    yield f"To pin these weights, use {repo}@{commit}"
