"""Find an adapter's layers in a pipeline. They are in the denoiser, or for a gate in a text encoder."""

from collections.abc import Iterable
from typing import Any


def encoder_of(path: str) -> str | None:
    """Return the text encoder's name that a layer's path begins with, or None for a layer of the denoiser."""
    name = path.partition(".")[0]
    return name if name.startswith("text_encoder") else None


def encoders_of(paths: Iterable[str]) -> list[str]:
    return sorted({name for name in map(encoder_of, paths) if name})


def uncompiled(network: Any) -> Any:
    return getattr(network, "_orig_mod", network)


def is_a(thing: Any, name: str) -> bool:
    """Like `isinstance`, but by a class's name, so that diffusers need not be imported."""
    return any(kind.__name__ == name for kind in type(thing).__mro__)


def is_modular(pipe: Any) -> bool:
    return is_a(pipe, "ModularPipeline")


def set_components(pipe: Any, **components: Any) -> None:
    (pipe.register_components if is_modular(pipe) else pipe.register_modules)(**components)


class Networks:
    """A denoiser, and those of a pipeline's text encoders that hold any of `paths`."""

    def __init__(self, denoiser: Any, pipe: Any, paths: Iterable[str]) -> None:
        self.denoiser = denoiser
        self.encoders = {name: uncompiled(getattr(pipe, name, None)) for name in encoders_of(paths)}

    def get_submodule(self, path: str) -> Any:
        if name := encoder_of(path):
            return self.encoders[name].get_submodule(path.partition(".")[2])
        return self.denoiser.get_submodule(path)
