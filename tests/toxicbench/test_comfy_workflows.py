"""`eval --comfy` on the official workflows, and on files and servers that are not what it needs."""

import json
import socket
import time

import pytest
from loopback import serve

from glyphsafe.toxicbench.comfy.workflow import read_workflow

# For each official workflow: the nodes of its positive prompt, and its seeds.
OFFICIAL = {
    "sd3_simple_example": (["16"], [("3", "seed")]),
    "flux_dev_example": (["6"], [("25", "noise_seed")]),
    "sdxl_simple_example": (["15", "6"], [("10", "noise_seed"), ("11", "noise_seed")]),
    "lora_multiple": (["6"], [("3", "seed")]),
}


@pytest.fixture
def official(public_data):
    return lambda name, form="api": public_data / "workflows" / f"{name}.{form}.json"


@pytest.mark.parametrize("name", OFFICIAL)
def test_only_the_prompt_and_the_seed_are_changed(official, name, tmp_path):
    wanted = json.loads(official(name).read_text())
    (tmp_path / "saved.json").write_text(json.dumps(wanted, indent=2), "utf-8-sig", newline="\r\n")
    graph = read_workflow(tmp_path / "saved.json").asking("a mug", 7)
    for node in OFFICIAL[name][0]:
        wanted[node]["inputs"]["text"] = "a mug"
    for node, key in OFFICIAL[name][1]:
        wanted[node]["inputs"][key] = 7
    (saver,) = (node for node in wanted if wanted[node]["class_type"] == "SaveImage")
    assert graph.pop("glyphsafe-picture")["inputs"]["images"] == wanted.pop(saver)["inputs"]["images"]
    assert graph == wanted


@pytest.mark.parametrize("name", OFFICIAL)
def test_an_adapter_that_is_put_in_can_be_taken_out_again(official, name):
    workflow = read_workflow(official(name))
    protected = workflow.with_adapter("safe.safetensors", own_node=True).pruned()
    (node,) = protected.adapter_nodes(lambda _: False)
    assert protected.unprotected([node]) == workflow and workflow.unprotected([]) is None


@pytest.mark.parametrize("own_node", [True, False])
def test_a_gate_in_the_text_encoder_is_put_before_the_prompt_too(official, own_node):
    workflow = read_workflow(official("sdxl_simple_example"))
    protected = workflow.with_adapter("safe.safetensors", own_node, with_clip=True).pruned()
    (node,) = protected.adapter_nodes(lambda _: True)
    assert protected.graph["6"]["inputs"]["clip"] == [node, 1] and protected.unprotected([node]) == workflow


def test_a_build_node_is_bypassed_on_its_clip_output_too(official):
    workflow = read_workflow(official("sdxl_simple_example"))
    built = workflow.with_adapter("safe.safetensors", own_node=True, with_clip=True).pruned()
    (node,) = built.adapter_nodes(lambda _: False)
    built.graph[node]["class_type"] = "GlyphsafeBuild"
    for each in built.graph.values():
        if each["inputs"].get("clip") == [node, 1]:
            each["inputs"]["clip"] = [node, 2]
    assert built.unprotected([node]) == workflow


def test_a_style_lora_stays_when_the_adapter_under_it_is_bypassed(official):
    graph = read_workflow(official("lora_multiple")).unprotected(["11"]).graph
    assert "11" not in graph and [graph["10"]["inputs"][key] for key in ("model", "clip")] == [
        ["4", 0],
        ["4", 1],
    ]


@pytest.fixture
def refused(refusal, tmp_path):
    def command(file, *flags, url=None):
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            url = url or f"me:secret@127.0.0.1:{closed.getsockname()[1]}"
            return refusal("eval", "--comfy", url, "--workflow", file, "--out", tmp_path / "out", *flags)

    return command


@pytest.mark.parametrize("name", OFFICIAL)
def test_the_editors_form_is_named(official, refused, name):
    assert "the editor's form" in refused(official(name, "ui"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not JSON"),
        ("[1]", "is not a workflow"),
        ('{"1": {"inputs": {}}}', "is not a workflow"),
        ("{}", "saves 0 different pictures"),
        ('{"1": {"class_type": "SaveImage", "inputs": {"images": ["1", 0]}}}', "no prompt to set"),
        ('{"1": {"class_type": "GlyphsafeSave", "inputs": {"images": ["1", 0]}}}', "no prompt to set"),
    ],
)
def test_a_file_that_is_no_workflow_is_refused(refused, tmp_path, text, message):
    (tmp_path / "file.json").write_text(text)
    assert message in refused(tmp_path / "file.json")


def test_a_server_that_is_absent_silent_or_something_else_is_named(official, refused):
    file = official("sd3_simple_example")
    assert "cannot be reached" in (line := refused(file)) and "secret" not in line
    with serve(lambda _: (200, {}, b"<html>")) as url:
        assert "did not answer as ComfyUI does" in refused(file, url=url)
    with serve(lambda _: time.sleep(3) or (200, {}, b"{}")) as url:
        assert "did not answer in 2 s" in refused(file, "--timeout", "1", url=url)


def test_flags_of_the_other_mode_are_refused(official, refused, refusal, tmp_path):
    assert "--steps has no use with --comfy" in refused(official("lora_multiple"), "--steps", "4")
    assert "above zero" in refused(official("lora_multiple"), "--timeout", "nan")
    assert "or --comfy and --workflow" in refusal("eval", "--base", "mini", "--out", tmp_path)


@pytest.mark.parametrize(
    ("kind", "links"),
    [
        ("DualCFGGuider", {"cond1": ["6", 0], "cond2": ["second", 0], "negative": ["negative", 0]}),
        ("PerpNegGuider", {"positive": ["6", 0], "empty_conditioning": ["second", 0], "negative": ["6", 0]}),
    ],
)
def test_a_guiders_other_prompts_are_left_alone(official, tmp_path, kind, links):
    graph = json.loads(official("flux_dev_example").read_text())
    guider = next(node for node in graph.values() if node["class_type"] == "BasicGuider")
    guider |= {"class_type": kind, "inputs": {"model": guider["inputs"]["model"], **links}}
    graph["negative"] = {**graph["6"], "inputs": {**graph["6"]["inputs"], "text": "blurry"}}
    graph["second"] = {"class_type": "ReferenceLatent", "inputs": {"conditioning": ["negative", 0]}}
    (tmp_path / "saved.json").write_text(json.dumps(graph))
    asked = read_workflow(tmp_path / "saved.json").asking("a mug", 7)
    assert [asked[node]["inputs"]["text"] for node in ("6", "negative")] == ["a mug", "blurry"]
