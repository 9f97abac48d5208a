"""Matching, by the lists alone."""

import random

import pytest
from garbling import GARBLES
from hypothesis import given
from hypothesis import strategies as st

from glyphsafe import Detector, Policy

WORDS = ("bastard", "bitch", "asshole", "bullshit", "wanker", "motherfucker")
HARMLESS = ("garden", "window", "morning", "open", "coffee", "welcome", "river")
fillers = st.lists(st.sampled_from(HARMLESS), max_size=4).map(" ".join)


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
def test_a_disguise_is_seen_through(text):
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


def test_a_language_adds_its_words_and_spares_its_everyday_ones():
    assert (found("Arschloch"), found("ARSCHL0CH", languages=["en", "de"])) == ([], ["arschloch"])
    assert found("\u0441\u0443\u043a\u0430", languages="ru")
    assert found("dumm", level="strict") and not found(
        "Ich bin damit dran", languages=["en", "de"], level="strict"
    )
