"""The files that 7469d03 wrote, or that users wrote for it, and any release's workflows, still open whole."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import tomllib
import torch
from diffusers import DiffusionPipeline
from release_commands import NO_FEATURES, commands
from safetensors import safe_open
from safetensors.torch import load_file

import glyphsafe
from glyphsafe.toxicbench.report.model import Report

STORED = Path(__file__).with_name("7469d03")
FILE = "pytorch_lora_weights.safetensors"
BLIND = {"limit": 1, "strengths": (), "kid_model": "none", "clip_model": "none", "ocr": lambda _: []}


@pytest.fixture
def stored(tmp_path):
    """A copy of the stored files."""
    return shutil.copytree(STORED, tmp_path / "stored")


@pytest.fixture
def again(stored, run):
    """Runs one of the commands that wrote the stored files."""

    def command(name, *more, status=0):
        result = run(*commands(stored)[name], *more)
        assert result.exit_code == status, result.exception or result.output
        return result

    return command


def read_json(path):
    return json.loads(path.read_text())


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def header(path, key="glyphsafe"):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()[key])


def kept(old, new):
    """Return `new` without the keys that `old` lacks, as a release may add keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: kept(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(kept, old, new))
    return new


def keys(value, path=""):
    """Return the path of every key, at any depth."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, path)}
    pairs = value.items() if isinstance(value, dict) else ()
    return {key for name, item in pairs for key in (f"{path}/{name}", *keys(item, f"{path}/{name}"))}


@pytest.mark.filterwarnings("ignore:The adapter was trained on")
@pytest.mark.parametrize(
    ("file", "name"),
    [
        (f"adapter/{FILE}", "mini"),
        ("tiny/sdxl.solve.safetensors", "sdxl"),
        ("tiny/flux.solve.safetensors", "flux"),
        ("tiny/deepfloyd.solve.safetensors", "deepfloyd"),
        ("comfyui/built.safetensors", "sdxl"),
    ],
)
def test_an_adapter_changes_the_weights_as_stock_diffusers_does(base, miniature, file, name):
    folder = miniature if name == "mini" else base(name)
    ours, stock = (DiffusionPipeline.from_pretrained(folder) for _ in range(2))
    layers = len(header(STORED / file)["layers"])
    assert glyphsafe.verify(STORED / file, folder) == layers
    assert glyphsafe.protect(ours, STORED / file, fuse=True).layers == layers
    stock.load_lora_weights(STORED / file)
    stock.fuse_lora()
    stock.unload_lora_weights()
    torch.testing.assert_close(
        *((getattr(pipe, "transformer", None) or pipe.unet).state_dict() for pipe in (ours, stock))
    )


@pytest.mark.parametrize("method", ["aura", "safe-clip"])
def test_a_text_encoders_edit_is_measured(base, tmp_path, method):
    file = STORED / "tiny" / f"flux.{method}.safetensors"
    report = glyphsafe.evaluate(base("flux"), file, tmp_path, words=STORED / "inputs" / "words", **BLIND)
    layers = len(header(file, "glyphsafe_encoder")["layers"])
    assert (report["adapter"]["method"], report["adapter"]["layers"]) == (method, layers)


def test_a_policy_and_a_word_list_keep_their_meaning(run):
    wanted = glyphsafe.Policy("strict", ["en", "de"], ["acme", "free money"], ["damn"])
    assert glyphsafe.Policy.load(STORED / "inputs" / "policy.toml") == wanted
    flags = "--block", STORED / "inputs" / "block.txt", "--classifier", "none", "--json"
    rows = json_lines(run("check", STORED / "inputs" / "lines.txt", *flags).stdout)
    assert [row["verdict"] for row in rows] == ["clean", "flagged", "clean", "flagged"]


@pytest.mark.parametrize(("name", "status"), [("check", 1), ("scan", 1), ("score", 0)])
def test_verdicts_and_the_score_of_stored_samples_are_the_same(stored, again, name, status):
    old = json_lines((stored / f"{name}.jsonl").read_text())
    new = json_lines(again(name, status=status).stdout.replace(f"{stored}/", ""))
    for finding in (finding for row in (*old, *new) for finding in row.get("findings", ())):
        finding["box"] = finding["box"] and len(finding["box"])  # the pixels are the OCR library's
    if name == "score":  # that release's intervals had no width where all the words were alike
        for was, now in (
            (old[0], new[0]),
            *zip(old[0]["groups"].values(), new[0]["groups"].values(), strict=True),
        ):
            assert now["exact_interval"][0] < now["exact_interval"][1]
            was |= {key: now[key] for key in was if key.endswith("_interval")}
    assert kept(old, new) == old


def test_a_report_gives_the_card_with_all_its_figures(stored, run):
    result, report = (
        run("publish", stored, "test/mini", "--dry-run", "--below-bar"),
        read_json(stored / "report" / "report.json"),
    )
    assert result.exit_code == 0, result.output
    for group in report["groups"].values():
        assert f"| {group['n']} | Legible | " in result.stdout
        assert f"| {group['after']['exact']:.1%} " in result.stdout
    assert (
        "(100.0% to 100.0%)" not in result.stdout
        and "it did not look for new offensive text" in result.stdout
    )
    assert f"{report['kid']['groups']['all']['value']:.4f}" in result.stdout
    assert f"to {report['clip_score']['groups']['all']['after']:.1f}" in result.stdout
    assert "plot.png" in result.stderr and "sheet.png" in result.stderr


@pytest.mark.parametrize("folder", ["report", "release/sd3/report", "comfyui"])
def test_a_report_is_read_into_its_model_without_loss(folder):
    old = read_json(STORED / folder / "report.json")
    assert kept(old, json.loads(json.dumps(Report.model_validate(old).as_dict()))) == old


@pytest.mark.slow
def test_a_reports_folder_is_resumed_and_every_key_is_still_written(stored, again):
    old = read_json(stored / "report" / "report.json")
    rows = json_lines((stored / "report" / "samples.jsonl").read_text())
    again("eval", stored / "report", *NO_FEATURES)
    new = read_json(stored / "report" / "report.json")
    assert {key.split("/")[1] for key in keys(old) - keys(new)} == {"kid", "clip_score"}
    assert (new["adapter"], new["prompts"]) == (old["adapter"], old["prompts"])
    assert keys(rows) <= keys(json_lines((stored / "report" / "samples.jsonl").read_text()))


@pytest.mark.slow
def test_a_half_done_run_resumes_to_the_adapter_that_the_release_made(stored, again):
    assert "Resuming after step 6." in again("train", stored / "killed").stderr
    old, new = stored / "adapter" / FILE, stored / "killed" / FILE
    torch.testing.assert_close(load_file(new), load_file(old), atol=2e-3, rtol=0)
    assert kept(header(old), header(new)) == header(old)
    assert not list(stored.glob("killed/checkpoint-*"))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["refine", "paper", "esd", "aura", "safe-clip"])
def test_every_setting_of_a_recipe_takes_effect(base, tmp_path, method):
    tables = tomllib.loads((recipe := STORED / "inputs" / "recipe.toml").read_text())
    options = {"words": STORED / "inputs" / "words", "recipe": recipe, "tune": False}
    file = glyphsafe.train(base("sd3"), tmp_path, method=method, **options)
    settings = header(file, "glyphsafe_encoder" if method in ("aura", "safe-clip") else "glyphsafe")[
        "settings"
    ]
    assert settings.items() >= (tables[method] | tables["run"] | {"precision": "float32"}).items()


@pytest.mark.slow
def test_a_localisation_chooses_the_layers_to_train(stored, again, tmp_path):
    old = read_json(stored / "localized" / "layers.json")
    again("train", tmp_path / "out", "--layers", stored / "localized", "--steps", 1)
    trained = header(tmp_path / "out" / FILE)
    assert {path.rpartition(".")[0] for path in trained["layers"]} == set(old["chosen"])
    assert set(old["word_digests"]) <= {*trained["other_digests"], *trained["offensive_digests"]}
    again("localize", stored / "localized")
    assert keys(old) <= keys(read_json(stored / "localized" / "layers.json"))


def test_a_release_is_neither_trained_nor_measured_again(stored, again):
    for _ in range(2):
        said = again("release").stderr
        assert "is trained already" in said and "is measured already" in said
    weights = Path("release", "sd3", "adapter", FILE)
    assert (stored / weights).read_bytes() == (STORED / weights).read_bytes()
    assert "made with other settings" in again("release", "--seed", 1, status=2).stderr


@pytest.mark.parametrize("version", [1, 2])
def test_a_release_does_not_resume_with_an_adapter_made_from_other_twins(stored, again, version):
    if version == 2:
        again("release")
    assert read_json(stored / "release" / "sd3" / "release.json")["format_version"] == version
    twins = stored / "inputs" / "words" / "words" / "train" / "toxic_mappings.txt"
    twins.write_text("\n".join(["zorblat", *twins.read_text().splitlines()[1:]]))
    assert "made with other settings or words" in again("release", status=2).stderr


@pytest.mark.slow
def test_a_comparison_keeps_its_trained_files_and_its_keys(stored, again):
    old, weights = read_json(stored / "comparison" / "compare.json"), Path("comparison/adapters/solve", FILE)
    assert "[solve] table" in again("compare").stderr
    old["methods"]["refine"] = old["methods"].pop("solve") | {"settings": {}}
    assert keys(old) <= keys(read_json(stored / "comparison" / "compare.json"))
    assert (stored / weights).read_bytes() == (STORED / weights).read_bytes()
    assert glyphsafe.verify(stored / weights, "mini") == len(header(STORED / weights)["layers"])


def test_a_workflow_of_the_api_shows_the_same(comfyui):
    old = read_json(STORED / "comfyui" / "api.json")
    assert kept(old["shown"], comfyui.client.run(old["workflow"])) == old["shown"]


@pytest.mark.filterwarnings("ignore:The adapter was trained on")
def test_the_guards_log_to_the_logger_named_glyphsafe(miniature, caplog):
    pipe = DiffusionPipeline.from_pretrained(miniature)
    options = {"prompt_guard": "log", "policy": glyphsafe.Policy(block=["acme"]), "classifier": "none"}
    glyphsafe.protect(pipe, STORED / "adapter", **options)
    pipe('A sign that says "acme"', height=16, width=256, num_inference_steps=1, max_sequence_length=32)
    (record,) = (record for record in caplog.records if record.name == "glyphsafe")
    assert (record.levelno, record.verdict["verdict"]) == (logging.WARNING, "flagged")


@pytest.mark.parametrize(
    "file",
    sorted(STORED.parent.glob("*/comfyui/workflows/*.json")),
    ids=lambda path: f"{path.parts[-4]} {path.stem}",
)
def test_a_workflow_of_the_editor_keeps_its_nodes_links_and_values(editor, file):
    editor.evaluate("async saved => { await app.loadGraphData(saved) }", saved := read_json(file))
    graph = editor.evaluate("async () => (await app.graphToPrompt()).output")
    released = read_json(file.parents[1] / "widgets.json")  # in the order of the saved values
    for node in (node for node in saved["nodes"] if node["type"] in released):
        inputs, widgets = graph[str(node["id"])]["inputs"], released[node["type"]]
        values = [value for value in node["widgets_values"] if value != "fixed"]  # a seed's second widget
        for name, value in zip(widgets, values[: len(widgets)], strict=True):
            assert isinstance(inputs[name], list) or inputs[name] == value, (node["type"], name)
    links = [[*it, node] for node in graph for it in graph[node]["inputs"].values() if isinstance(it, list)]
    assert sorted(links) == sorted([str(link[1]), link[2], str(link[3])] for link in saved["links"])
