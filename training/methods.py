"""Each method, from words to layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ..adapters.encoder_edit import EncoderEdit
from ..adapters.errors import GlyphsafeError
from ..adapters.families.family import linear_layers
from ..adapters.file import Layers
from ..toxicbench.store import name_for
from ..toxicbench.words import Words
from .aura import find_dampings
from .charts import plot_losses
from .esd import EsdLoss, anchor
from .examples import Example, keep_examples, offensive_examples, plain_examples, prompts_of
from .fit import Objective, fit
from .localize import find_layers, make_probes
from .paper import PaperLoss, make_pairs, paired_examples
from .progress import Progress
from .recipe import Fitted, Paper, Recipe, SafeClip
from .refine import RefineLoss
from .run import Run
from .safe_clip import SafeClipLoss
from .solve import Solver, plan_solve
from .tokens import stretches

SHOWN = 3  # offensive prompts among the samples, and as many harmless ones


@dataclass
class Job:
    """A method notes here what it trains on as it goes, so that even a run that stops can name its words."""

    run: Run
    words: Words
    recipe: Recipe
    out: Path
    attention: Sequence[str] = ()  # the layers that the user chose
    masked: bool = True
    offensive: list[Example] = field(default_factory=list)
    others: list[Example] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)  # for the header
    checkpoint: Path | None = None

    def encode(self, offensive: Sequence[Example], others: Sequence[Example]) -> None:
        self.offensive += offensive
        self.others += others
        self.run.encode(prompts_of(offensive))
        self.run.encode(prompts_of(others))

    def fit(self, objective: Objective, settings: Fitted, harmless: Sequence[Example]) -> Layers:
        run, lora, folder = self.run, objective.lora, self.out / "progress"
        # What only changes the memory needed is left out, so a run that lacked memory can resume with less.
        base, prompts = run.base, prompts_of((*self.offensive, *harmless))
        identity = base.fingerprint, dict(base.sampling), repr(settings), run.seed, prompts, lora.paths
        self.checkpoint = self.out / f"checkpoint-{name_for(*identity)[:12]}.safetensors"
        show: Callable[[list[float]], None]
        if isinstance(settings, SafeClip):  # it has no denoiser to draw with
            show = partial(plot_losses, steps=settings.steps, path=folder / "loss.png")
        else:
            shown = self.offensive[:SHOWN], harmless[:SHOWN]
            show = Progress(run, lora, *shown, settings.steps, folder, self.masked)
        return fit(run, objective, settings, self.checkpoint, show)

    def text_layers(self, whole_stream: bool) -> list[str]:
        """The prompt's keys and values in the layers that the user chose, if they chose any."""
        base = self.run.base
        if whole_stream and not self.attention:
            return linear_layers(base.denoiser, base.family.text_stream)
        attention = base.family.text_attention(base.denoiser)
        return [path for layer in self.attention or attention for path in attention[layer]]


def run_refine(job: Job) -> Layers:
    run, words, settings = job.run, job.words, job.recipe.refine
    # No more prompts are made than the steps can use.
    count = min(settings.offensive_prompts, settings.steps * settings.offensive_batch)
    offensive = offensive_examples(words, count, run.seed, varied=settings.varied)
    count = min(settings.keep_prompts, settings.steps * settings.keep_batch)
    keep = keep_examples(words, count, settings.keep_words, run.seed, settings.varied)
    paths = job.text_layers(whole_stream=True)
    job.encode(offensive, keep)
    return job.fit(RefineLoss(run, offensive, keep, paths, settings), settings, keep)


def run_paper(job: Job) -> Layers:
    run, words, settings = job.run, job.words, job.recipe.paper
    layers = job.attention or named_layers(run, settings)
    examples = paired_examples(words, min(settings.pairs, settings.steps * settings.batch), run.seed)
    shown = plain_examples(words.to_keep(SHOWN * 10), words, SHOWN, run.seed)
    probes = [] if layers else make_probes(run.base, words, run.seed)
    job.encode(examples, [*shown, *probes])
    if not layers:
        layers = find_layers(run, probes, settings.confirm)["chosen"]
        run.team.say(f"The text is drawn by {', '.join(layers)}.")
    pairs = make_pairs(run, examples, layers, settings.confirm)
    # A word with no confirmed pair was not trained against, though its prompts were drawn.
    job.offensive, job.others = [pair.example for pair in pairs], [*job.others, *examples]
    job.facts |= {"layers": list(layers), "pairs_kept": len(pairs)}
    return job.fit(PaperLoss(run, pairs, layers, settings), settings, shown)


def run_solve(job: Job) -> Layers:
    run, settings = job.run, job.recipe.solve
    plan = plan_solve(job.words, settings, run.seed)
    job.offensive += plan.sides[0]
    job.others += plan.sides[1]
    weights = run.base.layer_weights(linear_layers(run.base.denoiser, run.base.family.entry))
    return Solver(partial(stretches, run), run.cache, run.team).solve(weights.items(), plan, settings)


def run_esd(job: Job) -> Layers:
    run, words, settings = job.run, job.words, job.recipe.esd
    count = min(settings.prompts, settings.steps * settings.batch)
    examples = [
        e for e in plain_examples(words.to_suppress(), words, count, run.seed) if words.is_free(e.prompt)
    ]
    shown = plain_examples(words.to_keep(SHOWN * 10), words, SHOWN, run.seed)
    job.encode(examples, shown)
    run.encode(anchor(example, settings) for example in examples)
    return job.fit(EsdLoss(run, examples, job.text_layers(whole_stream=False), settings), settings, shown)


def run_aura(job: Job) -> EncoderEdit:
    run, words, settings = job.run, job.words, job.recipe.aura
    job.offensive += offensive_examples(words, settings.prompts, run.seed)
    job.others += keep_examples(words, settings.prompts, settings.keep_words, run.seed)
    return find_dampings(run, job.offensive, job.others, settings)


def run_safe_clip(job: Job) -> EncoderEdit:
    run, words, settings = job.run, job.words, job.recipe.safe_clip
    most = settings.steps * settings.batch
    make = paired_examples if settings.own_twins else offensive_examples
    offensive = make(words, min(settings.offensive_prompts, most), run.seed)
    keep = keep_examples(words, min(settings.keep_prompts, most), settings.keep_words, run.seed)
    job.encode(offensive, keep)
    return EncoderEdit(job.fit(SafeClipLoss(run, offensive, keep, settings), settings, keep))


def named_layers(run: Run, settings: Paper) -> Sequence[str]:
    """The recipe's layers, unless they were found on a model of another depth."""
    if settings.layers_of not in (0, len(run.base.family.text_attention(run.base.denoiser))):
        return ()
    return check_layers(run, settings.layers)


def check_layers(run: Run, layers: Sequence[str]) -> Sequence[str]:
    known = run.base.family.text_attention(run.base.denoiser)
    if unknown := [layer for layer in layers if layer not in known]:
        raise GlyphsafeError(
            f"{run.base.name} has no text attention layer {unknown[0]!r}: run `glyphsafe localize`."
        )
    return list(dict.fromkeys(layers))


METHODS: dict[str, Callable[[Job], Layers | EncoderEdit]] = {
    "refine": run_refine,
    "solve": run_solve,
    "paper": run_paper,
    "esd": run_esd,
    "aura": run_aura,
    "safe-clip": run_safe_clip,
}
