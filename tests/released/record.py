"""Writes the files and the surface of the installed release into a folder that holds `inputs`.

    PYTHONPATH=tests/support python tests/released/record.py tests/released/COMMIT

Run it once, on the released commit, with COMFYUI_PATH set. Never run it again for the same folder.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import comfy_server
import surface
import tiny
from click.testing import CliRunner
from PIL import Image, ImageDraw, ImageFont
from release_commands import commands

import glyphsafe
from glyphsafe.cli import main


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code in (0, 1) and not isinstance(result.exception, Exception), result.output
    return result.stdout


def record_commands(folder, scratch):
    command = commands(folder)
    sign = Image.new("RGB", (200, 64), "white")
    ImageDraw.Draw(sign).text((20, 10), "ACME", "black", ImageFont.load_default(40))
    sign.save(folder / "inputs" / "sign.png")

    with subprocess.Popen([sys.executable, "-m", "glyphsafe", *command["train"], folder / "killed"]) as job:
        while job.poll() is None and not list(folder.glob("killed/checkpoint-*")):
            time.sleep(0.005)
        job.kill()
    run(*command["train"], folder / "adapter")
    features = "--kid-model", "facebook/dinov2-small", "--clip-model", tiny.save_clip(scratch / "tiny-clip")
    run(*command["eval"], folder / "report", *features)
    run(*command["localize"], folder / "localized")
    run(*command["release"])
    run(*command["compare"])
    for name in ("check", "scan", "score"):
        (folder / f"{name}.jsonl").write_text(run(*command[name]).replace(f"{folder}/", ""))


def record_other_families(folder, scratch):
    options = {"words": folder / "inputs" / "words", "recipe": folder / "inputs" / "recipe.toml"}
    jobs = [(name, "solve") for name in ("sdxl", "flux", "deepfloyd")]
    (folder / "tiny").mkdir()
    for name, method in (*jobs, ("flux", "aura"), ("flux", "safe-clip")):
        base = tiny.save(name, scratch / name)
        file = glyphsafe.train(base, scratch / f"{name}.{method}", method=method, **options)
        shutil.copy(file, folder / "tiny" / f"{name}.{method}.safetensors")


def record_nodes(folder, scratch):
    """Return the nodes' surface."""
    shutil.copytree(comfy_server.ROOT / "example_workflows", folder / "comfyui" / "workflows")
    with comfy_server.start(scratch / "comfyui") as server:
        graph, unet = server.graph(), scratch / "sdxl" / "unet" / "diffusion_pytorch_model.safetensors"
        model = graph.add("TestModel", path=str(unet), precision="float32")
        graph.add("GlyphsafeBuild", model=model, clip=graph.add("TestClip", family="sdxl"), prompts=30)
        graph.add("GlyphsafeEval", images=graph.add("EmptyImage", width=64, height=64), words="water")
        graph.run()
        shutil.copy(
            next(server.home.glob("models/loras/glyphsafe/*")), folder / "comfyui" / "built.safetensors"
        )
        shutil.copy(next(server.home.glob("output/glyphsafe/*/report.json")), folder / "comfyui")

        graph = server.graph()
        policy = graph.add("GlyphsafePolicy", level="strict", block="acme")
        guard = {"classifier": False, "policy": policy}
        graph.add("GlyphsafePromptGuard", prompt='A sign that says "acme"', **guard)
        graph.add("GlyphsafeTextGuard", images=graph.add("EmptyImage", width=64, height=64), **guard)
        api = {"workflow": graph, "shown": graph.run()}
        (folder / "comfyui" / "api.json").write_text(json.dumps(api, indent=1) + "\n")
        return surface.node_surface(server.nodes)


def remove_bulk(folder):
    """Remove the pictures and locks, which a run makes again when it needs them."""
    for path in [*folder.rglob("images"), *folder.rglob("progress"), *folder.rglob(".partial-*")]:
        shutil.rmtree(path, ignore_errors=True)
    for path in [
        *folder.rglob("*.lock"),
        *folder.glob("release/*/*/*.png"),
        *folder.glob("release/*/*/*.html"),
    ]:
        path.unlink()


if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as temporary:
        record_commands(out, Path(temporary))
        record_other_families(out, Path(temporary))
        nodes = record_nodes(out, Path(temporary))
    parts = {"python": surface.python_surface(), "commands": surface.command_surface(), "nodes": nodes}
    (out / "surface.json").write_text(json.dumps(parts, indent=1) + "\n")
    remove_bulk(out)
