"""Finding a base model, recognising its family, and loading it."""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors, hf_hub_download

from .checkpoint import identify_checkpoint, load_checkpoint
from .errors import GlyphsafeError, first_line
from .families import FAMILIES, SUPPORTED
from .families.family import Family, Sampling
from .hub import hub_advice
from .mini import model as mini
from .pretrained import load_pretrained
from .quiet import quiet

MINI = "mini"
INDEX = "model_index.json"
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
    commit: str | None = None
    weights: tuple[Path, ...] = ()
    sampling: Sampling = field(default_factory=dict)
    others: tuple[Path | str, ...] = ()  # the files or Hub revisions that supply the rest of the pipeline
    miniature: bool = False

    @property
    def title(self) -> str:
        return "the miniature" if self.miniature else self.name

    def fingerprint(self) -> list[str]:
        """Changes if any part of the pipeline does."""
        return [
            self.revision(),
            *(part if isinstance(part, str) else digest_files([part]) for part in self.others),
        ]

    def revision(self) -> str:
        """The Hub's commit or, for a base on disk, a digest of the files that hold its denoiser."""
        return self.commit or digest_files(self.weights)

    def load(self, device: str = "cpu", dtype: torch.dtype = torch.float32) -> "Model":
        with quiet():
            try:
                pipe = self.build(dtype=dtype).to(device)
            except GlyphsafeError:
                raise
            except Exception as error:  # a broken model raises every kind of error in diffusers
                raise GlyphsafeError(f"{self.name} did not load: {first_line(error)}") from error
        pipe.set_progress_bar_config(disable=True)
        return Model(self.family, pipe, {**self.family.default_sampling(pipe), **self.sampling})


@dataclass(frozen=True)
class Model:
    """A loaded base."""

    family: Family
    pipe: Any
    sampling: Sampling

    @property
    def denoiser(self) -> Any:
        return self.family.denoiser_of(self.pipe)

    def encode(self, prompts: list[str]) -> dict[str, torch.Tensor]:
        with quiet(), torch.no_grad():
            return self.family.encode(self.pipe, self.sampling, prompts)

    def predict(
        self, noisy: torch.Tensor, times: torch.Tensor, text: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        return self.family.predict(self.pipe, self.sampling, noisy, times, text)

    def sample(self, text: dict[str, torch.Tensor], seeds: Iterable[int], output_type: str = "pil") -> Any:
        """Run the stock pipeline on encoded prompts, each with its own seed."""
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        with quiet():
            return self.pipe(
                **{**self.sampling, "output_type": output_type}, **text, generator=generators
            ).images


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
    build = partial(load_pretrained, family, str(path), None)
    parts = (file for name in _read_object(path / INDEX) for file in (path / name).glob("*"))
    others = sorted(file for file in parts if file.suffix in PART_SUFFIXES and file not in weights)
    miniature = (path / MINI_MARK).exists()
    return Base(
        path.resolve().name, family, build, None, weights, sampling, (path / INDEX, *others), miniature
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
    sampling = {}
    with hub_advice(repo), suppress(errors.EntryNotFoundError):
        sampling = _read_object(Path(hf_hub_download(repo, SAMPLING_FILE, revision=commit)))
    return Base(repo, family, partial(load_pretrained, family, repo, commit), commit, (), sampling)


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

    def build(dtype: torch.dtype) -> Any:
        return load_checkpoint(path, donor.family, source, donor.build, dtype)

    return Base(
        path.name,
        donor.family,
        build,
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
