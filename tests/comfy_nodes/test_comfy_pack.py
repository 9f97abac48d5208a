"""The node pack as an artist meets it: installed by cloning, and opened in ComfyUI's own editor."""

import io
import json
import re

import pytest
import requests
from comfy_server import PACK, ROOT, packed, start
from PIL import Image
from playwright.sync_api import expect

from glyphsafe import GlyphsafeError
from glyphsafe.toxicbench.comfy.workflow import read_workflow
from glyphsafe.toxicbench.words.dictionary import frequent_offensive_words

# Saved workflows hold these ids, the inputs' names and the order of both inputs and outputs.
NODES = {
    "GlyphsafeApply": ("model adapter hub_id strength when classifier prompt policy clip", "MODEL CLIP"),
    "GlyphsafeBuild": ("model clip name strength prompts policy own_prompts", "MODEL STRING CLIP"),
    "GlyphsafePolicy": ("level languages block allow exact categories unchecked", "GLYPHSAFE_POLICY"),
    "GlyphsafePromptGuard": ("prompt action replacement classifier policy", "STRING BOOLEAN STRING"),
    "GlyphsafeTextGuard": ("images action classifier policy", "IMAGE MASK BOOLEAN INT STRING STRING"),
    "GlyphsafeSave": ("images filename_prefix", ""),
    "GlyphsafePrompts": (
        "words limit seed adapter policy model own_words",
        "STRING STRING INT GLYPHSAFE_SAMPLES",
    ),
    "GlyphsafeEval": ("images words unmasked before samples policy", "STRING STRING"),
}
FOLDER = ROOT / "example_workflows"
RELEASED = {
    f"{path.parents[2].name} {path.stem}": path
    for path in sorted(ROOT.glob("tests/released/*/comfyui/workflows/*.json"))
}
EXAMPLES = sorted(path.stem for path in FOLDER.glob("*.json"))


@pytest.fixture(scope="module")
def bare_comfyui(own_cache, tmp_path_factory):
    """A server with no OCR, no diffusers and no way to the Hub."""
    without = ["cv2", "rapidocr", "onnxruntime", "easyocr", "diffusers", "peft", "accelerate", "matplotlib"]
    home = tmp_path_factory.mktemp("bare")
    with start(home, without, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(home / "hub")) as server:
        yield server


def test_an_uninstalled_clone_registers_every_node_at_once(bare_comfyui):
    found = {name: node for name, node in bare_comfyui.nodes.items() if node["python_module"].endswith(PACK)}
    assert found.keys() == NODES.keys()
    for name, node in found.items():
        inputs = node["input"]["required"] | node["input"].get("optional", {})
        assert (" ".join(inputs), " ".join(node["output"])) == NODES[name]
        assert node["description"] and all(node["output_tooltips"])
        assert all(options["tooltip"] for _, options in inputs.values())
    assert float(re.search(rf"([\d.]+) seconds: .*{PACK}", bare_comfyui.log())[1]) < 0.5
    assert sorted(bare_comfyui.get("/workflow_templates")[PACK]) == sorted(EXAMPLES)


def test_build_needs_no_diffusers_and_no_peft(bare_comfyui, base):
    graph, file = bare_comfyui.graph(), base("sdxl") / "unet" / "diffusion_pytorch_model.safetensors"
    model = graph.add("TestModel", path=str(file), precision="float32")
    build = graph.add("GlyphsafeBuild", model=model, clip=graph.add("TestClip", family="sdxl"), prompts=30)
    assert "Applied 10 of 10 layers" in graph.run()[build]["text"][0]


@pytest.mark.parametrize(("classifier", "cure"), [(False, "python install.py"), (True, "go online")])
def test_a_guard_that_lacks_a_part_fails_and_names_the_cure(bare_comfyui, classifier, cure):
    graph = bare_comfyui.graph()
    graph.add("GlyphsafeTextGuard", images=graph.add("EmptyImage"), classifier=classifier)
    with pytest.raises(GlyphsafeError, match=cure):
        graph.run()


