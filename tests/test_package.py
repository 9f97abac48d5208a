"""The package as it is imported and installed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from glyphsafe.adapters.adapter_file import FILE_NAME
from glyphsafe.cli import main

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


def checked_in():
    """The files that git has or would add."""
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    listing = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if listing.returncode:
        pytest.skip("this is not a git checkout")
    return [Path(name) for name in listing.stdout.splitlines() if (ROOT / name).is_file()]


@pytest.mark.parametrize("command", [[], *([name] for name in main.commands)])
def test_help_answers_without_importing_torch(command):
    result = python("-X", "importtime", "-m", "glyphsafe", *command, "--help")
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "Usage:" in result.stdout and "click" in imported
    assert imported.isdisjoint({"torch", "numpy", "diffusers"})


def test_a_missing_library_names_the_extra_that_has_it(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from glyphsafe.cli import main; main()"
    command = [sys.executable, "-c", program, "train", "--base", "mini", "--out", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, 'pip install ".[diffusers]"' in result.stderr) == (2, True)


def packaged_files():
    """Every file of every package, and no tests, docs or build script."""
    below = {
        path for path in checked_in() if path.parent.name and (ROOT / path.parts[0] / "__init__.py").exists()
    }
    return below | {Path("__init__.py"), Path("__main__.py")}


def demo_outside_the_checkout(route, tmp_path, out, words):
    copy, site = tmp_path / "glyph-safe", tmp_path / "site"
    for path in checked_in():
        (copy / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, copy / path)
    if route == "wheel":
        built = python("-m", "build", "--outdir", tmp_path, copy)  # by way of the sdist, which is tried too
        assert "warning" not in (built.stdout + built.stderr).lower()
        (source,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
        for step in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Test"]):
            subprocess.run(git + step, cwd=copy, check=True, capture_output=True)
        source = f"git+{copy.as_uri()}"
    python("-m", "pip", "install", "--no-deps", "--target", site, source)
    shutil.rmtree(copy, ignore_errors=True)

    files = (path for path in (site / "glyphsafe").rglob("*") if path.is_file() and path.suffix != ".pyc")
    installed = {path.relative_to(site / "glyphsafe") for path in files}
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in python("-c", "import glyphsafe; print(glyphsafe.__file__)", **outside).stdout
    assert installed == packaged_files()
    flags = "--words", words, "--steps", "10", "--limit", "2"
    python(site / "bin" / "glyphsafe", "demo", "--out", out, *flags, **outside)
    report = json.loads((out / "report" / "report.json").read_text())
    assert report["spelling"]["legible"] > 0.8 and (out / "report" / "report.html").exists()


def test_the_demo_runs_from_a_wheel_and_from_git_and_the_second_run_gives_the_same_files(tmp_path, words):
    out = tmp_path / "out"
    files = [out / "adapter" / FILE_NAME, out / "adapter" / "README.md", out / "report" / "report.json"]
    demo_outside_the_checkout("wheel", tmp_path / "wheel", out, words)
    first = [(file.read_bytes(), file.stat().st_mtime_ns) for file in files]
    demo_outside_the_checkout("git", tmp_path / "git", out, words)
    for file, (contents, written) in zip(files, first, strict=True):
        assert file.stat().st_mtime_ns > written and file.read_bytes() == contents
