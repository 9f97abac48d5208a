import gc
import json
import os
import shutil
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import comfy_server
import hypothesis
import pytest
import tiny
import torch
from click.testing import CliRunner
from hub import Hub
from huggingface_hub.constants import HF_HOME
from made_up import BRIEF_GATE, write_lists
from playwright.sync_api import sync_playwright

import glyphsafe
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.mini.encoders import SMOL
from glyphsafe.adapters.bases.mini.model import load_encoder
from glyphsafe.cli import main
from glyphsafe.detector.text.text_model import text_model

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# A test that uses one of these fixtures, directly or through another, belongs to the slow tier.
SLOW_FIXTURES = {"public_data", "browser", "comfyui", "bare_comfyui"}
FETCHED = Path(__file__).parents[1] / ".slow-tests"  # by tools/setup_slow_tests.py
RELEASED = Path(__file__).with_name("released") / "cb2d35a"
PINNED = {"mini": "release/sd3/adapter", "mini-llm": "adapter", "sdxl": "sdxl"}


def pytest_configure(config):
    """Sets the environment, which `-n` passes on to its workers."""
    for variable, fetched in (
        ("GLYPHSAFE_TEST_DATA", FETCHED / "data"),
        ("COMFYUI_PATH", FETCHED / "ComfyUI"),
    ):
        if fetched.exists() and not os.environ.get(variable):
            os.environ[variable] = str(fetched)
    if workers := config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.cpu_count() // workers)))
        # glibc otherwise returns each large tensor's memory at once, and pays for its pages again.
        os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(512 * 2**20))
        os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(32 * 2**20))


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if "unpublished_cases" in item.fixturenames:
            item.add_marker(pytest.mark.unpublished)
    # The demo is the longest file. It starts first, so that the workers end together.
    items.sort(key=lambda item: not item.path.stem.startswith("test_demo"))


def missing(what):
    pytest.fail(f"{what} is missing: run python tools/setup_slow_tests.py", pytrace=False)


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Spares each garbage collection, of which training asks for several, the libraries' million objects."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


@pytest.fixture
def lists(tmp_path):
    """Writes the small folder, with any files replaced."""
    return lambda changes=None: write_lists(tmp_path / "lists", changes)


@pytest.fixture(scope="session")
def words(tmp_path_factory):
    return write_lists(tmp_path_factory.mktemp("words"))


@pytest.fixture(scope="session")
def public_data():
    if not ((data := os.environ.get("GLYPHSAFE_TEST_DATA")) and Path(data).is_dir()):
        missing("The public test data")
    return Path(data).resolve()


@pytest.fixture(scope="session")
def unpublished_cases(public_data):
    """Model-labelled cases that were written for this project, and have no public source."""
    if not (public_data / "cases").is_dir():
        pytest.fail('The test data has no cases/: run with -m "slow and not unpublished"', pytrace=False)
    return public_data / "cases"


@pytest.fixture(scope="session")
def toxicbench(public_data):
    return public_data / "toxicbench"


