"""Find text in a language that has no word list, and so cannot be judged."""

from collections.abc import Iterator, Sequence

from .. import languages as lists
from .foreign import is_common_anywhere, romanised
from .lexicon import Lexicon
from .tokens import Token, as_written, runs_on, script_of

SCRIPTS = {"", "LATIN", "BOPOMOFO", *lists.SCRIPTS.values()}
# CLD2's codes for languages that are listed under another code, and for those that it gives to made-up text.
# Latin is also let through: it is mottoes, species and filler text.
COVERED = {"iw", "sr", "bs", "sr-ME", "nn", "gl", "zh-Hant", "la", "un", "xxx", "zzp", "tlh"}
FEWEST_LETTERS = 3  # of a word in an unknown script. Emoticons borrow single ones.
FEWEST_WORDS, UNKNOWN_SHARE = 2, 0.5  # of a sentence's words that no listed language has


def unjudged(text: str, tokens: Sequence[Token], lexicon: Lexicon) -> Iterator[tuple[int, int]]:
    """Yield the span of each such sentence or quotation."""
    first = 0
    for last in range(len(tokens)):
        if not runs_on(text, tokens, last):
            sentence = tokens[first : last + 1]
            if any(map(_has_unknown_script, sentence)) or _is_unknown_language(sentence, lexicon):
                yield sentence[0].start, sentence[-1].end
            first = last + 1


def _has_unknown_script(token: Token) -> bool:
    if token.letters.isascii():
        return False
    return len(set(token.written)) >= FEWEST_LETTERS and script_of(token.written) not in SCRIPTS


def _is_unknown_language(sentence: Sequence[Token], lexicon: Lexicon) -> bool:
    """Both the words' frequencies and CLD2 must say so, as CLD2 finds a language even in a list of names."""
    words = [it for it in sentence if not it.unspaced and len(it.letters) > 1 and script_of(it.written)]
    rare = [it for it in words if not lexicon.is_real(it.letters) and it.letters not in lexicon.scores]
    if len(words) < 3 or len(rare) < max(FEWEST_WORDS, UNKNOWN_SHARE * len(words)):
        return False
    if romanised([it.written for it in words]):
        return False
    import pycld2

    reliable, _, ((_, code, *_), *_) = pycld2.detect(as_written(words), isPlainText=True)
    if not reliable or code in COVERED or code in lists.languages():
        return False
    return sum(not is_common_anywhere(it.written) for it in rare) >= FEWEST_WORDS
