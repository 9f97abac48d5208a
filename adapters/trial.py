"""Putting any measurable file on a model: an adapter, another tool's LoRA, or a text encoder's edit."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from .apply import NAME, apply_adapter, check_family
from .base import Base
from .encoder_edit import check_landing, edited, is_edit, read_edit
from .file import Header, is_ours, read_adapter
from .foreign import apply_foreign
from .model import Model
from .quiet import quiet

STYLE = "style"


def read_header(path: Path, base: Base | None = None) -> Header | None:
    """None for another tool's LoRA. Refuses a file that is damaged, or is not of `base`'s family."""
    header = read_edit(path)[0] if is_edit(path) else read_adapter(path).header if is_ours(path) else None
    if header and base:
        check_family(header, base.family, base.name)
    return header


class Trial:
    """Raises unless every layer lands. `style` is a second LoRA, which `at` can stack on top."""

    def __init__(self, model: Model, path: Path | None, style: Path | None = None) -> None:
        self._pipe, self.layers = model.pipe, 0
        self._edit = read_edit(path)[1] if path and is_edit(path) else None
        if self._edit:
            check_landing(model.pipe, self._edit)
            self.layers = len(self._edit.paths)
        elif path:
            self.layers = apply_adapter(model, path) if is_ours(path) else apply_foreign(model, path)
        if style:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Already found a `peft_config`")  # two are meant
                apply_foreign(model, style, STYLE)
        self._loras = [name for name, loaded in ((NAME, path and not self._edit), (STYLE, style)) if loaded]

    @contextmanager
    def at(self, strength: float, styled: bool = False) -> Iterator[None]:
        """At 0 the file is bypassed, so the picture is exactly the base's. Encode prompts inside this too."""
        weights = {NAME: strength, STYLE: float(styled)}
        with quiet():
            if active := [name for name in self._loras if weights[name]]:
                self._pipe.enable_lora()
                self._pipe.set_adapters(active, [weights[name] for name in active])
            elif self._loras:
                self._pipe.disable_lora()
        with edited(self._pipe, self._edit, strength) if self._edit and strength else nullcontext():
            yield

    def remove(self) -> None:
        with quiet():
            self._pipe.unload_lora_weights()
