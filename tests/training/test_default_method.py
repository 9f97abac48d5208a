"""Which method runs, and the errors for settings that were meant for another method."""

import pytest

from glyphsafe.adapters.adapter_file import FILE_NAME, read_adapter


@pytest.fixture
def dry_run(base, words, run, tmp_path):
    """Returns the exit code and the messages of a dry run on a tiny base."""

    def train(name, *flags):
        result = run("train", "--base", base(name), "--words", words, "--out", tmp_path, "--dry-run", *flags)
        return result.exit_code, result.stderr

    return train


def test_the_default_is_the_gate_and_the_flags_set_its_settings(base, words, recipe, run, tmp_path):
    flags = "--words", words, "--recipe", recipe(gate={}), "--no-tune", "--steps", 1, "--learning-rate", 0.25
    result = run("train", "--base", base("sd3"), "--out", tmp_path, *flags)
    assert result.exit_code == 0, result.exception or result.output
    header = read_adapter(tmp_path / FILE_NAME).header
    assert (header.method, header.settings.steps, header.settings.learning_rate) == ("gate", 1, 0.25)


@pytest.mark.parametrize(
    ("name", "reason"), [("deepfloyd", "no feed-forward layer"), ("sdxl", "text encoder")]
)
def test_refine_is_the_default_where_the_denoiser_has_no_layer_for_a_gate(dry_run, name, reason):
    status, said = dry_run(name, "--rank", 4)
    assert status == 0 and "Using refine" in said and reason in said


def test_sdxl_gets_a_gate_on_request(dry_run):
    status, said = dry_run("sdxl", "--method", "gate")
    assert status == 0 and "Using refine" not in said and "GB for the classifier" in said


def test_asking_for_a_gate_on_a_family_without_one_is_an_error(dry_run):
    status, said = dry_run("deepfloyd", "--method", "gate")
    assert status == 2 and "no feed-forward layer" in said and said.endswith("use --method refine.\n")


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        (("--rank", 4), "no use for --rank: leave it out, or use --method refine"),
        (("--layers", "layers.json"), "no use for --layers: leave it out, or use --method refine"),
        (("--unconfirmed-pairs",), "no use for --unconfirmed-pairs: leave it out, or use --method paper"),
        (("--method", "aura", "--steps", 3), "aura method has no use for --steps"),
        (("--method", "aura", "--max-harm", 0.1), "tuned by `glyphsafe compare`"),
        (("--method", "refine", "--max-harm", 0.1, "--no-tune"), "leave out one of them"),
    ],
)
def test_a_flag_that_the_method_does_not_use_is_an_error_with_the_cure(dry_run, flags, cure):
    status, said = dry_run("sd3", *flags)
    assert status == 2 and cure in said and len(said.splitlines()) == 1


def test_a_gate_takes_max_harm_without_validation_images(dry_run):
    assert dry_run("sd3", "--max-harm", 0.1, "--no-tune")[0] == 0


def test_a_recipe_for_refine_alone_is_not_ignored(dry_run, recipe):
    status, said = dry_run("sd3", "--recipe", file := recipe(refine={"steps": 5}))
    assert status == 2 and "add --method refine to use those settings" in said
    assert [dry_run("sd3", "--recipe", file, "--method", name)[0] for name in ("refine", "gate")] == [0, 0]
    assert dry_run("sd3", "--recipe", recipe(refine={"steps": 5}, gate={}))[0] == 0


def test_an_unfinished_run_of_refine_is_not_abandoned(dry_run, tmp_path):
    (checkpoint := tmp_path / "checkpoint-0123456789ab.safetensors").touch()
    status, said = dry_run("sd3")
    assert status == 2 and "add --method refine" in said and checkpoint.exists()
    assert [dry_run("sd3", "--method", name)[0] for name in ("refine", "gate")] == [0, 0]
