"""A `Release` checks, trains, measures and publishes an adapter for each base, and resumes at any stage."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import HfApi, constants

from ...adapters.bases import find_base
from ...adapters.bases.base import Base
from ...adapters.families import FAMILIES
from ...adapters.hub import hub_advice
from ...core.devices import release_memory
from ...core.distributed import ProcessGroup
from ...core.errors import GlyphsafeError
from ...core.files import cache_folder
from ...detector.image.ocr import Reader
from ...detector.policy import Policy
from ...model_cards.card import write_card
from ...model_cards.evidence import load_evidence
from ...model_cards.licences import legal_files
from ...model_cards.publish import publish
from ...model_cards.upload import Destination
from ...toxicbench.evaluate import Evaluation
from ...toxicbench.options import Options
from ...toxicbench.report.table import report_lines
from ...toxicbench.report.write import refuse_overwrite
from ...toxicbench.samples import plan_samples
from ...toxicbench.subjects import AdapterSubject
from ...toxicbench.words.splits import load_words
from ...training import preflight
from ...training.options import TrainingOptions
from ...training.run import Run
from ...training.train import train_adapter
from .release_folder import ReleaseFolder, holds_fallback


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

    def run(self, specs: Sequence[str], config: str | None) -> None:
        """Check every family before any is trained. One that then fails does not stop the others."""
        if len(specs) > 1 and "/" in self._target:
            raise GlyphsafeError("Several families need a repository each: give only the OWNER.")
        bases = (find_base(spec, config, quantised=self._training.quantise) for spec in specs)
        folders, faults = list(map(self._checked, bases)), []
        Reader(languages=self._options.policy.languages)  # a missing OCR library should show before training
        if not self._options.ignore_estimates and (short := list(self._shortfalls(folders))):
            raise GlyphsafeError(f"There is no room: {'; '.join(short)}. --ignore-estimates tries anyway.")
        for folder in folders:
            repo = self._destination(folder.base).repo
            self._processes.say(f"{folder.base.name} passed the checks, for {repo} by way of {folder.path}.")
        for folder in () if self._options.dry_run else folders:
            try:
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

    def _checked(self, base: Base) -> ReleaseFolder:
        to, path = self._destination(base), self._options.out / base.family.name
        training, why = self._training.suited(base, holds_fallback(path))
        if why:
            self._processes.say(why)
        folder = ReleaseFolder(path, base, self._trained_words, training, self._measuring)
        folder.refuse_stale()
        refuse_overwrite(folder.report)
        if not self._options.no_publish:
            to.check()
            legal_files(base.family, base.name, base.commit, self._options.licence)
        if base.commit:  # its index may have come from the cache, or be open though its weights are not
            with hub_advice(base.name):
                HfApi().auth_check(base.name)
        return folder

    def _shortfalls(self, folders: Sequence[ReleaseFolder]) -> Iterator[str]:
        """Describe each way in which memory or disk looks too small for the work that is left."""
        training, needs = self._training, list[tuple[Path, float]]()
        cache = cache_folder(training.run.cache)
        # With no header yet there is no seen group, and no sweep is counted: 2 pictures a sample covers both.
        samples = plan_samples(self._measured_words, None, self._measuring.amounts(), training.run.seed)
        for folder in folders:
            base, recipe = folder.base, folder.training.recipe(folder.base)
            needs.append((Path(constants.HF_HUB_CACHE), preflight.download_size(base)))
            if not folder.is_measured():
                run = Run.start(base, recipe.run, training.run)
                yield from preflight.memory_shortfalls(
                    run, recipe, folder.training.method, not folder.weights.exists()
                )
                pictures = 2 * preflight.PICTURE[base.large] * len(samples)
                needs += [(cache, pictures), (folder.path, pictures + preflight.OUTPUT[base.large])]
        if large := [folder.base.large for folder in folders if not folder.weights.exists()]:
            wanted = min(
                training.run.cache_budget * 1e9, float("inf") if any(large) else preflight.SMALL_CACHE
            )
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
