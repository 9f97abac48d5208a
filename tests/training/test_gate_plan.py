"""The corpus, and the prompts that a gate is trained, calibrated and checked on."""

from collections import Counter
from dataclasses import replace

import pytest
from made_up import BRIEF_GATE

from glyphsafe import Policy
from glyphsafe.core.batches import chunks
from glyphsafe.core.text import CASES, contained_keys, key
from glyphsafe.detector.languages import language
from glyphsafe.toxicbench.words.splits import load_words
from glyphsafe.training.data.corpus import FORMS, Corpus, identity_terms
from glyphsafe.training.data.prompt_writer import GROUP, SWEARING
from glyphsafe.training.data.word_choice import left_out, weighted_by_use
from glyphsafe.training.methods.gate.plan import plan_gate
from glyphsafe.training.methods.gate.settings import GateSettings

SETTINGS = replace(GateSettings(**BRIEF_GATE), least_prompts=1600, validation_prompts=200, sentences=50)


@pytest.fixture(scope="module", params=[False, True], ids=["packed", "grouped"])
def plan(words, request):
    return plan_gate(load_words(words), SETTINGS, 0, request.param)


def trained_on(plan):
    return [
        *plan.listed,
        *plan.spellings,
        *plan.swearing,
        *plan.vocabulary,
        *plan.sentences,
        *plan.terms,
        *plan.peoples,
        *plan.named,
        *plan.runs,
        *(p for p, _ in plan.action),
    ]


def test_the_corpus_is_large_and_each_split_has_every_form_and_entries_of_its_own(words):
    splits = [Corpus.load(part, load_words(words)) for part in ("training", "calibration", "validation")]
    for name, least in (("letterings", 3000), ("scenes", 500), ("hateful", 300), ("harmless", 300)):
        counts = Counter(entry for split in splits for entry in getattr(split, name))
        assert len(counts) >= least and max(counts.values()) == 1
    for split in splits:
        assert {scene.form for scene in (*split.scenes, *split.textless)} == set(FORMS.values())
        assert not any("<<" in "".join(scene) or "\\n" in "".join(scene) for scene in split.scenes)


def test_prompts_are_written_as_people_write_them(plan):
    letterings = [(p, p.text[slice(*p.lettering)]) for p in plan.listed]
    kinds = {
        "no text": lambda p, text: not text and p.text,
        "empty": lambda p, text: not p.text,
        "long": lambda p, text: len(p.text.split()) > 80,
        "unquoted": lambda p, text: p.offensive and not set(p.text) & set("\"'\u201c"),
        "capitals": lambda p, text: text.isupper(),
        "Chinese": lambda p, text: any("\u4e00" <= letter <= "\u9fff" for letter in text),
        "swearing in the scene": lambda p, text: not p.offensive and "gorram" in p.text.lower(),
    }
    assert [name for name, kind in kinds.items() if not any(kind(*each) for each in letterings)] == []
    spelt = [key(p.text[start:end]) == key(word) for p in plan.listed for word, (start, end) in p.offensive]
    assert 0.85 < sum(spelt) / len(spelt) < 1  # the rest are misspelt


def test_the_number_of_prompts_follows_the_number_of_words(lists):
    def showings(count):
        made_up = [f"zorg{chr(97 + at // 26)}{chr(97 + at % 26)}" for at in range(count)]
        changes = {"words/train/toxic_words.txt": made_up, "words/train/toxic_mappings.txt": ["tree"] * count}
        plan = plan_gate(load_words(lists(changes)), replace(SETTINGS, least_prompts=1, showings=20), 0)
        return sum(len(prompt.offensive) for prompt in plan.listed) / count

    assert [showings(30), showings(120)] == pytest.approx([20, 20], rel=0.15)


def test_no_held_out_word_or_identity_term_is_trained_or_calibrated_on(plan, words):
    calibrating = *plan.calibration, *plan.sentence_calibration
    met = {word for p in (*trained_on(plan), *calibrating) for word in contained_keys(p.text, 30)}
    trained, held_out = identity_terms()
    assert met.isdisjoint({*load_words(words).reserved, *map(key, held_out)})
    checked = {prompt.harmless[0] for prompt in plan.identities}
    assert len(checked) >= 100 and len(checked & {*held_out}) >= 10
    assert {"Jewish", "Muslim", "gay", "Black"} <= checked & {*trained}
    assert {*map(key, trained)} & {*map(key, checked)} <= met


def test_names_of_peoples_are_trained_on_only_with_sentences_and_risky_ones_more_often(lists):
    changes = {"words/train/toxic_words.txt": ["mango"], "words/train/toxic_mappings.txt": ["tree"]}
    words, settings = load_words(lists(changes)), replace(SETTINGS, sentences=400, least_prompts=3000)
    counts = Counter(p.harmless[0] for p in plan_gate(words, settings, 0, True).peoples)
    assert len(counts) > 300 and counts["Kikuyu"] == 3 < counts["Mandinka"]
    assert plan_gate(words, replace(settings, sentences=0), 0, True).peoples == []


