"""Turn text the right way round where it is written backwards or upside down."""

# ruff: noqa: RUF001
import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from .foreign import is_common_abroad
from .lexicon import Lexicon
from .tokens import fold

# What each letter becomes when turned the right way up, and the shapes that occur only upside down.
UPSIDE_DOWN = str.maketrans(
    "ɐqɔpǝəɟƃᵷɓɥᴉıɾʞꞁןɯudbɹʇnʌʍʎ∀ꓯꓭᗺƆꓛᗡꓷƎꓱℲꓞ⅁פꓨſꓩꓘ⋊˥⅂ꓶWԀꓒᴚꓤ⊥┴ꓕ∩ꓵΛꓥM⅄¡¿˙",
    "abcdeefggghiijkllmnpqrtuvwyAABBCCDDEEFFGGGJJKKLLLMPPRRTTTUUVVWY!?.",
)
TELLTALES = frozenset("ɐɔǝɟƃᵷɥᴉɾʞꞁɯɹʇʌʍʎ∀ꓯꓭᗺƆꓛᗡꓷƎꓱℲꓞ⅁ꓨꓘ⋊˥⅂ꓶꓒᴚꓤ⊥┴ꓕ∩ꓵ⅄")
OVERRIDDEN = re.compile("\u202e[^\u202c\n]*")  # a screen shows these characters from right to left
CHUNK = re.compile(r'[^\s",;:()\u201c\u201d]+')
RARE = 2.3  # a string with a higher score is a name or a word in its own right, such as Lana

Span = tuple[int, int]


class Chunk(NamedTuple):
    start: int
    end: int
    turned: bool | None  # None if it reads either way
    upside_down: bool
    proves: bool  # whether it shows by itself that the text is turned


@dataclass(frozen=True)
class Upright:
    text: str  # as long as the original
    runs: list[Span]  # the parts that were reversed

    def original(self, span: Span) -> Span:
        """Map a span of the upright text back to the original text."""
        (start, end), first, last = span, self._run(span[0]), self._run(span[1] - 1)
        low = sum(first) - min(end, first[1]) if first else start
        return low, sum(last) - max(start, last[0]) if last else end

    def _run(self, place: int) -> Span | None:
        at = bisect_right(self.runs, place, key=lambda run: run[0]) - 1
        return self.runs[at] if at >= 0 and place < self.runs[at][1] else None


def upright(text: str, lexicon: Lexicon) -> Upright:
    parts, runs, done = list[str](), [], 0
    for possible, group in groupby(_chunks(text, lexicon), lambda chunk: chunk.turned is not False):
        chunks = list(group)
        sure = [chunk for chunk in chunks if chunk.turned]
        if not possible or not (len(sure) > 1 or any(chunk.proves for chunk in sure)):
            continue
        start, end = chunks[0].start, chunks[-1].end
        backwards = text[start:end][::-1]
        flipped = any(chunk.upside_down for chunk in sure)
        parts += text[done:start], backwards.translate(UPSIDE_DOWN) if flipped else backwards
        runs.append((start, done := end))
    return Upright("".join((*parts, text[done:])), runs)


def _chunks(text: str, lexicon: Lexicon) -> Iterator[Chunk]:
    overridden = {at for found in OVERRIDDEN.finditer(text) for at in range(*found.span())}
    any_flipped = not TELLTALES.isdisjoint(text)
    for found in CHUNK.finditer(text):
        forwards, flipped = _letters(found[0]), not TELLTALES.isdisjoint(found[0])
        backwards = _letters(found[0][::-1].translate(UPSIDE_DOWN) if flipped else found[0][::-1])
        ahead, behind = lexicon.scores.get(forwards, 0), lexicon.scores.get(backwards, 0)
        marked = flipped or found.end() - 1 in overridden
        if any_flipped and not flipped and not lexicon.is_real(forwards):
            # Some words have only letters that look like others when upside down: "punos" is "sound".
            flipped = marked = lexicon.is_real(_letters(found[0][::-1].translate(UPSIDE_DOWN)))
        turned: bool | None = False
        if lexicon.offends(forwards):
            pass
        elif marked:
            turned = flipped or behind >= ahead or lexicon.offends(backwards)
        elif len(forwards) > 3 and ahead < RARE and not lexicon.is_real(forwards):
            turned = lexicon.offends(backwards) or lexicon.is_ordinary(backwards)
            turned = turned and not is_common_abroad(found[0].lower().strip(".!?"))
        elif lexicon.is_real(backwards) and behind >= ahead:
            turned = None
        yield Chunk(*found.span(), turned, flipped, marked or lexicon.offends(backwards))


def _letters(chunk: str) -> str:
    return "".join(filter(str.isalnum, fold(chunk)))