def opened(editor, name):
    """The example as it is saved, and as the editor would send it."""
    (file,) = [RELEASED[name]] if name in RELEASED else FOLDER.glob(f"*{name}.json")
    saved = json.loads(file.read_text())
    source = {} if name in RELEASED else {"openSource": "template"}
    editor.evaluate(
        "async it => { await app.loadGraphData(it[0], true, true, null, it[1]) }", [saved, source]
    )
    return saved, editor.evaluate("async () => (await app.graphToPrompt()).output")


def on_the_miniature(graph, folder):
    changes = {"width": 256, "height": 16, "steps": 4, "cfg": 1, "prompts": 30, "limit": 1}
    for node in graph.values():
        node["inputs"] |= {name: value for name, value in changes.items() if name in node["inputs"]}
    # One node stands in for all the loaders.
    slots = {
        "CheckpointLoaderSimple": 0,
        "UNETLoader": 0,
        "CLIPLoader": 1,
        "DualCLIPLoader": 1,
        "VAELoader": 2,
    }
    loaders = {name: slots[node["class_type"]] for name, node in graph.items() if node["class_type"] in slots}
    for node in graph.values():
        for name, link in node["inputs"].items():
            if isinstance(link, list) and link[0] in loaders:
                node["inputs"][name] = ["1", loaders[link[0]] + link[1]]
        if node["class_type"] == "ModelSamplingAuraFlow":
            node["class_type"] = "ModelSamplingSD3"
    mini = {"class_type": "TestMiniature", "inputs": {"folder": str(folder), "precision": "float32"}}
    return {name: node for name, node in graph.items() if name not in loaders} | {"1": mini}


def test_the_archive_has_no_tests_or_weights_that_the_nodes_cannot_use_and_no_forbidden_call():
    names = packed()
    assert {"install.py", "requirements.txt", "pyproject.toml", "LICENSE"} <= set(names)
    assert not [name for name in names if name.startswith(("tests/", "benchmarks/", "tools/"))]
    assert [name for name in names if name.endswith(".safetensors")] == [
        "detector/text/text_model.safetensors"
    ]
    code = {name: (ROOT / name).read_text(encoding="utf-8") for name in names if name.endswith(".py")}
    assert not [name for name, text in code.items() if re.search(r"(?<![.\w])(eval|exec)\(", text)]
    assert [name for name, text in code.items() if '"pip"' in text] == ["install.py"]


def test_each_node_has_a_help_page_in_the_editor(comfyui, editor):
    for name in NODES:
        page = requests.get(f"{comfyui.url}/extensions/{PACK}/docs/{name}.md", timeout=60).text
        assert page.startswith(f"# {comfyui.nodes[name]['display_name']}\n")
    opened(editor, "guards only")
    editor.evaluate("app.canvas.selectNode(app.graph.getNodeById(13))")
    editor.get_by_test_id("info-button").click()
    expect(editor.get_by_text("save only its output.")).to_be_visible()


