"""Whatever a program could use in a release is still there, and means the same."""

import copy
import json
import logging
from pathlib import Path

import pytest
import surface
from diffusers import DiffusionPipeline

import glyphsafe

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def recorded(release, part):
    return json.loads((release / "surface.json").read_text())[part]


@each_release
def test_the_python_interface_is_kept(release):
    assert list(surface.breaks(recorded(release, "python"), surface.python_surface())) == []


@each_release
def test_the_commands_and_their_flags_are_kept(release):
    assert list(surface.breaks(recorded(release, "commands"), surface.command_surface())) == []


@each_release
def test_the_nodes_and_their_inputs_are_kept(release, comfyui):
    assert list(surface.breaks(recorded(release, "nodes"), surface.node_surface(comfyui.nodes))) == []


@pytest.mark.filterwarnings("ignore:The adapter was trained on")
def test_the_guards_log_to_the_logger_named_glyphsafe(miniature, caplog):
    pipe = DiffusionPipeline.from_pretrained(miniature)
    options = {"prompt_guard": "log", "policy": glyphsafe.Policy(block=["acme"]), "classifier": "none"}
    glyphsafe.protect(pipe, RELEASES[0] / "adapter", **options)
    pipe('A sign that says "acme"', height=16, width=256, num_inference_steps=1, max_sequence_length=32)
    (record,) = (record for record in caplog.records if record.name == "glyphsafe")
    assert (record.levelno, record.verdict["verdict"]) == (logging.WARNING, "flagged")


def flag(parts, name):
    return parts["commands"]["train"]["parameters"][name]


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        (lambda parts: parts["python"].pop("verify"), True),
        (lambda parts: parts["python"]["a verdict"]["members"].pop("findings"), True),
        (lambda parts: parts["python"]["Blocked"]["bases"].remove("GlyphsafeError"), True),
        (lambda parts: parts["python"]["train"]["order"].reverse(), True),
        (
            lambda parts: parts["python"]["train"]["parameters"].update(new={"default": surface.REQUIRED}),
            True,
        ),
        (lambda parts: parts["python"]["train"]["parameters"].update(new={"default": "None"}), False),
        (lambda parts: flag(parts, "--seed").update(default="1"), True),
        (lambda parts: flag(parts, "--rank").update(max=8), True),
        (lambda parts: flag(parts, "--rank").update(max=4096), False),
        (lambda parts: flag(parts, "--quantise")["spellings"].pop(), True),
        (lambda parts: flag(parts, "--method")["choices"].pop(), True),
        (lambda parts: flag(parts, "--method")["choices"].insert(0, "new"), False),
        (lambda parts: parts["nodes"]["GlyphsafeApply"]["order"].insert(1, "new"), True),
        (lambda parts: parts["nodes"]["GlyphsafeApply"]["order"].append("new"), False),
        (lambda parts: parts["nodes"]["GlyphsafeBuild"]["outputs"].reverse(), True),
    ],
)
def test_a_loss_or_a_change_is_a_break_and_an_addition_is_not(change, broken):
    old = json.loads((RELEASES[0] / "surface.json").read_text())
    change(new := copy.deepcopy(old))
    assert len(list(surface.breaks(old, new))) == broken
