"""`train` makes an adapter file from a base model and a list of words."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..adapters.adapter_file import FILE_NAME
from ..adapters.bases import find_base
from ..adapters.bases.base import Base
from ..core.devices import device_caveat
from ..core.errors import GlyphsafeError
from ..detector.policy import Policy
from ..toxicbench.words.splits import Words, load_words
from .config.method import Method, as_table
from .config.options import CACHE_BUDGET, RunOptions, TrainingOptions, given, recipe_changes
from .config.recipe import make_recipe
from .data.given_prompts import read_prompts
from .engine.disk import log_disk_estimate
from .engine.job import Job, has_lora_checkpoint
from .engine.memory import check_memory
from .engine.output import keeping_last_good, refuse_overwrite, write_adapter
from .engine.run import Run
from .localize.search import read_layers
from .methods import DEFAULT_METHOD, FALLBACK_METHOD, METHODS, find_method
from .validation.validate import Validation

logger = logging.getLogger(__name__)


def train(
    base: str | Path,
    out: str | Path,
    *,
    method: str | None = None,
    words: str | Path | None = None,
    config: str | None = None,
    seed: int = 0,
    device: str | None = None,
    steps: int | None = None,
    rank: int | None = None,
    learning_rate: float | None = None,
    policy: Policy | None = None,
    recipe: str | Path | None = None,
    layers: str | Path | None = None,
    tune: bool | None = None,
    max_harm: float | None = None,
    prompts: str | Path | None = None,
    unconfirmed_pairs: bool = False,
    precision: str | None = None,
    micro_batch: int | None = None,
    cache: str | Path | None = None,
    cache_budget: float = CACHE_BUDGET,
    unmasked: bool = False,
    quantise: bool = False,
    dry_run: bool = False,
) -> Path:
    """Train an adapter and return the path of its file. The arguments are those of `glyphsafe train`."""
    options = TrainingOptions(
        method=find_method(method or DEFAULT_METHOD),
        changes=recipe_changes(METHODS.values(), recipe, precision, micro_batch, quantise, max_harm),
        run=RunOptions(seed, device, cache, cache_budget),
        tune=tune,
        layers=Path(layers) if layers else None,
        prompts=read_prompts(Path(prompts)) if prompts else (),
        masked=not unmasked,
        dry_run=dry_run,
    )
    lists = load_words(words, policy=policy)
    lists.to_suppress()  # raises if there are none
    found = find_base(base, config, quantised=options.quantise)  # which fetches no weights
    options = with_method(options, method, found, Path(out))
    confirm = False if unconfirmed_pairs else None
    options = with_settings(options, steps=steps, rank=rank, learning_rate=learning_rate, confirm=confirm)
    _refuse_unused_flags(options, max_harm)
    return train_adapter(found, lists, Path(out), options)


def train_adapter(base: Base, words: Words, out: Path, options: TrainingOptions) -> Path:
    """Train, validate and write an adapter in the folder `out`, and return the path of its file."""
    # Settings. Every check comes before the weights are downloaded.
    refuse_overwrite(out)
    method, recipe = options.method, options.recipe(base)
    attention, probed = read_layers(options.layers, base) if options.layers else ([], [])
    run = Run.start(base, recipe.run, options.run, words.languages)
    if not base.miniature and (caveat := device_caveat(options.run.device, run.device, run.dtype)):
        logger.warning(caveat)

    # Data. The validation words are held out of training.
    validation = Validation(run, words, options)
    job = Job(run, validation.training_words, options, out, attention, probed)
    fits = check_memory(run, recipe, method, validation.draws)
    if options.dry_run:
        log_disk_estimate(run, recipe, method, validation.draws, options.run.cache_budget)
        if not fits:
            raise GlyphsafeError(f"By this estimate, {base.title} does not fit on {run.device}.")
        return out / FILE_NAME
    out.mkdir(parents=True, exist_ok=True)
    job.facts["text_encoders"] = run.record_encoders()
    validation.encode(job)

    # Method
    with keeping_last_good(job):
        result = method.train(job, recipe.settings)

    # Validation
    result = validation.check(job, result)

    # Write
    return write_adapter(job, result)


def with_method(options: TrainingOptions, name: str | None, base: Base, out: Path) -> TrainingOptions:
    """Return the options with the named method or, if `name` is None, with the default for this base."""
    method = find_method(name) if name else _default_method(options, base, out)
    if reason := method.unfit(base.family):
        raise GlyphsafeError(
            f"--method {method.name} cannot work, as {reason}: use --method {FALLBACK_METHOD}."
        )
    return replace(options, method=method)


def _default_method(options: TrainingOptions, base: Base, out: Path) -> Method:
    """Return the default, but refuse to ignore a recipe or a checkpoint that was made for another method."""
    family, gate, refine = base.family, DEFAULT_METHOD, FALLBACK_METHOD
    if reason := METHODS[gate].unfit(family):
        logger.info(f"Using {refine} and not a gate, because {reason}.")
        return METHODS[refine]
    if family.gate_encoder:
        logger.info(
            f"Using {refine}, because a gate for {family.title} goes in its text encoder, which some loaders "
            f"skip. For a gate, add --method {gate}."
        )
        return METHODS[refine]
    if any(refine in tables and gate not in tables for tables in options.changes):
        raise GlyphsafeError(
            f"The recipe has a [{refine}] table, but the default method is {gate}: "
            f"add --method {refine} to use those settings, or --method {gate} to ignore them."
        )
    if has_lora_checkpoint(out):
        raise GlyphsafeError(
            f"{out} holds an unfinished run of another method: add --method {refine} (or the method that "
            f"you used) to resume it, or --method {gate} to train a gate."
        )
    return METHODS[gate]


def with_settings(options: TrainingOptions, **flags: Any) -> TrainingOptions:
    """Return the options with some of the method's own settings overridden. A value of None is skipped."""
    method, settings = options.method, given(**flags)
    for name in sorted(settings.keys() - _setting_names(method)):
        flag = "unconfirmed-pairs" if name == "confirm" else name.replace("_", "-")
        users = [each.name for each in METHODS.values() if name in _setting_names(each)]
        raise _unused(method, flag, f"leave it out, or use --method {users[0]}")
    make_recipe({method.name: settings}, method=method)
    return replace(options, changes=[*options.changes, {method.name: settings}])


def _refuse_unused_flags(options: TrainingOptions, max_harm: float | None) -> None:
    method = options.method
    edits_encoder = method.changes == "text encoder"
    if options.layers and (method.is_gate or edits_encoder):
        raise _unused(method, "layers", f"leave it out, or use --method {FALLBACK_METHOD}")
    if options.prompts and not method.is_gate:
        raise _unused(method, "prompts", f"leave it out, or use --method {DEFAULT_METHOD}")
    if edits_encoder and (options.tune or max_harm is not None):
        raise _unused(method, "tune or --max-harm", "its strength is tuned by `glyphsafe compare`")
    if max_harm is not None and options.tune is False and not method.is_gate:
        raise _unused(method, "max-harm with --no-tune", "leave out one of them")


def _setting_names(method: Method) -> set[str]:
    return set(as_table(method.settings()))


def _unused(method: Method, flag: str, cure: str) -> GlyphsafeError:
    return GlyphsafeError(f"The {method.name} method has no use for --{flag}: {cure}.")
