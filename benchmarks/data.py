"""Read the public test data, as docs/development.md lays it out."""

import re
from pathlib import Path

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
