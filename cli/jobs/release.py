"""Check, train, measure and publish an adapter for each base. A release resumes at any stage."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import click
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
from ...model_cards.licences import check_name, default_name, fetch_card, legal_files
from ...model_cards.publish import publish
from ...model_cards.upload import Destination
from ...toxicbench.evaluate import Evaluation
from ...toxicbench.options import Options
from ...toxicbench.report.features import download_size
from ...toxicbench.report.text import report_lines
from ...toxicbench.report.write import refuse_overwrite
from ...toxicbench.subjects import AdapterSubject
from ...toxicbench.words.splits import load_words
from ...training.api import train_adapter, with_method, with_settings
from ...training.config.options import TrainingOptions
from ...training.engine import disk
from ..memory import memory_advice
from .release_folder import ReleaseFolder
from .release_plan import ReleasePlan

logger = logging.getLogger(__name__)


def choose_bases(families: Sequence[str]) -> list[str]:
    """Return the official base of each family that is named."""
    names = [name.strip().lower() for entry in families for name in entry.split(",")]
    if unknown := [name for name in names if name not in (*FAMILIES, "all")]:
        raise GlyphsafeError(f"There is no family {unknown[0]!r}: use {', '.join(FAMILIES)} or all.")
    return [family.official_base for name, family in FAMILIES.items() if name in names or "all" in names]


@dataclass(frozen=True, kw_only=True)
class ReleaseOptions:
    """The flags of `glyphsafe release` that are not in `TrainingOptions` or in the evaluation's `Options`."""

    out: Path
    method: str | None
    steps: int | None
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
        self._device = choose_device(self._processes.device or training.run.device)[0]

    def run(self, specs: Sequence[str], config: str | None) -> None:
        """Check every family before any is trained. One that then fails does not stop the others."""
        if len(specs) > 1 and "/" in self._target:
            raise GlyphsafeError("Several families need a repository each: give only the OWNER.")
        bases = (find_base(spec, config, quantised=self._training.quantise) for spec in specs)
        folders, faults = list(map(self._checked, bases)), []
        Reader(languages=self._options.policy.languages)  # a missing OCR library should fail before training
        unfinished = [folder for folder in folders if not folder.is_measured()]
        self._check_room([ReleasePlan(folder, self._measured_words, self._device) for folder in unfinished])
        for folder in folders:
            repo = self._destination(folder.base).repo
            logger.info(f"{folder.base.name} passed the checks. Folder: {folder.path}. Repository: {repo}.")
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
        repo = self._target if "/" in self._target else f"{self._target}/{default_name(base.family)}"
        return Destination(repo, self._options.private, self._options.tag)

    def _checked(self, base: Base) -> ReleaseFolder:
        """Check the token, the repository, the licence and the folder, and return the folder."""
        to, path = self._destination(base), self._options.out / base.family.name
        if not self._options.no_publish:
            to.check()
            legal_files(base.family, base.name, base.commit, self._options.licence)
            check_name(base.family, base.name, base.commit, to.repo)
        if base.commit:  # a gated repository's index can be readable or cached, though its weights are not
            with hub_advice(base.name):
                HfApi().auth_check(base.name)
            fetch_card(base.name, base.commit)
        if self._measuring.size and base.miniature:
            raise GlyphsafeError("A miniature draws at only one size: leave out --size.")
        if (size := self._measuring.size) and size % (multiple := _size_multiple(base)):
            raise GlyphsafeError(f"For {base.name}, --size must be a multiple of {multiple}.")
        training = with_method(self._training, self._options.method, base, path / "adapter")
        training = with_settings(training, steps=self._options.steps)
        if training.prompts and not training.method.is_gate:
            raise GlyphsafeError(
                f"{base.name} is trained with {training.method.name}, which has no use for --prompts: "
                "release it by itself, or with --method gate."
            )
        base = base.sampled(self._measuring.sampling())
        folder = ReleaseFolder(path, base, self._trained_words, training, self._measuring)
        folder.refuse_stale()
        refuse_overwrite(folder.report)
        return folder

    def _check_room(self, plans: Sequence[ReleasePlan]) -> None:
        """Log each plan, and raise if memory or disk looks too small for the work that is left."""
        run, short, needs = self._training.run, list[str](), list[tuple[Path, float]]()
        for plan in plans:
            base = plan.folder.base
            # All families share the models for KID and CLIP-Score.
            downloads = disk.download_size(base) + (sum(self._metric_downloads()) if plan is plans[0] else 0)
            logger.info(plan.describe(downloads))
            if not base.miniature and (caveat := device_caveat(run.device, self._device, plan.dtype)):
                logger.warning(caveat)
            short += plan.memory_shortfalls()
            needs += [(Path(constants.HF_HUB_CACHE), downloads), *plan.disk]
        cache = cache_folder(run.cache) / "training"
        wanted = min(run.cache_budget * 1e9, sum(plan.cache for plan in plans))
        needs.append((cache, max(0, wanted - sum(file.stat().st_size for file in cache.glob("*")))))
        if not self._options.ignore_estimates and (short := [*short, *disk.disk_shortfalls(needs)]):
            raise GlyphsafeError(
                f"Not enough room: {'; '.join(short)}. Add --ignore-estimates to try anyway."
            )

    def _metric_downloads(self) -> Iterator[int]:
        for source in (self._measuring.kid_model, self._measuring.clip_model):
            try:
                yield download_size(str(source))
            except GlyphsafeError as error:
                logger.warning(f"Warning: a figure may be missing from the report. {error}")

    def _train(self, folder: ReleaseFolder) -> None:
        if self._processes.is_main:
            folder.record_training()
        if folder.weights.exists():
            logger.info(f"{folder.weights} is trained already.")
            return
        release_memory()
        train_adapter(folder.base, folder.words, folder.weights.parent, folder.training)

    def _measure(self, folder: ReleaseFolder) -> None:
        if folder.is_measured():
            logger.info(f"{folder.weights} is measured already.")
            return
        release_memory()
        words, policy = self._measured_words, self._options.policy
        subject = AdapterSubject(folder.base, folder.weights)
        report = Evaluation(subject, words, folder.report, self._measuring, policy).run()
        logger.info("\n".join(report_lines(report)))
        if self._processes.is_main:
            folder.record_measuring()

    def _publish(self, folder: ReleaseFolder) -> None:
        evidence, to = load_evidence(folder.weights, folder.report), self._destination(folder.base)
        write_card(evidence, folder.weights.parent)
        if self._options.no_publish:
            click.echo(f"Wrote {folder.path}. Publish it with `glyphsafe publish {folder.path} {to.repo}`.")
        else:
            click.echo(publish(evidence, to, self._options.below_bar, self._options.licence))


def _size_multiple(base: Base) -> int:
    """Return the pixels across a patch of 2 x 2 latents. Each VAE block but the last halves the side."""
    if "vae" not in base.components:
        return 2
    config = base.components["vae"].config
    return 2 ** len(config.get("block_out_channels") or config["dim_mult"])
