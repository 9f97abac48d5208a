"""A `Request` is the arguments of one call of any pipeline or function, and says where its prompts are."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..detector.prompts.fields import NEGATIVE, SETTINGS, is_record, key_words, map_prompts, names_prompt

MAIN = re.compile(r"prompts?(_?\d)?")
# An argument's name shows that it holds text that is already encoded.
ENCODED = re.compile(r"embed(ding)?s|(prompt|text)_(latents|model_output)|(input|token)_ids")
NOT_TEXT = {"image", "video", "audio", "mask", "scale"}
NOT_A_PROMPT = {*SETTINGS, "url", "body", "payload", "request"}  # in the name of a function's first argument


class Place(NamedTuple):
    name: str  # the argument's
    row: int | None  # in the batch, or None for a text that all the rows share


class Request:
    """These are the arguments of one call. With `first_is_prompt`, that one stands in for `prompt`."""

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

    def call(self, function: Callable[..., Any], **changes: Any) -> Any:
        arguments = self._arguments | changes
        return function(*[arguments.pop(name) for name in self._positional], **arguments)

    def rewrite(self, change: Callable[[Place, str], str]) -> bool:
        """Pass every text that could be a prompt through `change`. The caller's own values stay as they are.

        Return whether any was plainly a prompt, by its key or by being more than one word.
        """
        plain = []

        def changed(place: Place, text: str, named: bool) -> str:
            plain.append(named or len(text.split()) > 1 or not text.isascii())
            return change(place, text)

        for name, value in self._arguments.items():
            key = "prompt" if name in self._main else name
            if names_prompt(key) and _is_list(value) and len(value) == self.rows:
                self._arguments[name] = [
                    map_prompts(row, partial(changed, Place(name, at)), key) for at, row in enumerate(value)
                ]
            else:
                self._arguments[name] = map_prompts(value, partial(changed, Place(name, None)), key)
        return any(plain)

    def unreadable(self) -> dict[str, str]:
        """Return, by its name, why each argument that says what to draw cannot be read."""
        reasons = {}
        for name, value in self._arguments.items():
            odd = [leaf for leaf in _leaves(value) if not isinstance(leaf, str | None)]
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
        """Return why the output will hold no picture, if `output_type` is "latent" or one of `also`."""
        if (kind := self.get("output_type")) in ("latent", *also):
            return f"output_type={kind!r} gives no picture to read: use 'pil'."
        return None

    def is_for(self, place: Place, image: int, images: int) -> bool:
        """Tell whether a text went into an image. If the images do not divide among the rows, all did."""
        return place.row is None or images % self.rows > 0 or place.row == image // (images // self.rows)

    def reseeded(self, seed: int) -> dict[str, Any]:
        """Return the changes that draw from `seed`, which are none if there is no argument for one."""
        changes: dict[str, Any] = {"seed": seed} if self.takes("seed") else {}
        if self.takes("generator"):
            changes["generator"] = torch.Generator().manual_seed(seed)
        return changes | ({"latents": None} if changes and "latents" in self._arguments else {})


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _leaves(value: Any) -> Iterator[Any]:
    if _is_list(value) or isinstance(value, Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(each)
    else:
        yield value
