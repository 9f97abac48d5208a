"""Read a workflow in ComfyUI's API format, and find or change its prompt, seeds, picture and adapters."""

import json
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import GlyphsafeError
from ...core.text_files import read_text

Graph = dict[str, dict[str, Any]]
MAX_BYTES = 20_000_000
OUTPUT, ADDED = "glyphsafe-picture", "glyphsafe-adapter"  # the ids of the nodes that are put in
APPLY, BUILD = "GlyphsafeApply", "GlyphsafeBuild"
PROMPT_GUARD, TEXT_GUARD = "GlyphsafePromptGuard", "GlyphsafeTextGuard"
TEXTS = ("text", "text_g", "text_l", "clip_l", "clip_g", "t5xxl", "prompt", "user_prompt")
# DualCFGGuider's cond2 is often the negative prompt with a picture added.
NOT_POSITIVE = ("negative", "cond2", "empty_conditioning")
NOT_CONDITIONING = ("model", "latent_image", "clip", "vae", "image", "pixels", "sigmas")
# For each node that can be bypassed, the input that replaces an output, by the output's index.
GUARDS = {
    APPLY: {0: "model", 1: "clip"},
    BUILD: {0: "model", 2: "clip"},
    PROMPT_GUARD: {0: "prompt"},
    TEXT_GUARD: {0: "images"},
}
LOADERS = {"LoraLoader": {0: "model", 1: "clip"}, "LoraLoaderModelOnly": {0: "model"}}


def is_link(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[1], int)


def read_workflow(path: Path) -> "Workflow":
    try:
        found = json.loads(read_text(path, MAX_BYTES))
    except (ValueError, RecursionError):
        raise GlyphsafeError(f"{path} is not JSON: in ComfyUI, choose File > Export (API).") from None
    if isinstance(found, dict) and isinstance(found.get("nodes"), list):
        raise GlyphsafeError(
            f"{path} is in the editor's form, not the API's: open it in ComfyUI, choose File > Export (API), "
            "and give that file."
        )
    graph = found.get("prompt", found) if isinstance(found, dict) else None  # a whole request holds one
    if not isinstance(graph, dict) or not all(
        isinstance(node, dict)
        and isinstance(node.get("class_type"), str)
        and isinstance(node.get("inputs"), dict)
        for node in graph.values()
    ):
        raise GlyphsafeError(
            f"{path} is not a workflow, or has a node that its ComfyUI lacked: export it again."
        )
    for kinds in (("SaveImage", "GlyphsafeSave"), ("PreviewImage",)):
        shown = [node["inputs"].get("images") for node in graph.values() if node["class_type"] in kinds]
        if pictures := {(str(link[0]), link[1]) for link in shown if is_link(link)}:
            break
    if len(pictures) != 1:
        raise GlyphsafeError(f"{path} saves {len(pictures)} different pictures: keep exactly one Save Image.")
    # A preview, unlike Save Image, leaves no files in the server's output folder.
    graph[OUTPUT] = {"class_type": "PreviewImage", "inputs": {"images": list(pictures.pop())}}
    workflow = Workflow(graph).pruned()
    if not workflow.prompts():
        raise GlyphsafeError(
            f"{path} has no text encoder on a sampler's positive input, so no prompt to set."
        )
    if not workflow.seeds():
        raise GlyphsafeError(f"{path} has no input named seed or noise_seed.")
    return workflow


