"""Recipe files, and the cache that they size."""

import os

import pytest
import torch

from glyphsafe import GlyphsafeError
from glyphsafe.training.config.recipe import make_recipe, read_recipe
from glyphsafe.training.engine import cache
from glyphsafe.training.engine.cache import Cache
from glyphsafe.training.methods import METHODS

CLEAN = 'format_version = 1\n[run]\nprecision = "bf16"\n[refine]\nsteps = 7\n'


def loaded(tmp_path, text, method="refine"):
    (tmp_path / "recipe.toml").write_text(text, encoding="utf-8", newline="")
    return make_recipe(read_recipe(tmp_path / "recipe.toml", METHODS.values()), method=METHODS[method])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        "# Mine\n" + CLEAN.replace('"bf16"', "\u201cbf16\u201d"),
        CLEAN.upper(),
        CLEAN.removeprefix("format_version = 1\n"),
    ],
)
def test_a_recipe_as_users_save_it_reads_as_a_clean_one(tmp_path, text):
    recipe = loaded(tmp_path, text)
    assert recipe == loaded(tmp_path, CLEAN)
    assert (recipe.run.precision, recipe.settings.steps) == ("bf16", 7)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "sets nothing"),
        ("steps = 7", "outside any table"),
        ("[refine]\nstep = 7", "no setting 'refine.step'"),
        ("[refin]\nsteps = 7", "no table 'refin'"),
        ("[esd]\nsteps = 0", "esd.steps is wrong"),  # though another method is chosen
        ("[refine]\nlearning_rate = nan", "refine.learning_rate is wrong"),
        ("[refine]\nsteps = true", "refine.steps is wrong"),
        ("[tune]\nstrengths = []", "tune.strengths is wrong"),
        ("format_version = 2", "upgrade glyphsafe"),
        ("My recipe\n[refine]", "not valid TOML"),
    ],
)
def test_a_wrong_recipe_names_its_fault(tmp_path, text, cause):
    with pytest.raises(GlyphsafeError, match=cause):
        loaded(tmp_path, text)


def test_a_table_may_be_spelt_with_an_underscore(tmp_path):
    assert loaded(tmp_path, "[safe_clip]\nsteps = 7", "safe-clip").settings.steps == 7


def test_a_table_for_the_removed_solve_method_is_ignored_with_a_notice(tmp_path, caplog):
    assert loaded(tmp_path, CLEAN + "[solve]\nreach = 0.5") == loaded(tmp_path, CLEAN)
    assert caplog.text.count("[solve] table") == 1


def megabyte():
    return {"values": torch.ones(250_000)}


def test_the_cache_makes_each_thing_once_and_mends_a_damaged_file(tmp_path):
    Cache(tmp_path, 1, "base").get("a", megabyte)
    assert Cache(tmp_path, 1, "base").get("a", pytest.fail)["values"].sum() == 250_000
    assert not Cache(tmp_path, 1, "another base").has("a")
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert Cache(tmp_path, 1, "base").get("a", megabyte)["values"].sum() == 250_000


def test_the_budget_evicts_the_oldest_of_our_files_and_none_in_use(tmp_path):
    (tmp_path / "mine.safetensors").write_text("a user's")
    earlier, later = Cache(tmp_path, 0.0035, 0), Cache(tmp_path, 0.0035, 0)
    for key in "abc":
        earlier.get(key, megabyte)
        for file in tmp_path.iterdir():
            os.utime(file, (0, file.stat().st_mtime - 10))
    for key in "ad":
        later.get(key, megabyte)
    assert [later.has(key) for key in "abcd"] == [True, False, True, True]
    later.get("e", megabyte)
    with pytest.raises(GlyphsafeError, match="raise --cache-budget"):
        later.get("f", megabyte)
    assert (tmp_path / "mine.safetensors").exists()


def test_a_run_over_the_budget_stops_after_its_first_batch(base, words, run, tmp_path):
    flags = "--words", words, "--cache", tmp_path, "--cache-budget", 0.005, "--no-tune", "--method", "refine"
    result = run("train", "--base", base("sd3"), "--out", tmp_path / "out", *flags)
    assert (result.exit_code, "raise --cache-budget" in result.stderr) == (2, True)
    assert len(list((tmp_path / "training").iterdir())) == 2  # with the record of the encoders


def test_a_disk_too_small_is_reported(monkeypatch, tmp_path):
    usage = cache.shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(cache.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(GlyphsafeError, match="make room"):
        Cache(tmp_path, 1, 0).get("a", megabyte)
