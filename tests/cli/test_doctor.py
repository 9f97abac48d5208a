"""`doctor`, on a whole install and on broken ones."""

import subprocess
import sys
from pathlib import Path

import pytest
from hub import TOKEN
from huggingface_hub import constants
from transformers import AutoConfig, AutoModel, AutoTokenizer

from glyphsafe.cli.jobs import doctor
from glyphsafe.detector.text import text_model
from glyphsafe.detector.text.models import REVISIONS


def states(output):
    return {line[9:].partition(":")[0]: line[:9].strip() for line in output.splitlines()}


@pytest.mark.slow
def test_a_whole_install_is_ok_and_nothing_is_fetched(hub, run):
    result = run("doctor")
    assert result.exit_code == 0 and set(states(result.stdout).values()) == {"ok"}, result.output
    assert not hub.log and TOKEN not in result.output


@pytest.mark.slow
def test_a_missing_model_is_named_and_can_be_fetched(hub, run, monkeypatch, tmp_path):
    size = {"hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1}
    config = AutoConfig.from_pretrained(text_model.ENCODER, revision=REVISIONS[text_model.ENCODER], **size)
    AutoModel.from_config(config).save_pretrained(tmp_path / "small")
    tokenizer = AutoTokenizer.from_pretrained(text_model.ENCODER, revision=REVISIONS[text_model.ENCODER])
    tokenizer.save_pretrained(tmp_path / "small")
    hub.add("test/classifier", tmp_path / "small")
    hub.log.clear()
    monkeypatch.setattr(text_model, "ENCODER", "test/classifier")
    monkeypatch.setattr("easyocr.easyocr.MODULE_PATH", str(tmp_path))
    result = run("doctor")
    assert result.exit_code == 1 and "glyphsafe doctor --fetch" in result.stdout and not hub.log
    assert (
        states(result.stdout).items() >= {"The classifier": "MISSING", "EasyOCR's models": "optional"}.items()
    )
    assert run("doctor", "--fetch").exit_code == 0
    assert list(Path(constants.HF_HUB_CACHE).glob("models--test--classifier/snapshots/*/*.safetensors"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert run("doctor").exit_code == 0


def test_a_missing_or_old_library_names_its_extra(monkeypatch):
    needs = ['absent-library; extra == "diffusers"', 'click<1; extra == "diffusers"']
    monkeypatch.setattr(doctor, "requires", lambda _: needs)
    state, _, detail = next(doctor.examine(fetch=False, easyocr=False))
    assert state == "MISSING" and "absent-library is not installed" in detail and "is not <1" in detail
    assert 'pip install ".[diffusers]"' in detail


def test_it_runs_with_no_extra_at_all():
    absent = ["torch", "transformers", "diffusers", "rapidocr", "onnxruntime", "easyocr"]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); from glyphsafe.cli import main; main()"
    )
    result = subprocess.run([sys.executable, "-c", program, "doctor"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "") and states(result.stdout)["Device"] == "MISSING"
