"""Finding a base model, recognising its family, and loading it."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors, hf_hub_download

from .checkpoint import identify_checkpoint, load_checkpoint, read_checkpoint_weights
from .errors import GlyphsafeError, first_line
from .families import FAMILIES, SUPPORTED
from .families.family import Family, Sampling
from .hub import hub_advice
from .mini import model as mini
from .model import Model
from .parts import INDEX, Fetch, Outline, outline_parts, read_weights
from .pretrained import load_pretrained
from .quantise import quantise
from .quiet import quiet

MINI = "mini"
SAMPLING_FILE = "sampling.json"
MINI_MARK = ".glyphsafe-demo"  # in a folder to which the demo saved the miniature
PART_SUFFIXES = (".safetensors", ".json", ".txt", ".model")
LARGE = 100_000_000  # a denoiser with more weights counts as full size


@dataclass(frozen=True)
class Base:
    """A base that has been found but not loaded."""

    name: str  # a Hub id or a file's name; never a whole path, because adapters are shared
    family: Family
    build: Callable[..., Any]  # takes `dtype`, and components to use in place of the base's own
    sketch: Callable[[], Outline]
    read: Callable[[Sequence[str]], dict[str, torch.Tensor]]  # some of the denoiser's weights, by key
    commit: str | None = None
    weights: tuple[Path, ...] = ()
    sampling: Sampling = field(default_factory=dict)
    others: tuple[Path | str, ...] = ()  # the files or Hub revisions that supply the rest of the pipeline
    miniature: bool = False
    quantised: bool = False  # whether `load` holds the denoiser and the text encoders in 8 bits

    @property
    def title(self) -> str:
        return "the miniature" if self.miniature else self.name

    @cached_property
    def fingerprint(self) -> list[str]:
        """Changes if any part of the pipeline does."""
        return [
            self.revision,
            *(part if isinstance(part, str) else digest_files([part]) for part in self.others),
            *(["8 bits"] if self.quantised else []),
        ]

    @cached_property
    def revision(self) -> str:
        """The Hub's commit or, for a base on disk, a digest of the files that hold its denoiser."""
        return self.commit or digest_files(self.weights)

    @cached_property
    def outline(self) -> Outline:
        with self._loading():
            return self.sketch()

    @property
    def denoiser(self) -> Any:
        """Its shapes and configuration, with no weights."""
        return self.outline[self.family.denoiser]

    @property
    def large(self) -> bool:
        return self.denoiser.num_parameters() > LARGE

    def load(
        self, device: str = "cpu", dtype: torch.dtype = torch.float32, without: Iterable[str] = ()
    ) -> Model:
        with self._loading():
            pipe = self.build(dtype=dtype, **dict.fromkeys(without))
            for name in filter(self.quantises, self.outline.keys() - set(without)):
                quantise(getattr(pipe, name))
            pipe.to(device)
        if self.family.denoiser_of(pipe) is None:  # encoding asks for its configuration
            pipe.register_modules(**{self.family.denoiser: self.denoiser})
        pipe.set_progress_bar_config(disable=True)
        return Model(self.family, pipe, self.settled_sampling())

    def held(self, quantised: bool) -> "Base":
        """A copy would digest the files again, so none is made without need."""
        return self if quantised == self.quantised else replace(self, quantised=quantised)

    def quantises(self, part: str) -> bool:
        return self.quantised and part in (self.family.denoiser, *self.encoders())

    def settled_sampling(self) -> Sampling:
        return {**self.family.default_sampling(self.denoiser), **self.sampling}

    def load_encoders(self, device: str, dtype: torch.dtype) -> Model:
        return self.load(device, dtype, self.outline.keys() - self.encoders())

    def encoders(self) -> list[str]:
        return [name for name in self.outline if name.startswith("text_encoder")]

    def layer_weights(self, paths: Sequence[str]) -> dict[str, torch.Tensor]:
        with self._loading():
            weights = self.read([f"{path}.weight" for path in paths])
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


