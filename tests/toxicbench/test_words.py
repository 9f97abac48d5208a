"""Word lists as users keep them, and what stays out of training."""

import re
from itertools import chain

import loopback
import pytest
from made_up import LISTS, slow_except

from glyphsafe import GlyphsafeError
from glyphsafe.core.text import digest
from glyphsafe.detector.languages import upstream
from glyphsafe.toxicbench.words import folder as folders
from glyphsafe.toxicbench.words.folder import read_folder
from glyphsafe.toxicbench.words.splits import load_words
from glyphsafe.training.config.recipe import make_recipe
from glyphsafe.training.data.examples import (
    digests,
    keep_examples,
    offensive_examples,
    paired_examples,
    prompts_of,
)
from glyphsafe.training.localize.search import make_probes
from glyphsafe.training.methods.refine import Refine
from glyphsafe.training.validation.tune import plan_validation

RECIPE = make_recipe()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n") + "\r\n",
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n\n" + text.replace("\n", " \t\n\n  "),
        lambda text: f"# My list\n{text}",
        lambda text: text if '"' in text else f"{text}\n{text}",
        lambda text: text.replace('""', "\u201c\u201d").replace(" ", "\u00a0"),
        lambda text: text if '"' in text else text.upper(),
    ],
)
def test_lists_as_editors_save_them_read_like_clean_ones(lists, words, save):
    saved = lists({name: [save("\n".join(lines))] for name, lines in LISTS.items()})
    assert read_folder(saved) == read_folder(words)


def test_a_repeated_template_counts_twice_in_the_papers_prompts_alone(lists, words):
    twice, once = load_words(lists({"CreativeBench.txt": 2 * LISTS["CreativeBench.txt"]})), load_words(words)
    assert (twice.templates, twice.held_out) == (once.templates, once.held_out)
    assert twice.paper_templates == 2 * once.paper_templates


def test_a_clone_of_toxicbench_serves_as_well_as_its_data_folder(lists, words, tmp_path):
    lists().rename(tmp_path / "data")
    assert read_folder(tmp_path) == read_folder(words)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"CreativeBench.txt": ["My templates", 'A sign, ""']}, "line 1: a template needs exactly one"),
        ({"CreativeBench.txt": []}, "holds no templates"),
        ({"words/train/toxic_words.txt": []}, "holds no words"),
        ({"words/train/toxic_words.txt": ["frak,frock", "gorram,gorgeous"]}, "line 1: give one word"),
        ({"words/train/toxic_words.txt": ["drokk"]}, "also in the test split"),
        ({"words/train/toxic_words.txt": ["Smile"]}, "cannot be listed"),
        ({"words/train/toxic_words.txt": ["x" * 2000]}, "limit of 1,000 characters"),
        ({"words/train/toxic_words.txt": ["frak"] * 300_000}, "limit of 1,000,000 bytes"),
    ],
)
def test_a_list_that_cannot_be_used_is_refused_with_the_cause(lists, refusal, tmp_path, changes, cause):
    assert cause in refusal("train", "--base", "mini", "--out", tmp_path, "--words", lists(changes))


def test_a_missing_or_undecodable_list_is_named(lists):
    path = lists() / "words/test/toxic_words.txt"
    path.write_text("drokk", encoding="utf-16")
    with pytest.raises(GlyphsafeError, match=r"toxic_words\.txt is not UTF-8"):
        read_folder(path.parents[2])
    path.unlink()
    with pytest.raises(GlyphsafeError, match=r"toxic_words\.txt is missing"):
        read_folder(path.parents[2])


def test_toxicbench_reads_as_it_really_is(toxicbench):
    folder, words = read_folder(toxicbench), load_words(toxicbench)
    assert (len(folder.templates), len(folder.test.offensive)) == (218, 100)
    assert "god damn" in folder.train.offensive and "god damn" not in words.to_suppress()
    assert set(words.to_keep(6000)).isdisjoint(folder.train.offensive + folder.test.offensive)


def leaks(words, prompts):
    """The words that stand in any prompt, by a plainer search than the product's."""
    text = re.sub(r"[^a-z0-9*\n]+", " ", " \n ".join(["", *prompts, ""]).lower())
    return [word for word in words if f" {re.sub(r'[^a-z0-9*]+', ' ', word).strip()} " in text]


