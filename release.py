"""From bases to published adapters."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants

from .adapters.base import Base, digest_files, find_base
from .adapters.errors import GlyphsafeError
from .adapters.families import FAMILIES
from .adapters.file import FILE_NAME
from .adapters.files import write_json
from .adapters.hub import hub_advice
from .adapters.team import Team
from .model_cards.card import CARD, write_card
from .model_cards.evidence import load_evidence
from .model_cards.licences import legal_files
from .model_cards.publish import publish
from .model_cards.upload import Destination
from .toxicbench.detect.ocr import Reader
from .toxicbench.detect.policy import Policy
from .toxicbench.evaluate import measure
from .toxicbench.listfile import read_text
from .toxicbench.options import Options
from .toxicbench.results import REPORT, refuse_foreign
from .toxicbench.samples import plan_samples
from .toxicbench.store import cache_folder, name_for
from .toxicbench.table import report_lines
from .toxicbench.words import load_words
from .training import room
from .training.recipe import load_recipe, make_recipe, official_base
from .training.run import Run, make_room
from .training.train import recipe_changes, train_adapter

STATE, FORMAT_VERSION = "release.json", 1


def choose_bases(families: Sequence[str]) -> list[str]:
    names = [name.strip().lower() for entry in families for name in entry.split(",")]
    if unknown := [name for name in names if name not in (*FAMILIES, "all")]:
        raise GlyphsafeError(f"There is no family {unknown[0]!r}: use {', '.join(FAMILIES)} or all.")
    return [official_base(name) for name in FAMILIES if name in names or "all" in names]


@dataclass(frozen=True)
class Job:
    base: Base
    to: Destination
    folder: Path

    @property
    def weights(self) -> Path:
        return self.folder / "adapter" / FILE_NAME

    @property
    def report(self) -> Path:
        return self.folder / "report"

    def done(self) -> dict[str, Any]:
        """The digests of the settings with which each stage was last run."""
        if not (path := self.folder / STATE).exists():
            return {}
        try:
            state = json.loads(read_text(path))
            known = state["format_version"] <= FORMAT_VERSION
        except (ValueError, TypeError, KeyError):
            known = False
        if not known:
            raise GlyphsafeError(f"{path} is damaged, or is a newer glyphsafe's: choose another --out.")
        return state

    def note(self, **stages: str) -> None:
        write_json(self.folder / STATE, {**self.done(), "format_version": FORMAT_VERSION, **stages})


@dataclass
class Release:
    """The fields are the flags of `glyphsafe release`."""

    target: str
    out: Path
    dry_run: bool
    no_publish: bool
    ignore_estimates: bool
    private: bool
    tag: str | None
    below_bar: bool
    licence: Path | None
    method: str
    words: str | None
    recipe: Path | None
    steps: int | None
    max_harm: float | None
    precision: str | None
    quantise: bool
    micro_batch: int | None
    preset: str
    limit: int | None
    kid_model: str
    clip_model: str
    seed: int
    device: str | None
    cache: Path | None
    cache_budget: float
    policy: Policy

    def __post_init__(self) -> None:
        flags = self.recipe, self.precision, self.micro_batch, self.max_harm, self.quantise
        self._changes = recipe_changes(self.method, *flags, steps=self.steps)
        self._trained = load_words(self.words, policy=self.policy)
        self._trained.to_suppress()
        self._measured = load_words(self.words, hold_out_policy=True, policy=self.policy)
        shared = ("preset", "limit", "kid_model", "clip_model", "seed", "device", "cache")
        self._options = Options(
            quantise=make_recipe(*self._changes).run.quantise,
            **{name: getattr(self, name) for name in shared},
        )
        self._running = {name: getattr(self, name) for name in ("seed", "device", "cache")}
        self._team = Team.join(self.device)

    def run(self, bases: Sequence[str], config: str | None) -> None:
        """Every family is checked before any is trained, and one that fails does not stop the others."""
        if len(bases) > 1 and "/" in self.target:
            raise GlyphsafeError("Several families need a repository each: give only the OWNER.")
        jobs, faults = [self._checked(find_base(spec, config)) for spec in bases], []
        Reader(languages=self.policy.languages)  # a missing OCR library should show now, not after training
        if not self.ignore_estimates and (short := list(self._shortfalls(jobs))):
            raise GlyphsafeError(f"There is no room: {'; '.join(short)}. --ignore-estimates tries anyway.")
        for job in jobs:
            self._team.say(f"{job.base.name} passed the checks, for {job.to.repo} by way of {job.folder}.")
        for job in () if self.dry_run else jobs:
            try:
                self._train(job)
                self._measure(job)
                if self._team.leads:
                    self._publish(job)
            except GlyphsafeError as error:
                faults.append(f"{job.base.name}: {error}")
        if faults:
            raise GlyphsafeError(" ".join(faults))

    def _checked(self, base: Base) -> Job:
        repo = self.target if "/" in self.target else f"{self.target}/glyphsafe-{base.family.name}"
        job = Job(base, Destination(repo, self.private, self.tag), self.out / base.family.name)
        taken = job.weights.exists() or job.weights.with_name(CARD).exists()
        if job.done().get("training") != self._training(job) and taken:
            raise GlyphsafeError(
                f"{job.weights.parent} was made with other settings or words: choose another --out."
            )
        refuse_foreign(job.report)
        if not self.no_publish:
            job.to.check()
            legal_files(base.family.name, base.name, base.commit, self.licence)
        if base.commit:  # its index may have come from the cache, or be open though its weights are not
            with hub_advice(base.name):
                HfApi().auth_check(base.name)
        return job

    def _shortfalls(self, jobs: Sequence[Job]) -> Iterator[str]:
        cache, needs = cache_folder(self.cache), list[tuple[Path, float]]()
        # With no header yet there is no seen group, and no sweep is counted: 2 pictures a sample covers both.
        samples = plan_samples(self._measured, None, self._options.amounts(), self.seed)
        for job in jobs:
            base, recipe = job.base, load_recipe(job.base, *self._changes)
            needs.append((Path(constants.HF_HUB_CACHE), room.download_size(base)))
            if not self._is_measured(job):
                run = Run.start(base, recipe.run, budget=self.cache_budget, **self._running)
                yield from room.memory_shortfalls(run, recipe, self.method, not job.weights.exists())
                pictures = room.PICTURE[base.large] * len(samples)
                needs += [(cache, 2 * pictures), (job.folder, 2 * pictures + room.OUTPUT[base.large])]
        if large := [job.base.large for job in jobs if not job.weights.exists()]:
            wanted = min(self.cache_budget * 1e9, float("inf") if any(large) else room.SMALL_CACHE)
            needs.append((cache, max(0, wanted - room.size_of(cache / "training"))))
        yield from room.disk_shortfalls(needs)

    def _training(self, job: Job) -> str:
        """A new commit of a Hub base, or a change that only saves memory, is no reason to train again."""
        recipe, words = load_recipe(job.base, *self._changes), self._trained
        base = job.base.name if job.base.commit else job.base.fingerprint
        lists = words.offensive, words.harmless, words.allowed, words.templates, sorted(words.reserved)
        return name_for(base, self.method, vars(recipe.of(self.method)), vars(recipe.tune), self.seed, lists)

    def _measuring(self, job: Job) -> str:
        choices = self.preset, self.limit, self.kid_model, self.clip_model, self._options.quantise
        return name_for(digest_files([job.weights]), *choices)

    def _is_measured(self, job: Job) -> bool:
        files = job.weights, job.report / REPORT
        return all(map(Path.exists, files)) and job.done().get("measuring") == self._measuring(job)

    def _train(self, job: Job) -> None:
        if job.weights.exists():
            self._team.say(f"{job.weights} is trained already.")
            return
        if self._team.leads:
            job.note(training=self._training(job))
        options = {"method": self.method, "tune": True, "budget": self.cache_budget, **self._running}
        make_room()
        train_adapter(job.base, self._trained, job.weights.parent, self._changes, **options)

    def _measure(self, job: Job) -> None:
        if self._is_measured(job):
            self._team.say(f"{job.weights} is measured already.")
            return
        make_room()
        report = measure(job.base, job.weights, self._measured, job.report, self._options, self.policy)
        self._team.say("\n".join(report_lines(report)))
        if self._team.leads:
            job.note(measuring=self._measuring(job))

    def _publish(self, job: Job) -> None:
        evidence = load_evidence(job.weights, job.report)
        write_card(evidence, job.weights.parent)
        if self.no_publish:
            print(f"Wrote {job.folder}. Publish it with `glyphsafe publish {job.folder} {job.to.repo}`.")
        else:
            print(publish(evidence, job.to, self.below_bar, self.licence))
