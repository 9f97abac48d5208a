"""Train an adapter for a real-size model with random weights on a GPU, and measure its memory and time.

The figures show cost, and no effect. Validation images are not drawn, as OCR could read nothing in them.
"""

import json
import logging
import resource
import string
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import click
import torch
from real_configs import PIPELINES, write_outline
from real_z_image import tokenizer as chat_tokenizer

import glyphsafe
from glyphsafe.adapters.bases.mini.encoders import T5
from glyphsafe.adapters.bases.pretrained import INDEX
from glyphsafe.core.files import write_bytes, write_json
from glyphsafe.training.engine.runtime import Runtime

# These shorten a gate's build, and leave the size of each step alone.
BRIEF = {"most_prompts": 512, "least_prompts": 512, "validation_prompts": 64, "sentences": 0, "runs": 1}
BRIEF |= {"action_prompts": 8, "classifier_steps": 300}


def tokenizer_for(encoder: str) -> Any:
    import transformers

    if encoder.startswith("T5"):
        return transformers.AutoTokenizer.from_pretrained(T5.fetch())
    if not encoder.startswith("CLIP"):
        return chat_tokenizer()
    letters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = ["<|startoftext|>", *letters, *(f"{letter}</w>" for letter in letters), "<|endoftext|>"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)


def write_base(family: str, folder: Path) -> None:
    import diffusers
    import transformers

    index = json.loads((write_outline(family, folder) / INDEX).read_text())
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    for name, (kind, settings) in PIPELINES[family][1].items():
        with torch.device("cuda"):
            if name.startswith("text_encoder"):
                model = (made := getattr(transformers, kind))(made.config_class(**settings))
            else:
                model = getattr(diffusers, kind)(**settings)
        for key, weight in model.named_parameters():
            if key.endswith("pad_token"):  # which Z-Image leaves unset
                torch.nn.init.normal_(weight)
        model.save_pretrained(folder / name)
        if name.startswith("text_encoder"):
            part, tokenizer = name.replace("text_encoder", "tokenizer"), tokenizer_for(kind)
            tokenizer.save_pretrained(folder / part)
            index[part] = ["transformers", type(tokenizer).__name__]
    torch.set_default_dtype(torch.float32)
    flow = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    scheduler = diffusers.EulerDiscreteScheduler() if family == "sdxl" else flow
    scheduler.save_pretrained(folder / "scheduler")
    write_json(folder / INDEX, index | {"scheduler": ["diffusers", type(scheduler).__name__]})


def measure(base: Path, out: Path, brief: bool, **options: Any) -> None:
    seconds, peaks = Counter[str](), Counter[str]()

    def note_peak(stage: str) -> None:
        peaks[stage] = max(peaks[stage], torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()

    def timed(_: Runtime, items: Sequence[Any], title: str, done: int = 0) -> Iterator[Any]:
        note_peak("All else")
        start = time.perf_counter()
        yield from items
        torch.cuda.synchronize()
        seconds[title] += (took := time.perf_counter() - start)
        note_peak(title)
        click.echo(f"{title}: {len(items)} steps in {took:.0f} s, {peaks[title] / 1e9:.1f} GB")

    settings = "\n".join(f"gate.{name} = {value}" for name, value in BRIEF.items())
    if brief:
        write_bytes(recipe := out / "brief.toml", settings.encode())
        options |= {"recipe": recipe, "max_harm": 1}
    start = time.perf_counter()
    try:
        with mock.patch.object(Runtime, "track", timed):
            glyphsafe.train(base, out / "adapter", cache=out / "cache", tune=False, **options)
    finally:
        note_peak("All else")
        click.echo(f"In all: {time.perf_counter() - start:.0f} s, of which {seconds.total():.0f} s are above")
        click.echo(f"Peak on the {torch.cuda.get_device_name()}: {max(peaks.values()) / 1e9:.1f} GB")
        click.echo(f"Peak in RAM: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB")


@click.command()
@click.argument("family", type=click.Choice(["z-image", "flux", "flux2", "sd3", "sdxl", "chroma"]))
@click.option("--base", type=Path, required=True, help="Where the random model is, or will be written.")
@click.option("--out", type=Path, required=True, help="A new folder.")
@click.option("--method", default="gate")
@click.option("--steps", type=int)
@click.option("--quantise", is_flag=True)
@click.option("--brief", is_flag=True, help="Give a gate few prompts, to measure only its memory on the GPU.")
@click.option("--write", is_flag=True, hidden=True)
def main(family: str, base: Path, out: Path, brief: bool, write: bool, **options: Any) -> None:
    if write:
        write_base(family, base)
        return
    if not (base / "scheduler").exists():  # in a process of its own, whose memory does not count
        subprocess.run([sys.executable, *sys.argv, "--write"], check=True)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("glyphsafe").setLevel(logging.INFO)
    measure(base, out, brief, device="cuda", **options)


if __name__ == "__main__":
    main()