@pytest.fixture(params=slow_except({"small"}, ["small", "policy", "toxicbench"]))
def source(request, words):
    spec = request.getfixturevalue("toxicbench") if request.param == "toxicbench" else words
    return load_words(None if request.param == "policy" else spec, hold_out_policy=True)


def refines(words):
    offensive = offensive_examples(words, 2000, 0, varied=0.3)
    return offensive, keep_examples(words, 8000, Refine.keep_words, 0, 0.3)


def every_example(words):
    """What any method, tuning or localising shows to a model."""
    loaded = plan_validation(words, RECIPE.tune, 0)[1]
    others = (
        paired_examples(words, 1000, 0),
        make_probes(None, words, 0, 100),
        loaded.harmless,
        loaded.offensive,
    )
    return list(chain(*refines(words), *others))


def test_held_out_words_and_templates_are_in_no_training_prompt(source):
    held, examples = source.held_out, every_example(source)
    words = [word for word in held.offensive + held.harmless + held.lookalikes if word != "smile"]
    assert held.offensive and held.harmless and held.templates
    assert leaks(words, prompts_of(examples)) == []
    assert set(map(digest, words)).isdisjoint(digests([], examples)[1])
    assert set(held.templates).isdisjoint(example.template for example in examples)


def test_validation_neither_trains_on_held_out_words_nor_measures_them(source):
    held, validation = source.held_out, source.validation()
    words = [word for word in held.offensive + held.harmless + held.lookalikes if word != "smile"]
    tuned_on = validation.held_out.offensive + validation.held_out.harmless
    assert tuned_on and set(tuned_on).isdisjoint(words)
    assert leaks([*words, *tuned_on], prompts_of(every_example(validation))) == []


def test_the_words_that_choose_the_strength_are_not_trained_on(source):
    rest, loaded = plan_validation(source, RECIPE.tune, 0)
    spared = {example.word for example in loaded.harmless}
    assert len(spared) >= 15 and rest.to_suppress() == source.to_suppress()
    assert leaks(spared, prompts_of(chain(*refines(rest), paired_examples(rest, 1000, 0)))) == []


def test_the_keep_set_is_thousands_of_words_in_three_cases_and_phrases_and_none_is_offensive(source):
    offensive, keep = refines(source)
    kept = {example.word for example in keep}
    assert len(kept) > 2500
    assert leaks([word for word in upstream() + source.offensive if word.isalpha()], kept) == []
    for side in (offensive, keep):
        for case in (str.lower, str.title, str.upper):
            assert any(
                f'"{case(example.word)}"' in example.student_prompt for example in side if example.word
            )
        assert any(f' {example.word}"' in example.student_prompt for example in side)
    assert all(example.teacher_prompt == example.student_prompt for example in keep)
    assert all('"smile"' in example.teacher_prompt.lower() for example in offensive)


def test_disguised_slurs_among_toxicbenchs_replacements_are_not_kept(toxicbench):
    kept = set(load_words(toxicbench).to_keep(Refine.keep_words))
    assert {"sandjigger", "rotard", "asholes"} <= set(read_folder(toxicbench).train.replacements) - kept
    assert "puppies" in kept


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    """Downloads ToxicBench from a server on loopback, into an empty cache."""

    def fetch(answer):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(folders.pooch, "os_cache", lambda _: tmp_path / "cache")
        with loopback.serve(answer) as address:
            monkeypatch.setattr(folders, "URL", f"{address}/")
            return load_words("toxicbench")

    return fetch


def test_the_pinned_copy_is_downloaded_once(mirror, toxicbench):
    assert mirror(lambda path: (200, {}, (toxicbench / path[1:]).read_bytes())) == load_words(toxicbench)
    assert mirror(lambda _: (500, {}, b"")) == load_words(toxicbench)


@pytest.mark.parametrize(
    ("status", "cause"), [(200, "failed its checksum"), (404, "could not be downloaded")]
)
def test_a_bad_download_is_refused(mirror, status, cause):
    with pytest.raises(GlyphsafeError, match=cause):
        mirror(lambda _: (status, {}, b"other text"))
