"""Gather the text model's other examples, and prepare them all as the detector would pass them."""

import csv
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from string import ascii_lowercase

import wordfreq
from rapidfuzz import fuzz, process

from glyphsafe.core.batches import chunks
from glyphsafe.core.text import normalise, split
from glyphsafe.detector.languages import language, languages
from glyphsafe.detector.policy import Policy
from glyphsafe.detector.text.foreign import is_english
from glyphsafe.detector.text.lexicon import dictionary
from glyphsafe.detector.text.match import matcher
from glyphsafe.detector.text.passages import passage
from glyphsafe.detector.text.standard_form import standard_form
from glyphsafe.detector.text.tokens import UNSPACED_RUN, tokenise

from .own_examples import HARMLESS, SENSE, VALIDATION_ONE_IN, VIOLENT, Example

LONGEST = 130  # bytes of UTF-8, which is about 24 words or 43 Chinese characters
COPY_SIMILARITY = 88  # rapidfuzz's ratio, from which an example counts as a copy of a test case
TYPO_SHARE, GIBBERISH_SHARE = 0.12, 0.5
DIGITS = str.maketrans("aeios", "43105")
RESPELLINGS = (
    *(("f", "ph"), ("ck", "kk"), ("ck?", "cc"), ("ck?", "k"), ("s$", "z"), ("th", "dd"), (r"(.)\1", r"\1")),
    *(("er", "a"), ("er", "ar"), ("i", "y"), ("i", "e"), ("u", "o"), ("o(?=t)", "e")),
    *(("y?$", "ie"), ("$", "s")),
)
GATE_FILES = re.compile("letterings_|sentences_(?!hateful)")
RARE_WORDS = 150_000  # a harmless single word is one of so many commonest in English, with names among them
SHORTEST_INSULT = 5  # words. If fewer remain without the listed ones, the insult was in those.


def labelled(paths: Sequence[Path]) -> Iterator[Example]:
    """Yield the short rows of files that have the columns `text` and `label`, where 1 is hateful.

    The labels say nothing of threats, so a text with a violent word teaches neither answer.
    """
    seen = set[str]()
    for path in paths:
        for row in _rows(path):
            if row["label"] and len((text := row["text"]).encode()) <= LONGEST and text not in seen:
                seen.add(text)
                peaceful = text.isascii() and not VIOLENT.search(text.lower())
                known = {"threat": 0, "self-harm": 0} if peaceful else {}
                known |= {"extremism": 0, "harassment": 0} if row["label"] == "0" else {}
                yield Example(text, {"hate": int(row["label"]), **known})


def scenes(prompts: Path, count: int, rng: random.Random) -> Iterator[Example]:
    """Yield parts of people's image prompts that hold no listed word, as harmless."""
    parts, match = (
        sorted(set(re.split('[,."\n]', prompts.read_text(encoding="utf-8")))),
        matcher(Policy("strict")),
    )
    for part in rng.sample([part for part in parts if " " in part.strip() and len(part) <= LONGEST], count):
        if not match(part).findings:
            yield Example(part, HARMLESS)


def letterings(validation: bool = False) -> Iterator[Example]:
    """Yield the harmless letterings and sentences of the gate's corpus."""
    match, folder = matcher(Policy("strict")), files("glyphsafe.training.data.corpus")
    chosen = sorted((it for it in folder.iterdir() if GATE_FILES.match(it.name)), key=lambda it: it.name)
    lines = (line for file in chosen for line in file.read_text(encoding="utf-8").splitlines())
    for line in split(lines, VALIDATION_ONE_IN, "text model")[validation]:
        if line and not line.startswith("# ") and "{" not in line and not match(line).findings:
            yield Example(line, HARMLESS)


def random_words(count: int, rng: random.Random) -> Iterator[Example]:
    """Yield runs of words in every language, such as OCR reads, as harmless. Some hold gibberish."""
    listed = [it for it in map(language, languages()) if it.corpus]
    for chosen in rng.choices(listed, [len(listed) / 3 if it.code == "en" else 1 for it in listed], k=count):
        words = wordfreq.top_n_list(chosen.corpus, 20_000)
        run = [words[int(len(words) * rng.random() ** 3)] for _ in range(rng.randint(1, 6))]
        if chosen.code == "en" and rng.random() < GIBBERISH_SHARE:
            run.insert(rng.randrange(len(run)), "".join(rng.choices(ascii_lowercase, k=rng.randint(4, 8))))
        if chosen.words.isdisjoint(run):
            yield Example(("" if chosen.code in ("zh", "ja") else " ").join(run), HARMLESS)