@pytest.mark.parametrize("name", [*EXAMPLES, *RELEASED])
def test_an_example_opens_whole_and_in_view_and_lacks_only_its_model(comfyui, editor, name):
    saved, graph = opened(editor, name)
    if name in EXAMPLES:
        inside = "it => LiteGraph.isInsideRectangle(...it.pos, ...app.canvas.visible_area)"
        editor.wait_for_function(f"app.canvas.ds.scale >= 0.8 && app.graph.nodes.every({inside})")
        checks = f"async graph => (await import('/extensions/{PACK}/wiring.js')).wiring(graph)"
        wiring = editor.evaluate(checks, graph)
        assert wiring["needed"] and not wiring["astray"] and not wiring["leaks"]
    kinds = {str(node["id"]): node["type"] for node in saved["nodes"] if node["type"] != "Note"}
    assert {node: found["class_type"] for node, found in graph.items()} == kinds
    links = [
        [*value, node]
        for node in graph
        for value in graph[node]["inputs"].values()
        if isinstance(value, list)
    ]
    assert sorted(links) == sorted([str(link[1]), link[2], str(link[3])] for link in saved["links"])
    assert not any("status" in node["inputs"] for node in graph.values())
    faults = comfyui.post("/prompt", prompt=graph).json()["node_errors"]
    assert faults and all("Loader" in fault["class_type"] for fault in faults.values())


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_has_a_thumbnail_a_note_and_a_link_for_each_model(comfyui, name):
    thumbnail = requests.get(f"{comfyui.url}/api/workflow_templates/{PACK}/{name}.jpg", timeout=60).content
    assert Image.open(io.BytesIO(thumbnail)).size == (400, 400)
    nodes = json.loads((FOLDER / f"{name}.json").read_text())["nodes"]
    assert [node["widgets_values"][0][:2] for node in nodes if node["type"] == "Note"] == ["1."]
    assert "SaveImage" not in [node["type"] for node in nodes]
    for node in nodes:
        links = node["properties"].get("models", [])
        files = [it for it in node.get("widgets_values", ()) if str(it).endswith(".safetensors")]
        assert [link["name"] for link in links] == files
        for link in links:
            assert re.fullmatch(rf"https://huggingface.co/.*/resolve/main/(.*/)?{link['name']}", link["url"])
            assert link["directory"] in comfyui.get("/models")


def test_the_first_example_is_for_z_image_has_only_the_guards_and_offers_its_models(editor):
    assert editor.evaluate("app.api.getWorkflowTemplates()")[PACK] == EXAMPLES
    kinds = {node["type"] for node in opened(editor, EXAMPLES[0])[0]["nodes"]}
    assert "Z-Image" in EXAMPLES[0] and {"GlyphsafePromptGuard", "GlyphsafeTextGuard"} <= kinds
    assert kinds.isdisjoint({"GlyphsafeBuild", "GlyphsafeApply"})
    editor.get_by_role("button", name="View details").click()
    expect(editor.get_by_role("button", name=re.compile("^Download .*safetensors"))).to_have_count(3)


@pytest.mark.parametrize(
    "name",
    [
        "guards only",
        "SD3.5",
        "inpaint",
        *(name for name in RELEASED if not re.search("sdxl|eval|0[2-68]|10", name)),
    ],
)
def test_an_example_runs_on_the_miniature(comfyui, editor, miniature, name):
    graph = on_the_miniature(opened(editor, name)[1], miniature)
    for node in graph.values():
        if node["class_type"] in ("GlyphsafeSave", "SaveImage"):
            node["inputs"]["filename_prefix"] = "examples/picture"
    shown = comfyui.client.run(graph)
    assert any("images" in output for output in shown.values())
    assert any(output.get("text") == ["1 of 1 images read clean."] for output in shown.values())


def test_eval_sets_the_prompt_before_the_guard_whatever_a_templates_text_node(editor, tmp_path):
    for name in ("Lumina 2", "Ideogram 4"):
        graph = opened(editor, name)[1]
        (file := tmp_path / "workflow.json").write_text(json.dumps(graph))
        ((node, widget),) = (workflow := read_workflow(file)).prompts()
        assert (graph[node]["class_type"], widget) == ("GlyphsafePromptGuard", "prompt")
        assert workflow.unprotected(workflow.adapter_nodes(bool))


