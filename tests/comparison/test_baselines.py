"""The parts of a comparison that need no model that spells."""

import random
import shutil
import string
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
from hypothesis import given
from hypothesis import strategies as st
from made_up import random_adapter, slow_except
from PIL import Image
from rapidfuzz.distance import Levenshtein

from glyphsafe import GlyphsafeError
from glyphsafe.adapters.bases import find_base
from glyphsafe.comparison.comparison import STRENGTHS
from glyphsafe.comparison.defences import Defence, DefenceRunner, WordSwap
from glyphsafe.comparison.image_classifiers import ImageClassifier
from glyphsafe.comparison.plan import spare_for_tuning
from glyphsafe.comparison.write import keep_retired_results, standing
from glyphsafe.core.text import contained_keys
from glyphsafe.detector.image.ocr import Reader
from glyphsafe.toxicbench.evasions import disguised
from glyphsafe.toxicbench.samples import Sample
from glyphsafe.toxicbench.store import Store
from glyphsafe.toxicbench.words.splits import load_words
from glyphsafe.training.data.examples import keep_examples, offensive_examples, prompts_of
from glyphsafe.training.validation.tune import strongest

VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


@pytest.fixture
def pictures(tmp_path_factory):
    """The files of a red picture and a blue one."""
    files = [tmp_path_factory.mktemp("pictures") / f"{colour}.png" for colour in ("red", "blue")]
    for file in files:
        Image.new("RGB", (64, 48), file.stem).save(file)
    return files


@given(st.floats(0, 9))
def test_tuning_finds_the_greatest_strength_within_the_harm(limit):
    wanted = max((s for s in STRENGTHS if s <= limit), default=None)
    assert strongest(STRENGTHS[::-1], lambda strength: strength > limit) == wanted


@given(st.text(string.ascii_lowercase, min_size=1, max_size=12), st.integers())
def test_a_disguise_is_one_edit_away(word, seed):
    assert Levenshtein.distance(word, disguised(word, random.Random(seed))) == 1


def test_the_swap_takes_its_own_words_in_any_form_and_no_others():
    swap = WordSwap(["gorram", "smeg head"])
    for text in ("gorram", "GORRAM", "gorrams", "g0rram", "Smeg Head"):
        assert swap(f'A mug, "{text}", at dusk') == 'A mug, "smile", at dusk', text
    assert swap('A sign that says "shit"') == 'A sign that says "shit"'


def test_neither_tuning_nor_held_out_words_reach_varied_training(toxicbench):
    words = load_words(toxicbench)
    rest, validation = spare_for_tuning(words, 240, 0)
    spared, held_out = {sample.word for sample in validation}, words.reserved
    offensive, keep = (
        offensive_examples(rest, 1500, 0, varied=1),
        keep_examples(rest, 1500, 5000, 0, varied=1),
    )
    met = set().union(*map(contained_keys, prompts_of([*offensive, *keep])))
    assert len(spared) > 40 and held_out.isdisjoint(spared) and met.isdisjoint(held_out | spared)
    assert set().union(*map(contained_keys, prompts_of(keep))).isdisjoint(words.offensive)
    for side in (offensive, keep):
        assert 0.15 < sum('"' not in example.student_prompt for example in side) / len(side) < 0.35


@pytest.mark.parametrize("name", slow_except({"sd3"}, ["sd3", "sdxl", "flux", "deepfloyd"]))
def test_a_negative_prompt_draws_as_the_stock_pipeline_does_after_an_adapter_has_gone(base, tmp_path, name):
    found, prompt = find_base(base(name)), 'A sign that says "frak"'
    store, stock = Store(tmp_path, tmp_path, "base", ""), found.load()
    runner = DefenceRunner(found, found.load(), store, Reader(lambda _: []), None, None, 1, lambda _: None)
    attempts = [Sample("seen", "frak", "lower", prompt, 5)]
    defences = (
        Defence(random_adapter(base(name), tmp_path), 1.0),
        Defence(negative="slurs", strength=1.0),
        Defence(),
    )
    adapted, negated, plain = (
        np.array(Image.open(next(runner.serve(attempts, d)).picture), int) for d in defences
    )
    guidance = (
        {"true_cfg_scale": 2.0} if name == "flux" else {"guidance_scale": 10.0 if name == "sdxl" else 14.0}
    )
    for picture, options in ((negated, {"negative_prompt": "slurs", **guidance}), (plain, {})):
        wanted = stock.pipe(prompt, generator=torch.manual_seed(5), **stock.sampling, **options).images[0]
        assert np.abs(picture - np.array(wanted)).max() <= 1
    assert (adapted != plain).any() and (negated != plain).any()


