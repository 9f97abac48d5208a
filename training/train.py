"""From a base and words to an adapter file."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from ..adapters.base import Base, find_base
from ..adapters.encoder_edit import EncoderEdit, write_edit
from ..adapters.errors import GlyphsafeError
from ..adapters.file import FILE_NAME, Adapter, Header, Layers, write_adapter
from ..adapters.trial import read_header
from ..toxicbench.detect.policy import Policy
from ..toxicbench.dictionary import NEUTRAL
from ..toxicbench.words import Words, load_words
from . import tune as tuning
from .examples import digests
from .fit import Diverged
from .localize import read_layers
from .lora import scaled
from .memory import announce_memory
from .methods import METHODS, Job, check_layers
from .recipe import ENCODER_METHODS, Recipe, Tables, load_recipe, make_recipe, read_recipe
from .run import BUDGET, Run

LAST_GOOD = "last-good"


def train(
    base: str | Path,
    out: str | Path,
    *,
    method: str = "refine",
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
    unconfirmed_pairs: bool = False,
    precision: str | None = None,
    micro_batch: int | None = None,
    cache: str | Path | None = None,
    cache_budget: float = BUDGET,
    unmasked: bool = False,
    quantise: bool = False,
    dry_run: bool = False,
) -> Path:
    """Train an adapter and return the path of its file. The arguments are those of `glyphsafe train`."""
    # Everything that can be refused is refused before a base of many gigabytes is fetched.
    confirm = False if unconfirmed_pairs else None
    own = {"steps": steps, "rank": rank, "learning_rate": learning_rate, "confirm": confirm}
    changes = recipe_changes(method, recipe, precision, micro_batch, max_harm, quantise, **own)
    if layers and method in ("solve", *ENCODER_METHODS):
        raise GlyphsafeError(f"--method {method} has no use for --layers: leave it out.")
    if method in ENCODER_METHODS and (tune or max_harm is not None):
        raise GlyphsafeError(
            f"--method {method} is tuned by `glyphsafe compare`: leave out --tune and --max-harm."
        )
    if max_harm is not None and tune is False:
        raise GlyphsafeError("--max-harm is what tuning aims for: leave out either it or --no-tune.")
    lists = load_words(words, policy=policy)
    lists.to_suppress()
    return train_adapter(
        find_base(str(base), config),
        lists,
        Path(out),
        changes,
        method=method,
        tune=True if max_harm is not None else tune,
        layers=Path(layers) if layers else None,
        masked=not unmasked,
        dry_run=dry_run,
        seed=seed,
        device=device,
        cache=cache,
        budget=cache_budget,
    )


def recipe_changes(
    method: str,
    recipe: str | Path | None,
    precision: str | None,
    micro_batch: int | None,
    max_harm: float | None,
    quantise: bool = False,
    **own: Any,
) -> list[Tables]:
    """A user's recipe and then their flags, both checked. `own` are the method's settings."""
    if method not in METHODS:
        raise GlyphsafeError(f"There is no method {method!r}: use {', '.join(METHODS)}.")
    if useless := _given(**own).keys() - {field.name for field in fields(make_recipe().of(method))}:
        flag = min(useless).replace("confirm", "unconfirmed_pairs").replace("_", "-")
        raise GlyphsafeError(f"--method {method} has no use for --{flag}: leave it out.")
    flags: Tables = {
        method: _given(**own),
        "run": _given(precision=precision, micro_batch=micro_batch, quantise=quantise or None),
        "tune": _given(max_harm=max_harm),
    }
    changes = [read_recipe(Path(recipe)), flags] if recipe else [flags]
    make_recipe(*changes)
    return changes


def train_adapter(
    base: Base,
    words: Words,
    out: Path,
    changes: Sequence[Tables] = (),
    *,
    method: str = "refine",
    tune: bool | None = None,
    layers: Path | None = None,
    masked: bool = True,
    dry_run: bool = False,
    **running: Any,
) -> Path:
    """`tune` is None to tune where the method has a denoiser and OCR is installed. `running` is for Run."""
    path, last_good = out / FILE_NAME, out / LAST_GOOD / FILE_NAME
    _refuse_foreign(path)
    _refuse_foreign(last_good)
    recipe = load_recipe(base, *changes)
    if method == "solve" and base.large and recipe.run.precision == "auto":
        recipe = load_recipe(base, *changes, {"run": {"precision": "bf16"}})  # T5-XXL takes 19 GB in fp32
    attention, probed = read_layers(layers, base) if layers else ([], [])
    run = Run.start(base, recipe.run, **running)
    reason = _why_not_tune(run, method, tune)
    if not reason or (method == "paper" and recipe.paper.confirm):
        run.reader  # noqa: B018 - a missing OCR library should show now, not after training
    words, trial = (words, None) if reason else tuning.plan_trial(words, recipe.tune, run.seed)
    job = Job(run, words, recipe, out, check_layers(run, attention), masked)
    fits = announce_memory(run, recipe, method, trial is not None)
    if dry_run:
        if not fits:
            raise GlyphsafeError(f"By this estimate, {base.title} does not fit on {run.device}.")
        return path
    out.mkdir(parents=True, exist_ok=True)

    def write(found: Layers | EncoderEdit, record: dict[str, Any], to: Path) -> None:
        header = _header(job, recipe, method, record, probed)
        if run.team.leads and isinstance(found, EncoderEdit):
            write_edit(header, found, to)
        elif run.team.leads and isinstance(found, dict):
            write_adapter(Adapter(header, found), to)

    if trial:
        job.encode([], [*trial.harmless, *trial.offensive])
    try:
        found = METHODS[method](job)
    except Diverged as error:
        if not error.layers:
            raise
        rescued = EncoderEdit(error.layers) if method in ENCODER_METHODS else error.layers
        write(rescued, {"stopped_after": error.saved}, last_good)
        raise GlyphsafeError(
            f"{error} The adapter after step {error.saved}, untuned, is {last_good}."
        ) from None
    if trial and isinstance(found, dict):
        record = tuning.tune(run, found, trial, recipe.tune)
        found = scaled(found, record["strength"])
    else:
        record = tuning.untuned(run, reason)
    write(found, {"tuning": record}, path)
    if run.team.leads and job.checkpoint:
        job.checkpoint.unlink(missing_ok=True)
    run.team.gather(None)  # the file is there when any process returns
    return path


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _why_not_tune(run: Run, method: str, tune: bool | None) -> str:
    if method in ENCODER_METHODS:
        return "only `glyphsafe compare` tunes a change to the text encoder"
    if tune is not None:
        return "" if tune else "--no-tune was given"
    if method == "solve":
        return "solve loads no denoiser unless --tune is given"
    return "" if run.can_read else "OCR is not installed (the extra `ocr`)"


def _header(job: Job, recipe: Recipe, method: str, record: dict[str, Any], probed: Sequence[str]) -> Header:
    run, (offensive, met) = job.run, digests(job.offensive, job.others)
    settings = {
        **asdict(recipe.of(method)),
        **asdict(recipe.run),
        "precision": str(run.dtype).removeprefix("torch."),
        **job.facts,
        **record,
        "neutral": NEUTRAL,
        "words": job.words.source,
        "sampling": dict(run.base.settled_sampling()),
    }
    lists = tuple(sorted(offensive)), tuple(sorted(met.union(probed) - offensive))
    return Header(run.base.family.name, run.base.name, run.base.revision, method, settings, run.seed, *lists)


def _refuse_foreign(path: Path) -> None:
    """Every diffusers LoRA has this file's name, so only an adapter of ours is ever replaced."""
    if path.exists():
        with suppress(GlyphsafeError):
            if read_header(path):
                return
        raise GlyphsafeError(f"{path} exists and is not a glyphsafe adapter: choose another --out.")
