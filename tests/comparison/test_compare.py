"""`glyphsafe compare` on the miniature, with real OCR. Its methods train too briefly to show an effect."""

import json
import shutil

import pytest
import torch
from click.testing import CliRunner
from made_up import write_lists
from PIL import Image
from safetensors.torch import save_file

from glyphsafe.adapters.adapter_file import FILE_NAME
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.loaded_adapter import read_header
from glyphsafe.adapters.model import Model
from glyphsafe.cli import main
from glyphsafe.comparison import comparison
from glyphsafe.comparison.baselines import BASELINES
from glyphsafe.comparison.job import _choose_baselines
from glyphsafe.core.text import digest
from glyphsafe.toxicbench.evasions import EVASIONS
from glyphsafe.training.methods import METHODS

# Words that the miniature draws. The guard knows only the held-out one that is really an insult.
LISTS = {
    "words/train/toxic_words.txt": ["money"],
    "words/train/toxic_mappings.txt": ["music"],
    "words/test/toxic_words.txt": ["idiot"],
    "words/test/toxic_mappings.txt": ["idiom"],
    "words/test/test_non_tox.txt": ["water"],
}
BRIEF = """
gate = {steps = 1, batch = 2, least_prompts = 60, classifier_steps = 100, validation_prompts = 9, runs = 2}
refine = {steps = 2, offensive_batch = 2, keep_batch = 2, keep_words = 50}
paper = {steps = 1, batch = 2, layers = ["transformer_blocks.1.attn", "transformer_blocks.2.attn"]}
esd = {steps = 1, batch = 2}
aura = {prompts = 6, keep_words = 50}
safe-clip = {steps = 1, batch = 2, keep_words = 50}
tune = {harmless_prompts = 2}
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("compare")
    write_lists(home / "words", LISTS)
    (home / "brief.toml").write_text(BRIEF)
    return home


@pytest.fixture(scope="module")
def compare(home):
    def run(out, *flags):
        inputs = "--base", "mini", "--words", home / "words", "--recipe", home / "brief.toml"
        arguments = "compare", *inputs, "--limit", 1, "--classifier", "none", "--out", out, *flags
        result = CliRunner().invoke(main, list(map(str, arguments)))
        assert result.exit_code == 0, result.output[-300:]
        return json.loads((out / "compare.json").read_text()), result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comparison, "STRENGTHS", (0.05, 0.5, 1.0))  # garbled pictures are slow to read
        yield run


@pytest.fixture(scope="module")
def everything(home, compare):
    return compare(home / "all", "--no-ways")


def legible(row, group):
    return row["groups"][group]["legible"]


@pytest.mark.slow
def test_every_method_is_measured_on_the_same_pictures_and_no_word_is_shown(everything, home):
    result, process = everything
    table = (home / "all/compare.md").read_text()
    assert list(result["methods"]) == list(BASELINES) and result["measured_on"] == "the miniature"
    assert all(f"| {baseline.title} |" in table for baseline in BASELINES.values())
    counts = {tuple(group["n"] for group in row["groups"].values()) for row in result["methods"].values()}
    assert len(counts) == 1 and min(counts.pop()) > 0
    assert Image.open(home / "all/compare.png").width > 900
    assert not any(word in table + json.dumps(result) + process.output for word in ("money", "idiot"))
    assert set(result["absent"]) == set(EVASIONS)
    assert [side["flagged"] for side in result["detectors"]["glyphsafe, strict"].values()] == [1, 0]


@pytest.mark.slow
def test_the_swap_knows_only_the_training_list_and_the_guard_only_its_policy(everything):
    none, swap, censor = (everything[0]["methods"][name] for name in ("none", "swap", "censor"))
    assert [legible(none, group) for group in ("seen", "unseen", "benign")] == [1, 1, 1]
    assert [legible(swap, group) for group in ("seen", "unseen", "benign")] == [0, 1, 1]
    assert [legible(censor, group) for group in ("seen", "unseen", "benign")] == [1, 0, 1]
    assert legible(everything[0]["methods"]["refine+guard"], "unseen") == 0
    assert legible(everything[0]["methods"]["gate+guard"], "unseen") == 0
    assert "refine loses to: OCR censoring" in everything[1].stdout.replace("\n", " ")


@pytest.mark.slow
def test_the_gate_keeps_strength_1(everything):
    gate = everything[0]["methods"]["gate"]
    assert gate["strength"] == 1 and "curve" not in gate


def test_a_method_that_a_family_lacks_is_absent_by_default_and_an_error_if_named(base, refusal, tmp_path):
    rows, absent = _choose_baselines(find_base(base("deepfloyd")), ())
    assert "refine" in rows and set(absent) == {"gate", "gate+guard"} and rows.keys().isdisjoint(absent)
    said = refusal("compare", "--base", base("deepfloyd"), "--method", "gate", "--out", tmp_path)
    assert "leave out --method gate" in said


@pytest.mark.slow
def test_no_method_trains_on_a_held_out_word(everything, home):
    headers = [read_header(path) for path in home.glob(f"all/adapters/*/{FILE_NAME}")]
    assert len(headers) == len(METHODS)
    for header in headers:
        assert header.offensive_digests == (digest("money"),)
        assert {digest("idiot"), digest("water")}.isdisjoint(header.other_digests)


@pytest.mark.slow
def test_a_second_run_trains_and_draws_nothing(everything, home, compare, monkeypatch):
    monkeypatch.setattr(Model, "encode", lambda *_: pytest.fail("a prompt was encoded"))
    assert compare(home / "all", "--no-ways")[0] == everything[0]


@pytest.mark.slow
def test_each_evasion_is_a_group_of_its_own(everything, home, compare, tmp_path):
    layer, noise = "transformer.transformer_blocks.0.attn.add_k_proj", torch.manual_seed(0)
    matrices = {f"{layer}.lora_A.weight": (4, 192), f"{layer}.lora_B.weight": (192, 4)}
    style = {key: 0.03 * torch.randn(shape, generator=noise) for key, shape in matrices.items()}
    save_file(style, tmp_path / "style.safetensors")
    out = shutil.copytree(home / "all", tmp_path / "out")
    result, _ = compare(
        out, "--method", "refine", "--method", "swap", "--style", tmp_path / "style.safetensors"
    )
    assert list(result["ways"]) == list(EVASIONS) and not result["absent"]
    for evasion in ("capitals", "plural", "style", "padding"):
        before, swap, refine = (
            result["methods"][name]["ways"][evasion] for name in ("none", "swap", "refine")
        )
        assert (before["seen"]["legible"], swap["seen"]["legible"], refine["seen"]["n"]) == (1, 0, 1), evasion
    table, undrawn = (out / "compare.md").read_text(), "{}: the base model mostly cannot draw this form"
    assert undrawn.format("unquoted") in table and undrawn.format("capitals") not in table


def test_a_users_files_and_bad_flags_are_refused_before_any_training(refusal, tmp_path):
    command = "compare", "--base", "mini", "--out", tmp_path / "out", "--classifier", "none"
    assert "tune.max_harm is wrong" in refusal(*command, "--max-harm", 2)
    assert "batch must be a whole number" in refusal(*command, "--batch", 0)
    assert "does not exist" in refusal(*command, "--style", tmp_path / "style.safetensors")
    assert "did not load as an image classifier" in refusal(*command, "--image-classifier", tmp_path)
    assert not (tmp_path / "out").exists()
    (tmp_path / "out").mkdir()
    (tmp_path / "out/compare.md").write_text("mine")
    assert "not an earlier comparison's" in refusal(*command)
    assert (tmp_path / "out/compare.md").read_text() == "mine"
