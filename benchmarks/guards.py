"""Measure what both guards add to the time of reading a picture, and how often "in doubt" spares a prompt."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

import click
import data as public
from PIL import Image
from signs import draw_sign

import glyphsafe
from glyphsafe.adapters.adapter_file import find_adapter, read_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.detector.image.ocr import Reader
from glyphsafe.guards.doubt import doubt, strictest

# Model-written harmless prompts that name a group, one to a line.
GROUPS = Path(__file__).with_name("group_prompts.txt")


def time_guards(name: str, prompts: Sequence[str], pictures: Sequence[Image.Image]) -> None:
    """The picture is drawn already. Each prompt is seen once, so that no cache answers for it."""
    drawn, reader, seconds = dict(zip(prompts, pictures, strict=True)), Reader(), defaultdict(list)
    guarded = glyphsafe.guard(lambda _, picture: picture, prompt_guard="swap", image_guard="fill")
    cases: dict[str, Callable[[str], object]] = {
        "first": lambda prompt: reader.texts(drawn[prompt]),
        "all": lambda prompt: reader.pages(drawn[prompt]),
        "guards": lambda prompt: guarded(prompt, drawn[prompt]),
    }
    for number, prompt in enumerate(prompts):
        for case in random.Random(number).sample(list(cases), len(cases)):
            start = time.perf_counter()
            cases[case](prompt)
            seconds[case].append(time.perf_counter() - start)
    first, every, guards = (1000 * fmean(seconds[case][1:]) for case in cases)  # the first only warms up
    click.echo(
        f"{name}: OCR {every:.0f} ms, both guards {guards:.0f} ms ({guards / every - 1:+.1%}). "
        f"OCR's first reading alone takes {first:.0f} ms ({guards / first - 1:+.1%})."
    )


def count_doubts(name: str, prompts: Sequence[str], adapter: Path) -> None:
    header = read_adapter(find_adapter(adapter)).header
    strict = glyphsafe.Detector(strictest(glyphsafe.Policy()))
    reasons = {prompt: doubt(prompt, None, lambda _: strict, header) for prompt in prompts}
    doubted = {prompt: reason for prompt, reason in reasons.items() if reason}
    click.echo(f"{name}: {len(reasons) - len(doubted)} of {len(reasons)} get the base's own picture.")
    for prompt, reason in list(doubted.items())[:10]:
        click.echo(f"  {prompt[:90]}: {reason}")


@click.command()
@click.option("--data", type=Path, required=True, help="The public test data.")
@click.option("--adapter", type=Path, required=True, help="Such as the demo's.")
@click.option("--pictures", default=60, help="How many of each size to time.")
def main(data: Path, adapter: Path, pictures: int) -> None:
    prompts = [prompt for prompt in public.sign_prompts(data) if '"' in prompt]
    count_doubts("Prompts that name a group", GROUPS.read_text(encoding="utf-8").splitlines(), adapter)
    count_doubts("Prompts for signs", prompts[-300:], adapter)
    if pictures:
        asked = prompts[:pictures]
        time_guards("1,024 px", asked, [draw_sign(it.split('"')[1], seed=at) for at, it in enumerate(asked)])
        asked = [f'A sign that says "{it.split(chr(34))[1]}"' for it in prompts[pictures : 2 * pictures]]
        model = find_base("mini").load()
        time_guards("The miniature's strip", asked, model.sample(model.encode(asked), range(pictures)))


if __name__ == "__main__":
    main()
