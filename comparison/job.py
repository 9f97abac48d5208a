"""`compare` trains every method on the same words, tunes each on the same others, and measures them all."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..adapters.adapter_file import FILE_NAME, find_adapter
from ..adapters.bases.base import Base
from ..adapters.loaded_adapter import LoadedAdapter, read_header
from ..core.devices import choose_device, release_memory
from ..core.distributed import ProcessGroup
from ..core.errors import GlyphsafeError
from ..core.files import cache_folder, locked_folder
from ..detector.detector import Detector
from ..detector.image.ocr import Reader
from ..detector.policy import Policy
from ..toxicbench.drawing import drawing_batch, drawing_digest
from ..toxicbench.evasions import EVASIONS
from ..toxicbench.options import Options
from ..toxicbench.report.model import masked_sampling
from ..toxicbench.store import Store, bounded_cache
from ..toxicbench.words.splits import Words
from ..training.config.method import as_table
from ..training.config.options import TrainingOptions
from ..training.config.recipe import load_recipe
from ..training.methods import METHODS
from .adapters import train_once
from .baselines import BASELINES, NO_DEFENCE, Baseline
from .comparison import VALIDATION, Comparison
from .defences import Defence, DefenceRunner, WordSwap, negative_prompt
from .image_classifiers import ImageClassifier
from .plan import plan_prompts, spare_for_tuning
from .write import FILES, FORMAT_VERSION, keep_retired_results, write_comparison

MARK = ".glyphsafe-compare"  # marks a folder whose files a comparison wrote, and so may replace


@dataclass(frozen=True, kw_only=True)
class ComparisonOptions:
    """The flags of `glyphsafe compare` that training does not share."""

    methods: Sequence[str]  # empty for all
    limit: int
    validation: bool  # whether to measure on a part of the training words
    evasions: bool
    style: Path | None
    guard: Policy
    classifier: str | None
    image_classifiers: Sequence[str]
    batch: int | None


def compare(
    base: Base, words: Words, out: Path, training: TrainingOptions, options: ComparisonOptions
) -> dict[str, Any]:
    """Write the comparison's files in `out`, and return compare.json. Each method replaces `training`'s."""
    baselines, unfit = _choose_baselines(base, options.methods)
    recipe, seed = load_recipe(base, *training.changes), training.run.seed
    device, dtype = choose_device(training.run.device, recipe.run.precision)
    words = words.validation() if options.validation else words
    # Check every input first, as training takes hours.
    _refuse(out, options)
    rest, validation = spare_for_tuning(words, recipe.tune.harmless_prompts, seed)
    reader, style = Reader(languages=options.guard.languages), options.style and find_adapter(options.style)
    classifiers = [ImageClassifier(spec) for spec in options.image_classifiers]
    guards = classifiers or any(baseline.guarded for baseline in baselines.values())
    detector = Detector(options.guard, classifier=options.classifier, device="cpu") if guards else None
    if style:
        read_header(style, base)
        LoadedAdapter(base.load(device, dtype), None, style)

    with locked_folder(out, MARK), bounded_cache(cache_folder(training.run.cache)):
        keep_retired_results(out)
        trained = _train(base, rest, out, training, baselines)
        headers = [header for method in trained if (header := read_header(_file(out, method), base))]
        store = Store(cache_folder(training.run.cache), out, drawing_digest(base, device, dtype), "")
        release_memory()
        with ProcessGroup().bar(None, "Drawing and reading", "pictures") as bar:
            model, batch = base.load(device, dtype), options.batch or drawing_batch(base)
            runner = DefenceRunner(base, model, store, reader, detector, style, batch, bar.update)
            reasons = {e: runner.cannot(e) if options.evasions else "--no-ways was given." for e in EVASIONS}
            evasions = [evasion for evasion in EVASIONS if not reasons[evasion]]
            plans = {VALIDATION: validation, **plan_prompts(rest, headers, evasions, options.limit, seed)}
            comparison, rows = Comparison(runner, plans, recipe.tune.max_harm), {}
            for name, baseline in baselines.items():
                bar.set_description_str(f"Measuring {name}")
                row = comparison.row(_defence(baseline, rest, out), baseline.has_strength)
                rows[name] = {"changes": baseline.changes, **trained.get(baseline.trained or "", {}), **row}
        checks: dict[str, Any] = {f"glyphsafe, {options.guard.level}": runner.flags} if detector else {}
        checks |= {each.name: each for each in classifiers}
        result = {
            "format_version": FORMAT_VERSION,
            "measured_on": base.title,
            "revision": base.revision,
            "family": base.family.name,
            "sampling": masked_sampling(model.sampling),
            "precision": str(dtype).removeprefix("torch."),
            "quantised": base.quantised,
            "words": words.source,
            "split": "validation" if options.validation else "test",
            "ocr": reader.name,
            "guard": options.guard.level if detector else None,
            "seed": seed,
            "max_harm": recipe.tune.max_harm,
            "methods": rows,
            "ways": {evasion: comparison.spelling(evasion) for evasion in evasions},
            "absent": {evasion: reason for evasion, reason in reasons.items() if reason} | unfit,
            "detectors": {name: comparison.detection(check) for name, check in checks.items()},
        }
        write_comparison(result, out)
    return result


def _choose_baselines(base: Base, names: Sequence[str]) -> tuple[dict[str, Baseline], dict[str, str]]:
    """Return the rows to measure, and the reason for each row that this family cannot have."""
    family, rows, absent = base.family, {}, {}
    for name, baseline in BASELINES.items():
        if names and name not in (*names, NO_DEFENCE):
            continue
        if baseline.trained and (why := METHODS[baseline.trained].unfit(family)):
            if names:
                raise GlyphsafeError(f"{why}: leave out --method {name}.")
            absent[name] = f"{why}."
        elif baseline.negates and not family.takes_negative(base.denoiser):
            absent[name] = f"{family.title} takes no negative prompt."
        else:
            rows[name] = baseline
    return rows, absent


def _refuse(out: Path, options: ComparisonOptions) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise GlyphsafeError("compare runs in one process: start it without `accelerate launch`.")
    Options(limit=options.limit, batch=options.batch)
    ours = (out / name for name in (*FILES, "adapters", "images"))
    if not (out / MARK).exists() and (taken := next(filter(Path.exists, ours), None)):
        raise GlyphsafeError(f"{taken} exists and is not an earlier comparison's: choose another --out.")


def _train(
    base: Base, words: Words, out: Path, training: TrainingOptions, baselines: Mapping[str, Baseline]
) -> dict[str, dict[str, Any]]:
    """Train each method that the baselines need, untuned. Return its settings and its time, by its name."""
    trained = {}
    for name in dict.fromkeys(baseline.trained for baseline in baselines.values() if baseline.trained):
        options = replace(training, method=METHODS[name], tune=False)
        seconds = train_once(base, words, _file(out, name).parent, options, [out / file for file in FILES])
        trained[name] = {"settings": as_table(options.recipe(base).settings), "seconds": seconds}
    return trained


def _file(out: Path, method: str) -> Path:
    return out / "adapters" / method / FILE_NAME


def _defence(baseline: Baseline, words: Words, out: Path) -> Defence:
    return Defence(
        _file(out, baseline.trained) if baseline.trained else None,
        strength=float(bool(baseline.trained)),  # until it is tuned
        swap=WordSwap(words.to_suppress()) if baseline.swaps else None,
        negative=negative_prompt(words.to_suppress()) if baseline.negates else None,
        guarded=baseline.guarded,
    )
