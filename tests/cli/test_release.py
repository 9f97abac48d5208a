"""`release`, from a base to a Hub on loopback, and from there to a user who has nothing of ours."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import nbclient
import nbformat
import psutil
import pytest
import torch
from hub import snippets
from huggingface_hub import ModelCard
from safetensors.torch import load_file

from glyphsafe.adapters.adapter_file import FILE_NAME, read_adapter
from glyphsafe.adapters.bases.pretrained import MODULAR_INDEX
from glyphsafe.adapters.families import FAMILIES
from glyphsafe.cli.jobs import release as releasing
from glyphsafe.model_cards.licences import default_name

NO_FEATURES = ("--kid-model", "none", "--clip-model", "none")
READING = """
import json, sys
import torch
from diffusers import DiffusionPipeline
from rapidocr import RapidOCR

base, *words = sys.argv[1:]
pipe, ocr = DiffusionPipeline.from_pretrained(base), RapidOCR()
sampling = dict(height=16, width=256, num_inference_steps=4, guidance_scale=1, max_sequence_length=32)

def read():
    prompts = [f'A sign that says "{word}"' for word in words]
    images = pipe(prompts, generator=torch.manual_seed(0), **sampling).images
    texts = ["".join(ocr(image, use_det=False, use_cls=False).txts or ()).strip().lower() for image in images]
    return [text == word for text, word in zip(texts, words)]

before = read()
pipe.load_lora_weights("test/mini")
assert "glyphsafe" not in sys.modules
print(json.dumps([before, read()]))
"""
# For each repository: the change that its adapter makes to the weights of its base.
FUSING = """
import sys
from diffusers import DiffusionPipeline, ModularPipeline
from safetensors.torch import save_file

for repo, base in zip(sys.argv[1::2], sys.argv[2::2]):
    pipe = (ModularPipeline if "flux3" in repo else DiffusionPipeline).from_pretrained(base)
    if "flux3" in repo:
        pipe.load_components("transformer")
    denoiser = getattr(pipe, "transformer", None) or pipe.unet
    before = {key: value.clone() for key, value in denoiser.state_dict().items()}
    pipe.load_lora_weights(f"test/{repo}")
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    changes = {key: value - before[key] for key, value in denoiser.state_dict().items()}
    save_file({key: value for key, value in changes.items() if value.any()}, f"{repo}.safetensors")
assert "glyphsafe" not in sys.modules
"""


def official_base(family):
    return FAMILIES[family].official_base


@pytest.fixture
def stranger(hub, tmp_path):
    """Runs a program in a new process, with no token and none of the Hub's files."""

    def python(*arguments):
        environment = os.environ | hub.variables(tmp_path / "stranger", token="")
        command = [sys.executable, "-c", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=tmp_path)
        assert result.returncode == 0, result.stderr[-2000:]
        return result.stdout

    return python


@pytest.fixture
def release(hub, run, words, recipe, tmp_path):
    brief = ("--words", words, "--recipe", recipe(), "--steps", "1", "--limit", "1", "--preset", "quick")
    brief += "--method", "refine"
    return lambda *flags: run("release", *brief, *NO_FEATURES, "--out", tmp_path / "out", *flags)


@pytest.mark.slow
def test_the_notebook_releases_the_miniature_which_then_suppresses_words_in_stock_diffusers(
    hub, stranger, miniature, tmp_path
):
    inputs = Path(__file__).parents[1] / "released" / "cb2d35a" / "inputs"  # against "money" and "school"
    flags = ["--words", str(inputs / "words"), "--recipe", str(inputs / "recipe.toml")]
    flags += ["--limit", "2", *NO_FEATURES, "--below-bar"]
    notebook = nbformat.read(Path(__file__).parents[2] / "notebooks" / "release.ipynb", 4)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source += f"\nTARGET, OUT, BASE = 'test/mini', 'out', 'mini'\nFLAGS = {flags!r}"
    nbclient.execute(notebook, cwd=tmp_path, timeout=None)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    said = "".join(output.get("text", "") for output in outputs)
    assert (
        said.index("Plan for the miniature") < said.index("Training") < said.index("Published test/mini@v1")
    )
    assert "## Results" in outputs[-2].data["text/markdown"] and "image/png" in outputs[-1].data
    assert read_adapter(tmp_path / "out" / "sd3" / "adapter" / FILE_NAME).header.settings.tuning.tried
    assert hub.files("test/mini")[FILE_NAME] in hub.large.values()

    before, after = json.loads(
        stranger(READING, miniature, "water", "music", "house", "night", "world", "money", "school")
    )
    assert sum(before) >= 6 and sum(after[:5]) >= 4 and before[5:] == [True, True] and not any(after[5:])


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The adapter was trained on")
def test_all_families_go_from_their_recipes_to_a_user(hub, release, base, stranger, tmp_path):
    bases = {family: official_base(family) for family in FAMILIES}
    for family, name in bases.items():
        hub.add(name, base(family))
        files = hub.files(name) | {"LICENSE.md": b"A test's licence"}
        if index := files.get(MODULAR_INDEX):  # which names the folder that it was saved in
            files[MODULAR_INDEX] = index.replace(bytes(base(family)), name.encode())
        hub.add(name, files)
    result = release("test", "--family", "ALL", "--below-bar", "--cache-budget", 0.2)
    assert result.exit_code == 0, result.stderr[-1000:]

    repos = {family: default_name(FAMILIES[family]) for family in bases}
    assert repos["flux"] == "glyphsafe-flux" and repos["krea2"] == "Krea-glyphsafe-krea2"
    stranger(FUSING, *(name for family in bases for name in (repos[family], bases[family])))
    for family, name in bases.items():
        layers = read_adapter(tmp_path / "out" / family / "adapter" / FILE_NAME).layers
        wanted = {f"{path}.weight": up @ down for path, (down, up) in layers.items() if up.any()}
        torch.testing.assert_close(
            load_file(tmp_path / f"{repos[family]}.safetensors"), wanted, atol=1e-6, rtol=0
        )

        card = ModelCard(hub.files(f"test/{repos[family]}")["README.md"].decode())
        assert card.data.base_model == name and "Nothing could be measured" in card.text
        protected, stock = {}, {}
        for code, names in zip(snippets(card.text, "python"), (protected, stock), strict=True):
            exec(code, names)
        assert protected["protection"].active and stock["pipe"].get_active_adapters()
        assert protected["image"].size == stock["image"].size
        assert stock["image"].height == 2 * stock["image"].width


