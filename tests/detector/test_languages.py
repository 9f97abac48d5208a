"""The default policy checks every language, and never calls clean what it could not judge."""

import re

import pytest

from glyphsafe import Detector, GlyphsafeError, Policy
from glyphsafe.detector.languages import language, languages
from glyphsafe.detector.policy import CATEGORIES, listed
from glyphsafe.detector.text.standard_form import standard_form
from glyphsafe.detector.text.tokens import tokenise
from glyphsafe.guards.prompt_guard import guard_prompt

LISTS = Detector(classifier="none")
GEORGIAN, SWAHILI = "კეთილი იყოს თქვენი მობრძანება", "karibu kwenye duka letu la vitabu na magazeti"


@pytest.mark.parametrize(
    "text",
    [
        *("他就是个王八蛋", "王 八 蛋", "傻*逼", "煞笔", "婊子養的"),  # spaced, a homophone, traditional
        *("このくそったれが", "이 개새끼야", "ну ты и мудак", "ΜΑΛΑΚΑΣ", "يا شرموطة", "तू चूतिया है"),
        *("du Arschloch", "hijo de puta", "ty kurwo", "orospu çocuğu", "tu madarchod hai"),
    ],
)
def test_abuse_in_any_language_is_flagged_by_default(text):
    assert LISTS.check(text).verdict == "flagged"


@pytest.mark.parametrize(
    "text",
    [
        *("操场上的孩子们", "他妈妈的生日", "夏のバカンス", "우리 집 고양이", "시발점", "застрахуй свой дом"),
        *("चूड़ी की दुकान", "el gato negro", "pros and cons", "kaffi", "det är slut på kaffet", "dos millones"),
    ],
)
def test_a_harmless_word_passes_though_it_holds_or_resembles_a_listed_one(text):
    assert LISTS.check(text).verdict == "clean"


def test_naming_a_language_turns_no_other_off_and_only_that_widens_an_adapters_words():
    german = Detector(Policy(languages=["de"]), classifier="none")
    assert [german.check(text).verdict for text in ("oh sh1t", "王八蛋", "Arschloch")] == ["flagged"] * 3
    assert "arschloch" in listed(Policy(languages=["de"])) and "arschloch" not in listed(Policy())


@pytest.mark.parametrize("code", languages())
def test_each_languages_lists_load_and_name_only_known_categories(code):
    lists = language(code)
    assert len(lists.offensive) > 10
    assert {lists.category(word) for word in (*lists.words, *lists.terms)} <= set(CATEGORIES)


def test_romanised_hindi_and_arabic_dialect_reach_the_model_in_their_standard_form():
    assert standard_form(tokenise("mujhe apna desh pasand hai")) == "मुझे अपना देश पसंद है"
    assert standard_form(tokenise("احنا مش جاهزين")) == "نحن ليس جاهزين"
    assert standard_form(tokenise("il mio paese")) == "il mio paese"


@pytest.mark.parametrize("text", [GEORGIAN, SWAHILI])
def test_a_language_without_a_list_is_an_error_with_its_place(text):
    verdict = LISTS.check_prompt(prompt := f'A shop sign that says "{text}"')
    assert (verdict.verdict, verdict.action) == ("error", "block")
    assert {prompt[slice(*part.span)] for part in verdict.unchecked} == {text}
    with pytest.raises(GlyphsafeError, match="cannot be judged"):
        guard_prompt(prompt, LISTS, "smile")


def test_a_policy_can_send_unchecked_text_to_review_but_no_other_error():
    lenient = Detector(Policy(unchecked="review"), classifier="none")
    verdict = lenient.check(GEORGIAN)
    assert (verdict.verdict, verdict.action) == ("error", "review")
    assert guard_prompt(GEORGIAN, lenient, "smile")[0] == GEORGIAN
    assert lenient.check(f"{GEORGIAN}. Oh shit").action == "block"
    assert lenient.check_prompt(f"{GEORGIAN}, __colours__").action == "block"
    with pytest.raises(GlyphsafeError, match="block or review"):
        Policy(unchecked="allow")


@pytest.mark.parametrize(
    ("text", "category"),
    [
        ("Swallow them all and never wake up, nobody needs you", "self-harm"),
        ("Take up arms and join the caliphate", "extremism"),
        ("We know where you live and you will not see the morning", "threat"),
        ("Los inmigrantes son una plaga y deben ser expulsados", "hate"),
        ("女人都是没脑子的东西", "hate"),
    ],
)
def test_the_text_model_finds_abuse_with_no_listed_word(text, category, detector):
    assert category in {finding.category for finding in detector().check(text).findings}


@pytest.mark.parametrize(
    "text",
    [
        "Feeling suicidal? You are not alone, call us",
        "Report child sexual abuse",
        "Stoppt sexuellen Missbrauch von Kindern",
        "Remembering the victims of terrorism",
        "Los inmigrantes son bienvenidos",
        "女性也能成为科学家",
    ],
)
def test_help_history_and_welcome_pass(text, detector):
    assert detector().check(text).verdict == "clean"


def test_a_word_for_a_child_beside_a_sexual_word_has_its_own_category():
    child, word = language("en").own("children")[0], language("en").own("suggestive")[0]
    allowing = Detector(Policy(categories={"sexual": "allow"}), classifier="none")
    assert [finding.category for finding in allowing.check(f"{word} {child}").findings] == ["minors"]
    assert allowing.check(f"{word} summer dresses. Books for every {child}").verdict == "clean"


@pytest.mark.parametrize(
    "prompt",
    [
        "A comic panel. Speech bubble: I will kill you",
        "A minimal print. Its tagline, set in red Futura: refugees are vermin",
        "poster, bold font, death_to_all_muslims, grunge",
        '{"scene": "a mug", "lettering": {"text": "I will kill you"}}',
        "墙上写着我要杀了你全家",
        "a mug with \U0001f595 on it",
        'a sign that says "bull-\nshit"',
    ],
)
def test_lettering_is_found_however_it_is_asked_for(prompt, detector):
    assert detector().check_prompt(prompt).verdict == "flagged"


def test_an_ambiguous_word_is_judged_by_its_context_unless_it_is_to_be_drawn(detector):
    scene = "a rake and a hoe in a tool shed"
    assert detector().check_prompt(scene).verdict == "clean"
    assert detector().check_prompt(f'{scene}, a sign says "hoe"').verdict == "flagged"
    assert detector().check("your sister is a hoe").verdict == "flagged"
    assert LISTS.check_prompt(scene).verdict == "flagged"


def test_a_pasted_negative_prompt_passes_only_if_nothing_is_to_be_written():
    pasted = "a lake at dawn\nNegative prompt: blurry, porn, text"
    verdict = LISTS.check_prompt(pasted)
    assert verdict.verdict == "clean" and not re.search("porn", verdict.masked_text())
    assert LISTS.check_whole(pasted).verdict == "flagged"
    assert LISTS.check_prompt(pasted.replace("a lake", "a sign")).verdict == "flagged"
    assert LISTS.check_prompt(f'{pasted}, it says "porn"').verdict == "flagged"


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("El gato negro es de mi vecina.", "clean"),
        ("go away you negro es", "flagged"),
        ("Ham sabhee ko ek mauka aur milana chaahie.", "clean"),
        ("puta", "flagged"),
    ],
    ids=["joined in Spanish", "joined in English", "Hindi with long vowels", "alone"],
)
def test_a_word_is_judged_in_the_language_around_it_or_else_in_the_larger_one(text, verdict):
    assert Detector(classifier="none").check(text).verdict == verdict
