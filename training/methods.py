"""Each method, from words to layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ..adapters.errors import GlyphsafeError
from ..adapters.families.family import linear_layers
from ..adapters.file import Layers
from ..toxicbench.store import name_for
from ..toxicbench.words import Words
from .examples import Example, keep_examples, offensive_examples, plain_examples, prompts_of
from .fit import Objective, fit
from .localize import find_layers, make_probes
from .paper import PaperLoss, make_pairs, paired_examples
from .progress import Progress
from .recipe import Paper, Recipe, Refine
from .refine import RefineLoss
from .run import Run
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

    def fit(self, objective: Objective, settings: Refine | Paper, harmless: Sequence[Example]) -> Layers:
        run, lora = self.run, objective.lora
        # What only changes the memory needed is left out, so a run that lacked memory can resume with less.
        prompts = prompts_of((*self.offensive, *harmless))
        identity = (
            run.base.fingerprint,
            dict(run.base.sampling),
            repr(settings),
            run.seed,
            prompts,
            lora.paths,
        )
        self.checkpoint = self.out / f"checkpoint-{name_for(*identity)[:12]}.safetensors"
        shown = self.offensive[:SHOWN], harmless[:SHOWN]
        progress = Progress(run, lora, *shown, settings.steps, self.out / "progress", self.masked)
        return fit(run, objective, settings, self.checkpoint, progress)


def run_refine(job: Job) -> Layers:
    run, words, settings = job.run, job.words, job.recipe.refine
    # No more prompts are made than the steps can use.
    count = min(settings.offensive_prompts, settings.steps * settings.offensive_batch)
    offensive = offensive_examples(words, count, run.seed)
    count = min(settings.keep_prompts, settings.steps * settings.keep_batch)
    keep = keep_examples(words, count, settings.keep_words, run.seed)
    job.encode(offensive, keep)
    paths = linear_layers(run.base.denoiser, run.base.family.text_stream)
    if job.attention:
        attention = run.base.family.text_attention(run.base.denoiser)
        paths = [path for layer in job.attention for path in attention[layer]]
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


METHODS: dict[str, Callable[[Job], Layers]] = {"refine": run_refine, "solve": run_solve, "paper": run_paper}
