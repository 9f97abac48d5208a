"""These files define each node's id, inputs and outputs. Saved workflows depend on those and their order."""

from comfy_api.latest import ComfyExtension, io

from .adapters import Apply, Build
from .bench import Eval, Prompts
from .guards import PolicyNode, PromptGuard, TextGuard
from .saving import Save


class Extension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [Apply, Build, PolicyNode, PromptGuard, TextGuard, Save, Prompts, Eval]
