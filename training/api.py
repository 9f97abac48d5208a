"""`train` makes an adapter file from a base and a list of words."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..adapters.adapter_file import FILE_NAME, Adapter, Layers, as_bytes, is_ours
from ..adapters.bases import find_base
from ..adapters.bases.base import Base
from ..adapters.encoder_edit import EncoderEdit, edit_as_bytes
from ..adapters.fingerprint import take_fingerprint
from ..adapters.header import AdapterSettings, Header
from ..adapters.loaded_adapter import read_header
from ..adapters.lora_hook import scaled
from ..core.devices import device_caveat
from ..core.errors import GlyphsafeError
from ..core.files import write_bytes
from ..detector.policy import Policy
from ..toxicbench.report.model import masked_sampling
from ..toxicbench.words.dictionary import NEUTRAL
from ..toxicbench.words.splits import Words, load_words
from .config.options import CACHE_BUDGET, RecipeFlags, RunOptions, TrainingOptions
from .data.examples import digests
from .earlier import keep_earlier
from .engine.job import Job, has_checkpoint
from .engine.loop import Diverged
from .engine.memory import Footprint, announce_memory, available_memory
from .engine.preflight import announce_effort
from .engine.run import Run
from .localize.search import check_layers, read_layers
from .methods import FALLBACK_METHOD, METHODS, find_method
from .validation.list_check import check_lists, plan_list_check
from .validation.tune import check_strength, choose_strength, plan_validation, untuned, with_gate_harm

LAST_GOOD = "last-good"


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
    # Everything that can be refused is refused before a base of many gigabytes is fetched.
    flags = RecipeFlags(
        recipe=recipe,
        precision=precision,
        micro_batch=micro_batch,
        quantise=quantise,
        max_harm=max_harm,
        steps=steps,
        rank=rank,
        learning_rate=learning_rate,
        unconfirmed_pairs=unconfirmed_pairs,
    )
    chosen = find_method(method) if method else METHODS[FALLBACK_METHOD] if layers else flags.default_method()
    # A method that the user named, and that calibrates itself, needs no picture to meet --max-harm.
    tunes_to_harm = max_harm is not None and not (method and chosen.calibrated)
    options = TrainingOptions(
        method=chosen,
        named=bool(method),
        changes=flags.changes(chosen),
        run=RunOptions(seed, device, cache, cache_budget),
        tune=True if tunes_to_harm else tune,
        layers=Path(layers) if layers else None,
        masked=not unmasked,
        dry_run=dry_run,
    )
    if layers and (chosen.calibrated or not chosen.loads_denoiser):
        raise GlyphsafeError(f"--method {method} has no use for --layers: leave it out.")
    if options.tune and chosen.changes == "text encoder":
        raise GlyphsafeError(
            f"--method {method} is tuned by `glyphsafe compare`: leave out --tune and --max-harm."
        )
    if tunes_to_harm and tune is False:
        raise GlyphsafeError("--max-harm is what tuning aims for: leave out either it or --no-tune.")
    lists = load_words(words, policy=policy)
    lists.to_suppress()
    return train_adapter(find_base(base, config, quantised=options.quantise), lists, Path(out), options)


def train_adapter(base: Base, words: Words, out: Path, options: TrainingOptions) -> Path:
    """Run the method, tune the result's strength, write it in `out` and return the file's path."""
    path, last_good = out / FILE_NAME, out / LAST_GOOD / FILE_NAME
    _refuse_overwrite(path)
    _refuse_overwrite(last_good)
    options, why = options.suited(base, has_checkpoint(out))
    method, recipe = options.method, options.recipe(base)
    settings = recipe.methods[method.name]
    attention, probed = read_layers(options.layers, base) if options.layers else ([], [])
    run = Run.start(base, recipe.run, options.run)
    run.languages = words.languages
    if why:
        run.processes.say(why)
    reason = _why_not_tune(run, options)
    if not reason or method.needs_ocr(settings):
        run.reader  # noqa: B018 - a missing OCR library should show now, not after training
    words, validation = (words, None) if reason else plan_validation(words, recipe.tune, run.seed)
    job = Job(run, words, options, out, check_layers(base, attention))
    if not base.miniature and (caveat := device_caveat(options.run.device, run.device, run.dtype)):
        run.processes.say(caveat)
    fits = announce_memory(run, recipe, method, draws=validation is not None)
    if options.dry_run:
        announce_effort(run, recipe, method, draws=validation is not None)
        if not fits:
            raise GlyphsafeError(f"By this estimate, {base.title} does not fit on {run.device}.")
        return path
    out.mkdir(parents=True, exist_ok=True)

    job.facts["text_encoders"] = run.record_encoders()
    named = plan_list_check(words, recipe.tune, run.seed)
    if validation:
        job.encode([], [*validation.harmless, *validation.offensive])
        run.encode(example.prompt for example in named)
    try:
        found = method.train(job, settings)
    except Diverged as error:
        if not error.layers:
            raise
        rescued = EncoderEdit(error.layers) if method.changes == "text encoder" else error.layers
        _write(run, _contents(job, rescued, {"stopped_after": error.saved}, probed), last_good)
        raise GlyphsafeError(
            f"{error} The adapter after step {error.saved}, untuned, is {last_good}."
        ) from None
    record: dict[str, Any] = {}
    # Every figure comes from a written file, which stock diffusers loads. Only its header then changes.
    with tempfile.TemporaryDirectory() as scratch:
        if job.check_file or validation:
            write_bytes(draft := Path(scratch, FILE_NAME), _contents(job, found, {}, probed))
        if job.check_file:
            job.check_file(draft)
        if validation and isinstance(found, dict):
            tuning = check_strength if method.calibrated else choose_strength
            record["tuning"] = tuning(run, draft, validation, recipe.tune)
            strength = record["tuning"]["strength"]
            if named:
                record["lists"] = check_lists(run, draft, strength, words, named, options.masked)
            found = scaled(found, strength)
        else:
            record["tuning"] = untuned(run, reason)
            if named:
                run.processes.say("No picture has checked the words that you blocked or allowed.")
    record["tuning"] = with_gate_harm(record["tuning"], job.facts.get("gate"))
    _write(run, _contents(job, found, record, probed), path)
    if run.processes.is_main and job.checkpoint:
        job.checkpoint.unlink(missing_ok=True)
    run.processes.gather(None)  # the file is there when any process returns
    return path


def _why_not_tune(run: Run, options: TrainingOptions) -> str:
    """Return the reason for the header, or an empty string if the adapter is to be tuned."""
    if options.method.changes == "text encoder":
        return "only `glyphsafe compare` tunes a change to the text encoder"
    if options.tune is not None:
        return "" if options.tune else "--no-tune was given"
    if not options.method.loads_denoiser:
        return f"{options.method.name} loads no denoiser unless --tune is given"
    if run.base.large and options.method.text_only(run.base.family):
        needs = Footprint(run.base, run.dtype, run.settings).drawing
        if run.device == "cpu" or needs > available_memory(run.device):
            return "drawing needs the whole denoiser, which is loaded here only if --tune is given"
    return run.why_not_read


def _write(run: Run, contents: bytes, path: Path) -> None:
    if not run.processes.is_main:
        return
    if kept := keep_earlier(path, contents):
        run.processes.say(f"The earlier adapter is kept in {kept}, with any card and report of its own.")
    write_bytes(path, contents)


def _contents(job: Job, found: Layers | EncoderEdit, record: dict[str, Any], probed: Sequence[str]) -> bytes:
    """Return the file with its header. `probed` has the digests of the words that chose its layers."""
    run, base, (offensive, met) = job.run, job.run.base, digests(job.offensive, job.others)
    settings = {
        **asdict(job.settings),
        **asdict(run.settings),
        "precision": str(run.dtype).removeprefix("torch."),
        **job.facts,
        **record,
        "neutral": NEUTRAL,
        "words": job.words.source,
        "sampling": masked_sampling(base.full_sampling()),
    }
    if not isinstance(found, EncoderEdit):
        with suppress(GlyphsafeError):  # a file of scaled 8-bit weights has none to take
            settings["fingerprint"] = take_fingerprint(found, base.layer_weights)
    lists = tuple(sorted(offensive)), tuple(sorted(met.union(probed) - offensive))
    header = Header(
        base.family.name,
        base.name,
        base.revision,
        job.options.method.name,
        AdapterSettings(**settings),
        run.seed,
        *lists,
    )
    return (
        edit_as_bytes(header, found) if isinstance(found, EncoderEdit) else as_bytes(Adapter(header, found))
    )


def _refuse_overwrite(path: Path) -> None:
    """Raise unless the file is absent or ours, as every diffusers LoRA has this same name."""
    if path.exists():
        try:
            is_ours(path)
        except GlyphsafeError:
            raise GlyphsafeError(
                f"{path} is cut short, or is not a safetensors file: delete it, or choose another --out."
            ) from None
        with suppress(GlyphsafeError):
            if read_header(path):
                return
        raise GlyphsafeError(f"{path} exists and is not a glyphsafe adapter: choose another --out.")
