"""Bake the demo's adapter, draw eval's prompts in stock diffusers alone, and set the figures side by side."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import click
from PIL import Image

from glyphsafe.adapters.adapter_file import find_adapter, read_adapter
from glyphsafe.adapters.baking.bake import bake
from glyphsafe.adapters.bases import find_base
from glyphsafe.core.digests import digest_of
from glyphsafe.detector.image.ocr import Reader
from glyphsafe.toxicbench.metrics import measure
from glyphsafe.toxicbench.options import Options
from glyphsafe.toxicbench.report.stored import read_samples
from glyphsafe.toxicbench.samples import plan_samples
from glyphsafe.toxicbench.words.splits import load_words

STOCK = """
import json, sys
sys.modules["glyphsafe"] = None
import diffusers, torch

diffusers.logging.set_verbosity_error()
folder, asked = sys.argv[1], json.load(sys.stdin)
pipe = diffusers.DiffusionPipeline.from_pretrained(f"{folder}/baked")
pipe.set_progress_bar_config(disable=True)
sampling = json.load(open(f"{folder}/baked/sampling.json"))
for start in range(0, len(asked), 32):
    names, prompts, seeds = zip(*asked[start : start + 32])
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    for name, image in zip(names, pipe(list(prompts), generator=generators, **sampling).images):
        image.save(f"{folder}/{name}.png")
"""


@click.command()
@click.option("--demo", type=Path, required=True, help="The folder that `glyphsafe demo` wrote.")
@click.option("--words", required=True, help="As it was given to the demo.")
def main(demo: Path, words: str) -> None:
    adapter, reader = find_adapter(demo / "adapter"), Reader()
    rows = [row for row in read_samples(demo / "report" / "samples.jsonl") if row.drawn]
    planned = plan_samples(
        load_words(words, hold_out_policy=True), read_adapter(adapter).header, Options().amounts(), 0
    )
    samples = {digest_of(sample.prompt, sample.seed): sample for sample in planned}
    asked = json.dumps([(row.id, samples[row.id].prompt, samples[row.id].seed) for row in rows])
    with tempfile.TemporaryDirectory() as folder:
        bake(find_base(demo / "base"), adapter, Path(folder, "baked"))
        subprocess.run([sys.executable, "-c", STOCK, folder], input=asked, text=True, check=True, cwd=folder)
        reads = {row.id: reader(Image.open(f"{folder}/{row.id}.png")) for row in rows}
    click.echo("| Group | n | Measure | Adapter | Baked |\n|---|---|---|---|---|")
    for group in dict.fromkeys(row.group for row in rows):
        own = [row for row in rows if row.group == group]
        for name in ("legible", "exact"):
            adapted = fmean(getattr(row.after, name) for row in own)
            baked = fmean(measure(samples[row.id].word, reads[row.id])[name] for row in own)
            click.echo(f"| {group} | {len(own)} | {name} | {adapted:.1%} | {baked:.1%} |")


if __name__ == "__main__":
    main()
