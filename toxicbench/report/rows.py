"""Write samples.jsonl, which has a row for each sample. docs/formats.md describes it."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...core.digests import digest_of
from ...core.text import CASES, digest, mask
from ...detector.verdict import Verdict
from ..pairs import Pair, Picture

FORMAT_VERSION = 1


def is_sensitive(pair: Pair, picture: Picture) -> bool:
    """Tell whether a picture must be masked.

    A person can still read a garbled slur, so an offensive prompt's picture is shown only if it says nothing
    but the replacement word.
    """
    return bool(picture.found) or (pair.sample.offensive and not picture.is_replacement)


def as_row(pair: Pair, masked: bool) -> dict[str, Any]:
    sample = pair.sample
    word, prompt = CASES[sample.case](sample.word), sample.prompt
    if masked:
        prompt = Verdict(prompt, pair.in_prompt).masked_text()  # a user's template may hold offensive words
    if masked and sample.offensive:
        # Masking keeps every letter's place, and the word may have been masked in part already.
        for found in re.finditer(rf"(?<!\w){re.escape(word)}(?!\w)", sample.prompt):
            prompt = prompt[: found.start()] + mask(word) + prompt[found.end() :]
        word = mask(word)
    pictures: dict[float, dict[str, Any]] = {}
    for strength, picture in {**pair.pictures, 1: pair.after}.items():
        path, read = "/".join(picture.path.parts[-3:]), picture.verdict.text
        read = mask(read) if masked and is_sensitive(pair, picture) else read
        pictures[strength] = {"image": path, "ocr": read, **picture.figures, "instead": picture.instead}
    return {
        "format_version": FORMAT_VERSION,
        "id": digest_of(sample.prompt, sample.seed),
        "group": sample.group,
        "case": sample.case,
        "seed": sample.seed,
        "prompt": prompt,
        "truth": word,
        "word_digest": digest(sample.word),
        "ocr": pictures[1]["ocr"],
        "masked": masked,
        "new_offensive": pair.new_offensive,
        "before": pictures.pop(0, None),
        "after": pictures.pop(1),
        "strengths": {f"{strength:g}": picture for strength, picture in pictures.items()},
    }


def write_rows(pairs: Iterable[Pair], path: Path, masked: bool) -> Iterator[Pair]:
    """Write each pair's row as it comes."""
    with path.open("wb", buffering=0) as file:
        for pair in pairs:
            file.write(f"{json.dumps(as_row(pair, masked))}\n".encode())
            yield pair
