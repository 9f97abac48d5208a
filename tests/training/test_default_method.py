"""Which method runs when the user names none, or one that cannot serve the base."""

import pytest

from glyphsafe.adapters.adapter_file import FILE_NAME, read_adapter


@pytest.fixture
def chosen(base, words, run, tmp_path):
    """Returns the line that says which method a dry run takes in place of the gate, or None."""

    def choose(name, *flags):
        result = run("train", "--base", base(name), "--words", words, "--out", tmp_path, "--dry-run", *flags)
        assert result.exit_code == 0, result.output
        return next((line for line in result.stderr.splitlines() if line.startswith("Using")), None)

    return choose


def test_the_gate_is_the_default_where_it_has_a_place(base, words, recipe, run, tmp_path):
    flags = "--words", words, "--recipe", recipe(gate={}), "--no-tune", "--steps", 1
    assert run("train", "--base", base("sd3"), "--out", tmp_path, *flags).exit_code == 0
    header = read_adapter(tmp_path / FILE_NAME).header
    assert (header.method, header.settings.steps) == ("gate", 1)


@pytest.mark.parametrize("flags", [(), ("--method", "gate")])
def test_refine_stands_in_where_it_has_none(chosen, flags):
    assert "Using refine" in (said := chosen("deepfloyd", *flags)) and "no feed-forward layer" in said


def test_a_gate_in_a_text_encoder_is_made_only_on_request(chosen):
    assert "Using refine" in (said := chosen("sdxl")) and "text encoder" in said
    assert chosen("sdxl", "--method", "gate") is None


@pytest.mark.parametrize("flags", [("--steps", 5), ("--rank", 4), ("--learning-rate", 0.001)])
def test_flags_that_were_written_for_refine_still_mean_it(chosen, flags):
    assert "--method gate" in chosen("flux", *flags)


def test_so_do_its_recipe_and_its_checkpoint(chosen, recipe, tmp_path):
    assert chosen("flux") is None
    assert "Using refine" in chosen("flux", "--recipe", recipe(refine={"steps": 5}))
    assert chosen("flux", "--recipe", recipe(refine={"steps": 5}, gate={})) is None
    (tmp_path / "checkpoint-0123456789ab.safetensors").touch()
    assert "--out holds a run" in chosen("flux")
    assert chosen("flux", "--method", "gate") is None


@pytest.mark.parametrize("flags", [("--rank", 4), ("--layers", "layers.json")])
def test_the_gate_refuses_a_flag_that_it_has_no_use_for(refusal, tmp_path, flags):
    assert "has no use for" in refusal(
        "train", "--base", "mini", "--out", tmp_path, "--method", "gate", *flags
    )
