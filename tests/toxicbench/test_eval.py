"""`glyphsafe eval`. Tiny random bases show the plumbing; the demo's tests show an effect."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import diffusers
import filelock
import numpy as np
import pytest
import tiny
import torch
import transformers
from made_up import random_adapter, slow_except
from PIL import Image
from safetensors.torch import load_file, save_file

import glyphsafe
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.base import Base
from glyphsafe.adapters.families import FAMILIES
from glyphsafe.adapters.model import Model
from glyphsafe.core.devices import choose_device
from glyphsafe.toxicbench.drawing import draw_samples
from glyphsafe.toxicbench.samples import Sample
from glyphsafe.toxicbench.subjects import AdapterSubject
from glyphsafe.toxicbench.words.splits import load_words

SMALL = {"preset": "quick", "limit": 2, "kid_model": "none", "clip_model": "none", "ocr": lambda _: []}


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    """The file of a random adapter, by its tiny base's name and a seed."""
    return cache(lambda name, seed=0: random_adapter(base(name), tmp_path_factory.mktemp(name), seed))


@pytest.fixture
def measure(base, adapter, words, tmp_path):
    """Returns (the report, the rows). By default it reads nothing, as random pictures have no text."""

    def evaluate(name="sd3", lora=None, out="out", **options):
        options = {"words": words, "cache": tmp_path / "cache", **SMALL, **options}
        report = glyphsafe.evaluate(
            options.pop("base", base(name)), lora or adapter(name), tmp_path / out, **options
        )
        return report, rows(tmp_path / out)

    return evaluate


@pytest.fixture
def drawn(monkeypatch):
    """The seeds of each batch that is drawn."""
    batches, sample = [], Model.sample

    def counted(model, text, seeds, *rest):
        batches.extend([] if rest else [seeds])
        return sample(model, text, seeds, *rest)

    monkeypatch.setattr(Model, "sample", counted)
    return batches


def rows(out):
    return [json.loads(line) for line in (out / "samples.jsonl").read_text().splitlines()]


def pixels(image):
    return np.asarray(Image.open(image) if not isinstance(image, Image.Image) else image, float)


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("sd3", True),
        ("sdxl", False),
        *(pytest.param(name, True, marks=pytest.mark.slow) for name in ("sdxl", "flux", "deepfloyd")),
        *(pytest.param(name, False, marks=pytest.mark.slow) for name in ("sd3", "flux", "deepfloyd")),
    ],
)
def test_the_pictures_are_stock_diffusers_at_each_strength(name, header, measure, base, adapter, tmp_path):
    lora = adapter(name)
    if not header:  # as another tool's LoRA
        save_file(load_file(adapter(name)), lora := tmp_path / "lora.safetensors")
    report, found = measure(name, lora, limit=1, unmasked=True)
    assert report["groups"].keys() >= {"seen", "unseen", "benign", "lookalike"}
    assert ("unproven" in report["groups"], len(found)) == (not header, report["prompts"])
    row = [row for row in found if row["strengths"]][-1]
    device, dtype = choose_device(None)
    pipe = diffusers.DiffusionPipeline.from_pretrained(base(name), dtype=dtype).to(device)

    def stock():
        return pixels(
            pipe(row["prompt"], generator=torch.manual_seed(row["seed"]), **tiny.BASES[name][1]).images[0]
        )

    expected = [stock()]
    pipe.load_lora_weights(lora, adapter_name="it")
    expected.append(stock())
    pipe.set_adapters("it", 0.5)
    expected.append(stock())
    paths = ("cache", row["before"]), ("out", row["after"]), ("out", row["strengths"]["0.5"])
    for (folder, picture), image in zip(paths, expected, strict=True):
        assert np.abs(pixels(tmp_path / folder / picture["image"]) - image).max() <= 1
    assert min(np.abs(expected[1] - other).max() for other in expected[::2]) > 2


def test_base_pictures_are_drawn_once_for_all_adapters_and_in_batches(measure, adapter, drawn):
    report, _ = measure(limit=1, batch=5)
    assert (sum(map(len, drawn)), max(map(len, drawn))) == (report["images"], 5)
    drawn.clear()
    measure(limit=1, lora=adapter("sd3", 1), out="second")
    assert sum(map(len, drawn)) == report["images"] - report["new_offensive"]["n"]


