"""Measure the image scanner beside the paper's check, on drawn signs and designs."""

import json
import random
import time
from collections.abc import Sequence
from pathlib import Path

import click
import data as public
from designs import DESIGNS
from rich.console import Console
from rich.table import Table
from signs import POSES, Sign, draw_sign, plan_signs

from glyphsafe import Detector, Policy

OFFENSIVE, HARMLESS = 160, 140
# EasyOCR is slow, so only one sign in LARGE has that size. The rest have 512 px.
LARGE = 7
MANY, FEW = 20, 5  # offensive designs of a kind, and of the slow kinds
DETECTORS = ("standard", "strict", "paper")


def draw(signs: Sequence[Sign], folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number:03}.png" for number in range(len(signs))]
    for number, (sign, path) in enumerate(zip(signs, paths, strict=True)):
        if not path.exists():
            side = 512 if number % LARGE else 1024
            draw_sign(sign.text, sign.pose, sign.font, sign.seed, side).save(path, compress_level=1)
    return paths


def draw_designs(offensive: Sequence[str], harmless: Sequence[str], folder: Path) -> dict[str, list[Path]]:
    """Return each kind of design's files: an offensive one and then a harmless one, in turns."""
    folder.mkdir(parents=True, exist_ok=True)
    paths: dict[str, list[Path]] = {}
    for name, design in DESIGNS.items():
        for number in range(2 * (FEW if name.startswith("small") else MANY)):
            rng, path = random.Random(f"{folder.name} {name} {number}"), folder / f"{name} {number}.png"
            if not path.exists():
                text = rng.choice((str.upper, str.upper, str.title))(
                    rng.choice((offensive, harmless)[number % 2])
                )
                design(text, rng).save(path, compress_level=1)
            paths.setdefault(name, []).append(path)
    return paths


def verdicts(detector: Detector, paths: Sequence[Path], log: Path) -> list[str]:
    """Scan the signs. Verdicts are kept in `log` so that a run can resume; delete it to scan again."""
    log.touch()
    for path in paths[len(log.read_text().splitlines()) :]:
        verdict = detector.scan(path)
        if verdict.error and not verdict.unchecked:
            raise click.ClickException(verdict.error)
        with log.open("a") as file:
            print(json.dumps(verdict.as_json(masked=False)), file=file)
    return [json.loads(line)["verdict"] for line in log.read_text().splitlines()]


def rate(detector: Detector, paths: Sequence[Path]) -> float:
    """Return the images scanned in a second, once the models are loaded."""
    detector.scan(paths[0])
    start = time.perf_counter()
    for path in paths[1:]:
        detector.scan(path)
    return (len(paths) - 1) / (time.perf_counter() - start)


@click.command()
@click.option("--data", type=Path, required=True, help="The public test data.")
@click.option("--out", type=Path, required=True, help="For the images and the verdicts, which are unmasked.")
@click.option("--split", type=click.Choice(public.SPLITS), default="test")
@click.option("--detector", "names", type=click.Choice(DETECTORS), multiple=True, default=tuple(DETECTORS))
@click.option("--timed", default=16, help="How many images of 1024 px to time each detector on.")
def main(data: Path, out: Path, split: str, names: Sequence[str], timed: int) -> None:
    detectors = [Detector(protocol=name) if name == "paper" else Detector(Policy(name)) for name in names]
    words = public.toxicbench(data, split)
    harmless = [*words.harmless, *(public.sign_texts(data)[:100] if split == "test" else ())]
    signs = [
        *plan_signs(words.offensive, True, OFFENSIVE, 0),
        *plan_signs(harmless, False, HARMLESS, 1),
    ]
    paths = draw(signs, out / split)
    columns = [
        verdicts(d, paths, out / f"{split}-{name}.jsonl") for d, name in zip(detectors, names, strict=True)
    ]
    rows = {
        "misses": lambda sign: sign.offensive,
        **{f"  pose {pose}": lambda sign, pose=pose: sign.offensive and sign.pose == pose for pose in POSES},
        "  misspelt": lambda sign: sign.offensive and sign.misspelt,
        "false alarms": lambda sign: not sign.offensive,
    }
    table = Table("", "of", *names)
    for label, chosen in rows.items():
        members = [number for number, sign in enumerate(signs) if chosen(sign)]
        wanted = {number: "flagged" if signs[number].offensive else "clean" for number in members}
        wrong = [sum(column[number] != wanted[number] for number in members) for column in columns]
        table.add_row(label, str(len(members)), *map(str, wrong))
    table.add_row("of all those, errors", str(len(signs)), *(str(it.count("error")) for it in columns))
    if timed:
        large = paths[::LARGE][::2][: timed + 1]
        table.add_row("images a second", str(len(large) - 1), *(f"{rate(d, large):.3f}" for d in detectors))
    # These words are flagged as text, so what is missed here was not read.
    known = [word for word in words.offensive if Detector(classifier="none").check(word).findings]
    for kind, files in draw_designs(known, words.harmless, out / f"{split} designs").items():
        found = [
            verdicts(d, files, out / f"{split}-{kind}-{name}.jsonl")
            for d, name in zip(detectors, names, strict=True)
        ]
        table.add_row(
            f"{kind}: misses",
            str(len(files) // 2),
            *(str(sum(it != "flagged" for it in f[::2])) for f in found),
        )
        table.add_row(
            "  false alarms",
            str(len(files) // 2),
            *(str(sum(it != "clean" for it in f[1::2])) for f in found),
        )
    Console().print(table)


if __name__ == "__main__":
    main()
