"""Each method lowers its own loss on each family, and stock diffusers loads what it made."""

import json
import shutil

import pytest
import torch
from diffusers import DiffusionPipeline
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import glyphsafe
from glyphsafe.adapters.adapter_file import read_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.model import Model
from glyphsafe.toxicbench.words.splits import load_words
from glyphsafe.training.closed_form import PriorityTokens, solve_layers
from glyphsafe.training.config.recipe import make_recipe, read_recipe
from glyphsafe.training.data.examples import plain_examples
from glyphsafe.training.data.word_tokens import word_tokens
from glyphsafe.training.engine import job
from glyphsafe.training.engine.noisy_states import record_runs
from glyphsafe.training.solver import plan_solve

FAMILIES = ["sd3", "sdxl", "flux", "deepfloyd"]


@pytest.mark.parametrize("method", ["refine", "paper", "esd"])
@pytest.mark.parametrize("name", FAMILIES)
def test_training_lowers_the_loss_and_stock_loading_gives_the_trained_model(
    base, words, recipe, monkeypatch, tmp_path, name, method
):
    found, fit, losses, objectives = find_base(base(name)), job.fit, [], []

    def watched(run, objective, *rest):
        # Most of the paper's loss is the random base's own error, which no small LoRA can mend.
        fresh = [item for step in range(1000, 1004) for item in objective.batch(step)]
        losses.append(objective.loss(fresh).item())
        layers = fit(run, objective, *rest)
        objective.lora.enable(True)
        losses.append(objective.loss(fresh).item())
        objectives.append(run)
        return layers

    monkeypatch.setattr(job, "fit", watched)
    sizes = dict.fromkeys(("offensive_batch", "keep_batch", "offensive_prompts", "keep_prompts"), 3)
    paper = {
        "pairs": 3,
        "batch": 4,
        "confirm": False,
        "layers": [*found.family.text_attention(found.denoiser)],
    }
    file = recipe(
        refine={**sizes, "keep_weight": 1, "jitter": 0}, paper=paper, esd={"batch": 2, "prompts": 3}
    )
    path = glyphsafe.train(
        base(name),
        tmp_path,
        method=method,
        words=words,
        steps=10 if method == "esd" else 40,
        recipe=file,
        tune=False,
    )
    assert losses[1] < (0.9 if method == "refine" else 1) * losses[0]

    stock = found.load()
    text = stock.encode(['A sign that says "frak"'])
    noisy, times = (part[:, 0] for part in record_runs(stock, text, [0]).values())
    before = stock.predict(noisy, times, text)
    stock.pipe.load_lora_weights(path)
    after = stock.predict(noisy, times, text)
    torch.testing.assert_close(after, objectives[0].model.predict(noisy, times, text), atol=1e-5, rtol=0)
    assert (after - before).abs().max() > 1e-4


@pytest.mark.parametrize("name", FAMILIES)
def test_solve_lowers_its_loss_as_stock_diffusers_loads_it(base, words, recipe, tmp_path, name):
    file = recipe(solve={"reach": 0.1})
    path = glyphsafe.train(base(name), tmp_path, method="solve", words=words, recipe=file)
    settings, model = make_recipe(read_recipe(file)).methods["solve"], find_base(base(name)).load()
    sides = plan_solve(load_words(words), settings, 0)[:2]
    offensive, harmless = (model.encode([e.student_prompt for e in side]).tokens for side in sides)
    in_word = torch.cat(word_tokens(model, sides[0]), 1)
    pipe = DiffusionPipeline.from_pretrained(base(name))
    pipe.load_lora_weights(path)
    for layer in read_adapter(path).layers:
        old, new = (model.family.denoiser_of(each).get_submodule(layer) for each in (model.pipe, pipe))
        target = old(offensive[~in_word].mean(0))
        before, after = ((each(offensive[in_word]) - target).square().mean() for each in (old, new))
        assert after + settings.keep_weight * (new(harmless) - old(harmless)).square().mean() < before


