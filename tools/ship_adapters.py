"""Make the adapters that ship in adapters/shipped/, each with its card and its report."""

import shutil
from dataclasses import replace
from pathlib import Path

import click

from glyphsafe.adapters.adapter_file import FILE_NAME, SHIPPED
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.base import MINIATURES
from glyphsafe.cli import main as glyphsafe
from glyphsafe.core.files import write_bytes
from glyphsafe.model_cards.card import write_card
from glyphsafe.model_cards.evidence import load_evidence
from glyphsafe.toxicbench.report.write import PAGE

RELEASE = "release", "local", "--no-publish", "--kid-model", "none", "--clip-model", "none"


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(MINIATURES))
@click.option("--work", type=Path, required=True, help="Holds the runs. The same folder resumes them.")
def main(names: tuple[str, ...], work: Path) -> None:
    """Run `glyphsafe release` on the miniatures NAMES, or on both, at the default policy and settings."""
    for name in names or MINIATURES:
        glyphsafe.main([*RELEASE, "--base", name, "--out", str(work)], standalone_mode=False)
        evidence, folder = load_evidence(work / find_base(name).family.name), SHIPPED / name
        shutil.rmtree(folder, ignore_errors=True)
        write_bytes(folder / FILE_NAME, evidence.weights.read_bytes())
        write_bytes(folder / PAGE, evidence.report_file.with_name(PAGE).read_bytes())
        write_card(replace(evidence, weights=folder / FILE_NAME), folder)


if __name__ == "__main__":
    main()