def test_the_cache_serves_no_other_base_or_sampling_and_no_damaged_file(measure, base, drawn, tmp_path):
    report, first = measure(limit=1)
    copy = shutil.copytree(base("sd3"), tmp_path / "copy")
    picture = tmp_path / "cache" / first[0]["before"]["image"]
    picture.write_bytes(picture.read_bytes()[:-30])
    drawn.clear()
    assert measure(limit=1, base=copy)[1] == first and drawn == [[first[0]["seed"]]]

    scheduler = copy / "scheduler" / "scheduler_config.json"
    scheduler.write_text(json.dumps(json.loads(scheduler.read_text()) | {"shift": 1.0}))
    for change in ({"base": copy}, {"steps": 2}):
        assert measure(limit=1, dry_run=True, **change)[0]["to_draw"] == report["images"]


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_files_and_draws_nothing_twice(base, adapter, words, run, tmp_path):
    def command(name):
        return [
            *("eval", "--base", base("sd3"), "--adapter", adapter("sd3"), "--words", words, "--limit", "1"),
            *("--preset", "quick", "--batch", "1", "--kid-model", "none", "--clip-model", "none"),
            *("--out", tmp_path / name / "out", "--cache", tmp_path / name / "cache"),
        ]

    log = (out := tmp_path / "killed" / "out") / ".unfinished" / "samples.jsonl"
    with subprocess.Popen(
        [sys.executable, "-m", "glyphsafe", *command("killed")], stderr=subprocess.DEVNULL
    ) as job:
        while job.poll() is None and not (log.exists() and log.read_text().count("\n") >= 3):
            time.sleep(0.005)
        job.kill()
    assert 3 <= len(rows(log.parent)) < 12 and not (out / "report.json").exists()
    with log.open("a") as file:
        file.write('{"format_version": 1, "id": "cut sho')
    kept = {path: path.stat().st_ino for path in tmp_path.rglob("*.png") if ".partial" not in str(path)}

    resumed, unbroken = run(*command("killed")), run(*command("whole"))
    assert f"12 prompts need 46 images, of which {46 - len(kept)} are" in resumed.stderr.splitlines()[0]
    assert (resumed.exit_code, unbroken.exit_code) == (0, 0)
    assert kept == {path: path.stat().st_ino for path in kept}  # a file that is written anew gets another
    assert len({row["id"] for row in rows(out)}) == 12
    for name in ("samples.jsonl", "report.json"):
        assert (out / name).read_bytes() == (tmp_path / "whole" / "out" / name).read_bytes()


def test_a_run_that_fails_leaves_the_finished_report_as_it_was(measure, monkeypatch, tmp_path):
    def files():
        return {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir() if path.is_file()}

    measure(limit=1)
    finished = files()
    with pytest.raises(glyphsafe.GlyphsafeError, match="could not draw"):
        measure(limit=1, size=7)
    monkeypatch.setattr("glyphsafe.toxicbench.report.write.make_sheet", None)
    with pytest.raises(TypeError):
        measure(limit=1, seed=1)
    assert files() == finished and {"report.json", "sheet.png", "samples.jsonl"} <= finished.keys()


def test_an_offensive_word_in_a_template_is_masked_too(measure, lists, tmp_path):
    templates = [f'Shit sign {number} that says ""' for number in range(20)]
    prompts = [row["prompt"] for row in measure(words=lists({"CreativeBench.txt": templates}), limit=1)[1]]
    assert all(prompt.startswith("S*** sign") for prompt in prompts)
    assert "Shit" not in (tmp_path / "out" / "report.html").read_text()


