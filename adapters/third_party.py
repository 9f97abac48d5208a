"""Load a LoRA that another tool made, so that it can be measured."""

import re
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from ..core.errors import GlyphsafeError, first_line
from ..core.quiet import quiet
from .apply import NAME
from .model import Model

DOWN = re.compile(r"(lora_A|lora[._]down|lora_linear_layer\.down)\.weight$")
REST = re.compile(r"(lora_B|lora[._]up|lora_linear_layer\.up)\.weight$|\.alpha$")


def apply_third_party(model: Model, path: Path, name: str = NAME) -> int:
    """Load the LoRA and return its number of layers, or raise unless every one of them landed."""
    tensors = load_file(path)
    if odd := [key for key in tensors if not DOWN.search(key) and not REST.search(key)]:
        # Any other change would stay when the LoRA is off, and pass for the base's own drawing.
        raise GlyphsafeError(f"{path} is not a plain LoRA: it holds the tensor {odd[0]!r}.")
    if not all(tensor.float().isfinite().all() for tensor in tensors.values()):
        raise GlyphsafeError(f"{path} is damaged: it holds values that are not finite.")
    source = {"weight_name": path.name, "use_safetensors": True}
    try:
        with quiet():
            # diffusers renames the keys, and cuts a fused layer into several.
            renamed = model.pipe.lora_state_dict(path.parent, unet_config=model.denoiser.config, **source)
            model.pipe.load_lora_weights(path.parent, adapter_name=name, **source)
    except Exception as error:  # diffusers and peft raise many kinds
        raise GlyphsafeError(
            f"diffusers could not load {path} onto this {model.family.title} base: {first_line(error)}"
        ) from error
    keys = renamed[0] if isinstance(renamed, tuple) else renamed
    wanted = max(sum(bool(DOWN.search(key)) for key in listing) for listing in (tensors, keys))
    parts: list[Any] = [part for part in model.pipe.components.values() if hasattr(part, "named_parameters")]
    ups = [
        up for part in parts for key, up in part.named_parameters() if key.endswith(f"lora_B.{name}.weight")
    ]
    if len(ups) != wanted or not ups or any(up.is_meta for up in ups):
        raise GlyphsafeError(
            f"Only {len(ups)} of the {wanted} layers of {path} land on this {model.family.title} base."
        )
    return wanted
