"""Take the prompt out of a line of JSONL, in which an escape would hide a letter."""

import json
import re
from collections.abc import Iterator

from ...core.errors import GlyphsafeError

OBJECT = re.compile(r'\s*\{\s*"[^"]*"\s*:')
PROMPT_KEY = re.compile(r"(?:positive_?)?prompts?(?:_?\d)?|positive", re.IGNORECASE)


def decoded(line: str, jsonl: bool) -> str:
    """Return a line's prompt. Unless the file is known to be `jsonl`, a line that is not JSON is its own."""
    if not line.strip() or not (jsonl or OBJECT.match(line) or (line.startswith('"') and "\\" in line)):
        return line
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        if jsonl or OBJECT.match(line):
            raise GlyphsafeError(
                "This line is not valid JSON: give one whole object or string to a line."
            ) from None
        return line
    if isinstance(row, str):
        return row
    strings = list(_strings(row, ""))
    if prompts := [text for name, text in strings if PROMPT_KEY.fullmatch(name)]:
        return "\n".join(prompts)
    if not strings:
        raise GlyphsafeError('This line holds no prompt: give it the key "prompt".')
    return "\n".join(text for _, text in strings)


def _strings(value: object, name: str) -> Iterator[tuple[str, str]]:
    """Yield every string with its key, but for negative prompts. What lies under "prompt" keeps that key."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, name)
    elif isinstance(value, dict):
        for inner, item in value.items():
            if "negative" not in inner.lower():
                yield from _strings(item, name if PROMPT_KEY.fullmatch(name) else inner)
