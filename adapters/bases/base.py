"""What all base models share. The other files here say where each kind keeps its weights."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ...core.digests import digest_files
from ...core.errors import GlyphsafeError, first_line
from ...core.quiet import quiet
from ..families import FAMILIES, SUPPORTED
from ..family import Family, Sampling, Variant, linear_layers
from ..model import Model
from ..networks import set_components
from .float32_linear import avoid_emulated_bf16
from .quantise import in_four_bits, quantise

MINIATURES = MINI, MINI_LLM = "mini", "mini-llm"
SAMPLING_FILE = "sampling.json"
MINI_MARK = ".glyphsafe-demo"  # marks a folder that holds a saved miniature
LARGE = 100_000_000  # a denoiser with more weights counts as full size


@dataclass(frozen=True, kw_only=True)
class Base(ABC):
    """A base model that has been located. Its weights are not read until `load` is called."""

    name: str  # a Hub id or a file's name; never a whole path, because adapters are shared
    family: Family
    commit: str | None = None  # set only for a base on the Hub
    weights: tuple[Path, ...] = ()  # the files that hold the denoiser of a base on disk
    others: tuple[Path | str, ...] = ()  # the files or Hub revisions that supply the rest of the pipeline
    sampling: Sampling = field(default_factory=dict)
    index: Mapping[str, Any] = field(default_factory=dict)  # its model_index.json
    marks: frozenset[str] = frozenset()  # see `Family.checkpoint_marks`
    miniature: bool = False
    quantised: bool = False  # whether `load` holds the denoiser and the text encoders in 8 bits

    @abstractmethod
    def build_pipeline(self, dtype: torch.dtype, **given: Any) -> Any:
        """Load the diffusers pipeline. `given` replaces components, or leaves out those that are None."""

    @abstractmethod
    def build_meta_components(self) -> dict[str, Any]:
        """Build the denoiser, the text encoders and the VAE on the meta device, by their names."""

    @abstractmethod
    def read_weights(self, keys: Sequence[str]) -> dict[str, torch.Tensor]:
        """Read some of the denoiser's weights, by diffusers' names, without loading the others."""

    @property
    def title(self) -> str:
        return "the miniature" if self.miniature else self.name

    @cached_property
    def revision(self) -> str:
        """Return the Hub's commit or, for a base on disk, a digest of the files that hold its denoiser."""
        return self.commit or digest_files(self.weights)

    @cached_property
    def file_digests(self) -> list[str]:
        """Return digests that change whenever a file of any component does."""
        return [self.revision, *(it if isinstance(it, str) else digest_files([it]) for it in self.others)]

    @property
    def fingerprint(self) -> list[str]:
        """Return digests that change whenever the loaded weights would: with a file, or with quantisation."""
        return [*self.file_digests, *(["8 bits"] if self.quantised else [])]

    @cached_property
    def components(self) -> dict[str, Any]:
        """Return the main components on the meta device, where they have shapes but no weights."""
        with self._loading():
            parts = self.build_meta_components()
        self._check_widths(parts)
        return parts

    def _check_widths(self, parts: Mapping[str, Any]) -> None:
        """Raise if the model has one text encoder, and its output has the wrong width for the denoiser."""
        family, encoders = self.family, [name for name in parts if name.startswith("text_encoder")]
        if len(encoders) != 1 or not family.encoder_layers or family.denoiser not in parts:
            return
        denoiser, encoder = parts[family.denoiser], parts[encoders[0]]
        reads = denoiser.get_submodule(linear_layers(denoiser, family.entry)[0]).in_features
        if reads != (gives := family.encoder_layers * encoder.config.get_text_config().hidden_size):
            raise GlyphsafeError(
                f"{self.name}'s text encoder, a {type(encoder).__name__}, has an output width of {gives}, "
                f"but its {family.title} denoiser expects {reads}: use the encoder that it was made for."
            )

    @property
    def denoiser(self) -> Any:
        """Return the denoiser on the meta device."""
        return self.components[self.family.denoiser]

    @cached_property
    def large(self) -> bool:
        return self.denoiser.num_parameters() > LARGE

    def encoders(self) -> list[str]:
        return [name for name in self.components if name.startswith("text_encoder")]

    def quantises(self, component: str) -> bool:
        large = component.endswith(self.family.denoiser) or component in self.encoders()
        return self.quantised and large and not in_four_bits(self.components[component])

    def full_sampling(self) -> Sampling:
        """Return the base's own sampling arguments, on top of its family's defaults."""
        return {**self.family.default_sampling(self._variant), **self.sampling}

    def sampled(self, changes: Sampling) -> "Base":
        """Return this base with other sampling arguments. `guidance_scale` stands for --guidance."""
        if "guidance_scale" in changes:
            own = self.family.guidance_argument(self._variant)
            changes = {own if name == "guidance_scale" else name: value for name, value in changes.items()}
        return self.changed(sampling={**self.sampling, **changes})

    def changed(self, **fields: Any) -> "Base":
        """Replace `sampling` or `quantised`. Unlike `dataclasses.replace`, this keeps what is cached."""
        base = copy.copy(self)
        vars(base).update(fields)
        return base

    def sampler(self) -> dict[str, Any]:
        """Return all the sampling and scheduler settings, for use in a digest."""
        return {**self.full_sampling(), **self.family.scheduling(self._variant)}

    @property
    def _variant(self) -> Variant:
        names = f"{self.name} {self.index.get('_name_or_path', '')}".lower()
        return Variant(self.denoiser, names, self.index, self.marks)

    def load(
        self, device: str = "cpu", dtype: torch.dtype = torch.float32, without: Iterable[str] = ()
    ) -> Model:
        """Load the pipeline, except for the components that are named in `without`."""
        with self._loading():
            pipe = self.build_pipeline(dtype, **dict.fromkeys(without))
            for name in filter(self.quantises, self.components.keys() - set(without)):
                quantise(getattr(pipe, name))
            if changes := self.family.scheduling(self._variant):
                pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, **changes)
            pipe.to(device)
        if self.large:
            avoid_emulated_bf16(*pipe.components.values())
        if self.family.denoiser_of(pipe) is None:  # encoding asks for its configuration
            set_components(pipe, **{self.family.denoiser: self.denoiser})
        pipe.set_progress_bar_config(disable=True)
        return Model(self.family, pipe, self.full_sampling())

    def load_encoders(self, device: str, dtype: torch.dtype) -> Model:
        return self.load(device, dtype, self.components.keys() - self.encoders())

    def load_text_blocks(self, device: str, dtype: torch.dtype) -> Any:
        """Load a denoiser that runs only as far as its family's `text_blocks`. No other weight is read."""
        from accelerate import init_empty_weights

        blocks = self.family.text_blocks
        assert blocks
        with init_empty_weights():  # which still computes any table of positions
            denoiser = type(self.denoiser).from_config(self.denoiser.config)
        for name, child in denoiser.named_children():
            if isinstance(child, torch.nn.ModuleList):
                del child[sum(blocks.needs(f"{name}.{number}") for number in range(len(child))) :]
        exact, weights = set(denoiser._keep_in_fp32_modules or ()), {}
        for key, empty in denoiser.state_dict().items():
            kind = dtype if exact.isdisjoint(key.split(".")) else torch.float32
            # The image's remaining layers get zeros that take no memory.
            weight = self.stored_weights([key])[key] if blocks.needs(key) else torch.zeros(())
            weights[key] = weight.to(device, kind).expand(empty.shape)
        denoiser.load_state_dict(weights, assign=True)
        if self.large:
            avoid_emulated_bf16(denoiser)
        return denoiser.requires_grad_(False).eval()

    def stored_weights(self, keys: Sequence[str]) -> dict[str, torch.Tensor]:
        with self._loading():
            return self.read_weights(keys)

    def weight_and_bias(self, path: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Return both in float32. A layer with no bias gets zeros."""
        weight = self.layer_weights([path])[path].float()
        if self.denoiser.get_submodule(path).bias is None:
            return weight, torch.zeros(len(weight))
        return weight, self.stored_weights([f"{path}.bias"])[f"{path}.bias"].float()

    def layer_weights(self, paths: Sequence[str]) -> dict[str, torch.Tensor]:
        weights = self.stored_weights([f"{path}.weight" for path in paths])
        return {path: weights[f"{path}.weight"] for path in paths}

    @contextmanager
    def _loading(self) -> Iterator[None]:
        with quiet():
            try:
                yield
            except GlyphsafeError:
                raise
            except Exception as error:  # a broken model raises every kind of error in diffusers
                raise GlyphsafeError(f"{self.name} did not load: {first_line(error)}") from error


def family_of_pipeline(pipeline: object, base: str) -> Family:
    """Return the family whose pipeline class has the name `pipeline`, or refuse `base`."""
    for family in FAMILIES.values():
        if pipeline in family.pipelines:
            return family
    raise GlyphsafeError(f"{base} is a {pipeline}; glyphsafe supports text-to-image {SUPPORTED}.")
