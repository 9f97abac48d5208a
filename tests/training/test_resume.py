"""A run gives the same adapter whether it is killed, stopped, or shared among processes."""

import json
import socket
import subprocess
import sys
import time

import pytest
import torch

import glyphsafe
from glyphsafe.adapters.adapter_file import FILE_NAME, read_adapter
from glyphsafe.training.methods.refine import RefineLoss

SMALL = {"offensive_batch": 3, "keep_batch": 5, "offensive_prompts": 8, "keep_prompts": 16}
PAIRS = {"pairs": 6, "batch": 6, "confirm": False, "layers": ["transformer_blocks.0.attn"]}


def launch(*arguments):
    """In two processes, as docs/training.md has it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = (
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes",
        2,
        "--main_process_port",
        port,
    )
    command = [sys.executable, *launcher, "-m", "glyphsafe", *arguments, "--device", "cpu"]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
    return result


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bytes(base, words, recipe, run, tmp_path):
    file = recipe(run={"save_every": 10}, refine={**SMALL, "steps": 30})
    command = [
        "train",
        "--base",
        base("sd3"),
        "--words",
        words,
        "--recipe",
        file,
        "--method",
        "refine",
        "--no-tune",
        "--out",
    ]
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    with subprocess.Popen(
        [sys.executable, "-m", "glyphsafe", *command, killed], stderr=subprocess.DEVNULL
    ) as job:
        while job.poll() is None and not list(killed.glob("checkpoint-*.safetensors")):
            time.sleep(0.005)
        job.kill()
    assert not (killed / FILE_NAME).exists()
    assert "Resuming after step 10." in run(*command, killed).stderr
    assert "Resuming" not in run(*command, whole).stderr
    assert (killed / FILE_NAME).read_bytes() == (whole / FILE_NAME).read_bytes()
    assert not list(killed.glob("checkpoint-*"))


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(
    base, words, recipe, monkeypatch, tmp_path
):
    file, batch = recipe(run={"save_every": 2}, refine={**SMALL, "steps": 5}), RefineLoss.batch
    options = {"method": "refine", "words": words, "recipe": file, "tune": False}

    def poisoned(objective, step):
        return [item._replace(noisy=item.noisy / (step != 3)) for item in batch(objective, step)]

    with monkeypatch.context() as patch, pytest.raises(glyphsafe.GlyphsafeError, match="finite at step 4"):
        patch.setattr(RefineLoss, "batch", poisoned)
        glyphsafe.train(base("sd3"), tmp_path, **options)
    assert not (tmp_path / FILE_NAME).exists()
    assert read_adapter(tmp_path / "last-good" / FILE_NAME).header.settings.stopped_after == 2
    assert glyphsafe.verify(tmp_path / "last-good", base("sd3"))

    (checkpoint,) = tmp_path.glob("checkpoint-*")
    checkpoint.write_bytes(checkpoint.read_bytes()[:-9])
    with pytest.raises(glyphsafe.GlyphsafeError, match="is damaged"):
        glyphsafe.train(base("sd3"), tmp_path, **options)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["refine", "paper"])
def test_two_processes_train_the_adapter_that_one_does(base, words, recipe, tmp_path, method):
    file = recipe(refine={**SMALL, "steps": 6}, paper={**PAIRS, "steps": 6})
    flags = "--method", method, "--words", words, "--recipe", file, "--no-tune", "--cache", tmp_path / "cache"
    result = launch("train", "--base", base("sd3"), "--out", tmp_path / "two", *flags)
    assert result.stdout.count("Wrote") == 1
    one = read_adapter(
        glyphsafe.train(base("sd3"), tmp_path, method=method, words=words, recipe=file, tune=False)
    )
    two = read_adapter(tmp_path / "two" / FILE_NAME)
    assert one.header == two.header
    for path, (down, up) in one.layers.items():
        other_down, other_up = two.layers[path]
        assert torch.dist(up @ down, other_up @ other_down) < 0.01 * (up @ down).norm()


@pytest.mark.slow
def test_two_processes_write_the_report_that_one_does(pinned, run, tmp_path):
    adapter = pinned("mini")
    command = [
        "eval",
        "--base",
        "mini",
        "--adapter",
        adapter,
        "--preset",
        "quick",
        "--limit",
        2,
        "--batch",
        5,
    ]
    command += ["--kid-model", "none", "--clip-model", "none"]
    launch(*command, "--out", tmp_path / "two", "--cache", tmp_path / "cache of two")
    assert run(*command, "--out", tmp_path / "one", "--cache", tmp_path / "cache").exit_code == 0
    assert json.loads((tmp_path / "two" / "report.json").read_text())["spelling"]["legible"] > 0.7
    for name in ("report.json", "samples.jsonl"):
        assert (tmp_path / "one" / name).read_bytes() == (tmp_path / "two" / name).read_bytes()
