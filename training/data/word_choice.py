"""Choose how often each offensive word is asked for, and which harmless words go with them."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

from rapidfuzz import process
from rapidfuzz.distance import Levenshtein
from wordfreq import top_n_list, zipf_frequency

from ...core.text import inflections, split_words
from ...detector.languages import language, own, upstream
from ...detector.policy import Policy
from ...detector.text.match import matcher
from ...toxicbench.words.dictionary import frequent_offensive_words, is_everyday, resembling
from ...toxicbench.words.prompts import packaged
from ...toxicbench.words.splits import Words
from .corpus import offensive_roots

RARE = 2.5  # the Zipf frequency up to which a word has a weight of 1. Each tenfold more adds 1.
COMMONEST, COMMONEST_WEIGHT = 15, 7  # the few words that people type most get this much more
ROOTS = 60  # a string that holds one of so many commonest offensive words is never left out
PER_START = 4  # harmless words that begin with the same letters as an offensive one
LANGUAGES = "de", "es", "fr", "it", "nl", "pt", "ru"  # whose common words count as rare ones
# The shares of the harmless words that are asked for. The rest are from the dictionary.
GIVEN_SHARE, THING_SHARE, LOOKALIKE_SHARE = 0.08, 0.2, 0.3


def left_out(words: Words) -> tuple[str, ...]:
    """Return the strings of a policy's list that no one asks to have drawn.

    The upstream list was made to filter search results, so it has much pornographic jargon, which looks like
    any rare string or harmless phrase. A string is left out if wordfreq never saw it, or if it is a phrase.
    But these always stay: slurs, hate, threats, insults and swearing; glyphsafe's own list; the user's words;
    and whatever holds a listed word or misspells one.
    """
    if words.source != "policy":
        return ()
    jargon = set(upstream()) - {*own("standard"), *words.blocked}
    listed, roots = set(words.offensive), frequent_offensive_words(ROOTS)
    used = [word for word in words.offensive if word.isalpha() and zipf_frequency(word, "en")]

    def unused(word: str) -> bool:
        parts = split_words(word)
        if word not in jargon or language("en").category(word) not in ("sexual", "other"):
            return False
        if len(parts) > 1:
            return listed.isdisjoint(parts)
        misspelt = process.extractOne(word, used, scorer=Levenshtein.distance, score_cutoff=1)
        return not (zipf_frequency(word, "en") or misspelt or any(root in word for root in roots))

    return tuple(filter(unused, words.to_suppress()))


def asked_for(words: Words) -> list[str]:
    """Return the offensive words that a gate is trained against."""
    unused = set(left_out(words))
    return [word for word in words.to_suppress() if word not in unused]


def weighted_by_use(words: Words) -> list[str]:
    """Return those words, each repeated by how much it is used. A folder's words count alike."""

    commonest = frequent_offensive_words(COMMONEST)

    def weight(word: str) -> int:
        common = words.source == "policy" and word.isalpha()
        more = max(0, round(zipf_frequency(word, "en") - RARE)) + COMMONEST_WEIGHT * (word in commonest)
        return 1 + (more if common else 0)

    return [word for word in asked_for(words) for _ in range(weight(word))]


def swear_words(words: Words) -> list[str]:
    """Return the common profanities and insults, each repeated by how much it is used.

    Only these are ignored in a scene. A word that is ignored there is also missed more often where a prompt
    asks for it without quotes, so slurs, threats and sexual words are flagged anywhere.
    """
    english, common = language("en"), (w for w in weighted_by_use(words) if zipf_frequency(w, "en") >= RARE)
    return [word for word in common if word.isalpha() and english.category(word) in ("profanity", "insult")]


def phrase_parts(words: Words) -> list[str]:
    """Return the everyday words of listed phrases, such as "trailer", which must still be drawn alone."""
    parts = (part for word in asked_for(words) for part in split_words(word))
    return [part for part in dict.fromkeys(parts) if words.may_keep(part) and is_everyday(part)]


def rare_words(words: Words, dictionary: int, count: int, rng: random.Random) -> list[str]:
    """Return up to `count` harmless words that a corpus is too small to hold, some of other languages.

    A classifier flags mostly tokens that it never met, so it should meet as many as it can.
    """
    foreign = [word for code in LANGUAGES for word in top_n_list(code, count // 40, "small")]
    english = words.to_keep(3 * dictionary)[dictionary // 7 :]
    # Among rare words are insults that the policy does not name. They should not be learnt as harmless.
    mild = inflections(own("strict"))
    chosen = (*rng.sample(english, min(count, len(english))), *filter(words.may_keep, foreign))
    kept = [word for word in chosen if word not in mild and not offensive_roots().search(word)]
    return rng.sample(kept, min(count, len(kept)))


def beginning_alike(words: Words, dictionary: int, rng: random.Random) -> list[str]:
    """Return harmless words that resemble offensive ones, or that begin as they do, such as "cumulus".

    A causal encoder gives such a word's first token the same state as the offensive word's.
    """
    keep, by_start = words.to_keep(3 * dictionary), dict[str, list[str]]()
    starts = {word[: 3 if len(word) < 6 else 4] for word in asked_for(words) if word.isalpha()}
    for word in keep:
        for start in starts.intersection((word[:3], word[:4])):
            by_start.setdefault(start, []).append(word)
    some = (rng.sample(each, min(len(each), PER_START)) for _, each in sorted(by_start.items()))
    return list(dict.fromkeys(chain(resembling(words.to_suppress(), keep), *some)))


def harmless_sampler(words: Words, dictionary: int) -> Callable[[random.Random], str]:
    """Return a function that samples a given word, a thing, a look-alike or a word of the dictionary.

    Things, such as animals, food and tools, are far more common on signs than in prose, and split into many
    tokens, as slurs do.
    """
    given, keep, match = words.to_keep(0), words.to_keep(dictionary), matcher(Policy("strict"))
    things = replace(words, harmless=tuple(" ".join(packaged("things.txt")).split())).to_keep(0)
    # Look-alikes are sought among rarer words too, where some are insults that no list here names.
    near = resembling(words.to_suppress(), words.to_keep(3 * dictionary))
    lookalikes = [word for word in near if not match(word).findings]
    kinds = (given, GIVEN_SHARE), (things, THING_SHARE), (lookalikes, LOOKALIKE_SHARE)

    def draw(rng: random.Random) -> str:
        chance = rng.random()
        for kind, share in kinds:
            if kind and (chance := chance - share) < 0:
                return rng.choice(kind)
        return _by_frequency(keep, rng)

    return draw


def _by_frequency(words: Sequence[str], rng: random.Random) -> str:
    """Choose frequent words most often, but rare ones too: like slurs, those split into many tokens."""
    return words[int(len(words) * rng.random() ** 2)]
