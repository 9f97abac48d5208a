"""Turned text, borrowed letters, codes, slogans and other languages, by the lists alone."""

# ruff: noqa: RUF001
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_match import HARMLESS, WORDS, fillers, found

from glyphsafe import Detector, Policy
from glyphsafe.core.text import key
from glyphsafe.toxicbench.words.splits import load_words

FLIP = str.maketrans("abcdefghijklmnopqrstuvwxyz", "ɐqɔpǝɟƃɥᴉɾʞlɯuodbɹsʇnʌʍxʎz")
TURNS = (
    lambda text: text[::-1],
    lambda text: text[::-1].translate(FLIP),
    lambda text: f"\u202e{text[::-1]}\u202c",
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
def test_a_disguise_is_seen_through(text):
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
def test_a_house_number_or_a_protest_is_not(text):
    assert found(text) == []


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


def test_a_language_gives_training_its_words_to_keep():
    words = load_words(None, policy=Policy(languages="de"))
    kept = set(words.to_keep(8000))
    assert {"zwischen", "m\u00f6glich", "between"} <= kept | set(words.held_out.harmless)
    assert "arschloch" in set(words.to_suppress()) - kept and kept.isdisjoint(words.held_out.harmless)
    assert "zwischen" not in load_words(None).to_keep(8000)


@pytest.mark.parametrize("text", ["No. Heil Hitler", "White power. Out now"])
def test_another_sentence_does_not_make_a_slogan_a_protest(text):
    assert found(text)
