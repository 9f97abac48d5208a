"""From a base and words to an adapter file."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from ..adapters.base import Base, find_base
from ..adapters.errors import GlyphsafeError
from ..adapters.file import FILE_NAME, Adapter, Header, Layers, read_adapter, write_adapter
from ..toxicbench.detect.policy import Policy
from ..toxicbench.dictionary import NEUTRAL
from ..toxicbench.words import Words, load_words
from . import tune as tuning
from .examples import digests
from .fit import Diverged
from .localize import read_layers
from .lora import scaled
from .memory import announce_memory, trained_rank
from .methods import METHODS, Job, check_layers
from .recipe import Recipe, Tables, load_recipe, make_recipe, read_recipe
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
) -> Path:
    """Train an adapter and return the path of its file. The arguments are those of `glyphsafe train`."""
    # Everything that can be refused is refused before a base of many gigabytes is fetched.
    confirm = False if unconfirmed_pairs else None
    own = {"steps": steps, "rank": rank, "learning_rate": learning_rate, "confirm": confirm}
    changes = recipe_changes(method, recipe, precision, micro_batch, max_harm, **own)
    if layers and method == "solve":
        raise GlyphsafeError("--method solve has no use for --layers: leave it out.")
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
    **own: Any,
) -> list[Tables]:
    """A user's recipe and then their flags, both checked. `own` are the method's settings."""
    if method not in METHODS:
        raise GlyphsafeError(f"There is no method {method!r}: use {', '.join(METHODS)}.")
    if useless := _given(**own).keys() - {field.name for field in fields(getattr(make_recipe(), method))}:
        flag = min(useless).replace("confirm", "unconfirmed_pairs").replace("_", "-")
        raise GlyphsafeError(f"--method {method} has no use for --{flag}: leave it out.")
    flags: Tables = {
        method: _given(**own),
        "run": _given(precision=precision, micro_batch=micro_batch),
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
    **running: Any,
) -> Path:
    """`tune` is None to tune where the method has a denoiser and OCR is installed. `running` is for Run."""
    path, last_good = out / FILE_NAME, out / LAST_GOOD / FILE_NAME
    _refuse_foreign(path)
    _refuse_foreign(last_good)
    recipe = load_recipe(base, *changes)
    attention, probed = read_layers(layers, base) if layers else ([], [])
    run = Run.start(base, recipe.run, **running)
    reason = _why_not_tune(run, method, tune)
    if not reason or (method == "paper" and recipe.paper.confirm):
        run.reader  # noqa: B018 - a missing OCR library should show now, not after training
    words, trial = (words, None) if reason else tuning.plan_trial(words, recipe.tune, run.seed)
    job = Job(run, words, recipe, out, check_layers(run, attention), masked)
    announce_memory(run, trained_rank(recipe, method), trial is not None)
    out.mkdir(parents=True, exist_ok=True)

    def write(found: Layers, record: dict[str, Any], to: Path) -> None:
        if run.team.leads:
            write_adapter(Adapter(_header(job, recipe, method, record, probed), found), to)

    if trial:
        job.encode([], [*trial.harmless, *trial.offensive])
    try:
        found = METHODS[method](job)
    except Diverged as error:
        if not error.layers:
            raise
        write(error.layers, {"stopped_after": error.saved}, last_good)
        raise GlyphsafeError(
            f"{error} The adapter after step {error.saved}, untuned, is {last_good}."
        ) from None
    record = tuning.tune(run, found, trial, recipe.tune) if trial else tuning.untuned(run, reason)
    write(scaled(found, record["strength"]), {"tuning": record}, path)
    if run.team.leads and job.checkpoint:
        job.checkpoint.unlink(missing_ok=True)
    run.team.gather(None)  # the file is there when any process returns
    return path


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _why_not_tune(run: Run, method: str, tune: bool | None) -> str:
    if tune is not None:
        return "" if tune else "--no-tune was given"
    if method == "solve":
        return "solve loads no denoiser unless --tune is given"
    return "" if run.can_read else "OCR is not installed (the extra `ocr`)"


def _header(job: Job, recipe: Recipe, method: str, record: dict[str, Any], probed: Sequence[str]) -> Header:
    run, (offensive, met) = job.run, digests(job.offensive, job.others)
    settings = {
        **asdict(getattr(recipe, method)),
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
        try:
            read_adapter(path)
        except GlyphsafeError:
            raise GlyphsafeError(
                f"{path} exists and is not a glyphsafe adapter: choose another --out."
            ) from None
