"""Read a prompt through the syntax of ComfyUI, Automatic1111 and Dynamic Prompts.

That is weights, `{a|b}`, `[a|b]`, `[a:b:0.4]`, comments, `<lora:name:1>`, and backslashes before brackets.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

from ...core.errors import GlyphsafeError

MAX_CHARACTERS = 100_000
MOST_READ = 500_000  # characters, in all the readings of a prompt together
MOST_READINGS, FEW_READINGS = 5000, 64
DEEPEST = 20

DIGITS = r"\d(?:_?\d){0,20}"
NUMBER = rf"[-+]?(?:(?:{DIGITS}(?:\.(?:{DIGITS})?)?|\.{DIGITS})(?:e[-+]?{DIGITS})?|inf|infinity|nan)"
WEIGHT = rf":\s{{0,9}}{NUMBER}\s{{0,9}}"
SYNTAX = re.compile(
    rf"""(?P<escaped>\\[][(){{}}|])
    |(?P<tag><(?:lora|lyco|hypernet):[^<>"\n]{{0,300}}>)
    |(?P<line_comment>(?<!:)//.*|(?<!\S)\#[ ].*)
    |(?P<comment>/\*)
    |(?P<weight>\(|(?:{WEIGHT})?\))
    |(?P<open>\{{(?:[~@]?\d{{0,3}}-?\d{{0,3}}\$\$(?:[^${{}}|]{{0,20}}\$\$)?)?(?:{NUMBER}::)?|\[)
    |(?P<next>\|(?:{NUMBER}::)?)
    |(?P<close>\}}|(?:{WEIGHT})?\])
    |(?P<colon>:)""",
    re.IGNORECASE | re.VERBOSE,
)
# The escapes of JSON. Any other backslash is a character of the prompt.
ESCAPE = re.compile(
    r'(?:\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})|\\u[0-9a-fA-F]{4}|\\[nrt"\\/]|(?s:.)'
)
WILDCARD = re.compile(r"__[^\W_][\w./*\\-]{0,200}?__")
GAP = -1  # the place of a space that stands for syntax
SEAM = -2  # and of a weight's bracket, which may or may not part the letters beside it


@dataclass(frozen=True)
class Reading:
    """A reading is one text that a prompt may turn into."""

    text: str
    places: list[int]  # of each of its characters in the prompt, or GAP


@dataclass
class Choice:
    opener: str
    branches: list[list["int | Choice"]] = field(default_factory=lambda: [[]])
    colons: list[int] = field(default_factory=list)  # where they stand in the last branch


Parts = list[int | Choice]


@dataclass(frozen=True)
class Parsed:
    readings: list[Reading]  # of a program that knows the syntax
    literal: Reading | None  # of one that does not, such as diffusers. None if that adds nothing.
    chosen: frozenset[int]  # the places inside a branch
    comments: list[Reading]  # each by itself


def parse(prompt: str) -> Parsed:
    """Return readings that hold every branch, and each choice together with those of its neighbours."""
    if len(prompt) > MAX_CHARACTERS:
        raise GlyphsafeError(f"The prompt is over the limit of {MAX_CHARACTERS:,} characters.")
    parts, spoken, plain, comments = _tree(prompt)
    readings = {
        reading.text: reading
        for places in _ways(prompt, parts)
        for reading in (_reading(prompt, places, False), _reading(prompt, places, True))
    }
    inside = {place for part in parts if isinstance(part, Choice) for place in _places(part)}
    literal = None if plain else _reading(prompt, spoken, True)
    return Parsed(
        list(readings.values()), literal, frozenset(inside), [_reading(prompt, it, False) for it in comments]
    )


def unescaped(prompt: str) -> tuple[str, list[range]]:
    """Return the prompt with JSON's escapes decoded, and the places that each character comes from."""
    pieces = list(ESCAPE.finditer(prompt))
    letters = (piece[0] if len(piece[0]) == 1 else json.loads(f'"{piece[0]}"') for piece in pieces)
    return "".join(letters), [range(*piece.span()) for piece in pieces]


def _tree(prompt: str) -> tuple[Parts, list[int], bool, list[range]]:
    """Return its parts, its places as plain text, whether its only syntax is weights, and its comments."""
    stack, spoken, done, plain = [Choice("")], list[int](), 0, True
    last_comment, comments = prompt.rfind("*/"), list[range]()

    def add(*places: int) -> None:
        stack[-1].branches[-1] += places
        spoken.extend(places)

    while found := SYNTAX.search(prompt, done):
        add(*range(done, found.start()))
        (start, done), kind, inner = found.span(), found.lastgroup, stack[-1]
        if kind == "comment" and done <= last_comment:
            done, kind = prompt.index("*/", done) + 2, "block_comment"
        if kind == "escaped":
            add(start + 1)
        elif kind in ("tag", "line_comment", "block_comment"):
            opening, closing = {"tag": (1, 1), "line_comment": (2, 0), "block_comment": (2, 2)}[kind]
            inside = range(start + opening, done - closing)
            spoken += GAP, *inside, GAP
            comments += [] if kind == "tag" else [inside]
            plain = False
        elif kind == "open":
            if len(stack) > DEEPEST:
                raise GlyphsafeError(f"The prompt's brackets are over the limit of {DEEPEST} deep.")
            stack.append(Choice(found[0][0]))
            spoken.append(SEAM)
        elif kind == "next" and inner.opener:
            inner.branches.append([])
            inner.colons, plain = [], False
            spoken.append(GAP)
        elif kind == "close" and inner.opener + found[0][-1] in ("{}", "[]"):
            stack.pop()
            stack[-1].branches[-1] += _closed(inner, scheduled=len(found[0]) > 1)
            spoken.append(SEAM)
        elif kind in ("weight", "close"):
            add(SEAM)
        else:
            inner.colons += [len(inner.branches[-1])] * (kind == "colon")
            add(*range(start, done))
    add(*range(done, len(prompt)))
    while len(stack) > 1:
        inner = stack.pop()
        stack[-1].branches[-1] += _closed(inner, scheduled=False)
    return stack[0].branches[0], spoken, plain, comments


def _closed(choice: Choice, scheduled: bool) -> Parts:
    """Return what a pair of brackets stands for. `[a:b:0.4]` is a or b, and `[a:0.4]` nothing or a."""
    if scheduled:
        last, cut = choice.branches.pop(), choice.colons[0] if choice.colons else None
        choice.branches += [[], last] if cut is None else [last[:cut], last[cut + 1 :]]
    return [choice] if len(choice.branches) > 1 else [SEAM, *choice.branches[0], SEAM]


def _ways(prompt: str, parts: Parts) -> list[list[int]]:
    """Return the places of some ways to resolve the choices, in which any few in a row meet in every way.

    Every `period`-th choice takes the same branch number, so more choices need no more ways.
    """
    choices = [
        [way for branch in part.branches for way in _ways(prompt, branch)]
        for part in parts
        if isinstance(part, Choice)
    ]
    longest = len(parts) + sum(max(map(len, ways)) for ways in choices)
    most = min(MOST_READINGS, MOST_READ // max(longest, 1))

    def widths(period: int) -> list[int]:
        return [max(map(len, choices[first::period])) for first in range(min(period, len(choices)))]

    period = _glued(prompt, parts)
    if period > math.log2(MOST_READINGS) or math.prod(widths(period)) > most:
        raise GlyphsafeError("The prompt has too many branches to check: resolve some of them first.")
    while period < len(choices) and math.prod(widths(period + 1)) <= (
        min(most, FEW_READINGS) if period > 1 else most
    ):
        period += 1
    resolved = []
    for picks in product(*map(range, widths(period))):
        taken = (ways[picks[number % period] % len(ways)] for number, ways in enumerate(choices))
        resolved.append(
            [at for part in parts for at in (next(taken) if isinstance(part, Choice) else (part,))]
        )
    return resolved


def _glued(prompt: str, parts: Parts) -> int:
    """Return the most choices that may spell one word between them."""
    most = count = 1
    for part in (GAP, *parts):
        if isinstance(part, Choice):
            count += 1
            most = max(most, count)
        elif part == GAP or (part >= 0 and prompt[part] in ' \t\r\n,;"'):
            count = 0
    return most


def _places(choice: Choice) -> Iterator[int]:
    for part in (part for branch in choice.branches for part in branch):
        yield from _places(part) if isinstance(part, Choice) else (part,)


def _reading(prompt: str, places: Sequence[int], parted: bool) -> Reading:
    """Drop the seams or, if `parted`, read those between two letters as spaces."""
    kept, seam = list[int](), False
    for place in places:
        if place == SEAM:
            seam = parted
            continue
        if seam and kept and min(kept[-1], place) >= 0 and (prompt[kept[-1]] + prompt[place]).isalnum():
            kept.append(GAP)
        kept.append(place)
        seam = False
    return Reading("".join(" " if place == GAP else prompt[place] for place in kept), kept)
