"""Writes the installed release's files into a folder that holds `inputs`.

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
import tiny
from click.testing import CliRunner
from release_commands import gate_commands
from safetensors.torch import load_file, save_file

from glyphsafe.cli import main


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.exception or result.output


def record_miniatures(folder, scratch):
    command = gate_commands(folder)
    for base in ("mini", "mini-llm"):
        out = folder / "killed" / base
        arguments = *command["train"], "--base", base, "--out", out, "--cache", scratch / "killed"
        with subprocess.Popen([sys.executable, "-m", "glyphsafe", *arguments]) as job:
            while job.poll() is None and not list(out.glob("action-*")):
                time.sleep(0.005)
            job.kill()
    run(*command["train"], "--base", "mini-llm", "--out", folder / "adapter")
    run(*command["eval"], folder / "report")
    run(*command["release"])
    run(*command["compare"])


def record_encoder_gate(folder, scratch):
    """Of the baked model, keep the record and only those weights and files that differ from the base's."""
    base, baked, adapter = tiny.save("sdxl", scratch / "sdxl"), scratch / "baked", folder / "sdxl"
    run(*gate_commands(folder)["train"], "--base", base, "--method", "gate", "--out", adapter)
    run("bake", "--base", base, "--adapter", adapter, "--out", baked)
    for file in (path for path in baked.rglob("*") if path.is_file()):
        before, kept = (root / file.relative_to(baked) for root in (base, folder / "baked"))
        if before.exists() and before.read_bytes() == file.read_bytes():
            continue
        kept.parent.mkdir(parents=True, exist_ok=True)
        if file.suffix == ".safetensors":
            old = load_file(before)
            save_file({key: new for key, new in load_file(file).items() if not new.equal(old[key])}, kept)
        else:
            shutil.copy(file, kept)


def record_nodes(folder, scratch):
    workflows, pictures = comfy_server.ROOT / "example_workflows", shutil.ignore_patterns("*.jpg")
    shutil.copytree(workflows, folder / "comfyui" / "workflows", ignore=pictures)
    denoiser = tiny.save("z-image", scratch / "z") / "transformer" / "diffusion_pytorch_model.safetensors"
    with comfy_server.start(scratch / "comfyui") as server:
        graph = server.graph()
        model = graph.add("TestModel", path=str(denoiser), precision="float32")
        graph.add("GlyphsafeBuild", model=model, clip=graph.add("TestClip", family="z-image"), prompts=30)
        graph.run()
        built = next(server.home.glob("models/loras/glyphsafe/*"))
        shutil.copy(built, folder / "comfyui" / "built.safetensors")
        inputs = {name: node["input"] for name, node in server.nodes.items() if name.startswith("Glyphsafe")}
    widgets = {
        name: [
            socket
            for socket, (kind, options) in (each["required"] | each.get("optional", {})).items()
            if kind in ("STRING", "INT", "FLOAT", "BOOLEAN", "COMBO") and not options.get("forceInput")
        ]
        for name, each in inputs.items()
    }
    # A saved workflow holds its widgets' values by position, so their order is kept with it.
    (folder / "comfyui" / "widgets.json").write_text(json.dumps(widgets, indent=1) + "\n")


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
        record_miniatures(out, Path(temporary))
        record_encoder_gate(out, Path(temporary))
        record_nodes(out, Path(temporary))
    remove_bulk(out)