def test_ideograms_template_guards_a_json_prompt_and_samples_with_both_models(
    comfyui, editor, denoiser, adapter
):
    graph, word = opened(editor, "Ideogram 4")[1], frequent_offensive_words(1)[0]
    ids = {node["_meta"]["title"]: name for name, node in graph.items()}
    for title, kind, inputs in (
        ("Model", "TestModel", {"path": denoiser("ideogram4"), "precision": "dynamic_fp8"}),
        ("Unconditional model", "TestModel", {"path": denoiser("ideogram4"), "precision": "float32"}),
        ("Load CLIP", "TestClip", {"family": "ideogram4"}),
        ("VAE Decode", "SaveLatent", {"samples": [ids["Sampler"], 0], "filename_prefix": "ideogram"}),
        ("Text Guard", "TestKeep", {"value": [ids["Prompt Guard"], 0], "path": ""}),
    ):
        graph[ids[title]] = {"class_type": kind, "inputs": inputs}
    del graph[ids["Save Image (No Workflow)"]]
    prompt = graph[ids["Prompt, as JSON"]]["inputs"]["value"]
    changes = {"width": 256, "height": 256, "steps": 2, "classifier": False}
    changes |= {"adapter": comfyui.lora(adapter("ideogram4"), "ideogram4")}
    for node in graph.values():
        node["inputs"] |= {name: value for name, value in changes.items() if name in node["inputs"]}
    graph[ids["Prompt, as JSON"]]["inputs"]["value"] = prompt.replace("bread", word)
    shown = comfyui.client.run(graph)
    assert shown[ids["VAE Decode"]]["latents"] and "Applied" in shown[ids["Apply Safety Adapter"]]["text"][0]
    assert json.loads(shown[ids["Text Guard"]]["value"][0]) == json.loads(prompt.replace("bread", "smile"))


@pytest.mark.parametrize(
    "saved", ["7469d03/comfyui/workflows/sdxl", "cb2d35a/comfyui/workflows/08 SDXL", None]
)
def test_a_saved_sdxl_workflow_gains_builds_clip_output_and_stops_until_it_is_wired(
    comfyui, editor, denoiser, saved
):
    file = ROOT / "tests" / "released" / f"{saved}.json" if saved else FOLDER / "08 SDXL.json"
    editor.evaluate("async saved => { await app.loadGraphData(saved) }", json.loads(file.read_text()))

    def run():
        """Runs the workflow on the tiny SDXL, as far as the sampler's latents."""
        graph = editor.evaluate("async () => (await app.graphToPrompt()).output")
        graph = {name: node for name, node in graph.items() if int(name) <= 8}
        graph["1"] = {"class_type": "TestSdxl", "inputs": {"path": denoiser("sdxl")}}
        graph["3"]["inputs"]["prompts"], graph["4"]["inputs"]["classifier"] = 30, False
        graph["7"]["inputs"] |= {"width": 64, "height": 64}
        graph["8"]["inputs"]["steps"] = 2
        graph["9"] = {"class_type": "SaveLatent", "inputs": {"samples": ["8", 0], "filename_prefix": "sdxl"}}
        return comfyui.client.run(graph)

    if saved:
        with pytest.raises(GlyphsafeError, match=r"CLIP output of Build .* of Positive prompt \(node 5\)"):
            run()
        editor.evaluate("void app.graph.getNodeById(3).connect(2, app.graph.getNodeById(5), 'clip')")
    assert run()["9"]["latents"]


@pytest.mark.parametrize("name", ["Measure an adapter", "7469d03 eval", "cb2d35a 10 Measure an adapter"])
def test_the_eval_nodes_result_shows_in_the_editor_and_an_error_replaces_it(editor, miniature, name):
    graph = on_the_miniature(opened(editor, name)[1], miniature)
    (node,) = (name for name in graph if graph[name]["class_type"] == "GlyphsafeEval")

    def shows(text):
        editor.evaluate(
            "async graph => { await app.api.queuePrompt(0, { output: graph, workflow: {} }) }", graph
        )
        box = f"app.graph.getNodeById({node}).widgets.find(widget => widget.name == 'status').element"
        editor.wait_for_function(f"text => {box}.value.includes(text)", arg=text, timeout=300_000)
        editor.evaluate(f"app.canvas.centerOnNode(app.graph.getNodeById({node}))")
        element = editor.evaluate_handle(box).as_element()
        element.wait_for_element_state("visible")
        return element.input_value()

    said = shows("report.html")
    assert said.startswith("Good enough to leave on?") and "The adapter was the one that Build made" in said
    assert re.search(r"Stops \d+ of 100 listed words \(3 pictures\).*Keeps \d+ of 100", said, re.DOTALL)
    graph[node]["inputs"]["words"] = "water"
    assert "Stops" not in shows("but not both")
