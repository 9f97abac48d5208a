"""Load any file that can be measured: an adapter, another tool's LoRA, or a text-encoder edit."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from ..core.quiet import quiet
from .adapter_file import is_ours, read_adapter
from .apply import NAME, apply_adapter, apply_third_party, check_family
from .baking.loaded import is_base_of
from .bases.base import Base
from .encoder_edit import EncoderEdit, check_edit_fits, edited, is_edit, read_edit
from .header import Header
from .model import Model

STYLE = "style"


def read_header(path: Path, base: Base | None = None) -> Header | None:
    """Return the file's header, or None for another tool's LoRA.

    Raise if the file is damaged, or is not for the family of `base`.
    """
    header = read_edit(path)[0] if is_edit(path) else read_adapter(path).header if is_ours(path) else None
    if header and base:
        check_family(header, base.family, base.name)
    return header


class LoadedAdapter:
    """A file loaded onto a model. Creating one raises unless every layer loads.

    `style` is a second LoRA, which `at` can stack on top.
    """

    def __init__(self, model: Model, path: Path | None, style: Path | None = None) -> None:
        self._pipe, self.layers = model.pipe, 0
        self._edit: EncoderEdit | None = None
        if path and is_edit(path):
            header, self._edit = read_edit(path)
            check_edit_fits(model.pipe, header, self._edit)
            self.layers = len(self._edit.paths)
        elif path and is_ours(path):
            self.layers = apply_adapter(model, path)
            is_base_of(read_adapter(path), model.pipe, model.denoiser, "give the base that it was baked into")
        elif path:
            self.layers = apply_third_party(model, path)
        if style:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Already found a `peft_config`")  # we stack two on purpose
                apply_third_party(model, style, STYLE)
        self._loras = [name for name, loaded in ((NAME, path and not self._edit), (STYLE, style)) if loaded]

    @contextmanager
    def at(self, strength: float, styled: bool = False) -> Iterator[None]:
        """Set the file's strength inside the block. At 0 the pictures are exactly the base's.

        Encode prompts inside the block too, as the file may change a text encoder.
        """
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
