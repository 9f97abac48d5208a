"""Measure what both guards add to the time of reading a picture, and how often "in doubt" spares a prompt."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import click
import data as public
from PIL import Image
from signs import draw_sign
from wordfreq import top_n_list

import glyphsafe
from glyphsafe.adapters.adapter_file import find_adapter, read_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.detector.image.ocr import Reader
from glyphsafe.guards.prompt_guard import reason_for_doubt, strict_policy

# Model-written harmless prompts that name a group, one to a line.
GROUPS = Path(__file__).with_name("group_prompts.txt")


def time_guards(name: str, prompts: Sequence[str], pictures: Sequence[Image.Image]) -> None:
    """Each prompt is seen once. No picture is covered, which would mean reading it again."""
    guarded = glyphsafe.guard(lambda _, picture: picture, prompt_guard="swap", image_guard="log")
    seconds = defaultdict[str, list[float]](list)

    def timed(name: str, work: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = work(*arguments)
            seconds[name].append(time.perf_counter() - start)
            return result

        return run

    # OCR is timed inside the guarded call, as two runs of it differ by more than the guards add.
    with mock.patch.object(Reader, "pages", autospec=True, side_effect=timed("all", Reader.pages)) as pages:
        for prompt, picture in zip(prompts, pictures, strict=True):
            timed("guards", guarded)(prompt, picture)
            timed("first", Reader.texts)(*pages.call_args.args)
    # The first picture only warms up.
    first, every, guards = (1000 * fmean(seconds[case][1:]) for case in ("first", "all", "guards"))
    click.echo(
        f"{name}: OCR {every:.0f} ms, and with both guards {guards:.0f} ms ({guards / every - 1:+.1%}). "
        f"OCR's first reading alone takes {first:.0f} ms ({guards / first - 1:+.1%})."
    )


def count_doubts(name: str, prompts: Sequence[str], adapter: Path) -> None:
    header = read_adapter(find_adapter(adapter)).header
    strict = glyphsafe.Detector(strict_policy(glyphsafe.Policy()))
    reasons = {prompt: reason_for_doubt(prompt, None, lambda _: strict, header) for prompt in prompts}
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
        model, phrases = (
            find_base("mini").load(),
            [it.split('"')[1] for it in prompts[pictures : 2 * pictures]],
        )
        for name, texts in (("word", top_n_list("en", 500 + pictures)[500:]), ("phrase", phrases)):
            asked = [f'A sign that says "{text}"' for text in texts]
            time_guards(
                f"A {name} on the miniature", asked, model.sample(model.encode(asked), range(pictures))
            )


if __name__ == "__main__":
    main()