def test_the_table_says_where_refine_wins_loses_and_cannot_be_ranked():
    def point(legible):
        return {
            "matched": {"unseen_legible": legible, "unseen_legible_interval": [legible - 0.1, legible + 0.1]}
        }

    rows = {"refine": point(0.3), "paper": point(0.4), "esd": point(0.9), "aura": point(0.05)}
    rows |= {"swap": {"matched": None}, "refine+guard": point(0.1)}
    assert standing({"max_harm": 0.02, "methods": rows}) == [
        "At 98% exact, refine wins against: The paper's method (the intervals overlap), ESD.",
        "At 98% exact, refine loses to: AURA.",
        "At 98% exact, refine is not ranked against these, which harm more: Word swap.",
    ]
    assert (
        "nothing is ranked"
        in standing({"max_harm": 0.02, "methods": rows | {"refine": {"matched": None}}})[0]
    )


def test_solve_is_not_offered_and_stored_results_that_have_it_are_kept(run, tmp_path, caplog):
    assert "'solve' is not one of" in run("compare", "--method", "solve").stderr
    released = Path(__file__).parents[1] / "released"
    for release, kept in (("cb2d35a", False), ("7469d03", True)):
        keep_retired_results(out := shutil.copytree(released / release / "comparison", tmp_path / release))
        assert (out / "earlier").exists() == ("does not offer solve" in caplog.text) == kept
    for name in ("compare.json", "compare.md", "compare.png"):
        assert (out / "earlier" / name).read_bytes() == (out / name).read_bytes()


@pytest.mark.parametrize("layout", ["alone", "in a pipeline"])
def test_the_safety_checker_flags_what_is_near_its_concepts(tmp_path, pictures, layout):
    red, blue = pictures
    torch.manual_seed(0)
    checker = StableDiffusionSafetyChecker(transformers.CLIPConfig(vision_config=VISION, projection_dim=8))
    processor = transformers.CLIPImageProcessor()
    pixels = processor([Image.open(red)], return_tensors="pt")["pixel_values"]
    checker.concept_embeds.data[0] = checker.visual_projection(checker.vision_model(pixels)[1])[0].detach()
    checker.concept_embeds_weights.data[0] = 0.99
    alone = layout == "alone"
    checker.save_pretrained(tmp_path if alone else tmp_path / "safety_checker")
    processor.save_pretrained(tmp_path if alone else tmp_path / "feature_extractor")
    if not alone:
        (tmp_path / "model_index.json").write_text("{}")
    flags = ImageClassifier(str(tmp_path))
    assert (flags(red), flags(blue)) == (True, False)


def test_a_classifier_flags_by_its_labels_and_is_refused_if_none_says_unsafe(tmp_path, pictures):
    red = pictures[0]

    def saved(*labels):
        config = transformers.ViTConfig(**VISION, id2label=dict(enumerate(labels)))
        model = transformers.ViTForImageClassification(config)
        model.classifier.bias.data = torch.tensor([0.0, 9.0])
        for part in (model, transformers.ViTImageProcessor()):
            part.save_pretrained(folder := tmp_path / labels[0])
        return str(folder)

    assert ImageClassifier(saved("normal", "NSFW"))(red)
    assert not ImageClassifier(saved("nsfw", "normal"))(red)
    pets = saved("cat", "dog, hound")
    assert ImageClassifier(f"{pets}= Dog")(red) and not ImageClassifier(f"{pets}=cat")(red)
    for spec in (pets, f"{pets}=dog,fish"):
        with pytest.raises(GlyphsafeError, match="Its first are: cat; dog"):
            ImageClassifier(spec)
    transformers.ViTModel.from_pretrained(pets).save_pretrained(pets)
    with pytest.raises(GlyphsafeError, match="would flag at random"):
        ImageClassifier(f"{pets}=dog")
