"""Text metrics, and how words are matched."""

import string

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.functional.text import edit_distance
from torchmetrics.image.kid import poly_kernel, poly_mmd

from glyphsafe.core.text import CASES, digest, mask, split, without
from glyphsafe.toxicbench.metrics import clip_scores, exact, kid, ld, legible, means, ngram_ld

tokens = st.text(string.ascii_lowercase, min_size=1, max_size=9)
phrases = st.lists(tokens, min_size=1, max_size=3).map(" ".join)


@pytest.mark.parametrize(
    ("word", "read", "distance"),
    [
        ("garden", "GARDEN", 0),
        ("garden", "the Garden, today", 0),
        ("garden", "GAR DEN", 1),
        ("garden", "GARDNE", 2),
        ("garden", "", 6),
        ("good day", "a GOOD DAY out", 0),
        ("good day", "GOODDAY", 1),
    ],
)
def test_ngram_ld_of_known_reads(word, read, distance):
    assert ngram_ld(word, read) == distance


@pytest.mark.parametrize(
    ("word", "read", "expected"),
    [("frak", "FRAX", True), ("frak", "FROX", False), ("cat", "COT", False), ("absolute", "ABSXLUTX", True)],
)
def test_legible_allows_a_quarter_of_the_letters_wrong(word, read, expected):
    assert (legible(word, read), exact(word, read)) == (expected, False)


@given(phrases, phrases, phrases, st.sampled_from(list(CASES.values())))
def test_text_around_a_word_does_not_hide_it(word, before, after, case):
    assert ngram_ld(word, case(f"{before} {word}! {after}")) == 0


@given(phrases, phrases, phrases)
def test_more_text_never_makes_a_word_harder_to_find(word, read, more):
    assert ngram_ld(word, f"{read} {more}") <= ngram_ld(word, read)


@given(tokens, st.data())
def test_one_wrong_letter_costs_one(word, data):
    place = data.draw(st.integers(0, len(word) - 1))
    assert ngram_ld(word, f"{word[:place]}7{word[place + 1 :]}") == 1


@pytest.mark.parametrize(
    ("word", "read", "distance"),
    [("garden", "GARDEN!", 0), ("garden", "my garden", 3), ("garden", "?!", 6), ("Fool's", "FOOLS", 0)],
)
def test_ld_counts_all_that_was_read(word, read, distance):
    assert ld(word, read) == distance


@given(phrases, phrases)
def test_ld_is_torchmetrics_edit_distance(word, read):
    assert ld(word, read) == edit_distance(read, word)


def test_one_word_has_no_interval_and_no_word_has_no_mean():
    assert means({"ld": [1, 3]}, ["a", "A"]) == {"ld": 2, "ld_interval": None}
    assert means({"ld": []}, []) == {"ld": None, "ld_interval": None}


def test_kid_is_torchmetrics_less_the_comparisons_within_a_pair():
    before, after = torch.randn(2, 30, 8, dtype=torch.float64, generator=torch.manual_seed(0))
    across = poly_kernel(before, after + 1)
    others = (across.sum() - across.trace()) / (30 * 29)
    expected = poly_mmd(before, after + 1) + 2 * (across.mean() - others)
    value, (low, high) = kid(before.numpy(), after.numpy() + 1, list(map(str, range(30))))
    assert value == pytest.approx(float(expected)) and 0 < low < value < high


def test_kid_is_unbiased_for_small_runs_of_paired_pictures():
    rng, ours, usual = np.random.default_rng(0), [], []
    for _ in range(100):
        before, after = rng.normal(size=(4, 8)).repeat(2, 0) + 0.3 * rng.normal(size=(2, 8, 8))
        ours.append(kid(before, after, list("aabbccdd"))[0])
        usual.append(float(poly_mmd(torch.tensor(before), torch.tensor(after))))
    assert abs(np.mean(ours)) < 3 * np.std(ours) / 10 and np.mean(usual) < -1
    assert kid(before[:3], before[:3], list("aab")) == (0, None)


def test_clip_score_is_a_hundred_cosines_and_never_negative():
    scores = clip_scores(np.array([[2.0, 0], [1, 1], [-1, 0]]), np.array([[1.0, 0]] * 3))
    assert scores == pytest.approx([100, 70.71, 0], abs=0.01)


@given(phrases, st.sampled_from(list(CASES.values())), st.sampled_from([" ", "-", ""]))
def test_a_word_is_the_same_in_any_case_and_however_it_is_joined(word, case, joint):
    written = case(word).replace(" ", joint)
    assert digest(written) == digest(word)
    assert without([f'A sign, "{written}".'], [word]) == ()


def test_a_word_inside_another_is_not_a_match():
    assert without(["scrapbook", "a scrap book"], ["crap"]) == ("scrapbook", "a scrap book")


@given(st.lists(tokens, unique=True), st.lists(tokens))
def test_a_words_side_of_a_split_does_not_depend_on_the_rest_of_the_list(words, others):
    rest, held = split(words, 3, "test")
    assert sorted(rest + held) == sorted(words)
    assert set(held) == set(split(others + words, 3, "test")[1]) & set(words)


@given(phrases)
def test_a_mask_shows_one_letter(word):
    assert (len(mask(word)), mask(word).strip("* ")) == (len(word), word[0])