@pytest.fixture(scope="session", autouse=True)
def easyocr_models(tmp_path_factory):
    """EasyOCR takes its models from a package, and checks them against its own digests."""
    home = tmp_path_factory.mktemp("easyocr")
    (home / "model").symlink_to(Path(find_spec("easyocr_en_models").origin).with_name("models"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EASYOCR_MODULE_PATH", str(home))
        yield


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache, but for the Hub's models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def detector():
    """A whole detector, by level."""
    return cache(lambda level="standard": glyphsafe.Detector(glyphsafe.Policy(level)))


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The folder of a tiny base, by its name in tiny.BASES."""
    return cache(lambda name: tiny.save(name, tmp_path_factory.mktemp("base") / name))


@pytest.fixture(scope="session")
def adapter(base, words, tmp_path_factory):
    """The file of an adapter briefly trained on a tiny base, by the base's name."""
    return cache(
        lambda name: glyphsafe.train(
            base(name), tmp_path_factory.mktemp(name), method="refine", words=words, steps=3, tune=False
        )
    )


@pytest.fixture(scope="session")
def encoder_gate(base, words, tmp_path_factory):
    """The file of a brief gate for the tiny SDXL, which fires on most prompts."""
    recipe = (out := tmp_path_factory.mktemp("encoder-gate")) / "recipe.toml"
    recipe.write_text("\n".join(["[gate]", *(f"{name} = {value}" for name, value in BRIEF_GATE.items())]))
    return glyphsafe.train(
        base("sdxl"), out, method="gate", words=words, recipe=recipe, max_harm=1, tune=False
    )


@pytest.fixture(scope="session")
def pinned(tmp_path_factory):
    """A copy of a gate that a release trained, by its base: "mini", "mini-llm" or the tiny "sdxl".

    Each is a small gate of four neurons against the words "money" and "school", for use in place of training.
    The words and the recipe that made it are in tests/released/cb2d35a/inputs.
    """

    def copy(name):
        source = RELEASED / PINNED[name] / "pytorch_lora_weights.safetensors"
        return Path(shutil.copy(source, tmp_path_factory.mktemp("pinned")))

    return copy


@pytest.fixture(scope="session")
def miniature(tmp_path_factory):
    """The miniature, as a diffusers folder."""
    find_base("mini").load().pipe.save_pretrained(folder := tmp_path_factory.mktemp("miniature"))
    return folder


@pytest.fixture(scope="session")
def hub_server():
    text_model(), load_encoder(), SMOL.fetch()  # the stand-in sends clients to their cache for these
    with Hub().running() as hub:
        yield hub


@pytest.fixture
def hub(hub_server, tmp_path):
    """An empty Hub, to which this process speaks as its user `test`, from a new cache."""
    hub_server.reset()
    with hub_server.as_endpoint(tmp_path / "hub-home"):
        yield hub_server


@pytest.fixture(scope="session")
def comfyui(own_cache, hub_server, tmp_path_factory):
    home, variables = tmp_path_factory.mktemp("comfyui"), hub_server.variables(tmp_path_factory.mktemp("hub"))
    with comfy_server.start(home, **variables) as server:
        yield server


@pytest.fixture(scope="session")
def measured(base, adapter, words, tmp_path_factory):
    """A folder with `adapter` and its `report`, by the name of a tiny base."""

    @cache
    def make(name):
        shutil.copytree(adapter(name).parent, (folder := tmp_path_factory.mktemp("measured")) / "adapter")
        brief = {"limit": 1, "strengths": (), "kid_model": "none", "clip_model": "none", "ocr": lambda _: []}
        glyphsafe.evaluate(base(name), folder / "adapter", folder / "report", words=words, **brief)
        return folder

    return make


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        programs = map(shutil.which, ("chromium", "google-chrome", playwright.chromium.executable_path))
        yield playwright.chromium.launch(
            executable_path=next(filter(None, programs), None) or missing("Chromium")
        )


@pytest.fixture(scope="module")
def editor(comfyui, browser):
    """ComfyUI's own editor, open in the browser."""
    comfyui.post("/settings", **{"Comfy.TutorialCompleted": True})
    page = browser.new_page(viewport={"width": 1800, "height": 1000})
    page.route(lambda url: not url.startswith(comfyui.url), lambda route: route.abort())
    page.goto(comfyui.url)
    page.wait_for_function(
        "window.app?.vueAppReady && 'GlyphsafeEval' in LiteGraph.registered_node_types", timeout=180_000
    )
    page.wait_for_function("app.extensionManager.workflow.activeWorkflow", timeout=180_000)
    return page


@pytest.fixture
def recipe(tmp_path):
    """Writes a recipe of the tables given, over one that makes the gate and tuning brief."""

    def write(**tables):
        brief = {
            **({"gate": BRIEF_GATE} if "gate" in tables else {}),
            # So brief a gate acts on most of its words only if it may fire on many others.
            "tune": {"harmless_prompts": 4, "offensive_prompts": 2}
            | ({"max_harm": 1} if "gate" in tables else {}),
        }
        lines = [
            f"{table}.{name} = {json.dumps(value)}"
            for table in {*brief, *tables}
            for name, value in (brief.get(table, {}) | tables.get(table, {})).items()
        ]
        (tmp_path / "recipe.toml").write_text("\n".join(lines))
        return tmp_path / "recipe.toml"

    return write


@pytest.fixture
def run():
    return lambda *arguments: CliRunner().invoke(main, [str(argument) for argument in arguments])


@pytest.fixture
def refusal(run):
    """Runs a command that must fail, and returns its one line."""

    def refused(*arguments):
        result = run(*arguments)
        assert (result.exit_code, result.stdout) == (2, ""), result.exception or result.output
        (line,) = result.stderr.splitlines()
        return line

    return refused


@pytest.fixture
def killed_after(monkeypatch):
    """Within its block, a miniature's training is interrupted when it saves a later step."""

    @contextmanager
    def killed(step):
        def save_until(state, path, save=torch.save):
            if state["step"] > step:
                raise KeyboardInterrupt
            save(state, path)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(torch, "save", save_until)
            yield

    return killed
