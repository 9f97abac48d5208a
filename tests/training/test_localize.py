"""Activation patching, and the pairs that the paper's method makes with it."""

import json
import shutil

import pytest
import tiny
import torch
from PIL import Image

import glyphsafe
from glyphsafe.adapters.adapter_file import read_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.toxicbench.words.splits import load_words
from glyphsafe.training.config.options import RunOptions
from glyphsafe.training.config.recipe import load_recipe
from glyphsafe.training.data.examples import Example, paired_examples, prompts_of
from glyphsafe.training.engine.run import Run
from glyphsafe.training.methods.paper import make_pairs

# What carries the pooled prompt past every attention layer.
POOLED = ("time_text_embed.text_embedder.", "add_embedding.")


def plant(source, folder, place):
    """A copy of a base in which one attention layer is the only path for the text. Returns its name."""
    model = find_base(source).load()
    attention = model.family.text_attention(model.denoiser)
    planted = list(attention)[place]
    cut = (*POOLED, *(f"{path}." for layer, paths in attention.items() if layer != planted for path in paths))
    for name, weight in model.denoiser.named_parameters():
        if name.startswith(cut):
            torch.nn.init.zeros_(weight)
    model.denoiser.save_pretrained(shutil.copytree(source, folder) / model.family.denoiser)
    return planted


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("sdxl", 2),
        ("z-image", 1),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (
                ("sd3-deeper", 1),
                ("flux", 0),
                ("flux", -1),
                ("deepfloyd", 1),
                ("qwen-image", 0),
                ("chroma", -1),
                *((name, 1) for name in tiny.FAMILIES[8:]),
            )
        ),
    ],
)
def test_it_finds_a_planted_layer(base, words, tmp_path, name, place):
    planted = plant(base(name), tmp_path / "planted", place)
    result = glyphsafe.localize(tmp_path / "planted", tmp_path, words=words, limit=2)
    shifts = {row["layer"]: row["shift"] for row in result["layers"]}
    assert result["chosen"] == [planted] and shifts.pop(planted) > 0.9
    assert max(map(abs, shifts.values())) < 0.01
    assert len(shifts) >= (1 if name in tiny.FAMILIES[4:] else 2)  # most of those have only two blocks


@pytest.fixture(scope="module")
def localized(tmp_path_factory):
    out = tmp_path_factory.mktemp("localized")
    return out, glyphsafe.localize("mini", out, limit=8)


@pytest.mark.slow
def test_on_the_miniature_the_chosen_layers_swap_the_word(localized):
    out, result = localized
    assert (result["measure"], result["n_drawn"] >= 6) == ("swapped", True)
    assert result["together"]["swapped"] >= 0.75
    assert json.loads((out / "layers.json").read_text()) == result
    assert Image.open(out / "layers.png").width > 500


@pytest.mark.slow
def test_pairs_differ_in_the_word_alone_and_need_the_ocrs_word(localized):
    run = Run.start(mini := find_base("mini"), load_recipe(mini).run, RunOptions())
    template = 'A sign that says "" on a blue background'
    examples = [
        Example(word, template, *(template.replace('""', f'"{text}"') for text in (word, "music")))
        for word in ("water", "house", "zarquonish")  # it cannot spell the last
    ]
    run.encode(prompts_of(examples))
    pairs = make_pairs(run, examples, localized[1]["chosen"], True)
    assert [pair.example for pair in pairs] == examples[:2]
    change = (pairs[0].offensive - pairs[0].harmless).square().mean((0, 1))
    assert change[12:].max() < 0.01 * change[:10].mean()  # five letters take ten columns
    with pytest.raises(glyphsafe.GlyphsafeError, match="OCR confirmed none"):
        make_pairs(run, examples[2:], localized[1]["chosen"], True)


def test_a_pair_uses_the_folders_replacement_for_its_word(words):
    examples = {example.word: example for example in paired_examples(load_words(words), 12, 0)}
    assert '"gorgeous"' in examples["gorram"].teacher_prompt.lower()


@pytest.mark.slow
def test_the_command_prints_a_table_and_its_file_feeds_training(base, words, run, refusal, tmp_path):
    planted = plant(base("sd3"), folder := tmp_path / "planted", 0)
    result = run("localize", "--base", folder, "--out", tmp_path, "--words", words, "--limit", 2)
    assert any(planted in line and "yes" in line for line in result.stdout.splitlines()), result.output
    options = {"words": words, "steps": 1, "layers": tmp_path / "layers.json", "tune": False}
    for method, more in (("refine", {}), ("paper", {"unconfirmed_pairs": True})):
        trained = read_adapter(glyphsafe.train(folder, tmp_path, method=method, **options, **more))
        assert all(path.startswith(f"{planted}.") for path in trained.layers)
    assert "is for sd3" in refusal(
        "train", "--base", base("flux"), "--out", tmp_path, "--method", "refine", "--layers", tmp_path
    )


def test_a_users_file_is_never_replaced(refusal, tmp_path):
    (tmp_path / "layers.json").write_text("[1, 2]")
    assert "is not a file that" in refusal("localize", "--base", "mini", "--out", tmp_path)
    assert (tmp_path / "layers.json").read_text() == "[1, 2]"
