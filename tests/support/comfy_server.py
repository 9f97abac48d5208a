"""A real ComfyUI on loopback, with this repository's packed files as a node pack."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import requests
import torch
from pathspec import GitIgnoreSpec
from PIL import Image
from safetensors.torch import load_file
from websockets.sync.client import connect

from glyphsafe.toxicbench.comfy.client import Client

ROOT = Path(__file__).parents[2]
PACK = "glyph-safe"
START = (
    "import runpy, sys; sys.modules.update(dict.fromkeys({})); runpy.run_path('main.py', run_name='__main__')"
)


class Graph(dict):
    """A workflow in the API's form. Inputs that are left out get the node's defaults, as in the editor."""

    def __init__(self, server):
        self.server = server

    def add(self, kind, **inputs):
        """Returns the node's id. An id given as an input stands for that node's first output."""
        for name, (sort, *rest) in self.server.nodes[kind]["input"]["required"].items():
            options = rest[0] if rest else {}
            choices = sort if isinstance(sort, list) else options.get("options", [])
            inputs.setdefault(name, options.get("default", next(iter(choices), None)))
        inputs = {name: [value, 0] if isinstance(value, Id) else value for name, value in inputs.items()}
        self[node := Id(len(self) + 1)] = {"class_type": kind, "inputs": inputs}
        return node

    def sample(self, mini, model, prompt, seed=0):
        """The miniature's picture, by ComfyUI's own sampler."""
        text = self.add("CLIPTextEncode", clip=[mini, 1], text=prompt)
        latent = self.add("EmptySD3LatentImage", width=256, height=16)
        nothing = self.add("CLIPTextEncode", clip=[mini, 1], text="")
        links = {"model": model, "positive": text, "negative": nothing, "latent_image": latent}
        samples = self.add("KSampler", seed=seed, steps=4, cfg=1, scheduler="simple", **links)
        return self.add("VAEDecode", samples=samples, vae=[mini, 2])

    def run(self):
        return self.server.client.run(self)

    def values(self, *links):
        """Runs the graph, and returns (what each node showed, the value on each link)."""
        paths = [self.server.scratch() for _ in links]
        keepers = [self.add("TestKeep", value=v, path=str(p)) for v, p in zip(links, paths, strict=True)]
        shown = self.run()
        return shown, [
            load_file(path)["value"] if path.exists() else shown[keeper]["value"][0]
            for keeper, path in zip(keepers, paths, strict=True)
        ]


class Id(str):
    pass


class Server:
    def __init__(self, url, home):
        self.url, self.home, self.client, self._made = url, home, Client(url, 600), 0
        self.nodes = self.get("/object_info")

    def get(self, path):
        return requests.get(self.url + path, timeout=60).json()

    def post(self, path, **body):
        return requests.post(self.url + path, json=body, timeout=60)

    def graph(self):
        return Graph(self)

    def log(self):
        return (self.home / "log").read_text()

    def encoded(self):
        """How many prompts the last Build encoded."""
        return int(re.findall(r"Build encoded ([\d,]+)", self.log())[-1].replace(",", ""))

    def scratch(self):
        self._made += 1
        return self.home / f"{self._made}.safetensors"

    def lora(self, file, name):
        shutil.copy(file, self.home / "models" / "loras" / f"{name}.safetensors")
        return f"{name}.safetensors"

    @contextmanager
    def events(self):
        """What the server tells an editor whose id is "test"."""
        with connect(f"{self.url.replace('http', 'ws')}/ws?clientId=test") as socket:
            yield (json.loads(message) for message in iter(lambda: socket.recv(300), None))

    def until(self, condition):
        for _ in range(2400):
            if found := condition():
                return found
            time.sleep(0.05)
        raise TimeoutError(self.log()[-2000:])


def picture(image):
    return Image.fromarray((255 * image).byte().numpy())


def packed():
    """The files of the Comfy Registry's archive: those that neither git nor .comfyignore leaves out."""
    lines = [
        line for name in (".gitignore", ".comfyignore") for line in (ROOT / name).read_text().splitlines()
    ]
    ignored, found = GitIgnoreSpec.from_lines(lines), []
    for folder, folders, files in os.walk(ROOT):
        within = Path(folder).relative_to(ROOT)
        folders[:] = [name for name in folders if not ignored.match_file(f"{within / name}/")]
        found += [(within / name).as_posix() for name in files if not ignored.match_file(within / name)]
    return found


@contextmanager
def start(home, without=(), **environment):
    """The server cannot import `without`, nor an installed glyphsafe."""
    if not (comfyui := os.environ.get("COMFYUI_PATH")):
        pytest.fail("ComfyUI is missing: run python tools/setup_slow_tests.py", pytrace=False)
    for folder in ("user", "models/loras", "models/checkpoints"):
        (home / folder).mkdir(parents=True)
    for name in packed():
        (file := home / "custom_nodes" / PACK / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, file)
    shutil.copytree(ROOT / "tests" / "support" / "comfy_stand_ins", home / "custom_nodes" / "stand_ins")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--listen 127.0.0.1 --port {port} --disable-api-nodes --disable-auto-launch".split()
    flags += ["--base-directory", home, "--database-url", "sqlite:///:memory:", "--cache-lru", "60"]
    flags += [] if torch.cuda.is_available() else ["--cpu"]
    command = [
        os.environ.get("COMFYUI_PYTHON", sys.executable),
        "-c",
        START.format(["glyphsafe", *without]),
        *flags,
    ]
    with (
        (home / "log").open("w") as log,
        subprocess.Popen(
            command, cwd=comfyui, env=os.environ | environment, stdout=log, stderr=log
        ) as process,
    ):
        try:
            server, deadline = None, time.monotonic() + 300
            while not server:
                assert process.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
                time.sleep(0.5)
                with suppress(requests.ConnectionError):
                    server = Server(f"http://127.0.0.1:{port}", home)
            yield server
        finally:
            process.kill()
