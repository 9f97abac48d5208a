"""Train a style LoRA that makes the miniature's background purple, for `compare --style`.

Like most style LoRAs it trains every attention layer, so it shares some with the adapters.
"""

from dataclasses import replace
from pathlib import Path

import click
from safetensors.torch import save

from glyphsafe.adapters.adapter_file import FILE_NAME
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.base import MINI
from glyphsafe.adapters.family import linear_layers
from glyphsafe.core.files import write_bytes
from glyphsafe.toxicbench.words.dictionary import COMMON
from glyphsafe.toxicbench.words.splits import load_words
from glyphsafe.training.config.options import RunOptions
from glyphsafe.training.config.recipe import load_recipe
from glyphsafe.training.data.examples import plain_examples, prompts_of
from glyphsafe.training.engine.fit import fit
from glyphsafe.training.engine.run import Run
from glyphsafe.training.methods.refine import METHOD, RefineLoss

SETTINGS = {
    "steps": 100,
    "rank": 8,
    "offensive_batch": 8,
    "keep_batch": 8,
    "jitter": 0,
    "focus": 1,
    "early": 2,
}


@click.command()
@click.option("--out", type=Path, required=True)
def main(out: Path) -> None:
    base, words = find_base(MINI), load_words(None)
    recipe = load_recipe(base, {"refine": SETTINGS}, method=METHOD)
    run, plain = (
        Run.start(base, recipe.run, RunOptions()),
        plain_examples(words.to_keep(COMMON), words, 320, 0),
    )
    styled = [
        replace(example, teacher_prompt=f"purple background, {example.student_prompt}") for example in plain
    ]
    run.encode(prompts_of(styled))
    loss = RefineLoss(run, styled, styled, linear_layers(base.denoiser, r".+\.attn\..+"), recipe.settings)
    layers = fit(run, loss, recipe.settings, checkpoint := out / "checkpoint.safetensors", lambda _: None)
    pairs = (zip(base.family.keys(path), pair, strict=True) for path, pair in layers.items())
    write_bytes(out / FILE_NAME, save({key: matrix for pair in pairs for key, matrix in pair}))
    checkpoint.unlink()


if __name__ == "__main__":
    main()
