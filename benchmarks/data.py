"""Read the public test data, as CONTRIBUTING.md lays it out."""

import csv
import json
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


def hatecheck(data: Path, side: str, language: str = "english") -> list[dict[str, str]]:
    """Return HateCheck's cases on one side of a split by template.

    A template's variants and translations stay with it.
    """
    english = rows(data / "hatecheck" / "cases.csv")
    cases = english if language == "english" else rows(data / "hatecheck" / f"{language}.csv")
    parents = {case["templ_id"]: case["ref_templ_id"].removesuffix(".0") for case in english}

    def root(template: str) -> str:
        return root(parents[template]) if parents.get(template) else template

    chosen = set(split({root(case["templ_id"]) for case in cases}, 2, "hatecheck")[SPLITS.index(side)])
    return [case for case in cases if root(case["templ_id"]) in chosen]


def surge(data: Path, side: str) -> list[str]:
    """Return the strong and severe terms of Surge's list, on one side of a split."""
    terms = strong_terms(rows(data / "words" / "surge_profanity_en.csv"))
    return list(split(terms, 2, "surge")[SPLITS.index(side)])


def strong_terms(graded: list[dict[str, str]]) -> set[str]:
    return {row["text"] for row in graded if row["severity_description"] in ("Strong", "Severe")}


def long_prompts(data: Path, code: str) -> list[str]:
    lines = (data / "prompts" / f"longtext_{code}.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["prompt"] for line in lines]


def rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
