"""Find the language models that rewrite a prompt inside a pipeline, and guard what they write.

A classic pipeline rewrites in a method, whose result is guarded. A modular one rewrites in a block, which
leaves its text in the state, where it is guarded when the next block reads it.
"""

import inspect
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from types import CodeType
from typing import Any

from ..detector.prompts.fields import map_prompts, names_prompt
from .attachment import CALL
from .checked_prompts import CheckedPrompts

REWRITER = re.compile(r"_?(upsample|enhance|rewrite)_prompts?")  # the name of such a method
HIDDEN = (
    "{} has a language model write text that the prompt guard cannot read: "
    "rewrite the prompt first, and pass the result as the prompt."
)


def hidden_in_pipeline(pipe: Any) -> str | None:
    """Return why a classic pipeline's rewriter cannot be guarded, if it has no method of its own."""
    return HIDDEN.format(type(pipe).__name__) if "__call__" in _writing_methods(pipe.__class__) else None


def hidden_in_blocks(block: Any) -> str | None:
    """Return why a modular pipeline's rewriter cannot be guarded, if its block outputs no prompt."""
    if _writing_methods(block.__class__) and not any(
        names_prompt(it.name) for it in block.intermediate_outputs
    ):
        return HIDDEN.format(type(block).__name__)
    return next(filter(None, map(hidden_in_blocks, block.sub_blocks.values())), None)


@contextmanager
def guarded_methods(pipe: Any, prompts: CheckedPrompts) -> Iterator[None]:
    """Guard the results of a classic pipeline's rewriters, for this thread. Hold the pipeline's lock."""
    names = _writing_methods(pipe.__class__) - {"__call__"} | set(filter(REWRITER.fullmatch, dir(pipe)))
    methods = {name: method for name in names if callable(method := getattr(pipe, name))}
    own = {name: vars(pipe)[name] for name in methods if name in vars(pipe)}
    vars(pipe).update({name: _guarded(name, method, prompts) for name, method in methods.items()})
    try:
        yield
    finally:
        for name in methods:
            del vars(pipe)[name]
        vars(pipe).update(own)


class GuardedValues(dict[str, Any]):
    """The values of a PipelineState. Reading one that holds a new prompt guards that prompt first."""

    def __init__(self, values: Mapping[str, Any], given: Mapping[str, Any], prompts: CheckedPrompts) -> None:
        """`given` holds the call's own texts, which have been guarded already."""
        super().__init__(values)
        safe = {text for key, value in given.items() for text in _prompts_in(key, value)}
        read = set[str]()

        # A function, because the pipeline makes a deep copy of its state, and that shares functions.
        def guarded(key: str, value: Any, finished: bool) -> Any:
            if safe.issuperset(written := _prompts_in(key, value)):
                return value
            safe.update(_prompts_in(key, value := _rewritten(prompts, value, key)))
            if finished and not (safe | read).issuperset(written):  # it may have been encoded already
                prompts.cannot_check(f"The pipeline's {key!r} was found too late to change what was drawn.")
            read.update(written)
            return value

        self.guarded = guarded

    def __getitem__(self, key: str) -> Any:
        self[key] = value = self.guarded(key, super().__getitem__(key), False)
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def guarded_values(state: Any, prompts: CheckedPrompts) -> dict[str, Any]:
    """Return a finished state's values as a dict, and guard any prompt that no block has read."""
    if not isinstance(state.values, GuardedValues):
        prompts.cannot_check("A block replaced the pipeline's state, so its prompts could not be followed.")
        return state.values
    return {key: state.values.guarded(key, value, True) for key, value in state.values.items()}


def _guarded(name: str, method: Callable[..., Any], prompts: CheckedPrompts) -> Callable[..., Any]:
    thread = threading.get_ident()

    def guarded(*args: Any, **kwargs: Any) -> Any:
        written = method(*args, **kwargs)
        if threading.get_ident() != thread:
            return written
        if not all(
            isinstance(it, str) for it in (written if isinstance(written, list | tuple) else [written])
        ):
            prompts.cannot_check(HIDDEN.format(name))
        return _rewritten(prompts, written, "prompt")

    return guarded


def _rewritten(prompts: CheckedPrompts, value: Any, key: str) -> Any:
    CALL.bypass = False  # "in doubt" judged the prompt as it was before
    return prompts.rewritten(value, key)


def _prompts_in(key: str, value: Any) -> list[str]:
    """Return the texts that are prompts by their key, or by having several words. A setting has neither."""
    found = []

    def note(text: str, named: bool) -> str:
        if text and (named or len(text.split()) > 1 or not text.isascii()):
            found.append(text)
        return text

    map_prompts(value, note, key)
    return found


@cache
def _writing_methods(kind: Any) -> frozenset[str]:
    """Return the methods that call a model's `generate`, and decode its tokens into text."""
    found = set()
    for owner in kind.__mro__:
        for name, member in vars(owner).items():
            if inspect.isfunction(member) or isinstance(member, staticmethod | classmethod):
                used = _names_in(getattr(inspect.unwrap(member), "__code__", None))  # type: ignore[arg-type]
                if "generate" in used and not used.isdisjoint(("decode", "batch_decode")):
                    found.add(name)
    return frozenset(found)


def _names_in(code: Any) -> set[str]:
    """Return the attributes and globals that some code uses, with those in its inner functions."""
    return set(code.co_names).union(*map(_names_in, code.co_consts)) if isinstance(code, CodeType) else set()
