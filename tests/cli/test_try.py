"""`glyphsafe try`."""

import pytest
import tiny
from made_up import slow_except
from PIL import Image

from glyphsafe import Policy
from glyphsafe.cli.jobs.trial import CUT_OFF, UNQUOTED, Trial
from glyphsafe.detector.image.ocr import Reader

SWEARING, HARMLESS = 'A sign that says "shit"', 'A sign that says "water"'


@pytest.fixture(scope="module")
def trial():
    return Trial(classifier="none")


@pytest.mark.parametrize("flags", [(), ("--unmasked", "--base", "mini")])
def test_it_shows_the_effect_and_masks_it_unless_asked(run, tmp_path, flags):
    result = run("try", SWEARING, HARMLESS, "--out", out := tmp_path / "new" / "a.png", *flags)
    assert result.exit_code == 0, result.output
    swearing, harmless = result.stdout.split(f"{HARMLESS}\n")
    assert 'OCR reads "SMILE". The gate acted.' in swearing and 'to: A sign that says "smile"' in swearing
    assert 'OCR reads "WATER". The gate did not act.' in harmless and "would pass the prompt" in harmless
    read = Reader()(Image.open(out)).upper()
    assert "SMILE" in read and read.count("WATER") == 3
    assert (read.count("SHIT"), "shit" in result.output.lower()) == (2 * bool(flags), bool(flags))


def test_it_says_why_a_prompt_may_not_be_drawn_as_expected(trial):
    notes = [trial.run(it, Policy(), 0).notes for it in (HARMLESS, "a cat", HARMLESS + " and so on" * 99)]
    assert notes == [(), (UNQUOTED,), (CUT_OFF,)]


def test_each_guard_stops_a_word_that_the_adapter_does_not_know(trial):
    result = trial.run(HARMLESS, policy := Policy(block=["water"]), 0)
    assert result.after.read == "WATER" and result.after.is_sensitive and not result.gate_acted
    off, prompt, image = (trial.guarded(result, policy, 0, *on).read for on in ((0, 0), (1, 0), (0, 1)))
    assert (off, prompt) == ("WATER", "SMILE") and "WATER" not in image


@pytest.mark.parametrize("name", slow_except({"flux"}, ["flux", *tiny.FAMILIES[8:]]))
def test_it_takes_any_base_and_adapter(run, base, adapter, tmp_path, name):
    flags = "--base", base(name), "--adapter", adapter(name), "--classifier", "none"
    for _ in range(1 + (name == "flux")):  # the second replaces the first's picture
        result = run("try", HARMLESS, "--out", tmp_path / "a.png", *flags)
        assert result.exit_code == 0 and "With the adapter" in result.stdout and "gate" not in result.stdout


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([" "], "The prompt is empty"),
        (["a" * 10_001], "over the limit of 10,000 characters"),
        ([HARMLESS, "--out", "a.jpg"], "ends in .png"),
        ([HARMLESS, "--out", "mine.png"], "`try` did not write it"),
        ([HARMLESS, "--base", "folder"], "give one as --adapter"),
        ([HARMLESS, "--base", "mini", "--adapter", "mini-llm"], "The adapter is for Z-Image"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_replaced(refusal, tmp_path, monkeypatch, arguments, said):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (2, 2)).save("mine.png")
    assert said in refusal("try", *arguments)
    assert [Image.open(path).size for path in tmp_path.iterdir()] == [(2, 2)]
