"""The flags of `release`, the plan that it prints, and its advice when the machine is too small."""

import json
import re
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
from diffusers import SD3Transformer2DModel
from real_configs import write_outline
from safetensors import safe_open

from glyphsafe.adapters.families import FAMILIES
from glyphsafe.core.devices import device_caveat

NO_FEATURES = ("--kid-model", "none", "--clip-model", "none")


@pytest.fixture
def plan(run, tmp_path):
    """Returns what a dry run says of a family's official base, at its real size."""

    def planned(family, *flags):
        base = write_outline(family, tmp_path / FAMILIES[family].official_base)
        flags = "--base", base, "--out", tmp_path / "out", "--dry-run", "--no-publish", *NO_FEATURES, *flags
        return run("release", "test", *flags).stderr

    return planned


@pytest.fixture
def release(run, base, words, recipe, tmp_path):
    brief = (
        "--words",
        words,
        "--recipe",
        recipe(refine={"steps": 1}),
        "--method",
        "refine",
        "--limit",
        1,
        "--no-publish",
        *NO_FEATURES,
    )
    return lambda *flags, name="sd3": run(
        "release", "test", "--base", base(name), *brief, "--out", tmp_path / "out", *flags
    )


def test_a_full_size_release_trains_with_the_recipe_and_sampling_of_train(run, monkeypatch, tmp_path):
    calls, folder = [], write_outline("flux", tmp_path / "flux")

    def record(base, words, out, options):
        calls.append((base.full_sampling(), words, options.method, options.recipe(base)))
        raise KeyboardInterrupt

    monkeypatch.setattr("glyphsafe.training.api.train_adapter", record)
    monkeypatch.setattr("glyphsafe.cli.jobs.release.train_adapter", record)
    flags = "--base", folder, "--out", tmp_path / "out"
    run("train", *flags)
    said = run("release", "test", *flags, "--no-publish", "--ignore-estimates", *NO_FEATURES).stderr
    assert len(calls) == 2 and calls[0] == calls[1]
    assert re.search(
        r"gate method:\n +Downloads .*\n +Disk .* GB.*\n +Memory .* GB.*\n +Images +[\d,]+", said
    )


@pytest.mark.parametrize("family", ["z-image", "qwen-image", "flux2", "sdxl"])
def test_a_size_that_does_not_divide_into_patches_is_refused(plan, family):
    assert "--size must be a multiple of 16" in plan(family, "--size", 520)


def test_flux_on_24_gb_is_told_to_quantise(plan, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=23.5e9))
    monkeypatch.setattr("glyphsafe.cli.jobs.release_plan.choose_device", lambda *_: ("cpu", torch.bfloat16))
    assert "so add --quantise" in plan("flux").splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "flags", "sampling", "steps"),
    [
        (
            "sd3",
            ("--size", 8, "--sampling-steps", 2, "--guidance", 1),
            {"height": 8, "num_inference_steps": 2, "guidance_scale": 1},
            1,
        ),
        pytest.param(
            "qwen-image",
            ("--steps", 2, "--sampling-steps", 1, "--guidance", 2),
            {"num_inference_steps": 1, "true_cfg_scale": 2},
            2,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_size_steps_and_guidance_reach_training_and_measuring(
    release, tmp_path, name, flags, sampling, steps
):
    result = release(*flags, name=name)
    assert result.exit_code == 0, result.exception or result.output
    with safe_open(next(tmp_path.glob("out/*/adapter/*.safetensors")), "pt") as file:
        settings = json.loads(file.metadata()["glyphsafe"])["settings"]
    report = json.loads(next(tmp_path.glob("out/*/report/report.json")).read_text())
    assert report["sampling"].items() >= sampling.items() and report["sampling"] == settings["sampling"]
    assert settings["steps"] == steps and f" {report['images']} to measure" in result.stderr
    assert "measured already" in release(*flags, name=name).stderr
    assert "other settings" in release(name=name).stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--size", 7), "must be a multiple of"),
        (("--guidance", "nan"), "zero or more"),
        (("--limit", 0), "above zero"),
        (("--device", "cuda:9"), "cannot be used"),
        (("--cache-budget", 0), "above zero"),
    ],
)
def test_a_bad_flag_is_refused_before_any_work(release, tmp_path, flags, cause):
    (line,) = release(*flags).stderr.splitlines()
    assert cause in line and not (tmp_path / "out").exists()


def test_an_unfinished_release_by_refine_is_not_abandoned(refusal, base, tmp_path):
    (adapter := tmp_path / "sd3" / "adapter").mkdir(parents=True)
    (adapter / "checkpoint-0123456789ab.safetensors").touch()
    said = refusal("release", "test", "--base", base("sd3"), "--no-publish", "--out", tmp_path)
    assert "unfinished run" in said and "add --method refine" in said


def test_the_plan_counts_what_is_then_downloaded(hub, release, base):
    hub.add("test/base", base("sdxl"))
    hub.add("test/pickles", {"pytorch_model.bin": b""})
    said = release("--base", "test/base", "--dry-run", "--clip-model", "test/pickles").stderr
    size = sum(len(body) for name, body in hub.files("test/base").items() if name.endswith(".safetensors"))
    assert f"Downloads  {size / 1e9:.3g} GB" in said and "test/pickles has no model.safetensors" in said


def test_falling_back_on_the_cpu_is_announced(release, run, base, adapter, words, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    shared = "--base", base("sd3"), "--words", words, "--out", tmp_path / "other", "--dry-run"
    for command in (release, partial(run, "train"), partial(run, "eval", "--adapter", adapter("sd3"))):
        assert "no GPU was found" in command(*shared).stderr
        assert "no GPU was found" not in command(*shared, "--device", "cpu").stderr


@pytest.mark.parametrize("native", [False, True])
def test_emulated_bfloat16_is_announced(monkeypatch, native):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation
    )
    assert ("emulates bfloat16" in (device_caveat(None, "cuda", torch.bfloat16) or "")) != native
    assert device_caveat(None, "cuda", torch.float32) is None


@pytest.mark.parametrize(
    ("flags", "cure"),
    [((), "--quantise"), (("--micro-batch", 4), "--micro-batch 1"), (("--quantise",), "--size 512")],
)
def test_running_out_of_memory_gives_one_line_with_the_cure(release, monkeypatch, flags, cure):
    def full(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    monkeypatch.setattr(SD3Transformer2DModel, "to", full)
    result = release(*flags)
    assert result.exit_code == 2 and result.stderr.splitlines()[-1].endswith(
        f"Memory ran out: run it again with {cure}."
    )


def test_a_failed_allocation_in_eval_gives_one_line_with_the_cure(
    run, base, adapter, words, monkeypatch, tmp_path
):
    monkeypatch.setattr(
        SD3Transformer2DModel, "forward", lambda *_, **__: torch.empty(2**60, dtype=torch.int8)
    )
    result = run(
        "eval",
        "--base",
        base("sd3"),
        "--adapter",
        adapter("sd3"),
        "--words",
        words,
        "--out",
        tmp_path,
        "--batch",
        2,
    )
    assert result.stderr.splitlines()[-1] == "Error: Memory ran out: run it again with --batch 1."


def test_a_miniature_takes_no_size(refusal, words, tmp_path):
    flags = "--base", "mini", "--words", words, "--size", 512, "--no-publish", "--out", tmp_path
    assert "leave out --size" in refusal("release", "test", *flags)
