"""A base that is a diffusers pipeline, on disk or on the Hub."""

from pathlib import Path
from typing import Any

import torch

from .errors import GlyphsafeError
from .families.family import Family


def load_pretrained(family: Family, source: str, commit: str | None, dtype: torch.dtype, **given: Any) -> Any:
    """`source` is a Hub id if `commit` is set, and a folder if not. `given` replaces components."""
    import diffusers
    import transformers

    libraries = {"diffusers": diffusers, "transformers": transformers}
    pipeline, options = getattr(diffusers, family.pipeline), {"dtype": dtype, "use_safetensors": True}
    folder = pipeline.download(source, revision=commit, use_safetensors=True, **given) if commit else source
    # A pipeline fills a missing weight with noise and only warns, so the parts that matter are loaded here.
    for name, entry in pipeline.load_config(folder).items():
        if name.startswith((family.denoiser, "text_encoder")) and name not in given and entry[0]:
            part = getattr(libraries[entry[0]], entry[1])
            given[name], found = part.from_pretrained(Path(folder, name), output_loading_info=True, **options)
            if missing := found["missing_keys"]:
                raise GlyphsafeError(f"{source} lacks the weight {name}.{min(missing)}: fetch it again.")
    return pipeline.from_pretrained(folder, **options, **given)
