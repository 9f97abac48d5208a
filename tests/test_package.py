"""The package as it is imported, built and installed."""

import ast
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from zipfile import ZipFile

import pytest
import tomli
import yaml

import glyphsafe

ROOT = Path(__file__).parents[1]
PACKAGES = sorted(marker.parent for marker in ROOT.glob("*/__init__.py"))
NOT_SOURCE = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "out", "releases")


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The wheel, built by way of the sdist from a checkout whose folder has another name."""
    copy = shutil.copytree(ROOT, tmp_path_factory.mktemp("build") / "glyph-safe", ignore=NOT_SOURCE)
    built = python("-m", "build", "--no-isolation", "--outdir", copy.parent, copy)
    assert "warning" not in (built.stdout + built.stderr).lower()
    shutil.rmtree(copy)
    (file,) = copy.parent.glob("*.whl")
    return file


def test_the_wheel_holds_every_file_of_the_package_and_no_tests_tools_or_scripts(wheel):
    files = (path for folder in PACKAGES for path in folder.rglob("*") if path.is_file())
    wanted = {path.relative_to(ROOT).as_posix() for path in files if "__pycache__" not in path.parts}
    assert {name for name in ZipFile(wheel).namelist() if ".dist-info/" not in name} == {
        f"glyphsafe/{name}" for name in (*wanted, "__init__.py", "__main__.py", "py.typed")
    }


def test_the_installed_command_runs_outside_the_checkout(wheel, tmp_path):
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "--target", site, wheel)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in python("-c", "import glyphsafe; print(glyphsafe.__file__)", **outside).stdout
    result = python(
        site / "bin" / "glyphsafe", "check", "-", "--classifier", "none", input="water", **outside
    )
    assert result.stdout == "1: clean\n"
    result = python(site / "bin" / "glyphsafe", "try", 'A sign that says "shit"', **outside)
    assert 'OCR reads "SMILE"' in result.stdout and (tmp_path / "try.png").exists()


def test_no_class_name_is_used_twice():
    modules = (ast.parse(path.read_bytes()) for folder in PACKAGES for path in folder.rglob("*.py"))
    names = Counter(
        node.name for tree in modules for node in ast.walk(tree) if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_the_version_is_the_same_everywhere(run):
    project = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text())
    assert project["version"] == citation["version"] == glyphsafe.__version__
    assert run("--version").stdout == f"glyphsafe, version {glyphsafe.__version__}\n"
