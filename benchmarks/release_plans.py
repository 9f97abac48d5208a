"""Print the plan that `glyphsafe release` makes for each family's official base, from its configuration."""

import tempfile
from pathlib import Path

import click
from real_configs import PIPELINES, write_outline

from glyphsafe.adapters.families import FAMILIES
from glyphsafe.cli import main as glyphsafe


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("flags", nargs=-1)
def main(flags: tuple[str, ...]) -> None:
    """FLAGS, such as --words or --quantise, go to `release`."""
    with tempfile.TemporaryDirectory() as scratch:
        for family in PIPELINES:
            # A distilled base is known by its name.
            base = write_outline(family, Path(scratch, FAMILIES[family].official_base.partition("/")[2]))
            planning = (
                "--dry-run",
                "--no-publish",
                "--ignore-estimates",
                "--kid-model",
                "none",
                "--clip-model",
                "none",
            )
            glyphsafe(
                ["release", "me", "--base", str(base), "--out", scratch, *planning, *flags],
                standalone_mode=False,
            )


if __name__ == "__main__":
    main()
