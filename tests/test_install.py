"""install.py, with real pip, on an index of empty packages that need what the real ones do."""

import os
import re
import runpy
import subprocess
import venv
from importlib.metadata import requires
from pathlib import Path
from zipfile import ZipFile

import packaging
import pip
import pytest
import tomli
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
OWN = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
INDEX = {  # name and version: its module, and what it needs
    "numpy-1.26.4": ("numpy", ()),
    "numpy-2.3": ("numpy", ()),
    "protobuf-4.25": ("google", ()),
    "protobuf-6.33": ("google", ()),
    "onnx-1.17": ("onnx", ("protobuf",)),
    "onnx-1.23": ("onnx", ("protobuf>=6",)),
    "onnx_ir-1.2": ("onnx_ir", ("onnx",)),
    "onnxruntime-1.23": ("onnxruntime", ()),
    "onnxruntime_gpu-1.23": ("onnxruntime", ()),
    "opencv_python-4.11": ("cv2", ("numpy",)),
    "opencv_python_headless-4.11": ("cv2", ("numpy",)),
    "opencv_python_headless-4.13": ("cv2", ("numpy>=2",)),
    "rapidocr-3.10": ("rapidocr", ("opencv-python-headless", "numpy", "pyclipper")),
    "rapidocr-4.0": ("rapidocr", ()),
    "pyclipper-1": ("pyclipper", ()),
    **{f"{(name := Requirement(line).name.replace('-', '_'))}-3.5": (name, ()) for line in OWN},
}


def write_wheel(folder, release, module, needs):
    name, version = release.split("-")
    facts = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with ZipFile(folder / f"{release}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{module}/__init__.py", release)
        wheel.writestr(
            f"{release}.dist-info/METADATA", "\n".join([*facts, *(f"Requires-Dist: {it}" for it in needs)])
        )
        wheel.writestr(
            f"{release}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        wheel.writestr(f"{release}.dist-info/RECORD", "")


@pytest.mark.parametrize(
    ("had", "gains"),
    [
        (["onnxruntime_gpu-1.23", "opencv_python-4.11"], []),
        ([], ["onnxruntime-1.23", "opencv_python_headless-4.11"]),
    ],
)
def test_it_adds_what_is_missing_and_changes_nothing_that_is_there(tmp_path, had, gains):
    for release, contents in INDEX.items():
        write_wheel(tmp_path, release, *contents)
    venv.create(tmp_path / "comfy", symlinks=True)
    python, (site,) = tmp_path / "comfy" / "bin" / "python", tmp_path.glob("comfy/lib/*/site-packages")
    for library in (pip, packaging):
        (site / library.__name__).symlink_to(library.__path__[0])
    had = ["numpy-1.26.4", "protobuf-4.25", *had]
    for release in had:
        ZipFile(tmp_path / f"{release}-py3-none-any.whl").extractall(site)

    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path), "PIP_NO_COMPILE": "0"}
    subprocess.run([python, ROOT / "install.py"], env=os.environ | offline, check=True, capture_output=True)
    wanted = [
        *had,
        *gains,
        "onnx-1.17",
        "onnx_ir-1.2",
        "rapidocr-3.10",
        "pyclipper-1",
        *(it for it in INDEX if it.endswith("-3.5")),
    ]
    assert sorted(path.stem for path in site.glob("*.dist-info")) == sorted(wanted)
    assert [(site / INDEX[release][0] / "__init__.py").read_text() for release in wanted] == wanted


def test_its_bounds_are_the_packages_own():
    project, script = (
        tomli.loads((ROOT / "pyproject.toml").read_text())["project"],
        runpy.run_path(ROOT / "install.py"),
    )
    declared = {
        *project["dependencies"],
        *(it for extra in project["optional-dependencies"].values() for it in extra),
    }
    assert {*OWN, script["OCR"], script["MISSING"]["onnx"], script["MISSING"]["onnxruntime"]} <= declared


def test_the_list_of_requirements_alone_touches_none_of_comfyuis_libraries():
    waiting, met = list(map(Requirement, OWN)), set()
    while waiting:
        if (name := canonicalize_name(waiting.pop().name)) not in met:
            met.add(name)
            needs = map(Requirement, requires(name) or ())
            waiting += [need for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    assert len(met) > len(OWN)
    assert not [
        name for name in met if re.search("torch|transformers|numpy|pillow|protobuf|onnx|opencv", name)
    ]
