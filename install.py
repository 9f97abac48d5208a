"""Install what the nodes need, and change nothing that ComfyUI has. Run this with ComfyUI's own Python.

ComfyUI-Manager runs it too. A plain list of requirements could not do this: the newest OpenCV replaces
numpy 1, and the builds of OpenCV, like those of ONNX Runtime, overwrite each other's files.
"""

import subprocess
import sys
import tempfile
from importlib import invalidate_caches
from importlib.metadata import distributions, requires, version
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

OCR = "rapidocr>=3.10,<4"
# Each is added only if no build of it is there, by the name that they all import under.
MISSING = {
    **{"onnxruntime": "onnxruntime>=1.23", "onnx": "onnx>=1.14", "onnx_ir": "onnx-ir"},
    "cv2": "opencv-python-headless",
}


def pip(*arguments: str) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "install", *arguments], check=False).returncode:
        sys.exit("glyphsafe's libraries did not install, for the reason above. ComfyUI's are as they were.")


def install() -> None:
    lines = Path(__file__).with_name("requirements.txt").read_text(encoding="utf-8").splitlines()
    own = [line for line in lines if not line.startswith("#")]
    pip("--no-deps", OCR)  # which would bring an OpenCV of its own
    invalidate_caches()
    for_ocr = [need for need in requires("rapidocr") or () if not need.lower().startswith("opencv")]
    missing = [need for module, need in MISSING.items() if not find_spec(module)]
    present = {canonicalize_name(each.name) for each in distributions() if "Name" in each.metadata}
    held = present - {canonicalize_name(Requirement(need).name) for need in own}
    with tempfile.TemporaryDirectory() as folder:
        pins = Path(folder, "constraints.txt")
        pins.write_text("\n".join(f"{name}=={version(name)}" for name in sorted(held)), encoding="utf-8")
        pip("--constraint", str(pins), "--no-warn-conflicts", *own, *for_ocr, *missing)


if __name__ == "__main__":
    install()
