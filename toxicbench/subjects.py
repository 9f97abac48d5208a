"""A subject is what an evaluation measures: an adapter on its base, or a model that has one baked in."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from PIL import Image

from ..adapters.adapter_file import FILE_NAME, is_ours, read_adapter
from ..adapters.baking.baked import Baked
from ..adapters.bases.base import Base
from ..adapters.encoded_prompts import EncodedPrompts
from ..adapters.loaded_adapter import LoadedAdapter, read_header
from ..adapters.model import Model
from ..core.devices import release_memory
from ..core.digests import digest_files
from .drawing import Encode, draw_samples, encode_samples
from .runner import Draw, Runner
from .samples import Sample

MOST_HELD = 600  # encoded prompts in memory, of up to 16 MB each


def encodes_first(base: Base, prompts: int) -> bool:
    """Tell whether a run can encode all its prompts first, and free the text encoders before it draws."""
    return base.large and prompts <= MOST_HELD


class AdapterSubject:
    def __init__(self, base: Base, path: Path) -> None:
        self.base, self._path = base, path
        self.header, self.digest = read_header(path, base), digest_files([path])
        self.name = path.resolve().parent.name if path.name == FILE_NAME else path.name

    def with_strengths(self, samples: list[Sample]) -> list[Sample]:
        return samples

    def load(self, device: str, dtype: torch.dtype, _: Runner, samples: Sequence[Sample]) -> tuple[Draw, int]:
        """Load the base and the adapter. Return a function that draws, and the adapter's number of layers."""
        base, path = self.base, self._path
        if encodes_first(base, len(samples)) and is_ours(path) and not read_adapter(path).in_encoder:
            model, encode = _without_encoders(base, device, dtype, samples)
        else:
            model, encode = base.load(device, dtype), encode_samples
        adapter = LoadedAdapter(model, path)

        def draw(samples: Sequence[Sample], strength: float) -> list[Image.Image]:
            with adapter.at(strength):
                return draw_samples(model, samples, encode)

        return draw, adapter.layers


def _without_encoders(
    base: Base, device: str, dtype: torch.dtype, samples: Sequence[Sample]
) -> tuple[Model, Encode]:
    """Encode the samples, and only then load the denoiser, so that the two never share the device."""
    encoders = base.load_encoders(device, dtype)
    texts = {sample: encode_samples(encoders, [sample]).to("cpu") for sample in samples}
    negative = encoders.encode_negative()
    del encoders
    release_memory()
    model = replace(base.load(device, dtype, without=base.encoders()), negative=negative)
    return model, lambda _, some: EncodedPrompts.concat([texts[sample] for sample in some]).to(device)


class BakedSubject:
    """A baked model, compared with the `original` that it was baked from, if that is given."""

    def __init__(self, baked: Baked, found: Base, original: Base | None) -> None:
        self.base, self._baked, self._original = original or found, baked, original
        self._found = replace(found, sampling=self.base.full_sampling())
        self.header, self.digest = baked.record.header, baked.digest
        self.name = found.name

    def with_strengths(self, samples: list[Sample]) -> list[Sample]:
        """Leave out the strengths that a baked model does not have."""
        return [replace(sample, strengths=(0.0, 1.0) if self._original else (1.0,)) for sample in samples]

    def load(
        self, device: str, dtype: torch.dtype, runner: Runner, samples: Sequence[Sample]
    ) -> tuple[Draw, int]:
        """Draw all the original's pictures first, so that only one model is in memory at a time."""
        if self._found.quantised:  # the weights cannot be checked once they are quantised
            self._baked.check_files(self._found)
            release_memory()
        if self._original:
            self._baked.check_origin(self._original)
            before = [replace(sample, strengths=(0.0,)) for sample in samples]
            drawn = replace(runner, reader=None).run(before, _drawing(self._original, device, dtype))
            list(runner.processes.bar(drawn, "Drawing with the base", "prompts", total=len(before)))
        model = self._found.load(device, dtype)
        if not self._found.quantised:
            self._baked.check_loaded(model)
        return (lambda samples, _: draw_samples(model, samples)), len(self._baked.record.layers)


def _drawing(base: Base, device: str, dtype: torch.dtype) -> Draw:
    model = cache(lambda: base.load(device, dtype))  # which is never loaded if the cache has every picture
    return lambda samples, _: draw_samples(model(), samples)


Subject = AdapterSubject | BakedSubject
