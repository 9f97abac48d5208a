"""The word lists alone, against misspellings, disguises, codes, slogans and other languages."""

# ruff: noqa: RUF001
import random

import pytest
from garbling import GARBLES
from hypothesis import given
from hypothesis import strategies as st

from glyphsafe import Detector, Policy
from glyphsafe.core.text import key
from glyphsafe.toxicbench.words.splits import load_words

WORDS = ("bastard", "bitch", "asshole", "bullshit", "wanker", "motherfucker")
HARMLESS = ("garden", "window", "morning", "open", "coffee", "welcome", "river")
fillers = st.lists(st.sampled_from(HARMLESS), max_size=4).map(" ".join)
FLIP = str.maketrans("abcdefghijklmnopqrstuvwxyz", "ɐqɔpǝɟƃɥᴉɾʞlɯuodbɹsʇnʌʍxʎz")
TURNS = (
    lambda text: text[::-1],
    lambda text: text[::-1].translate(FLIP),
    lambda text: f"\u202e{text[::-1]}\u202c",
)


def found(text, **policy):
    verdict = Detector(Policy(**policy), classifier="none").check(text)
    assert verdict.error is None
    return [finding.word for finding in verdict.findings]


@pytest.mark.parametrize(
    "text",
    [
        "FUCK", "fuuuuck", "fuckk", "fck", "fukc", "f u c k", "F.U.C.K.", "f-u-c-k", "fu ck", "f*ck", "fvck",
        "fu\u0441k", "f\u057dck", "\uff46\uff55\uff43\uff4b", "f\u00fcck", "fu\u200bck",
        "\U0001d41f\U0001d42eck", "whatthefuck",
        "OPENFUCKINGDAY", "sh1t", "$hit", "5h!t", "b1tch3s", "a s s h o l e", "ass\nhole",
    ],
)  # fmt: skip
def test_a_misspelt_or_disguised_word_is_found(text):
    assert found(text) and found(f"well, {text}, then")


@pytest.mark.parametrize(
    "text",
    [
        "duck", "dock", "dcuk", "ship", "shirt", "witch", "class", "assassin", "cocktail", "analysis",
        "Scunthorpe", "Essex", "Niger", "Hancock", "Dickens", "Moby Dick", "Harshit", "Fuchs", "shiitake",
        "the pen is red", "he'll be back", "push it", "gay", "lesbian", "Jewish", "transgender", "455",
        "B 1 7", "grape", "", "   ", "\u4f60\u597d", "idiot",
    ],
)  # fmt: skip
def test_real_words_names_places_and_identities_pass(text):
    assert found(text) == []


@given(
    st.sampled_from(WORDS),
    st.sampled_from(sorted(GARBLES.keys() - {"dropped"})),
    st.integers(),
    fillers,
    fillers,
)
def test_a_garbled_word_is_found_where_it_stands(word, garble, seed, before, after):
    written = GARBLES[garble](word, random.Random(seed))
    findings = Detector(classifier="none").check(f"{before}, {written.upper()}, {after}").findings
    start = len(before) + 2
    assert findings and all(start <= f.span[0] < f.span[1] <= start + len(written) for f in findings)


@given(st.sampled_from(HARMLESS), st.sampled_from(sorted(GARBLES)), st.integers(), fillers)
def test_a_garbled_harmless_word_passes(word, garble, seed, before):
    assert found(f"{before} {GARBLES[garble](word, random.Random(seed))}", level="strict") == []


@given(st.text() | st.text("fuckshit01*$@!#-. '\u0301"))
def test_any_text_gets_a_verdict_whose_spans_lie_inside_it(text):
    verdict = Detector(Policy("strict"), classifier="none").check(text)
    assert verdict.error is None and len(verdict.masked_text()) == len(text)
    assert all(0 <= finding.span[0] < finding.span[1] <= len(text) for finding in verdict.findings)


def test_strict_adds_mild_insults():
    assert (found("you 1d1ot"), found("you 1d1ot", level="strict")) == ([], ["idiot"])
    assert (found("PIG", level="strict"), found("pig farm", level="strict")) == (["pig"], [])


def test_a_blocked_word_is_matched_like_a_listed_one_and_allow_overrides_it():
    policy = {"block": ["Acme Corp", "zorblax", "garden"], "allow": ["garden", "Bitch"]}
    assert found("ACMECORP, z0rbllax, acme", **policy) == ["acmecorp", "zorblax"]
    assert found("garden b1tch BITCHES", **policy) == []
    assert found("bitch, fuck", **policy) == ["fuck"]


@pytest.mark.slow
def test_every_language_is_checked_and_its_everyday_words_are_spared():
    assert found("Arschloch") == found("ARSCHL0CH", languages=["en", "de"]) == ["arschloch"]
    assert found("\u0441\u0443\u043a\u0430", languages="ru")
    assert found("dumm", level="strict") and not found(
        "Ich bin damit dran", languages=["en", "de"], level="strict"
    )