def find_base(spec: str, config: str | None = None) -> Base:
    """`spec` is `mini`, a diffusers folder, a Hub id, or a checkpoint file that `config` completes."""
    path = Path(spec).expanduser()
    if spec != MINI and path.is_file():
        return _checkpoint(path, config)
    if config:
        raise GlyphsafeError(f"--config goes with a single checkpoint file, and {spec} is not one.")
    if spec == MINI:
        return Base(
            MINI,
            _family(mini.PIPELINE, MINI),
            mini.assemble,
            mini.outline,
            mini.read_weights,
            None,
            (mini.WEIGHTS,),
            mini.SAMPLING,
            (mini.ENCODER,),
            True,
        )
    return _folder(path) if spec and path.is_dir() else _hub(spec)


def digest_files(paths: Iterable[Path]) -> str:
    """SHA-256 of the files' bytes, one after another."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return f"sha256:{digest.hexdigest()}"


def _folder(path: Path) -> Base:
    if not (path / INDEX).is_file():
        raise GlyphsafeError(f"{path} has no {INDEX}: give the folder that holds a whole diffusers pipeline.")
    family = _family(_read_object(path / INDEX).get("_class_name"), str(path))
    sampling = _read_object(path / SAMPLING_FILE) if (path / SAMPLING_FILE).exists() else {}
    weights = tuple(sorted((path / family.denoiser).glob("*.safetensors")))
    loaders = _loaders(family, str(path), None, lambda name: path / name if (path / name).is_file() else None)
    parts = (file for name in _read_object(path / INDEX) for file in (path / name).glob("*"))
    others = sorted(file for file in parts if file.suffix in PART_SUFFIXES and file not in weights)
    miniature = (path / MINI_MARK).exists()
    return Base(
        path.resolve().name, family, *loaders, None, weights, sampling, (path / INDEX, *others), miniature
    )


def _hub(repo: str) -> Base:
    try:
        with hub_advice(repo):
            index = Path(hf_hub_download(repo, INDEX))
    except errors.HFValidationError:
        raise GlyphsafeError(
            f"'{repo}' does not exist: a base is a Hub id, a diffusers folder, a checkpoint file or {MINI}."
        ) from None
    family = _family(_read_object(index).get("_class_name"), repo)
    commit = index.parent.name  # the Hub's cache names a snapshot's folder after its commit

    def fetch(name: str) -> Path | None:
        with hub_advice(repo), suppress(errors.EntryNotFoundError):
            return Path(hf_hub_download(repo, name, revision=commit))
        return None

    sampling = _read_object(file) if (file := fetch(SAMPLING_FILE)) else {}
    return Base(repo, family, *_loaders(family, repo, commit, fetch), commit, (), sampling)


def _loaders(family: Family, source: str, commit: str | None, fetch: Fetch) -> tuple[Any, Any, Any]:
    """A Base's `build`, `sketch` and `read`."""
    build = partial(load_pretrained, family, source, commit)
    return build, partial(outline_parts, family, fetch), partial(read_weights, family, fetch)


def _checkpoint(path: Path, config: str | None) -> Base:
    family, official = identify_checkpoint(path)
    if not (source := config or official):
        raise GlyphsafeError(
            f"{path} is not a standard checkpoint of {SUPPORTED}: if it is a variant of one, "
            "give a matching Hub id or diffusers folder as --config."
        )
    try:
        donor = _folder(Path(source)) if Path(source).is_dir() else _hub(source)
    except GlyphsafeError as error:
        raise GlyphsafeError(
            f"{path.name} needs the rest of a pipeline (see --config), but {error}"
        ) from None
    if family and family is not donor.family:
        raise GlyphsafeError(f"{path} is {family.title}, but --config {source} is {donor.family.title}.")

    return Base(
        path.name,
        donor.family,
        partial(load_checkpoint, path, donor.family, source, donor.build),
        donor.sketch,
        lambda keys: read_checkpoint_weights(path, donor.denoiser, keys),
        None,
        (path,),
        donor.sampling,
        (donor.commit or "", *donor.weights, *donor.others),
    )


def _family(pipeline: object, base: str) -> Family:
    for family in FAMILIES.values():
        if family.pipeline == pipeline:
            return family
    raise GlyphsafeError(f"{base} is a {pipeline}; glyphsafe supports text-to-image {SUPPORTED}.")


def _read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise GlyphsafeError(f"{path} is not valid JSON: {first_line(error)}") from None
    if not isinstance(value, dict):
        raise GlyphsafeError(f"{path} must hold a JSON object.")
    return value
