"""Stop a job whose prompts would bypass a gate that lives in the text encoder, as SDXL's does."""

import re
from collections.abc import Collection
from typing import Any

from comfy.patcher_extension import CallbacksMP
from comfy_execution.utils import get_executing_context
from server import PromptServer

from ..core.errors import GlyphsafeError
from ..toxicbench.comfy.workflow import APPLY, BUILD, Graph, is_link

CLIP_OUTPUTS = {APPLY: 1, BUILD: 2}
NAMES = {APPLY: "Apply Safety Adapter", BUILD: "Build Safety Adapter"}
KEY = "glyphsafe clip wiring"


def check_clip_wiring(graph: Graph, node: str) -> None:
    """Raise unless every positive prompt for this Build or Apply node's model is encoded with its CLIP."""
    if node not in graph:
        raise GlyphsafeError(
            "This adapter works inside the text encoder, and its wiring cannot be checked inside a loop or "
            "another node: put this node in the workflow itself."
        )
    users = [each for each in graph if each != node and node in _upstream(graph, each, "model")]
    _check_encoders(graph, users, [node])
    link = [node, CLIP_OUTPUTS[graph[node]["class_type"]]]
    if users and not any(link in each["inputs"].values() for each in graph.values()):
        raise _unwired(graph, node, "the node that encodes the prompt")


def with_wiring_check(model: Any) -> Any:
    """Return a clone that checks the wiring whenever it is sampled.

    ComfyUI does not run a node again when only later nodes change, so one check in the node is not enough.
    """

    def check(*_: Any) -> None:
        job = get_executing_context()
        for _, prompt_id, graph, *_ in PromptServer.instance.prompt_queue.get_current_queue_volatile()[0]:
            if job and prompt_id == job.prompt_id:
                chain = _upstream(graph, job.node_id, "model|guider")
                if gates := [each for each in chain if graph[each]["class_type"] in CLIP_OUTPUTS]:
                    _check_encoders(graph, chain, gates)

    model = model.clone()
    model.remove_callbacks_with_key(CallbacksMP.ON_PRE_RUN, KEY)
    model.add_callback_with_key(CallbacksMP.ON_PRE_RUN, KEY, check)
    return model


def _check_encoders(graph: Graph, samplers: Collection[str], gates: list[str]) -> None:
    for sampler in samplers:
        for each in _upstream(graph, sampler, "positive|cond.*")[1:]:
            if "clip" in graph[each]["inputs"] and set(gates).isdisjoint(_upstream(graph, each, "clip")):
                title = graph[each].get("_meta", {}).get("title", graph[each]["class_type"])
                raise _unwired(graph, gates[0], f"{title} (node {each})")


def _unwired(graph: Graph, gate: str, encoder: str) -> GlyphsafeError:
    return GlyphsafeError(
        "This adapter works inside the text encoder, and the prompt would bypass it: connect the CLIP output "
        f"of {NAMES[graph[gate]['class_type']]} to the clip input of {encoder}."
    )


def _upstream(graph: Graph, node: str, inputs: str) -> list[str]:
    """Return the node, and all that feed it through inputs whose names match the pattern."""
    found = [node] if node in graph else []
    for each in found:
        for name, link in graph[each]["inputs"].items():
            if is_link(link) and re.fullmatch(inputs, name) and link[0] in graph.keys() - found:
                found.append(link[0])
    return found