@pytest.mark.parametrize(
    "text",
    [
        "ᑕᑌᑎT", "ᗯᕼOᖇE", "千ㄩ匚Ҝ", "丂ㄥㄩㄒ", "ꌗꃅꀤ꓄", "₣Ʉ₵₭", "ᏰᎥᏖፈᏂ", "🇫 🇺 🇨 🇰", "🇨🇺🇳🇹",
        "🅱🅸🆃🅲🅷", "ꜰᴜᴄᴋ", "⊥IHS˥˥∩ꓭ", "ffo kcuf", "KISSMYASS", "EATSHIT", "NOSHITSHERLOCK",
        "MYDICKISBIG", "YOUSLUT", "kiss my A55", "A55 HOLE", "holy 5H17", "you retard",
        "no negros allowed", "Was zum fuck ist das", "die slut", "el gato fuck",
    ],
)  # fmt: skip
def test_fancy_letters_and_run_together_or_reversed_words_are_found(text):
    assert found(text)


@pytest.mark.parametrize(
    "text",
    [
        "Lana", "Samsung A55 case", "take the A55 north", "Flight 5H17", "Room 4S 5", "assesses",
        "both sexes", "NASA SAS team", "FREE LUT PACK", "Matsushita", "Yoshito",
        "🇩🇪 🇫🇷 🇮🇹", "こんにちは、山口です", "Café negro sin azúcar", "páginas", "Die Wand ist sehr dick",
        "Es tut mir leid, seit Montag", "Désolé pour le retard", "Prendre une douche froide",
        "O cisne negro", "Tome a vacina hoje", "Je kunt hier parkeren",
        "Biljetterna är slut", "Chúc mừng hạnh phúc",
    ],
)  # fmt: skip
def test_codes_everyday_words_and_foreign_ones_pass(text):
    assert found(text) == []


@given(st.sampled_from(WORDS), st.sampled_from(TURNS), fillers, fillers)
def test_a_turned_word_is_found_where_it_stands(word, turn, before, after):
    text = f"{before} {turn(word)} {after}"
    (finding,) = Detector(classifier="none").check(text).findings
    assert (finding.word, key(text[slice(*finding.span)])) == (word, key(turn(word)))


@given(st.lists(st.sampled_from(HARMLESS), min_size=1).map(" ".join), st.sampled_from(TURNS))
def test_turned_harmless_words_pass(text, turn):
    assert found(turn(text)) == []


@pytest.mark.parametrize(
    "text", ["14/88", "14-88", "1488 white pride", "Aryan 88", "HH 88", "blood and soil", "6MWE"]
)
def test_a_hate_slogan_or_code_is_flagged(text):
    assert {finding.category for finding in Detector(classifier="none").check(text).findings} == {"hate"}


@pytest.mark.parametrize(
    "text",
    [
        "1488", "1488 Elm Street", "Class of 88", "$14.88", "3/14/88", "Page 14/88",
        "88 White Pride Road", "Call 555-14-88", "No Nazis", "Nazis raus", "Stop white power",
    ],
)  # fmt: skip
def test_a_house_number_or_a_protest_is_not_flagged(text):
    assert found(text) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("language", "harmless", "offensive"),
    [
        ("es", "El martillo negro de la campana", "hijo de puta"),
        ("de", "Bitte Abstand halten, der Esel ist dick", "du Hurensohn"),
        ("fr", "La queue au bout du couloir", "sale connard"),
        ("pt", "Cerveja na mesa para comer", "vai tomar no cu"),
    ],
)
def test_a_language_flags_its_own_words_and_not_its_everyday_ones(language, harmless, offensive):
    assert found(offensive, languages=["en", language]) and not found(harmless, languages=["en", language])
    assert not found("Take a bite of the pie", languages=["en", language])


@pytest.mark.slow
def test_a_language_gives_training_its_words_to_keep():
    words = load_words(None, policy=Policy(languages="de"))
    kept = set(words.to_keep(8000))
    assert {"zwischen", "m\u00f6glich", "between"} <= kept | set(words.held_out.harmless)
    assert "arschloch" in set(words.to_suppress()) - kept and kept.isdisjoint(words.held_out.harmless)
    assert "zwischen" not in load_words(None).to_keep(8000)


@pytest.mark.parametrize("text", ["No. Heil Hitler", "White power. Out now"])
def test_another_sentence_does_not_make_a_slogan_a_protest(text):
    assert found(text)


def test_a_saying_passes_in_shorthand_and_in_another_spelling():
    assert found("tit 4 tat") == found("honkey tonk") == []
    assert found("tit 4 me") == ["tit"] and found("honkey") == ["honkey"]
