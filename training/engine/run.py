"""A `Run` loads a base's text encoders, caches their output, frees them, and only then loads the denoiser."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ...adapters.adapter_file import read_adapter
from ...adapters.bases.base import Base
from ...adapters.encoded_prompts import EncodedPrompts
from ...adapters.loaded_adapter import LoadedAdapter
from ...adapters.model import Model
from ...adapters.networks import encoders_of, set_components
from ...adapters.text_encoders import pipeline_encoders, record_encoders
from ...core.batches import chunks
from ...core.devices import choose_device, release_memory
from ...core.distributed import ProcessGroup
from ...core.files import cache_folder
from ...core.quiet import quiet
from ...detector.image.ocr import Reader, UnknownScript
from ..config.options import RunOptions
from ..config.recipe import RunSettings
from .cache import Cache, Tensors
from .runtime import Runtime


def encoding_batch(base: Base) -> int:
    return 8 if base.large else 64


@dataclass
class Run:
    base: Base
    settings: RunSettings
    seed: int
    processes: ProcessGroup
    device: str
    dtype: torch.dtype
    cache: Cache
    languages: tuple[str, ...]  # for the OCR

    def __post_init__(self) -> None:
        self._encoded: dict[str, EncodedPrompts] = {}
        self._encoders_edited = False

    @classmethod
    def start(
        cls, base: Base, settings: RunSettings, options: RunOptions, languages: tuple[str, ...] = ("en",)
    ) -> "Run":
        """Choose the device and open the cache. Nothing is loaded until it is first used."""
        processes = ProcessGroup.join(options.device)
        device, dtype = choose_device(processes.device or options.device, settings.precision)
        libraries = [version(name) for name in ("diffusers", "transformers")]
        identity = base.fingerprint, base.sampler(), torch.device(device).type, str(dtype), libraries
        cache = Cache(cache_folder(options.cache) / "training", options.cache_budget, identity)
        return cls(base, settings, options.seed, processes, device, dtype, cache, languages)

    @cached_property
    def encoders(self) -> Model:
        return self.base.load_encoders(self.device, self.dtype)

    @cached_property
    def model(self) -> Model:
        """Load the pipeline without its text encoders, which are freed. Encode every prompt before this."""
        stored = self.cache.get("negative prompt", self._encode_negative)
        self.free_encoders()
        model = self.base.load(self.device, self.dtype, without=self.base.encoders())
        return replace(model, negative=EncodedPrompts.from_tensors(stored) if stored else None)

    def free_encoders(self) -> None:
        vars(self).pop("encoders", None)
        release_memory()

    def free_denoiser(self) -> None:
        """`model` is loaded again when it is next used."""
        vars(self).pop("model", None)
        release_memory()

    def opening(self, path: str) -> Model:
        """Return `model` cut down to the blocks up to the one with the layer `path`, and free the rest.

        The text encoders then fit in memory again. `model` is reloaded when it is next used.
        """
        model, (blocks, last) = self.model, path.split(".")[:2]
        for name, child in model.denoiser.named_children():
            if isinstance(child, torch.nn.ModuleList):
                # They are not deleted, as a model may count its blocks, or look at their settings.
                for number in range(int(last) + 1 if name == blocks else 0, len(child)):
                    child[number] = child[int(last)] if name == blocks else torch.nn.Identity()
        self.free_denoiser()
        return model

    def _encode_negative(self) -> Tensors:
        return text.tensors() if (text := self.encoders.encode_negative()) else {}

    @cached_property
    def reader(self) -> Reader:
        return Reader(languages=self.languages)

    @cached_property
    def ocr_problem(self) -> str:
        """Return why OCR cannot read this run's images, or an empty string if it can."""
        if not all(map(find_spec, ("rapidocr", "onnxruntime"))):
            return "OCR is not installed (the extra `ocr`)"
        try:
            self.reader  # noqa: B018
        except UnknownScript:
            return "the OCR cannot read the script of the policy's languages"
        return ""

    @property
    def encoding_batch(self) -> int:
        return encoding_batch(self.base)

    def encode(self, prompts: Iterable[str]) -> None:
        """Make `prompts` available to `text`."""
        parts = chunks([p for p in dict.fromkeys(prompts) if p not in self._encoded], self.encoding_batch)
        encoded = self.runtime.cached(
            "Encoding prompts", parts, lambda part: self.encoders.encode(list(part)).tensors()
        )
        for part, tensors in zip(parts, encoded, strict=True):
            batch = EncodedPrompts.from_tensors(tensors)
            self._encoded |= {prompt: batch[row : row + 1] for row, prompt in enumerate(part)}

    def text(self, prompts: Iterable[str]) -> EncodedPrompts:
        """Return the embeddings of prompts that were passed to `encode`, as a new batch."""
        if self._encoders_edited:
            return self.encoders.encode(list(prompts))
        return EncodedPrompts.concat([self._encoded[prompt] for prompt in prompts]).to(self.device)

    @contextmanager
    def applied(self, file: Path, strength: float) -> Iterator[None]:
        """Load an adapter file on `model` with stock diffusers, for the duration of the block.

        If the adapter changes a text encoder, `text` bypasses the cache meanwhile.
        """
        model, edited = self.model, encoders_of(read_adapter(file).layers)
        with quiet():
            model.pipe.unload_lora_weights()  # the LoRA that was trained
        set_components(model.pipe, **{name: getattr(self.encoders.pipe, name) for name in edited})
        adapter = LoadedAdapter(model, file)
        self._encoders_edited = bool(edited)
        try:
            with adapter.at(strength):
                yield
        finally:
            self._encoders_edited = False
            adapter.remove()
            set_components(model.pipe, **dict.fromkeys(edited))

    def record_encoders(self) -> list[dict[str, Any]]:
        """Return the header's `text_encoders`. Call this before the denoiser is loaded."""

        def record() -> Tensors:
            text = json.dumps(record_encoders(pipeline_encoders(self.encoders.pipe)))
            return {"json": torch.tensor(list(text.encode()), dtype=torch.uint8)}

        return json.loads(self.cache.get("text encoders", record)["json"].numpy().tobytes())

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime(self.device, self.dtype, self.cache, self.settings.micro_batch, self.processes)
