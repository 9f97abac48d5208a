"""A `ReleaseFolder` holds one family's adapter and report, and records the inputs that each was made from."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...adapters.adapter_file import FILE_NAME, read_adapter
from ...adapters.bases.base import Base
from ...adapters.loaded_adapter import read_header
from ...core.digests import digest_files, digest_of
from ...core.errors import GlyphsafeError
from ...core.files import write_json
from ...core.text_files import read_text
from ...model_cards.card import CARD
from ...toxicbench.options import Options
from ...toxicbench.report.write import REPORT
from ...toxicbench.words.splits import Words
from ...training.config import version_1
from ...training.config.digest import training_digest
from ...training.config.options import TrainingOptions
from ...training.methods import METHODS

STATE, FORMAT_VERSION = "release.json", 2


@dataclass(frozen=True)
class ReleaseFolder:
    path: Path
    base: Base
    words: Words  # those to train on
    training: TrainingOptions
    measuring: Options

    @property
    def weights(self) -> Path:
        return self.path / "adapter" / FILE_NAME

    @property
    def report(self) -> Path:
        return self.path / "report"

    def refuse_stale(self) -> None:
        """Raise if the folder holds an adapter, or its card, that was made from other inputs."""
        if self.same_training() or not (self.weights.exists() or self.weights.with_name(CARD).exists()):
            return
        header = read_header(self.weights) if self.weights.exists() else None
        cure = f"publish it as it is with `glyphsafe publish {self.path} OWNER/NAME`, or choose another --out"
        if header and header.method in METHODS.keys() - {self.training.method.name}:
            cure = f"add --method {header.method} to resume it, or choose another --out"
        raise GlyphsafeError(f"{self.weights.parent} was made with other settings or words: {cure}.")

    def is_measured(self) -> bool:
        files = self.weights, self.report / REPORT
        preset = self.measuring.preset
        presets = (preset, "standard") if preset == "release" else (preset,)  # a superset of it
        return all(map(Path.exists, files)) and self._state().get("measuring") in set(
            map(self._measuring_digest, presets)
        )

    def record_training(self) -> None:
        """Record this run's inputs. Call `refuse_stale` first. A version 1 file becomes version 2 here."""
        self._update(format_version=FORMAT_VERSION, training=self._training_digest())

    def record_measuring(self) -> None:
        self._update(measuring=self._measuring_digest(self.measuring.preset))

    def same_training(self) -> bool:
        state, inputs = self._state(), (self.base, self.words, self.training)
        if state.get("format_version") != 1:
            return state.get("training") == self._training_digest()
        return state.get("training") == version_1.release_digest(*inputs) and (
            not self.weights.exists() or version_1.has_twins(read_adapter(self.weights).header, *inputs)
        )

    def _training_digest(self) -> str:
        tune = asdict(self.training.recipe(self.base).tune)
        return training_digest(
            self.base, self.words, self.training, any_copy=True, tune=tune, **self.measuring.sampling()
        )

    def _measuring_digest(self, preset: str) -> str:
        given = self.measuring
        choices = preset, given.limit, given.kid_model, given.clip_model, self.base.quantised
        return digest_of(digest_files([self.weights]), *choices, *given.sampling().items())

    def _state(self) -> dict[str, Any]:
        if not (path := self.path / STATE).exists():
            return {}
        try:
            state = json.loads(read_text(path))
            known = state["format_version"] <= FORMAT_VERSION
        except (ValueError, TypeError, KeyError):
            known = False
        if not known:
            raise GlyphsafeError(f"{path} is damaged, or is a newer glyphsafe's: choose another --out.")
        return state

    def _update(self, **keys: object) -> None:
        write_json(self.path / STATE, self._state() | keys)
