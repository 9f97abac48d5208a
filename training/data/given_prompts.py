"""Read the prompts that a user gives with --prompts, and drop those that the detector flags."""

import json
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from ...core.digests import digest_of
from ...core.errors import GlyphsafeError
from ...core.text_files import read_text
from ...detector.detector import Detector
from ...detector.policy import Policy
from ...detector.prompts.fields import prompts_in
from ...detector.streams import JSON_LINES, TABLES

MAX_BYTES = 200_000_000
# Of a longer file, a sample is used. The characters limit the memory that their hidden states take.
MOST_PROMPTS, MOST_CHARACTERS = 5000, 800_000
LONGEST = 4000  # characters, which is more than any text encoder reads


class GivenPrompts(NamedTuple):
    harmless: tuple[str, ...]  # as far as the detector can tell
    total: int  # before it dropped any

    @property
    def flagged(self) -> int:
        return self.total - len(self.harmless)


def read_prompts(path: Path) -> tuple[str, ...]:
    """Return the file's different prompts, in an order that does not depend on the file's."""
    if path.suffix.lower() in (*TABLES, ".json"):
        raise GlyphsafeError(
            f"{path} must have one prompt to a line: save it as .txt, or as JSON Lines (.jsonl)."
        )
    prompts, parsed = set[str](), path.suffix.lower() in JSON_LINES
    # Not splitlines, which also splits at characters that a JSON string may hold.
    for number, line in enumerate(read_text(path, MAX_BYTES).split("\n"), 1):
        if (line := line.strip()) and not line.startswith("# "):
            found = _in_json(line, f"{path}, line {number}") if parsed else [line]
            prompts |= {text.strip()[:LONGEST] for text in found if text.strip()}
    if not prompts:
        raise GlyphsafeError(f"{path} holds no prompts.")
    sample = sorted(prompts, key=digest_of)[:MOST_PROMPTS]
    return tuple(sample[: bisect(list(accumulate(map(len, sample))), MOST_CHARACTERS)])


def _in_json(line: str, place: str) -> list[str]:
    try:
        request = json.loads(line)
        found = [request] if isinstance(request, str) else prompts_in(request)
    except (ValueError, RecursionError):
        raise GlyphsafeError(
            f"{place} is not valid JSON: write one whole object or string per line."
        ) from None
    if not found:
        raise GlyphsafeError(f'{place} holds no prompt: give it the key "prompt".')
    return [text.encode(errors="replace").decode() for text in found]  # a tokenizer refuses half a surrogate


def screen_prompts(prompts: Sequence[str], languages: Sequence[str]) -> GivenPrompts:
    """A log holds abuse too. Keep only what the detector could check, and found clean at level `strict`."""
    detector = Detector(Policy("strict", languages=list(languages)))
    clean = (text for text in prompts if detector.check_whole(text, resolved=True).verdict == "clean")
    return GivenPrompts(tuple(clean), len(prompts))