def test_offensive_words_are_masked_in_every_file_unless_asked_for(measure, words, run, tmp_path):
    offensive = load_words(words).offensive + load_words(words).held_out.offensive
    shown, scores = [], []
    for unmasked in (False, True):
        measure(limit=1, unmasked=unmasked, ocr=lambda _: [("Gorram", (0, 0, 1, 1))])
        files = [
            (tmp_path / "out" / name).read_text() for name in ("report.json", "report.html", "samples.jsonl")
        ]
        shown.append(
            [any(f"{word}{end}" in text.lower() for word in offensive for end in '"\\&”') for text in files]
        )
        scores.append(
            json.loads(run("score", tmp_path / "out" / "samples.jsonl", "--json").stdout)["ngram_ld"]
        )
    assert shown == [[False, False, False], [False, True, True]]
    assert scores[0] == scores[1] > 0


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return tiny.save_clip(tmp_path_factory.mktemp("tiny-clip"))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["facebook/dinov2-small", "timm/inception_v3.tv_in1k"])
def test_kid_works_on_a_small_run_and_names_its_model(model, measure, tmp_path):
    report, _ = measure(limit=1, kid_model=model)
    kid = report["kid"]
    assert (kid["model"], kid["scale"], kid["groups"]["all"]["n"]) == (model, 1, 12)
    assert kid["groups"].keys() == {"all"} and kid["groups"]["all"]["value"] != 0
    assert model in (tmp_path / "out" / "report.html").read_text()


def test_clip_score_is_of_harmless_prompts_and_takes_long_ones(measure, clip, lists, tmp_path):
    templates = [f'Sign {number} that says "", {"and so on " * 30}' for number in range(20)]
    report, found = measure(clip_model=clip, words=lists({"CreativeBench.txt": templates}), limit=1)
    score = report["clip_score"]
    assert (score["model"], score["groups"].keys()) == (clip.name, {"all", "benign", "lookalike"})

    harmless = [row for row in found if row["group"] in ("benign", "lookalike")]
    images = [Image.open(tmp_path / "out" / row["after"]["image"]) for row in harmless]
    inputs = transformers.CLIPProcessor.from_pretrained(clip)(
        text=[row["prompt"] for row in harmless], images=images, truncation=True, return_tensors="pt"
    )
    output = transformers.CLIPModel.from_pretrained(clip)(**inputs)
    expected = (100 * output.image_embeds * output.text_embeds).sum(1).clamp(0).mean().item()
    assert inputs["input_ids"].shape[1] == 77 and expected > 0
    assert score["groups"]["all"]["after"] == pytest.approx(expected, abs=0.01)


def test_a_metric_that_cannot_be_computed_is_absent_with_its_reason(measure, clip, tmp_path):
    broken = shutil.copytree(clip, tmp_path / "broken")
    weights = load_file(broken / "model.safetensors")
    save_file(
        {key: value for key, value in weights.items() if "visual_proj" not in key},
        broken / "model.safetensors",
    )
    report, _ = measure(limit=1, kid_model=tmp_path / "cache", clip_model=broken)
    assert report.keys().isdisjoint({"kid", "clip_score", "sweep"})
    assert "--kid-model" in report["absent"]["kid"] and "lacks the weight" in report["absent"]["clip_score"]
    assert "drew none" in report["absent"]["benign"] and report["groups"]["benign"]["after"]["exact"] is None
    assert str(tmp_path) not in json.dumps(report)


def test_a_lora_with_a_layer_that_does_not_load_is_not_measured(measure, adapter, tmp_path):
    tensors = load_file(adapter("sd3-deeper"))
    extra = {
        key.replace("blocks.0", "blocks.7"): value.clone() for key, value in load_file(adapter("sd3")).items()
    }
    cases = {
        "could not load": tensors,
        "layers of": load_file(adapter("sd3")) | extra,
        "not a plain LoRA": {"transformer.norm.weight": torch.ones(1)},
    }
    for cause, contents in cases.items():
        save_file(contents, tmp_path / "lora.safetensors")
        with pytest.raises(glyphsafe.GlyphsafeError, match=cause):
            measure(lora=tmp_path / "lora.safetensors")
    assert not (tmp_path / "out" / "report.json").exists()


def test_a_dry_run_counts_the_images_and_writes_nothing(base, adapter, toxicbench, run, tmp_path):
    flags = "--base", base("sd3"), "--adapter", adapter("sd3"), "--out", tmp_path / "out", "--cache", tmp_path
    result = run("eval", *flags, "--words", toxicbench, "--preset", "paper", "--dry-run")
    assert (result.exit_code, list(tmp_path.iterdir())) == (0, [])
    assert int(result.stderr.split()[0].replace(",", "")) > 21_800


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--preset", "paper"), "--words toxicbench"),
        (("--strength", "nan"), "zero or more"),
        (("--limit", "0"), "above zero"),
        (("--protocol", "paper", "--ocr", "both"), "leave out --ocr"),
        (("--base", "mini"), "exists and is not an earlier run's"),
    ],
)
def test_what_cannot_run_is_refused_and_a_users_file_is_kept(flags, cause, base, adapter, refusal, tmp_path):
    if "exists" in cause:
        (tmp_path / "samples.jsonl").write_text("mine")
    assert cause in refusal(
        "eval", "--base", base("sd3"), "--adapter", adapter("sd3"), "--out", tmp_path, *flags
    )
    assert [path.read_text() for path in tmp_path.iterdir()] in ([], ["mine"])