@dataclass(frozen=True)
class Workflow:
    graph: Graph

    def pruned(self) -> "Workflow":
        """Return the workflow with only the nodes that the picture needs."""
        needed = self._upstream([OUTPUT])
        return Workflow({name: node for name, node in self.graph.items() if name in needed})

    def prompts(self) -> list[tuple[str, str]]:
        """Return the (node, input) of the first sampler's positive prompt, and of each copy of that text."""
        positive = self._positive(self._first_samplers())
        own = list(self._texts(positive))
        values = [self.graph[node]["inputs"][name] for node, name in own]
        later = self._texts(self._positive(self._samplers()) - positive)
        copies = [(node, name) for node, name in later if self.graph[node]["inputs"][name] in values]
        watchers = [(node, "prompt") for node in self._of(APPLY) if "prompt" in self.graph[node]["inputs"]]
        return sorted({self._before_guards(*place) for place in (*own, *copies, *watchers)}) if own else []

    def seeds(self) -> list[tuple[str, str]]:
        names = ("seed", "noise_seed")
        return [(node, name) for node in self.graph for name in names if name in self.graph[node]["inputs"]]

    def asking(self, prompt: str, seed: int) -> Graph:
        """Return the graph that draws one picture of `prompt` with `seed`."""
        graph = deepcopy(self.graph)
        for places, value in ((self.prompts(), prompt), (self.seeds(), seed)):
            for node, name in places:
                graph[node]["inputs"][name] = value
        for inputs in (each["inputs"] for each in graph.values()):
            if "batch_size" in inputs:
                inputs["batch_size"] = 1
        return Workflow(graph).pruned().graph

    def loras(self) -> dict[str, str]:
        """Return the file that each stock loader and each Apply node reads, by the node's id."""
        inputs = {node: self.graph[node]["inputs"] for node in self._of(APPLY, *LOADERS)}
        names = {node: each.get("lora_name", each.get("adapter")) for node, each in inputs.items()}
        return {node: name for node, name in names.items() if isinstance(name, str)}

    def adapter_nodes(self, is_ours: Callable[[str], bool]) -> list[str]:
        loaders = [node for node, name in self.loras().items() if is_ours(name)]
        return list(dict.fromkeys((*self._of(APPLY, BUILD), *loaders)))

    def with_adapter(self, name: str, own_node: bool, with_clip: bool = False) -> "Workflow":
        """Put the LoRA `name` just before the first sampler and, if `with_clip`, before its text encoders."""
        graph, added = deepcopy(self.graph), dict[tuple[Any, ...], str]()
        ours = {"adapter": name, "hub_id": "", "strength": 1.0, "when": "always", "classifier": False}
        kind, inputs = (
            (APPLY, ours) if own_node else ("LoraLoaderModelOnly", {"lora_name": name, "strength_model": 1.0})
        )
        if with_clip and not own_node:
            kind, inputs = "LoraLoader", {**inputs, "strength_clip": 1.0}
        for node in (positive := sorted(self._positive(self._first_samplers()))):
            if is_link(model := graph[node]["inputs"].get("model")):
                new = added.setdefault(tuple(model), f"{ADDED}-{len(added)}")
                graph[new] = {"class_type": kind, "inputs": {**inputs, "model": model}}
                graph[node]["inputs"]["model"] = [new, 0]
        if not added:
            raise GlyphsafeError("The sampler has no model input: put the adapter in the workflow yourself.")
        if with_clip:
            readers = [
                graph[node]["inputs"] for node in positive if is_link(graph[node]["inputs"].get("clip"))
            ]
            if len(added) > 1 or len({tuple(each["clip"]) for each in readers}) != 1:
                raise GlyphsafeError("The sampler has several models or CLIPs: put the adapter in yourself.")
            graph[new]["inputs"]["clip"] = readers[0]["clip"]
            for each in readers:
                each["clip"] = [new, 1]
        return Workflow(graph)

    def unprotected(self, adapters: Iterable[str]) -> "Workflow | None":
        """Return the workflow with `adapters` and the guards bypassed.

        The result is None if there is nothing to bypass, or if a guard's mask is used.
        """
        graph, bypassed = deepcopy(self.graph), {*adapters, *self._of(*GUARDS)}
        for inputs in (node["inputs"] for node in graph.values()):
            for name in inputs:
                for _ in bypassed:
                    if is_link(link := inputs[name]) and (source := str(link[0])) in bypassed:
                        through = (GUARDS | LOADERS)[graph[source]["class_type"]]
                        if link[1] in through:
                            inputs[name] = graph[source]["inputs"].get(through[link[1]])
        bare = Workflow(graph).pruned()
        return bare if bypassed and bypassed.isdisjoint(bare.graph) else None

    def feeding(self, node: str, name: str) -> "Workflow":
        """Return the part of the workflow that makes one input of a node."""
        link = self.graph[node]["inputs"].get(name) if node in self.graph else None
        needed = self._upstream([str(link[0])] if link and is_link(link) else [])
        return Workflow({name: node for name, node in self.graph.items() if name in needed})

    def adapter_name(self, node: str) -> str | None:
        """Return the name of the adapter that a node applies. Build's file has no name until it has run."""
        inputs = self.graph[node]["inputs"]
        if self.graph[node]["class_type"] == BUILD:
            return f"the one that Build made in node {node}"
        names = inputs.get("hub_id"), self.loras().get(node)
        return next((name.strip() for name in names if isinstance(name, str) and name.strip()), None)

    def guards(self) -> list[str]:
        """Name the guards, which can swap a prompt, or stop, cover or redraw a picture."""
        names = {PROMPT_GUARD: "a Prompt Guard", TEXT_GUARD: "a Text Guard"}
        return [name for kind, name in names.items() if self._of(kind)]

    def strength(self, adapters: Iterable[str]) -> float | None:
        """Return the strength of the one adapter, if it is a plain number."""
        inputs = [self.graph[node]["inputs"] for node in adapters]
        value = inputs[0].get("strength", inputs[0].get("strength_model")) if len(inputs) == 1 else None
        return value if isinstance(value, int | float) else None

    def title(self) -> str:
        names = [n["inputs"].get(key) for n in self.graph.values() for key in ("ckpt_name", "unet_name")]
        files = " and ".join(dict.fromkeys(name for name in names if isinstance(name, str)))
        return f"{files} in ComfyUI" if files else "a ComfyUI workflow"

    def _of(self, *kinds: str) -> list[str]:
        return [name for name, node in self.graph.items() if node["class_type"] in kinds]

    def _samplers(self) -> set[str]:
        return {name for name, node in self.graph.items() if "latent_image" in node["inputs"]}

    def _first_samplers(self) -> set[str]:
        samplers = self._samplers()
        return {name for name in samplers if self._upstream([name]) & samplers == {name}}

    def _positive(self, samplers: Iterable[str]) -> set[str]:
        return self._upstream(samplers, NOT_POSITIVE + NOT_CONDITIONING + TEXTS)

    def _texts(self, nodes: Iterable[str]) -> Iterator[tuple[str, str]]:
        for node in nodes:
            inputs = self.graph[node]["inputs"]
            yield from ((node, name) for name in TEXTS if name in inputs and "clip" in inputs)

    def _before_guards(self, node: str, name: str) -> tuple[str, str]:
        """Follow an input back through any Prompt Guard, so that the guard is part of what is measured."""
        for _ in (guards := self._of(PROMPT_GUARD)):
            if is_link(link := self.graph[node]["inputs"].get(name)) and str(link[0]) in guards:
                node, name = str(link[0]), "prompt"
        return node, name

    def _upstream(self, starts: Iterable[str], unless: tuple[str, ...] = ()) -> set[str]:
        """Return the nodes `starts` and all that feed them, except through the inputs `unless`."""
        found, waiting = set(), list(starts)
        while waiting:
            if (name := waiting.pop()) in self.graph and name not in found:
                found.add(name)
                inputs = self.graph[name]["inputs"].items()
                waiting += [str(value[0]) for key, value in inputs if key not in unless and is_link(value)]
        return found
