"""The official bases' configurations, on the meta device, and a base held in 8 bits."""

import re
from dataclasses import replace
from functools import cache

import pytest
import torch
from real_configs import write_outline
from real_size import default_layers, recipe_of, share

import glyphsafe
from glyphsafe.adapters.adapter_file import read_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.families import FAMILIES
from glyphsafe.adapters.loaded_adapter import LoadedAdapter
from glyphsafe.training.engine import memory
from glyphsafe.training.engine.noisy_states import record_runs


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return cache(lambda family: find_base(str(write_outline(family, tmp_path_factory.mktemp(family)))))


@pytest.mark.parametrize(
    ("family", "billions", "layers"),
    [
        ("sd3", 2.0, (95, 4)),
        ("sdxl", 2.6, (140, 12)),
        ("flux", 11.9, (77, 0)),
        ("deepfloyd", 4.3, (46, 0)),
        ("z-image", 6.2, (11, 0)),
        ("qwen-image", 20.4, (241, 0)),
        ("flux2", 3.9, (21, 0)),
        ("chroma", 8.9, (77, 0)),
        ("flux3", 5.5, (21, 0)),
        ("krea2", 12.8, (12, 0)),
        ("qwen-image-2.1", 7.1, (2, 0)),
        ("lumina2", 2.6, (11, 0)),
        ("ideogram4", 9.3, (1, 0)),
        ("ernie-image", 8.0, (1, 0)),
    ],
)
def test_every_default_layer_exists_and_the_adapter_is_under_a_hundredth(real, family, billions, layers):
    base = real(family)
    assert round(base.denoiser.num_parameters() / 1e9, 1) == billions
    assert tuple(map(len, default_layers(base).values())) == layers
    assert max(share(base, method) for method in ("refine", "paper")) < 0.01
    assert recipe_of(base, "paper").settings.layers_of in (0, len(base.family.text_attention(base.denoiser)))


def test_a_dry_run_says_whether_flux_fits_and_needs_no_weights(run, monkeypatch, tmp_path):
    command = (
        "train",
        "--base",
        write_outline("flux", tmp_path / "flux"),
        "--out",
        tmp_path / "out",
        "--dry-run",
        "--device",
        "cpu",
    )
    monkeypatch.setattr(memory, "available_memory", lambda _: 23e9)
    refused = run(*command, "--precision", "bf16", "--no-tune")
    assert refused.exit_code == 2 and "try --quantise" in refused.stderr and "does not fit" in refused.stderr
    assert run(*command, "--precision", "bf16", "--no-tune", "--quantise").exit_code == 0
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("family", list(FAMILIES)[4:])
def test_a_dry_run_gives_memory_and_disk_and_only_text_blocks_fit_a_laptop(
    real, run, monkeypatch, tmp_path, family
):
    monkeypatch.setattr(memory, "available_memory", lambda _: 12e9)
    result = run("train", "--base", real(family).source, "--out", tmp_path, "--dry-run", "--device", "cpu")
    assert re.search(r"Estimated memory.*\n(.*\n)?Estimated disk.*, and [\d.]+ GB of cache", result.stderr)
    assert result.exit_code == (0 if family in ("z-image", "flux3", "krea2", "lumina2") else 2)


@pytest.mark.parametrize(
    "name", ["sd3", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sdxl", "flux", "deepfloyd"))]
)
def test_an_adapter_trained_in_8_bits_does_the_same_to_the_whole_base(base, words, recipe, tmp_path, name):
    brief = recipe(
        run={"checkpointing": True}, refine={"offensive_batch": 2, "keep_batch": 2, "keep_words": 50}
    )
    path = glyphsafe.train(
        base(name), tmp_path, method="refine", words=words, steps=3, tune=False, recipe=brief, quantise=True
    )
    assert read_adapter(path).header.settings.quantise
    whole = find_base(base(name))
    models = whole.load(), (small := replace(whole, quantised=True)).load()
    state = [part[:, 0] for part in record_runs(models[0], models[0].encode(["a"]), [0]).values()]
    changes = []
    for model in models:
        loaded, text = LoadedAdapter(model, path), model.encode(['A sign that says "frak"'])
        with loaded.at(1):
            after = model.predict(*state, text)
        with loaded.at(0):
            changes.append((after - model.predict(*state, text)).flatten())
    assert torch.cosine_similarity(*changes, 0) > 0.98 and not torch.equal(*changes)
    held = sum(getattr(weight, "qdata", weight).nbytes for weight in small.load().denoiser.parameters())
    assert held == pytest.approx(memory.weights(small, torch.float32, [small.family.denoiser]), rel=0.05)
