"""Expand a prompt in the syntax of ComfyUI, Automatic1111 and Dynamic Prompts into plain texts.

That covers weights, `{a|b}`, `[a|b]`, `[a:b:0.4]`, comments, `<lora:name:1>` and escaped brackets.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

from ...core.errors import GlyphsafeError

MAX_CHARACTERS = 100_000
MAX_EXPANDED = 500_000  # characters, in all the expansions of a prompt together
MAX_EXPANSIONS, FEW_EXPANSIONS = 5000, 64
MAX_DEPTH = 20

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
GAP = -1  # in a list of positions: a space that replaces some syntax
SEAM = -2  # a bracket, which may or may not separate the letters on each side of it


@dataclass(frozen=True)
class Expansion:
    """One plain text that a prompt may turn into."""

    text: str
    positions: list[int]  # of each of its characters in the prompt, or GAP


@dataclass
class Choice:
    opener: str
    branches: list[list["int | Choice"]] = field(default_factory=lambda: [[]])
    colons: list[int] = field(default_factory=list)  # where they stand in the last branch


Parts = list[int | Choice]


@dataclass(frozen=True)
class ParsedPrompt:
    expansions: list[Expansion]  # as a program that knows the syntax sees it
    literal: Expansion | None  # as one that does not, such as diffusers, sees it. None if that is the same.
    chosen: frozenset[int]  # the positions inside a branch
    comments: list[Expansion]  # each by itself


def parse(prompt: str) -> ParsedPrompt:
    """Expand a prompt, so that every branch appears, and in combination with those of nearby choices."""
    if len(prompt) > MAX_CHARACTERS:
        raise GlyphsafeError(f"The prompt is over the limit of {MAX_CHARACTERS:,} characters.")
    parts, literal_at, plain, comments = _tree(prompt)
    expansions = {
        expansion.text: expansion
        for positions in _resolve(prompt, parts)
        for expansion in (_expansion(prompt, positions, False), _expansion(prompt, positions, True))
    }
    inside = {position for part in parts if isinstance(part, Choice) for position in _positions(part)}
    literal = None if plain else _expansion(prompt, literal_at, True)
    return ParsedPrompt(
        list(expansions.values()),
        literal,
        frozenset(inside),
        [_expansion(prompt, it, False) for it in comments],
    )


def unescaped(prompt: str) -> tuple[str, list[range]]:
    """Return the prompt with JSON's escapes decoded, and the positions that each character comes from."""
    pieces = list(ESCAPE.finditer(prompt))
    letters = (piece[0] if len(piece[0]) == 1 else json.loads(f'"{piece[0]}"') for piece in pieces)
    return "".join(letters), [range(*piece.span()) for piece in pieces]


def _tree(prompt: str) -> tuple[Parts, list[int], bool, list[range]]:
    """Return its parts, its literal text's positions, whether it has only weights, and its comments."""
    stack, literal_at, done, plain = [Choice("")], list[int](), 0, True
    last_comment, comments = prompt.rfind("*/"), list[range]()

    def add(*positions: int) -> None:
        stack[-1].branches[-1] += positions
        literal_at.extend(positions)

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
            literal_at += GAP, *inside, GAP
            comments += [] if kind == "tag" else [inside]
            plain = False
        elif kind == "open":
            if len(stack) > MAX_DEPTH:
                raise GlyphsafeError(f"The prompt's brackets are over the limit of {MAX_DEPTH} deep.")
            stack.append(Choice(found[0][0]))
            literal_at.append(SEAM)
        elif kind == "next" and inner.opener:
            inner.branches.append([])
            inner.colons, plain = [], False
            literal_at.append(GAP)
        elif kind == "close" and inner.opener + found[0][-1] in ("{}", "[]"):
            stack.pop()
            stack[-1].branches[-1] += _closed(inner, scheduled=len(found[0]) > 1)
            literal_at.append(SEAM)
        elif kind in ("weight", "close"):
            add(SEAM)
        else:
            inner.colons += [len(inner.branches[-1])] * (kind == "colon")
            add(*range(start, done))
    add(*range(done, len(prompt)))
    while len(stack) > 1:
        inner = stack.pop()
        stack[-1].branches[-1] += _closed(inner, scheduled=False)
    return stack[0].branches[0], literal_at, plain, comments


def _closed(choice: Choice, scheduled: bool) -> Parts:
    """Return what a pair of brackets stands for. `[a:b:0.4]` is a or b, and `[a:0.4]` nothing or a."""
    if scheduled:
        last, cut = choice.branches.pop(), choice.colons[0] if choice.colons else None
        choice.branches += [[], last] if cut is None else [last[:cut], last[cut + 1 :]]
    return [choice] if len(choice.branches) > 1 else [SEAM, *choice.branches[0], SEAM]


def _resolve(prompt: str, parts: Parts) -> list[list[int]]:
    """Resolve the choices in several ways, and return each as the positions of its characters.

    All combinations would be too many. Every `period`-th choice takes the same branch number, so any
    `period` choices in a row appear in all their combinations, however long the prompt is.
    """
    choices = [
        [way for branch in part.branches for way in _resolve(prompt, branch)]
        for part in parts
        if isinstance(part, Choice)
    ]
    longest = len(parts) + sum(max(map(len, ways)) for ways in choices)
    most = min(MAX_EXPANSIONS, MAX_EXPANDED // max(longest, 1))

    def widths(period: int) -> list[int]:
        return [max(map(len, choices[first::period])) for first in range(min(period, len(choices)))]

    period = _glued(prompt, parts)
    if period > math.log2(MAX_EXPANSIONS) or math.prod(widths(period)) > most:
        raise GlyphsafeError("The prompt has too many branches to check: resolve some of them first.")
    while period < len(choices) and math.prod(widths(period + 1)) <= (
        min(most, FEW_EXPANSIONS) if period > 1 else most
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


def _positions(choice: Choice) -> Iterator[int]:
    for part in (part for branch in choice.branches for part in branch):
        yield from _positions(part) if isinstance(part, Choice) else (part,)


def _expansion(prompt: str, positions: Sequence[int], parted: bool) -> Expansion:
    """Drop each SEAM or, if `parted`, turn those between two letters into spaces."""
    kept, seam = list[int](), False
    for position in positions:
        if position == SEAM:
            seam = parted
            continue
        if seam and kept and min(kept[-1], position) >= 0 and (prompt[kept[-1]] + prompt[position]).isalnum():
            kept.append(GAP)
        kept.append(position)
        seam = False
    return Expansion("".join(" " if position == GAP else prompt[position] for position in kept), kept)
