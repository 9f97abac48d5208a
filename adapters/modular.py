"""Run a modular pipeline on prompts that are already encoded."""

from collections.abc import Collection
from typing import Any

from .family import Sampling


def run_without(pipe: Any, skipped: Collection[str], arguments: Sampling, output: str) -> Any:
    """Run all the pipeline's blocks but those in `skipped`, and return the value named `output`.

    `guidance_scale` is no input of such a pipeline, so it is given to a copy of its guider.
    """
    blocks = pipe.blocks  # which is a copy
    for name in set(skipped).intersection(blocks.sub_blocks):
        blocks.sub_blocks.pop(name)
    _hide_progress(blocks)
    rest = type(pipe)(blocks=blocks)
    rest.register_components(**{name: getattr(pipe, name) for name in rest.components})
    if "guidance_scale" in arguments and "guider" in rest.components:
        rest.register_components(guider=pipe.guider.new(guidance_scale=arguments["guidance_scale"]))
    used_up = {*pipe.default_call_parameters, "guidance_scale"} - rest.default_call_parameters.keys()
    return rest(**{name: value for name, value in arguments.items() if name not in used_up}, output=output)


def _hide_progress(blocks: Any) -> None:
    """The pipeline's own `set_progress_bar_config` does not reach a loop inside nested blocks."""
    if hasattr(blocks, "set_progress_bar_config"):
        blocks.set_progress_bar_config(disable=True)
    for each in blocks.sub_blocks.values():
        _hide_progress(each)
