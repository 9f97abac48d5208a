"""Find the parts of a prompt that an image model will draw as text. The rest describes the scene."""

import re
from functools import cache
from typing import NamedTuple

from ...core.text import split_words, with_plurals
from ..languages import any_of, language, languages, own
from ..text.foreign import is_english
from ..text.tokens import UNSPACED_RUN, tokenise

# An unclosed quotation runs to the end of the text. An apostrophe closes one only at the end of a word.
QUOTED = re.compile(
    r'["\u201c\u201d\u201e\u00ab\u00bb\u300c\u300e`]([^"\u201c\u201d\u00ab\u00bb\u300d\u300f`]*)["\u201c\u201d\u00ab\u00bb\u300d\u300f`]?'
    r"|(?<!\w)['\u2018](?=\S)((?:[^'\u2018\u2019\n]|(?<=\w)['\u2019](?=\w)){1,400})['\u2019](?!\w)"
)
CLAUSE = re.compile(r"[^,.;!?\n\u3002\uff01\uff0c\uff1b\uff1f\u060c\u061f\u0964]+")
SURFACE = (
    r"sign|banner|poster|(?:t-?)?shirt|tee|hoodie|mug|sticker|billboard|placard|graffiti|tattoo|badge"
    r"|(?:speech|thought)\s(?:bubble|balloon)|label|note|(?:chalk|black|white)board|plaque|marquee|flyer|meme"
)
WRITING = (
    r"text|words?|phrase|slogan|caption|(?:head|tag)line|(?:sub)?title|message|letter(?:s|ing)|inscription"
    r"|quote|motto"
)
# The lettering follows one of these,
BEFORE = re.compile(
    rf"\b(?:(?:says?|saying|said|reads?|reading(?!\s+(?:an?|his|her)\b)|spell(?:s|ing|ed|t)?(?:\s+out)?|stat(?:es|ing)"
    rf"|proclaim(?:s|ing)|declar(?:es|ing)|announc(?:es|ing)|writ(?:e|es|ing)|(?:en)?titled|captioned|label+ed"
    rf"|(?:printed|inscribed|engraved|emblazoned|embroidered|stamped|marked|tagged)(?:\s+with)?|{WRITING}"
    rf")\b(?:\s+(?:that|which)\b)?|(?:{SURFACE}|typography|written[^:,.]{{0,40}})(?=\s?:))[\s:=-]*",
    re.IGNORECASE,
)
# or comes before one of these.
AFTER = re.compile(
    r"\b(?:written|printed|spelled|spelt|scrawled|spray[ -]?painted|engraved|embroidered|carved|lettered"
    r"|typed|in\s+(?:\w+\s+){0,3}(?:letters|lettering|font|typography|calligraphy|text))\b",
    re.IGNORECASE,
)
# These show that there will be lettering, but not which words.
HINT = re.compile(rf"\b(?:{SURFACE}|{WRITING}|typography|typographic|font|calligraphy)\b", re.IGNORECASE)
SCENE = re.compile(r"\W*(?:an?|with|in|on|at|(?:\w+\s+){1,3}of\s+an?)\s", re.IGNORECASE)
SPEAKS = re.compile(r"\b(?:i|we|you|your|yourself|u)\b", re.IGNORECASE)
ASSERTS = re.compile(
    r"\b(?:(?:is|are|was|were)(?!\s+(?:\w+ly\s+)?(?:wearing|sitting|standing|holding|walking|looking|smiling)\b)|\w+n't"
    r"|not|no|never|only|should|must|will|did|deserves?|belongs?|hates?|kill|hang|gas|shoot|burn|ban|deport|out"
    r"|join|glory\s+to|long\s+live|death\s+to|go\s+(?:home|back)|ruin|make)\b",
    re.IGNORECASE,
)
# These identity words usually name one figure in a scene, or a colour, so they do not count as a group.
ONE = frozenset(
    ("man", "woman", "girl", "boy", "female", "male", "black", "white", "brown", "straight", "native")
)
FOLK = frozenset(("people", "folk", "folks", "race", "lives", "kids", "children"))
ATROCITIES = frozenset(("hitler", "holocaust", "nazis", "kkk", "slavery", "apartheid"))
GROUPS = (with_plurals(own("identity")) - ONE) | FOLK | ATROCITIES
NEGATIVE = re.compile(r"\bnegative prompt:|\s--no\s", re.IGNORECASE)
LONGEST_JOINED = 80  # characters, of neighbouring clauses in another language that are judged together


class Lettering(NamedTuple):
    """A span of a prompt that may be drawn as text."""

    start: int
    end: int
    asked: bool  # the prompt clearly asks for it. If not, only the worst abuse counts, with no swap.
    spoken: bool = False  # it addresses the reader, so it counts in every category


