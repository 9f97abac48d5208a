"""One call to a modular pipeline. Its inputs may be in a PipelineState, and it may return any value of that.

The pipeline is always asked for its whole state. The guards work on that, and `output` is picked afterwards.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature, signature
from numbers import Number
from typing import Any

import torch

from ..adapters.networks import is_a
from ..core.errors import GlyphsafeError
from ..detector.prompts.fields import names_prompt
from .arguments import ENCODED, CallArguments, PromptSource, leaves
from .checked_prompts import CheckedPrompts
from .record import Record
from .recorded import with_records
from .rewriters import GuardedValues, guarded_values, hidden_in_blocks

IMAGES = "images"
NOT_STILL = {"videos", "audio", "audios", "sound"}  # the outputs of a pipeline that makes video or sound
NO_PICTURE = str, Number, type(None), torch.dtype, torch.device, torch.Generator
UNCHECKED = "The output {!r} could hold a picture that the image guard has not read: ask for 'images'."


def check_modular(pipe: Any, denoisers: Sequence[str]) -> None:
    """Raise if a modular pipeline cannot be protected. Its denoiser has one of the names `denoisers`."""
    if not NOT_STILL.isdisjoint(_outputs(pipe)):
        raise GlyphsafeError(
            "This modular pipeline makes video or sound: to guard its prompt, "
            "call it from a function, and wrap that in glyphsafe.guard."
        )
    names = [name for name in denoisers if name in pipe.components]
    if names and all(pipe.components[name] is None for name in names):
        raise GlyphsafeError(
            f"This pipeline's {names[0]} is not loaded: call pipe.load_components() before protect()."
        )


class ModularCall(CallArguments):
    """Its arguments are the state's values and the keywords together, as the blocks will see them."""

    def __init__(
        self, pipe: Any, stock: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        from diffusers.modular_pipelines import PipelineState

        signature(stock).bind(*args, **kwargs)  # which raises the usual TypeError
        given = {**dict(zip(("state", "output"), args, strict=False)), **kwargs}
        state, self._output = given.pop("state", None), given.pop("output", None)
        if not (state is None or is_a(state, "PipelineState")):
            raise GlyphsafeError(
                "A modular pipeline's first argument is its state: pass the prompt as prompt=."
            )
        if not isinstance(self._output, str | list | tuple | None):
            raise GlyphsafeError("output must be a name, such as 'images', or a list of names.")
        self._pipe, self._stock, self._state = pipe, stock, state or PipelineState()
        self._wanted = [self._output] if isinstance(self._output, str) else list(self._output or ())
        # `pipe.blocks` would make a deep copy, and a block may hold a model.
        self.hidden_rewriter, inputs = hidden_in_blocks(pipe._blocks), pipe._blocks.inputs
        defaults = {each.name: each.default for each in inputs if each.name}
        # A keyword such as `denoiser_input_fields` is a dict of further values.
        groups = {each.kwargs_type for each in inputs} - defaults.keys()
        self._groups = {name: dict(value) for name, value in given.items() if name in groups}
        self._keywords = given.keys() & defaults.keys()
        # diffusers ignores these with a warning, so a prompt among them says nothing about the picture.
        self._ignored = {name: given[name] for name in given.keys() - self._keywords - groups}
        # Images that an earlier call left in the state must not be read in place of this call's.
        values = {name: it for name, it in self._state.values.items() if name != IMAGES or name in defaults}
        for group in self._groups.values():
            values |= group
        parameters = [Parameter(name, Parameter.KEYWORD_ONLY, default=it) for name, it in defaults.items()]
        takes = Signature([*parameters, Parameter("_others", Parameter.VAR_KEYWORD)])
        super().__init__(takes, (), values | {name: it for name, it in given.items() if name in defaults})

    def rewrite(self, change: Callable[[PromptSource, str], str]) -> bool:
        """A prompt in the state counts only if a block reads it. Otherwise the text was encoded elsewhere."""
        read = (
            value
            for name, value in self._arguments.items()
            if name in self._parameters and names_prompt(name)
        )
        is_read = any(isinstance(leaf, str) for leaf in leaves(list(read)))
        return super().rewrite(change) and is_read

    def undecoded(self, *also: str) -> str | None:
        if IMAGES not in _outputs(self._pipe):
            return "This pipeline's blocks give no images to read: add its decoder block."
        if "latents" in self._wanted:  # `result` finds the rarer ones, but only after drawing
            return UNCHECKED.format("latents")
        return super().undecoded(*also)

    def draw(self, prompts: CheckedPrompts, /, **changes: Any) -> Any:
        """Return the pipeline's whole state."""
        values = self._arguments | changes
        keywords = {name: values[name] for name in self._keywords}
        groups = {group: {name: values[name] for name in names} for group, names in self._groups.items()}
        passed = {*keywords, *(name for names in groups.values() for name in names)}
        state = copy.copy(self._state)
        state.values = GuardedValues({it: values[it] for it in values if it not in passed}, values, prompts)
        state = self._stock(state=state, **keywords, **groups, **self._ignored)
        state.values = guarded_values(state, prompts)
        return state

    def result(self, state: Any, records: list[Record], only_checked: bool) -> Any:
        """Return what the caller asked for. With `only_checked`, it holds no new picture but `images`."""
        if only_checked:
            unchecked = [name for name, value in state.values.items() if self._may_be_picture(name, value)]
            if asked := [name for name in self._wanted if name in unchecked]:
                raise GlyphsafeError(UNCHECKED.format(asked[0]))
            state.values = {name: value for name, value in state.values.items() if name not in unchecked}
        return with_records(state if self._output is None else state.get(self._output), records)

    def _may_be_picture(self, name: str, value: Any) -> bool:
        """Latents, and the tensors that they came from, can be decoded to the picture as it was drawn."""
        # The blocks may change a tensor of the caller's in place, so those are not exempt.
        callers_own = name in self._keywords and value is self._arguments[name] and not torch.is_tensor(value)
        if name == IMAGES or callers_own or ENCODED.search(name):
            return False
        return not all(isinstance(leaf, NO_PICTURE) for leaf in leaves(value))


def _outputs(pipe: Any) -> set[str]:
    return {each.name for each in pipe._blocks.intermediate_outputs}