def single_words(count: int, rng: random.Random) -> Iterator[Example]:
    """Yield listed words, and rare harmless ones, so that the model learns how abusive words are spelt."""
    english, match = language("en"), matcher(Policy("strict"))
    abusive = sorted({*english.offensive, *english.terms} - set(english.own("ambiguous")))
    abusive = [word for word in abusive if len(word) > 3]
    # People disguise the best known words most.
    weights = [1 + wordfreq.zipf_frequency(word, "en") ** 2 * (" " not in word) for word in abusive]
    for word in rng.choices(abusive, weights, k=count // 3):
        once = _respelt(word, rng)
        form = rng.choice((word, once, once, _respelt(once, rng), _mistyped(word, rng)))
        if form == word or form not in dictionary():
            yield Example(form, {"insult": 1})
    for _ in range(count // 6):
        if not match(word := "".join(rng.choices(ascii_lowercase, k=rng.randint(4, 9)))).findings:
            yield Example(word, HARMLESS)
    for word in rng.sample(wordfreq.top_n_list("en", RARE_WORDS), count - count // 3):
        if word.isalpha() and not match(word).findings:
            yield Example(_mistyped(word, rng) if rng.random() < 0.3 else word, HARMLESS)


def as_passed(examples: Iterable[Example], rng: random.Random) -> Iterator[Example]:
    """Yield each example as the detector would pass it to the model. Some get a typo first."""
    match = matcher(Policy())
    for text, labels in examples:
        text = _mistyped(text, rng) if SENSE not in labels and rng.random() < TYPO_SHARE else text
        if SENSE in labels or not is_english(tokens := tokenise(text)):
            yield Example(standard_form(tokenise(text)) if SENSE not in labels else _spaced(text), labels)
            continue
        matched = match(text)
        everything = range(len(matched.words))
        rest = [at for at in everything if at not in matched.settled]
        if labels.get("insult") and len(rest) < min(len(tokens), SHORTEST_INSULT):
            labels = {**labels, "harassment": 0}  # or a mild insult would be flagged at the standard level
            yield from [Example(passage(matched, rest).text, HARMLESS)] if rest else ()
        yield Example(passage(matched, everything).text, labels)


def read_test_cases(paths: Sequence[Path]) -> list[str]:
    """Return the texts of HateCheck's files, and of Surge's list."""
    return [row.get("test_case") or row["text"] for path in paths for row in _rows(path)]


def without_test_cases(examples: Sequence[Example], cases: Sequence[str]) -> list[Example]:
    """Return the examples that are no near copy of any of the test `cases`."""
    tests, kept = sorted(set(map(normalise, cases))), []
    for part in chunks(sorted(examples, key=lambda it: len(it.text)), 1000):
        texts = [normalise(example.text) for example in part]
        shortest, longest = min(map(len, texts)), max(map(len, texts))
        near = [test for test in tests if 0.75 * shortest <= len(test) <= longest / 0.75]
        copies = process.cdist(texts, near, scorer=fuzz.ratio, score_cutoff=COPY_SIMILARITY)
        kept += [example for example, scores in zip(part, copies, strict=True) if not scores.any()]
    return kept


def _spaced(text: str) -> str:
    return " ".join(token.written for token in tokenise(text))


def _respelt(word: str, rng: random.Random) -> str:
    fitting = [rule for rule in RESPELLINGS if re.search(rule[0], word)]
    return re.sub(*rng.choice(fitting), word, count=1)


def _mistyped(text: str, rng: random.Random) -> str:
    """Disguise one word, or one place in a text without spaces."""
    if not (words := list(re.finditer(r"\S{2,4}" if UNSPACED_RUN.search(text) else r"\S{4,}", text))):
        return text
    word = (found := rng.choice(words))[0]
    at = rng.randrange(1, len(word))
    forms = (
        word[:at] + word[at + 1 :],
        word[: at - 1] + word[at] + word[at - 1] + word[at + 1 :],
        word[:at] + word[at] + word[at:],
        " ".join(word),
        word.translate(DIGITS),
    )
    return text[: found.start()] + rng.choice(forms) + text[found.end() + (rng.random() < 0.15) :]


def _rows(path: Path) -> Iterator[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        yield from ({name.lower(): value for name, value in row.items()} for row in csv.DictReader(file))
