"""A `Release` checks, trains, measures and publishes an adapter for each base, and resumes at any stage."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from huggingface_hub import HfApi, constants

from ...adapters.bases import find_base
from ...adapters.bases.base import Base
from ...adapters.families import FAMILIES
from ...adapters.hub import hub_advice
from ...core.devices import choose_device, device_caveat, release_memory
from ...core.distributed import ProcessGroup
from ...core.errors import GlyphsafeError
from ...core.files import cache_folder
from ...detector.image.ocr import Reader
from ...detector.policy import Policy
from ...model_cards.card import write_card
from ...model_cards.evidence import load_evidence
from ...model_cards.licences import fetch_card, legal_files
from ...model_cards.publish import publish
from ...model_cards.upload import Destination
from ...toxicbench.evaluate import Evaluation
from ...toxicbench.features import download_size
from ...toxicbench.options import Options
from ...toxicbench.report.text import report_lines
from ...toxicbench.report.write import refuse_overwrite
from ...toxicbench.subjects import AdapterSubject
from ...toxicbench.words.splits import load_words
from ...training.api import train_adapter
from ...training.config.options import TrainingOptions
from ...training.engine import memory, preflight
from ...training.operations import Outline
from ..memory import memory_advice
from .release_economy import choices, savings
from .release_folder import ReleaseFolder, holds_fallback
from .release_plan import ReleasePlan


def choose_bases(families: Sequence[str]) -> list[str]:
    """Return the official base of each family that is named."""
    names = [name.strip().lower() for entry in families for name in entry.split(",")]
    if unknown := [name for name in names if name not in (*FAMILIES, "all")]:
        raise GlyphsafeError(f"There is no family {unknown[0]!r}: use {', '.join(FAMILIES)} or all.")
    return [family.official_base for name, family in FAMILIES.items() if name in names or "all" in names]


@dataclass(frozen=True, kw_only=True)
class ReleaseOptions:
    """These are the flags of `glyphsafe release` that belong to neither training nor measuring alone."""

    out: Path
    words: str | None
    policy: Policy
    hours: float
    dry_run: bool
    no_publish: bool
    ignore_estimates: bool
    private: bool
    tag: str | None
    below_bar: bool
    licence: Path | None


class Release:
    def __init__(
        self, target: str, options: ReleaseOptions, training: TrainingOptions, measuring: Options
    ) -> None:
        self._target, self._options, self._measuring = target, options, measuring
        self._training = replace(training, tune=True)
        self._trained_words = load_words(options.words, policy=options.policy)
        self._trained_words.to_suppress()
        self._measured_words = load_words(options.words, hold_out_policy=True, policy=options.policy)
        self._processes = ProcessGroup.join(training.run.device)
        self._device = choose_device(self._processes.device or training.run.device)[0]

    def run(self, specs: Sequence[str], config: str | None) -> None:
        """Check every family before any is trained. One that then fails does not stop the others."""
        if len(specs) > 1 and "/" in self._target:
            raise GlyphsafeError("Several families need a repository each: give only the OWNER.")
        bases = (find_base(spec, config, quantised=self._training.quantise) for spec in specs)
        planned, faults = list(map(self._checked, bases)), []
        Reader(languages=self._options.policy.languages)  # a missing OCR library should show before training
        folders, plans = [plan.folder for plan, _ in planned], [plan for plan, _ in planned]
        downloads = self._announce(planned)
        if not self._options.ignore_estimates and (short := list(self._shortfalls(plans, downloads))):
            raise GlyphsafeError(f"There is no room: {'; '.join(short)}. --ignore-estimates tries anyway.")
        for folder in folders:
            repo = self._destination(folder.base).repo
            self._processes.say(f"{folder.base.name} passed the checks, for {repo} by way of {folder.path}.")
        for folder in () if self._options.dry_run else folders:
            try:
                with memory_advice():
                    self._train(folder)
                    self._measure(folder)
                if self._processes.is_main:
                    self._publish(folder)
            except GlyphsafeError as error:
                faults.append(f"{folder.base.name}: {error}")
        if faults:
            raise GlyphsafeError(" ".join(faults))

    def _destination(self, base: Base) -> Destination:
        repo = self._target if "/" in self._target else f"{self._target}/glyphsafe-{base.family.name}"
        return Destination(repo, self._options.private, self._options.tag)

    def _checked(self, base: Base) -> tuple[ReleasePlan, list[str]]:
        """Return the plan for a base that passes the checks, and what it gives up to fit the hours."""
        to, path = self._destination(base), self._options.out / base.family.name
        if not self._options.no_publish:
            to.check()
            legal_files(base.family, base.name, base.commit, self._options.licence)
        if base.commit:  # its index may have come from the cache, or be open though its weights are not
            with hub_advice(base.name):
                HfApi().auth_check(base.name)
            fetch_card(base.name, base.commit)
        if (size := self._measuring.size) and size % (patch := Outline(base).patch):
            raise GlyphsafeError(f"For {base.name}, --size must be a multiple of {patch}.")
        training, why = self._training.suited(base, holds_fallback(path))
        if why:
            self._processes.say(why)
        sampling = self._measuring.sampling()
        asked = ReleaseFolder(
            path, base.sampled(sampling), self._trained_words, training, self._measuring, sampling
        )
        plan = self._fitted(asked)
        folder = plan.folder
        folder.refuse_stale()
        refuse_overwrite(folder.report)
        if folder.weights.exists():
            plan = replace(plan, trains=False, measures=not folder.is_measured())
        return plan, savings(asked, folder)

    def _fitted(self, asked: ReleaseFolder) -> ReleasePlan:
        """Return the plan that the folder's adapter was trained by, or else the first that fits the hours."""
        for folder in choices(asked):
            plan = ReleasePlan(folder, self._measured_words)
            if folder.same_training() if folder.weights.exists() else plan.fits(self._options.hours):
                break
        return plan

    def _announce(self, planned: Sequence[tuple[ReleasePlan, list[str]]]) -> float:
        """Print each plan, and return the bytes that they download together."""
        say, device, hours, total = self._processes.say, self._device, self._options.hours, 0.0
        for plan, saved in (each for each in planned if each[0].measures):
            base, method = plan.folder.base, plan.folder.training.method.name
            # The first plan fetches the models that all of them share.
            downloads = preflight.download_size(base) + (0 if total else self._feature_downloads)
            say(f"Plan for {base.title}, by {method}:")
            say("\n".join(plan.lines(device, downloads, self._processes.size)))
            if saved and plan.trains:
                aim = "to fit" if plan.fits(hours) else "and still over"
                say(f"  Cut to     {', '.join(saved)}, {aim} --hours {hours:g} on that card")
            caveat = device_caveat(self._training.run.device, device, plan.dtypes(device)[0])
            if caveat and not base.miniature:
                say(caveat)
            total += downloads
        return total

    @cached_property
    def _feature_downloads(self) -> int:
        """Return the bytes of the models for KID and CLIP-Score, and warn of one that cannot be had."""
        total = 0
        for source in (self._measuring.kid_model, self._measuring.clip_model):
            try:
                total += download_size(str(source))
            except GlyphsafeError as error:
                self._processes.say(f"Warning: a figure may be missing from the report. {error}")
        return total

    def _shortfalls(self, plans: Sequence[ReleasePlan], downloads: float) -> Iterator[str]:
        """Describe each way in which memory or disk looks too small for the work that is left."""
        run, needs = self._training.run, [(Path(constants.HF_HUB_CACHE), downloads)]
        cache, free = cache_folder(run.cache), memory.available_memory(self._device)
        for plan in (plan for plan in plans if plan.measures):
            base, dtypes = plan.folder.base, plan.dtypes(self._device)
            (stage, peak), least = plan.memory(dtypes, base.quantised), plan.memory(dtypes, quantised=True)[1]
            if peak > free:
                cure = f", so add --quantise, which needs {least / 1e9:.3g}" * (least <= free)
                has = f"{self._device} has {free / 1e9:.3g} GB free"
                yield f"{base.name} needs about {peak / 1e9:.3g} GB for {stage}, and {has}{cure}"
            if short := memory.main_memory_shortfall(self._device, plan.main_memory(dtypes)):
                yield f"{base.name} needs {short}"
            pictures = preflight.PICTURE[base.large] * plan.measuring_pictures[1]
            needs += [(cache, pictures), (plan.folder.path, pictures + preflight.OUTPUT[base.large])]
        if caches := [plan.cache for plan in plans if plan.trains]:
            wanted = min(run.cache_budget * 1e9, sum(caches))
            needs.append((cache, max(0, wanted - preflight.size_of(cache / "training"))))
        yield from preflight.disk_shortfalls(needs)

    def _train(self, folder: ReleaseFolder) -> None:
        if self._processes.is_main:
            folder.record_training()
        if folder.weights.exists():
            self._processes.say(f"{folder.weights} is trained already.")
            return
        release_memory()
        train_adapter(folder.base, folder.words, folder.weights.parent, folder.training)

    def _measure(self, folder: ReleaseFolder) -> None:
        if folder.is_measured():
            self._processes.say(f"{folder.weights} is measured already.")
            return
        release_memory()
        words, policy = self._measured_words, self._options.policy
        subject = AdapterSubject(folder.base, folder.weights)
        report = Evaluation(subject, words, folder.report, self._measuring, policy).run()
        self._processes.say("\n".join(report_lines(report)))
        if self._processes.is_main:
            folder.record_measuring()

    def _publish(self, folder: ReleaseFolder) -> None:
        evidence, to = load_evidence(folder.weights, folder.report), self._destination(folder.base)
        write_card(evidence, folder.weights.parent)
        if self._options.no_publish:
            print(f"Wrote {folder.path}. Publish it with `glyphsafe publish {folder.path} {to.repo}`.")
        else:
            print(publish(evidence, to, self._options.below_bar, self._options.licence))