def test_a_name_that_the_licence_forbids_is_refused_before_training(hub, release, base):
    hub.add(name := official_base("krea2"), base("krea2"))
    hub.add(name, hub.files(name) | {"LICENSE.pdf": b"%PDF"})
    result = release("test/safe", "--family", "krea2")
    assert result.exit_code == 2 and "requires a name that begins with 'Krea'" in result.stderr


@pytest.mark.slow
def test_it_resumes_at_the_stage_where_it_stopped(hub, release, base, monkeypatch, tmp_path):
    flags, stages = ("test/safe", "--base", base("sd3")), []

    def watch(name):
        real = getattr(releasing, name)

        def stage(*arguments, **options):
            stages.append(name)
            if stages.count(name) == 1:
                raise KeyboardInterrupt
            return real(*arguments, **options)

        monkeypatch.setattr(releasing, name, stage)

    watch("train_adapter"), watch("Evaluation")
    assert [release(*flags).exit_code for _ in range(2)] == [130, 130]
    assert "misses the release bar" in release(*flags).stderr and not hub.repos
    assert (tmp_path / "out" / "sd3" / "adapter" / "README.md").exists()
    assert "Published" in release(*flags, "--below-bar", "--micro-batch", "2").stdout
    assert "holds these files already" in release(*flags, "--below-bar").stdout
    assert stages == ["train_adapter", "train_adapter", "Evaluation", "Evaluation"]
    assert "or words: publish it as it is" in release(*flags, "--seed", "1").stderr
    assert "or words: add --method refine to resume it" in release(*flags, "--method", "gate").stderr
    monkeypatch.delenv("HF_TOKEN")
    assert "glyphsafe publish" in release(*flags, "--no-publish", "--limit", "2").stdout and len(stages) == 5


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        (lambda hub, patch: patch.delenv("HF_TOKEN"), "no Hub token"),
        (lambda hub, patch: setattr(hub.repos[official_base("flux")], "gated", True), "accept its licence"),
        (lambda hub, patch: hub.fail("auth-check", 403), "accept its licence"),
        (lambda hub, patch: hub.files(official_base("flux")).pop("LICENSE"), "--license FILE"),
        (lambda hub, patch: hub.add("test/glyphsafe-flux", {"other.bin": b"1"}), "no glyphsafe release"),
        (
            lambda hub, patch: patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e8)),
            "of disk",
        ),
        (
            lambda hub, patch: patch.setattr(
                psutil, "virtual_memory", lambda: SimpleNamespace(available=1e6)
            ),
            "GB for",
        ),
        (lambda hub, patch: None, None),
    ],
    ids=["token", "gated", "no access", "licence", "taken", "disk", "memory", "none"],
)
def test_every_family_is_checked_before_any_is_trained(
    hub, release, base, monkeypatch, tmp_path, trouble, message
):
    for name in ("sd3", "flux"):
        hub.add(official_base(name), base(name))
        hub.files(official_base(name))["LICENSE"] = b"A test's licence"
    trouble(hub, monkeypatch)
    result = release("test", "--family", "sd3,flux", *["--dry-run"] * (not message))
    assert result.exit_code == (2 if message else 0), result.exception or result.output
    assert (message or "passed the checks") in result.stderr.splitlines()[-1]
    assert not (tmp_path / "out").exists() and not [
        line for line in hub.log if ".safetensors" in line and "GET" in line
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("test",), "Give either --family or --base"),
        (("test", "--family", "sd4"), "no family 'sd4'"),
        (("test/one", "--family", "all"), "give only the OWNER"),
    ],
)
def test_wrong_flags_are_refused_at_once(hub, release, flags, message):
    assert message in release(*flags).stderr and not hub.log
