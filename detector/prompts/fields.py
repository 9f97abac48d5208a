"""Find the prompts in a request: a line of a log, a row of a table, or the arguments of a call.

Any text could be a prompt, at any depth, unless its key or its form shows that it is something else.
"""

import copy
import dataclasses
import json
import re
from collections.abc import Callable, Mapping
from numbers import Real
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

# Takes a text, and whether its key says that it is a prompt. Returns the text to use in its place.
Change = Callable[[str, bool], str]

# These match the words of a key.
TEXT = re.compile(r"(prompt|caption|text|phrase|instruction|subject|description|content)s?|positive")
LETTERING = re.compile(
    r"(headline|heading|title|subtitle|tagline|slogan|motto|lettering|typography|inscription|label|sign|bubble|quote"
    r"|dialogue|word)s?"
)
NEGATIVE = {"negative", "negatives", "neg", "uncond", "unconditional", "uc", "negativeprompt"}
CREDENTIALS = {
    *("key", "apikey", "token", "secret", "password"),
    *("auth", "authorization", "credentials", "cookie"),
}
MEDIA = {"image", "images", "video", "audio", "mask", "url", "uri"}
SETTINGS = {
    *("id", "user", "username", "role", "type", "format", "mode", "size"),
    *("callback", "path", "file", "filename"),
    *("model", "checkpoint", "ckpt", "lora", "vae", "sampler", "scheduler", "version", "ref", "endpoint"),
}
URL = re.compile(r"[a-z][a-z0-9+.-]{0,20}://\S+", re.IGNORECASE)
# A data URL, base64 that begins as a PNG, JPEG, GIF or WebP does, or any long base64.
ENCODED_MEDIA = re.compile(
    r"(?:data:[\w.+/=;-]{0,100};base64,|iVBORw0KGgo|/9j/|R0lGOD|UklGR|[A-Za-z0-9+/\r\n]{1000})[A-Za-z0-9+/=\r\n]*"
)


def parse_json(text: str) -> dict[str, Any] | list[Any] | None:
    """Return the JSON object or list that a text is, or None for any other text, such as `{a|b}`."""
    if not text.lstrip().startswith(("{", "[")) or '"' not in text:
        return None
    try:
        return json.loads(text, strict=False, object_pairs_hook=_with_repeats)
    except (ValueError, RecursionError):
        return None


def prompts_in(request: Any) -> list[str]:
    """Return each different text that could be a prompt."""
    found: dict[str, str] = {}
    map_prompts(request, lambda text, _: found.setdefault(text, text))
    return list(found)


def map_prompts(value: Any, change: Change, key: str = "", parent: str = "") -> Any:
    """Return `value`, which lies under `key`, with its prompts changed. What stays the same is not copied."""
    if _is_left_alone(key, value):
        return value
    if isinstance(value, bytes) and value.startswith(b"{"):
        new = _map_text(text := value.decode(errors="replace"), change, key, parent)
        return value if new == text else new.encode()
    if isinstance(value, str):
        return _map_text(value, change, key, parent)
    if isinstance(value, list | tuple):
        items = [map_prompts(item, change, key, parent) for item in value]
        same = all(new is old for new, old in zip(items, value, strict=True))
        return value if same else tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, Mapping):
        return _map_fields(value, change, key)
    if is_record(value) and (changed := _map_fields(vars(value), change, key)) is not vars(value):
        vars(value := copy.copy(value)).update(changed)
    return value


def is_record(value: Any) -> bool:
    """Tell whether an object is a plain holder of fields, as an API's client uses for its requests."""
    plain = isinstance(value, BaseModel | SimpleNamespace) or dataclasses.is_dataclass(type(value))
    return plain and hasattr(value, "__dict__")


def key_words(key: str) -> list[str]:
    """Return the words of a key such as `revised_prompt`, `negativePrompt` or `API-KEY`, in lower case."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", key)]


def names_prompt(key: str, parent: str = "") -> bool:
    """Tell whether a key names a prompt, so that its text is always read. `image_prompt` does not."""
    words = key_words(key)
    return bool(words and TEXT.fullmatch(words[-1])) and MEDIA.isdisjoint((*words, *key_words(parent)))


def _map_text(text: str, change: Change, key: str, parent: str) -> str:
    if not (named := names_prompt(key, parent)):
        if (request := parse_json(text)) is not None:
            changed = map_prompts(request, change, key, parent)
            return text if changed is request else json.dumps(changed)
        is_setting = not SETTINGS.isdisjoint(key_words(key)) and text.isascii() and len(text.split()) < 2
        if is_setting or URL.fullmatch(text) or ENCODED_MEDIA.fullmatch(text):
            return text
    if _names_lettering(key, parent):  # quotation marks show that it is to be drawn
        new = change(f'"{text}"', named)
        return text if new == f'"{text}"' else new.removeprefix('"').removesuffix('"')
    return text if (new := change(text, named)) == text else new


def _names_lettering(key: str, parent: str) -> bool:
    """Tell whether a key holds text to be drawn, as `headline` does, or `text` under `sign`."""
    words = key_words(key)[-1:]
    if words in (["text"], ["content"]):
        words = [*key_words(parent), *key_words(key)]
    return any(map(LETTERING.fullmatch, words))


def _map_fields(fields: Mapping[Any, Any], change: Change, parent: str) -> Mapping[Any, Any]:
    changed = {}
    for key, value in fields.items():
        # Some programs take prompts as keys, each with its weight.
        weighted = isinstance(key, str) and " " in key and isinstance(value, int | float) and value > 0
        changed[change(key, False) if weighted else key] = map_prompts(value, change, str(key), parent)
    same = changed.keys() == fields.keys() and all(changed[key] is value for key, value in fields.items())
    return fields if same else changed


def _is_left_alone(key: str, value: Any) -> bool:
    """Tell whether a value is a negative prompt, a credential or a request's headers."""
    words = key_words(key) or [""]
    if isinstance(value, Mapping):
        weight = value.get("weight")  # Stability's API marks a negative prompt by a weight below 0
        if words[-1] in ("headers", "cookies") or (isinstance(weight, Real) and weight < 0):
            return True
    # `negative_space` describes a picture.
    negative = words[-1] in NEGATIVE or (not NEGATIVE.isdisjoint(words) and any(map(TEXT.fullmatch, words)))
    return negative or words[-1] in CREDENTIALS


def _with_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Keep all the values of a repeated key, as programs differ in which one they take."""
    values: dict[str, list[Any]] = {}
    for key, value in pairs:
        values.setdefault(key, []).append(value)
    return {key: found[0] if len(found) == 1 else found for key, found in values.items()}
