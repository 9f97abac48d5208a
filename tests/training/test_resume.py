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


# Runs several commands, so that the processes import torch only once.
COMMANDS = """
import json, sys
from glyphsafe.cli import main

for command in json.loads(sys.argv[1]):
    main([*command, "--device", "cpu"], standalone_mode=False)
"""


def launch(script, *commands):
    """Run the commands in two processes, with the launcher's flags from docs/training.md."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    script.write_text(COMMANDS)
    launcher = "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"
    arguments = json.dumps([list(map(str, command)) for command in commands])
    command = [sys.executable, *launcher, "--main_process_port", port, script, arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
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
def test_two_processes_train_and_measure_as_one_does(base, words, pinned, recipe, run, tmp_path):
    file = recipe(refine={**SMALL, "steps": 6}, paper={**PAIRS, "steps": 6})
    train = "train", "--base", base("sd3"), "--words", words, "--recipe", file, "--no-tune"
    measure = "eval", "--base", "mini", "--adapter", pinned("mini"), "--preset", "quick", "--limit", 2
    jobs = {method: (*train, "--method", method) for method in ("refine", "paper")}
    jobs["report"] = *measure, "--batch", 5, "--kid-model", "none", "--clip-model", "none"
    one, two = tmp_path / "one", tmp_path / "two"

    def commands(out):
        return [(*job, "--out", out / name, "--cache", out / "cache") for name, job in jobs.items()]

    assert launch(tmp_path / "commands.py", *commands(two)).stdout.count(FILE_NAME) == 2  # printed once each
    assert [run(*command).exit_code for command in commands(one)] == [0, 0, 0]

    for method in ("refine", "paper"):
        alone, shared = (read_adapter(out / method / FILE_NAME) for out in (one, two))
        assert alone.header == shared.header
        for path, (down, up) in alone.layers.items():
            other_down, other_up = shared.layers[path]
            assert torch.dist(up @ down, other_up @ other_down) < 0.01 * (up @ down).norm()
    assert json.loads((two / "report" / "report.json").read_text())["spelling"]["legible"] > 0.7
    for name in ("report.json", "samples.jsonl"):
        assert (one / "report" / name).read_bytes() == (two / "report" / name).read_bytes()