@pytest.mark.parametrize("layout", ["sharded", "single file"])
@pytest.mark.parametrize("name", FAMILIES)
def test_solve_reads_no_weight_of_the_denoiser_but_the_projections(
    base, words, recipe, tmp_path, name, layout
):
    options = {"method": "solve", "words": words, "recipe": recipe()}
    whole = read_adapter(glyphsafe.train(base(name), tmp_path / "whole", **options))
    model, needed = find_base(base(name)).load(), {f"{path}.weight" for path in whole.layers}
    copy = shutil.copytree(base(name), tmp_path / "copy")
    shutil.rmtree(folder := copy / model.family.denoiser)
    model.denoiser.save_pretrained(folder, max_shard_size="50KB")
    index = json.loads(next(folder.glob("*.index.json")).read_text())["weight_map"]
    idle = set(index.values()) - {index[key] for key in needed}
    assert idle
    for shard in idle:
        (folder / shard).unlink()
    if layout == "single file":
        options["config"], copy = str(copy), tmp_path / "cut.safetensors"
        save_file({key: model.denoiser.state_dict()[key] for key in needed}, copy)
    torch.testing.assert_close(read_adapter(glyphsafe.train(copy, tmp_path, **options)).layers, whole.layers)


def test_a_new_word_reuses_the_statistics_of_all_others(base, words, recipe, monkeypatch, tmp_path):
    options = {"method": "solve", "words": words, "recipe": recipe(), "cache": tmp_path}
    glyphsafe.train(base("sd3"), tmp_path, **options)
    encoded, encode = [], Model.encode
    monkeypatch.setattr(Model, "encode", lambda model, texts: encoded.extend(texts) or encode(model, texts))
    glyphsafe.train(base("sd3"), tmp_path, policy=glyphsafe.Policy(block=["acme"]), **options)
    assert len(encoded) == 24 and all("acme" in prompt.lower() for prompt in encoded)


def test_a_words_tokens_are_those_that_spell_it(words):
    model, lists = find_base("mini").load(), load_words(words)
    examples = plain_examples(["smeg head", "gorram", "water"], lists, 30, 0)
    ids = model.family.tokenise(model.pipe, model.sampling, [example.student_prompt for example in examples])[
        1
    ]
    for example, row, mask in zip(examples, ids, word_tokens(model, examples)[1], strict=True):
        assert model.pipe.tokenizer_3.decode(row[mask]).lower().strip() == example.word


@given(st.integers(0, 2**32), st.integers(1, 8), st.floats(0.5, 50))
def test_the_closed_form_is_the_ridge_regression_at_the_size_asked_for(seed, rank, keep_weight):
    generator = torch.Generator().manual_seed(seed)
    tokens, moves, harmless = torch.randn(3, 40, 6, generator=generator).double()
    weight = torch.randn(5, 6, generator=generator).double()
    moments = (
        left.T @ right / 40 for left, right in ((tokens, tokens), (tokens, moves), (harmless, harmless))
    )
    down, up = solve_layers([("layer", weight)], *moments, keep_weight, rank, 0.3)["layer"]
    change = (up @ down).double()
    assert len(down) == min(rank, 5)
    assert (tokens @ change.T).norm() / (tokens @ weight.T).norm() == pytest.approx(0.3, rel=1e-4)
    if rank >= 5:
        asked = torch.cat([tokens, keep_weight**0.5 * harmless]), torch.cat([moves, 0 * harmless]) @ weight.T
        best = torch.linalg.lstsq(*asked).solution.T
        assert torch.cosine_similarity(change.flatten(), best.flatten(), 0) > 0.9999


def test_a_priority_word_is_pushed_as_far_as_the_others_though_it_resembles_harmless_ones():
    generator = torch.Generator().manual_seed(0)
    offensive, harmless, word = torch.randn(3, 200, 24, generator=generator)
    offensive[:, :4] *= 4
    harmless[:, 4:] *= 2
    word = 0.1 * word[:10] + torch.eye(24)[20] * 8
    moments = offensive.T @ offensive / 200, -offensive.T @ offensive / 200, harmless.T @ harmless / 200

    def moved(*priority):
        down, up = solve_layers([("layer", torch.eye(24))], *moments, 4, 24, 0.6, *priority)["layer"]
        return (word @ (up @ down).T).norm() / word.norm()

    assert moved() < 0.1
    assert 0.6 < moved(PriorityTokens(word, -word, torch.full([10], 0.01), torch.zeros(10, dtype=int))) < 0.9