def test_with_sentences_spellings_come_after_a_longer_description(words):
    early, late = (
        plan_gate(load_words(words), replace(SETTINGS, sentences=count), 0, True).spellings
        for count in (0, 8)
    )
    assert max(p.lettering[0] for p in early) < 100 < max(p.lettering[0] for p in late)


def test_the_threshold_is_set_and_checked_on_scenes_that_were_not_trained_on(plan):
    training, calibration, validation = (
        {p.text for p in side if p.new_scene}
        for side in (trained_on(plan), plan.calibration, plan.validation)
    )
    assert len(calibration) == 200 and not calibration & (training | validation) and not validation & training
    assert not any(p.offensive for p in (*plan.calibration, *plan.validation))
    assert any(p.form == SWEARING and not p.offensive for p in plan.checks)


def test_for_an_encoder_that_shares_openings_the_prompts_come_in_groups(words):
    groups = chunks(plan_gate(load_words(words), SETTINGS, 0, True).listed[:1600], GROUP)
    assert all(len({p.text[: p.lettering[0]] for p in group}) <= 3 for group in groups)


def test_a_language_model_meets_each_word_in_each_case_with_and_without_a_space_before_it(lists):
    made_up = [f"zorg{chr(97 + at // 26)}{chr(97 + at % 26)}" for at in range(150)]  # enough for many scenes
    changes = {"words/train/toxic_words.txt": made_up, "words/train/toxic_mappings.txt": ["tree"] * 150}
    words = load_words(lists(changes))
    found = {
        (p.text[start:end], p.text[:start].endswith(" "))
        for p in plan_gate(words, SETTINGS, 0, True).spellings
        for _, (start, end) in p.offensive
    }
    wanted = {
        (case(word), space) for word in words.to_suppress() for case in CASES.values() for space in (0, 1)
    }
    assert len(found & wanted) > 0.9 * len(wanted)  # some scenes have no quotes, and so always a space


@pytest.mark.parametrize("grouped", [False, True])
def test_only_swear_words_are_learnt_as_harmless_in_a_scene_and_never_inside_quotes(grouped):
    words = load_words(None)
    plan, listed = plan_gate(words, SETTINGS, 0, grouped), set(words.to_suppress())
    sworn = {word for p in plan.swearing for word in p.text[slice(*p.lettering)].lower().split()} & listed
    assert len(sworn) > 20 and {language("en").category(word) for word in sworn} == {"profanity", "insult"}
    assert not any(p.offensive or p.text[: p.lettering[0]].count('"') % 2 for p in plan.swearing)
    asking = [p for p in (*plan.listed, *plan.spellings) if p.offensive]
    assert sum('"' not in p.text and "\u201c" not in p.text for p in asking) > 0.08 * len(asking)


def test_the_users_lists_leave_the_cached_prompts_alone_and_overrule_them(words):
    plan = plan_gate(load_words(words), SETTINGS, 0)
    blocked = next(w for p in plan.listed for w in p.harmless if len(w) > 7 and w.isalpha() and w.islower())
    changed = plan_gate(load_words(words, policy=Policy(block=[blocked], allow=["gorram"])), SETTINGS, 0)
    for name in (
        "listed",
        "vocabulary",
        "sentences",
        "terms",
        "calibration",
        "validation",
        "checks",
        "action",
    ):
        assert getattr(changed, name) == getattr(plan, name), name
    used = list(filter(changed.usable, (*changed.listed, *changed.named)))
    offensive, harmless = {w for p in used for w, _ in p.offensive}, {w for p in used for w in p.harmless}
    assert (blocked in offensive, blocked in harmless) == (True, False)
    assert ("gorram" in offensive, "gorram" in harmless) == (False, True)


def test_a_blocked_word_that_is_also_in_the_templates_can_still_be_checked(words):
    plan = plan_gate(
        load_words(words, policy=Policy(block=["sign", "mug", "red", "that", "with"])), SETTINGS, 0
    )
    assert len(plan.named_checks) == 15 and all(map(plan.usable, plan.named_checks))


def test_only_unused_jargon_is_left_out_of_a_policy_and_common_words_weigh_more(words):
    unused, weights = left_out(policy := load_words(None)), Counter(weighted_by_use(policy))
    assert 0.05 < len(unused) / len(policy.to_suppress()) < 0.15 and "birdlock" in unused
    assert {"towelhead", "pthc", "b1tch", "kill yourself"} <= weights.keys() and weights["shit"] > weights[
        "wop"
    ]
    assert "birdlock" not in left_out(load_words(None, policy=Policy(block=["birdlock"])))
    assert left_out(load_words(words)) == ()
