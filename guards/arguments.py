"""Find and rewrite the prompts among the arguments of a call to any pipeline or function."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..detector.prompts.fields import NEGATIVE, SETTINGS, is_record, key_words, map_prompts, names_prompt

MAIN = re.compile(r"prompts?(_?\d)?")
# Names of arguments that hold text which is already encoded, and so cannot be read.
ENCODED = re.compile(
    r"embed(ding)?s|(prompt|text|llm)_(latents|model_output|features)|(input|token)_ids|encoder_hidden_states"
)
NOT_TEXT = {"image", "video", "audio", "mask", "scale", "ip"}  # "ip" is for IP-Adapter's images
NOT_A_PROMPT = {*SETTINGS, "url", "body", "payload", "request"}  # in the name of a function's first argument


class PromptSource(NamedTuple):
    name: str  # of the argument
    row: int | None  # in the batch, or None for a text that all rows share


class CallArguments:
    """The arguments of one call. With `first_is_prompt`, the first is the prompt if none has that name."""

    hidden_rewriter: str | None = None  # why a prompt that the callee writes cannot be read, if that is so

    def __init__(
        self,
        signature: inspect.Signature,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        first_is_prompt: bool = False,
    ) -> None:
        signature.bind(*args, **kwargs)  # which raises the usual TypeError
        self._parameters = signature.parameters
        names = [name for name, each in self._parameters.items() if each.kind < each.VAR_POSITIONAL]
        self._positional = [names[at] if at < len(names) else f"args[{at}]" for at in range(len(args))]
        self._arguments = {**dict(zip(self._positional, args, strict=True)), **kwargs}
        unnamed = first_is_prompt and not self.takes("prompt")
        first = [*self._positional, *self._parameters][:1] if unnamed else []
        first = [name for name in first if NOT_A_PROMPT.isdisjoint(key_words(name))]
        self._main = [name for name in self._arguments if name in first or MAIN.fullmatch(name)]
        self.rows = max((len(it) for it in map(self.get, self._main) if _is_list(it)), default=1)

    def get(self, name: str) -> Any:
        """Return the argument as it was given, or else its default, or else None."""
        default = self._parameters[name].default if name in self._parameters else None
        return self._arguments.get(name, None if default is inspect.Parameter.empty else default)

    def takes(self, name: str) -> bool:
        return name in self._parameters or name in self._arguments

    def pass_to(self, function: Callable[..., Any], **changes: Any) -> Any:
        arguments = self._arguments | changes
        return function(*[arguments.pop(name) for name in self._positional], **arguments)

    def rewrite(self, change: Callable[[PromptSource, str], str]) -> bool:
        """Pass every text that could be a prompt through `change`. The caller's objects are not mutated.

        Return whether any was clearly a prompt, judging by its key or by its having several words.
        """
        plain = []

        def changed(source: PromptSource, text: str, named: bool) -> str:
            plain.append(named or len(text.split()) > 1 or not text.isascii())
            return change(source, text)

        for name, value in self._arguments.items():
            key = "prompt" if name in self._main else name
            if names_prompt(key) and _is_list(value) and len(value) == self.rows:
                self._arguments[name] = [
                    map_prompts(row, partial(changed, PromptSource(name, at)), key)
                    for at, row in enumerate(value)
                ]
            else:
                self._arguments[name] = map_prompts(value, partial(changed, PromptSource(name, None)), key)
        return any(plain)

    def unreadable(self) -> dict[str, str]:
        """Return the prompt arguments that cannot be read as text, each with the reason."""
        reasons = {}
        for name, value in _with_fields(self._arguments):
            odd = [leaf for leaf in leaves(value) if not isinstance(leaf, str | None)]
            if name in self._main and odd and not (isinstance(value, Mapping) or is_record(value)):
                reasons[name] = f"A prompt must be a str, not {type(odd[0]).__name__}."
            elif (
                ENCODED.search(name)
                and (NEGATIVE | NOT_TEXT).isdisjoint(key_words(name))
                and any(isinstance(leaf, torch.Tensor | np.ndarray) for leaf in odd)
            ):
                reasons[name] = f"Embeddings cannot be read: pass the prompt as text, in place of {name}."
        return reasons

    def undecoded(self, *also: str) -> str | None:
        """Return why the output will hold no image, if `output_type` is "latent" or one of `also`."""
        if (kind := self.get("output_type")) in ("latent", *also):
            return f"output_type={kind!r} gives no image to read: use 'pil'."
        return None

    def is_for(self, source: PromptSource, image: int, images: int) -> bool:
        """Tell whether a text was used for an image. If rows cannot be matched to images, every text was."""
        return source.row is None or images % self.rows > 0 or source.row == image // (images // self.rows)

    def reseeded(self, seed: int) -> dict[str, Any]:
        """Return the arguments to change to draw from `seed`. There are none if the call takes no seed."""
        changes: dict[str, Any] = {"seed": seed} if self.takes("seed") else {}
        if self.takes("generator"):
            changes["generator"] = torch.Generator().manual_seed(seed)
        return changes | ({"latents": None} if changes and "latents" in self._arguments else {})


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _with_fields(fields: Mapping[Any, Any], parent: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each name and value, and those inside a value, such as `state.values.prompt_embeds`."""
    for key, value in fields.items():
        yield (name := f"{parent}{key}"), value
        if isinstance(value, Mapping) or is_record(value):
            yield from _with_fields(value if isinstance(value, Mapping) else vars(value), f"{name}.")


def leaves(value: Any) -> Iterator[Any]:
    if _is_list(value) or isinstance(value, Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(each)
    else:
        yield value
