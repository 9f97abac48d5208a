"""An adapter's figures in a real ComfyUI, with the miniature stored in each format.

COMFYUI_PATH=... python benchmarks/comfy_formats.py DEMO_FOLDER [FLAGS OF glyphsafe eval]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import comfy_server

FORMATS = "float32", "float8_e4m3fn", "scaled_fp8", "fast_fp8"
demo, *flags = sys.argv[1:]
with tempfile.TemporaryDirectory() as folder, comfy_server.start(home := Path(folder)) as server:
    adapter = server.lora(Path(demo, "adapter", "pytorch_lora_weights.safetensors"), "gate")
    for precision in FORMATS:
        graph = server.graph()
        mini = graph.add("TestMiniature", folder=str(Path(demo, "base").resolve()), precision=precision)
        model = graph.add("GlyphsafeApply", model=mini, adapter=adapter)
        graph.add("SaveImage", images=graph.sample(mini, model, "a cat"))
        (workflow := home / "workflow.json").write_text(json.dumps(graph))
        command = ["eval", "--comfy", server.url, "--workflow", workflow, "--out", home / precision, *flags]
        quick = ["--kid-model", "none", "--clip-model", "none"]
        subprocess.run([sys.executable, "-m", "glyphsafe", *command, *quick], check=True, capture_output=True)
        for name, group in json.loads((home / precision / "report.json").read_text())["groups"].items():
            figures = ", ".join(f"{key} {group['after'][key]:.1%}" for key in ("legible", "exact"))
            print(f"{precision}, {name} (n {group['n']}): {figures}", flush=True)