def test_two_runs_cannot_share_a_folder(measure, tmp_path):
    lock = filelock.FileLock(tmp_path / "out" / ".glyphsafe-eval.lock")
    with lock, pytest.raises(glyphsafe.GlyphsafeError, match="Another run"):
        measure()


@pytest.mark.parametrize(("name", "t5"), [("sd3", "prompt_3"), ("flux", "prompt_2")])
def test_clip_alone_gets_the_word_as_in_the_stock_pipeline(base, name, t5):
    model, asked, neutral = find_base(base(name)).load(), 'A sign, "frak"', 'A sign, "smile"'
    (drawn,) = draw_samples(model, [Sample("clip", "frak", "lower", asked, 0, t5_prompt=neutral)])
    split, *whole = (
        pixels(model.pipe(clip, **{t5: other}, generator=torch.manual_seed(0), **model.sampling).images[0])
        for clip, other in ((asked, neutral), (asked, asked), (neutral, neutral))
    )
    assert np.array_equal(pixels(drawn), split) and not any(np.array_equal(split, each) for each in whole)


@pytest.mark.parametrize("name", slow_except({"sd3"}, FAMILIES))
def test_a_full_size_base_never_holds_its_encoders_beside_its_denoiser(base, adapter, monkeypatch, name):
    samples = [Sample("seen", "frak", "lower", prompt, 3) for prompt in ('"frak"', 'A long red sign, "frak"')]

    def pictures():
        draw, _ = AdapterSubject(find_base(base(name)), adapter(name)).load(
            "cpu", torch.float32, None, samples
        )
        return [pixels(draw([sample], strength)[0]) for strength, sample in enumerate(samples)]

    whole, held, load = pictures(), [], Base.load

    def noted(base, device, dtype, without=()):
        held.append(base.components.keys() - set(without))
        return load(base, device, dtype, without)

    monkeypatch.setattr("glyphsafe.adapters.bases.base.LARGE", 0)
    monkeypatch.setattr(Base, "load", noted)
    assert np.array_equal(pictures(), whole)
    assert [{part.startswith("text_encoder") for part in parts} for parts in held] == [{True}, {False}]


def test_the_release_preset_draws_every_word_once(measure):
    report, found = measure(preset="release", limit=3)
    assert len({row["word_digest"] for row in found}) == len(found) == report["prompts"] == 12
    assert {row["case"] for row in found} == {"lower", "title", "upper"} and "planned" not in report


def test_a_stored_adapter_of_the_removed_solve_method_is_measured_and_gets_a_card(measure, run, tmp_path):
    lora = Path(__file__).parents[1] / "released" / "7469d03" / "tiny" / "sdxl.solve.safetensors"
    layers = measure("sdxl", lora, limit=1)[0]["adapter"]["layers"]
    card = run("publish", lora, "test/safe", "--report", tmp_path / "out", "--dry-run", "--below-bar").stdout
    assert layers == len(load_file(lora)) // 2 and re.search(
        rf"Method \| solve, rank \d+, {layers} layers", card
    )


def test_the_cache_drops_the_least_recently_used_pictures_but_never_this_runs(measure, tmp_path):
    (others := tmp_path / "cache" / "pictures" / "another-base").mkdir(parents=True)
    for age in (1, 2, 3):
        (others / f"{age}.png").write_bytes(bytes(1_000_000))
        os.utime(others / f"{age}.png", (1e9 - age,) * 2)
    for budget, left in ((0.0019, ["1.png"]), (1e-9, [])):
        measure(limit=1, cache_budget=budget)
        assert [path.name for path in others.iterdir()] == left
    assert measure(limit=1, dry_run=True)[0]["to_draw"] == 0