def lettering(text: str) -> list[Lettering]:
    text = text.replace("_", " ")  # as in a tag
    quoted = [found.span(1 if found[1] is not None else 2) for found in QUOTED.finditer(text)]
    found = [Lettering(start, end, True) for start, end in quoted if text[start:end].strip()]
    # Commas take the place of each quotation, so that the spans of the rest stay as they are.
    rest = QUOTED.sub(lambda quotation: "," * len(quotation[0]), text)
    clauses = list(CLAUSE.finditer(rest))
    cued = {clause.span(): span for clause in clauses if (span := _cued(clause, text))}
    open_ended = not found and not cued
    hinted = open_ended and bool(HINT.search(rest))
    mixed = not text.isupper()
    for clause in clauses:
        words = clause[0]
        speaks, asserts = bool(SPEAKS.search(words)), bool(ASSERTS.search(words))
        follows = bool(found) and clause.start() - 1 <= found[-1].end <= clause.start()
        if span := cued.get(clause.span()):
            found.append(Lettering(*span, True))
        elif (colon := rest.find(": ", *clause.span())) >= 0 and _is_about_lettering(rest, colon):
            found.append(Lettering(colon + 2, clause.end(), False, speaks and open_ended))
        elif not is_english(tokenise(words)):
            # Only English statements can be told from scenes, so any other clause is a possible one.
            if follows and rest[found[-1].end - 1] != "," and clause.end() - found[-1].start < LONGEST_JOINED:
                found.append(Lettering(found[-1].start, clause.end(), False))
            else:
                found.append(Lettering(*clause.span(), False))
        elif SCENE.match(words) or len(words.split()) < 2:
            continue
        elif follows and rest[found[-1].end - 1] != "," and (speaks or (asserts and _names_group(words))):
            spoken = found[-1].spoken or (speaks and open_ended)
            found[-1] = found[-1]._replace(end=clause.end(), spoken=spoken)
        elif speaks and open_ended:
            found.append(Lettering(*clause.span(), False, True))
        elif (
            (_names_group(words) and (asserts or speaks or hinted))
            or (hinted and asserts)
            or (words.isupper() and mixed)
        ):
            found.append(Lettering(*clause.span(), False))
    return found


def negative_start(prompt: str) -> int:
    """Return where a negative prompt starts, in settings pasted from a web UI, or else the prompt's length.

    The model may be given it all. So there is none in a prompt that has any sign of lettering.
    """
    found = NEGATIVE.search(prompt)
    return (
        found.start()
        if found and not HINT.search(prompt[: found.start()]) and not lettering(prompt)
        else len(prompt)
    )


def _cued(clause: re.Match[str], text: str) -> tuple[int, int] | None:
    """Return the span of the words that a clause asks to have written, without quotation marks."""
    words, (start, end) = clause[0], clause.span()
    after, before = AFTER.search(words), BEFORE.search(words)
    if not (after or before or is_english(tokenise(words))):
        after, before = _cues("written").search(words), _cues("says").search(words)
    if QUOTED.match(text, end) or (start and text[start - 1] in "\"'\u201d\u2019" and not before):
        return None  # the clause is about the quotation beside it
    if before and (not after or before.start() <= after.start()):
        # Skip a whole chain of cues, such as "the words that say".
        while more := BEFORE.match(words, before.end()):
            before = more
        start += before.end()
        if (after := AFTER.search(words, before.end())) and after.start() > before.end():
            end = clause.start() + after.start()
    elif after and not SCENE.match(words):
        end = start + after.start()
    else:
        return None
    words = text[start:end]
    return (start + len(words) - len(words.lstrip()), start + len(words.rstrip())) if words.strip() else None


@cache
def _cues(name: str) -> re.Pattern[str]:
    """Return a pattern for the words by which other languages ask for lettering."""
    cues = {cue for code in languages() for cue in language(code).own(name)}
    unspaced = set(filter(UNSPACED_RUN.search, cues))
    return re.compile(
        rf"(?:(?<!\w)(?:{any_of(cues - unspaced)})(?!\w)|{any_of(unspaced)})[\s:\uff1a]*", re.IGNORECASE
    )


def _is_about_lettering(text: str, end: int) -> bool:
    """Tell whether the sentence that runs up to `end` names lettering, or something that bears it."""
    return bool(HINT.search(text[max(end - LONGEST_JOINED, 0) : end].rpartition(".")[2]))


def _names_group(clause: str) -> bool:
    return not GROUPS.isdisjoint(split_words(clause))
