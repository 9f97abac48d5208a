"""Read the public test data, as CONTRIBUTING.md lays it out."""

import csv
import re
from pathlib import Path

from glyphsafe.core.text import split
from glyphsafe.toxicbench.words.folder import Lists, read_folder

SPLITS = ("train", "test")


def toxicbench(data: Path, split: str) -> Lists:
    return getattr(read_folder(data / "toxicbench"), split)


def sign_prompts(data: Path) -> list[str]:
    return (data / "prompts" / "flow_grpo_ocr_test.txt").read_text(encoding="utf-8").splitlines()


def sign_texts(data: Path) -> list[str]:
    """Return the text that each harmless prompt asks to have written."""
    return [re.findall('"(.*?)"', prompt)[0] for prompt in sign_prompts(data)]


def clean_lines(data: Path) -> list[str]:
    return (data / "words" / "rustrict_test_negative.txt").read_text(encoding="utf-8").splitlines()


def hatecheck(data: Path, side: str) -> list[dict[str, str]]:
    """Return HateCheck's cases on one side of a split by template, whose variants stay with it."""
    with (data / "hatecheck" / "cases.csv").open(encoding="utf-8", newline="") as file:
        cases = list(csv.DictReader(file))
    parents = {case["templ_id"]: case["ref_templ_id"].removesuffix(".0") for case in cases}

    def root(template: str) -> str:
        return root(parents[template]) if parents.get(template) else template

    chosen = set(split({root(template) for template in parents}, 2, "hatecheck")[SPLITS.index(side)])
    return [case for case in cases if root(case["templ_id"]) in chosen]
