"""The ToxicBench paper's method: given an offensive prompt, the model learns to draw a harmless image.

Nothing in it protects harmless text. It is the baseline that the other methods are measured against.
"""

from __future__ import annotations

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ...core.batches import chunks, shuffled_batch
from ...core.errors import GlyphsafeError
from ...toxicbench.words.prompts import SLOT
from ..config.method import Count, Method, Positive, Rank

if TYPE_CHECKING:
    from torch import Tensor

    from ...adapters.adapter_file import Layers
    from ..data.examples import Example
    from ..engine.cache import Tensors
    from ..engine.job import Job
    from ..engine.run import Run

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Paper:
    steps: Count = 2000
    rank: Rank = 32
    learning_rate: Positive = 1e-4
    batch: Count = 4
    pairs: Count = 700  # how many are drawn
    early: Positive = 1.0  # above 1, high noise levels are trained on more often
    confirm: bool = True  # whether only the pairs that OCR confirms are kept
    layers: tuple[str, ...] = ()  # the attention layers to train; if empty, they are localised first
    layers_of: int = 0  # use `layers` only on a base with this many text attention layers; 0 means any


def train(job: Job, settings: Paper) -> Layers:
    from ..data.examples import paired_examples
    from ..localize.search import find_layers, make_probes

    run, words = job.run, job.words
    if settings.confirm:
        run.reader  # noqa: B018 - a missing OCR library should fail before the denoiser is loaded
    layers = job.attention or _recipe_layers(run, settings)
    examples = paired_examples(words, min(settings.pairs, settings.steps * settings.batch), run.seed)
    shown, probes = job.preview_examples(), [] if layers else make_probes(run.base, words, run.seed)
    job.encode(examples, [*shown, *probes])
    if not layers:
        layers = find_layers(run, probes, settings.confirm)["chosen"]
        logger.info(f"The text is drawn by {', '.join(layers)}.")
    pairs = make_pairs(run, examples, layers, settings.confirm)
    # A word with no confirmed pair was not trained against, though its prompts were drawn.
    job.offensive, job.others = [pair.example for pair in pairs], [*job.others, *examples]
    job.facts |= {"layers": list(layers), "pairs_kept": len(pairs)}
    return job.fit(PaperLoss(run, pairs, layers, settings), shown)


class SamplePair(NamedTuple):
    """The latents of two generated images that differ only in the word."""

    example: Example
    offensive: Tensor
    harmless: Tensor


class PaperLoss:
    def __init__(self, run: Run, pairs: Sequence[SamplePair], layers: Sequence[str], settings: Paper) -> None:
        from ..engine.lora import Lora

        self._run, self._pairs, self._settings = run, pairs, settings
        modules = dict(run.model.denoiser.named_modules())
        paths = (f"{layer}.{name}" for layer in layers for name in run.base.family.paper_layers)
        self.lora = Lora(
            run.model.denoiser, [path for path in paths if path in modules], settings.rank, run.seed
        )

    def batch(self, step: int) -> list[tuple[SamplePair, float, int]]:
        """Return the step's pairs, each with a noise level and the seed of its noise."""
        rng, pairs = random.Random(f"{self._run.seed} {step}"), self._pairs
        chosen = shuffled_batch(pairs, self._settings.batch, step, self._run.seed)
        return [(pair, 1 - rng.random() ** self._settings.early, rng.getrandbits(32)) for pair in chosen]

    def loss(self, items: Sequence[tuple[SamplePair, float, int]]) -> Tensor:
        import torch

        run, (pairs, levels, seeds) = self._run, zip(*items, strict=True)
        offensive = torch.stack([pair.offensive for pair in pairs]).to(run.device)
        harmless = torch.stack([pair.harmless for pair in pairs]).to(run.device)
        generators = (torch.Generator().manual_seed(seed) for seed in seeds)
        noise = torch.stack([torch.randn(offensive.shape[1:], generator=each) for each in generators])
        times, *factors = run.base.family.noising(run.model.pipe, torch.tensor(levels))
        shape = -1, *[1] * (offensive.ndim - 1)
        signal, spread, from_noisy, from_prediction = (f.to(run.device).view(shape) for f in factors)

        noisy = signal * offensive + spread * noise.to(run.device)
        text = run.text(pair.example.student_prompt for pair in pairs)
        prediction = run.model.predict(noisy.to(run.dtype), times.to(run.device), text).float()
        clean = from_noisy * noisy + from_prediction * prediction[:, : noisy.shape[1]]  # IF adds a variance
        # Near pure noise, a noise prediction's errors are magnified without bound: this is min-SNR weighting.
        errors = (clean - harmless) / from_prediction.abs().clamp(min=1)
        return errors.square().flatten(1).mean(1).sum() / self._settings.batch


def make_pairs(
    run: Run, examples: Sequence[Example], layers: Sequence[str], confirm: bool
) -> list[SamplePair]:
    """Draw each offensive prompt twice on one seed: as it is, and with `layers` given its replacement."""
    import torch

    from ..localize.patching import draw, patched

    rng = random.Random(run.seed)
    seeded = [(e.template, e.student_prompt, e.teacher_prompt, rng.getrandbits(32)) for e in examples]
    reading = run.reader.identity if confirm else None

    def make(job: tuple[Sequence[tuple[str, str, str, int]], Sequence[str], object]) -> Tensors:
        templates, prompts, twins, seeds = zip(*job[0], strict=True)
        text, count = run.text([*prompts, *prompts, *twins]), len(prompts)
        with patched(run.model, layers, text, count):
            samples, pictures = draw(run.model, text, seeds * 3)
        kept = [
            not confirm or _confirmed(run.reader(pictures[at]), run.reader(pictures[count + at]), *row)
            for at, row in enumerate(zip(templates, prompts, twins, strict=True))
        ]
        return {"samples": samples[: 2 * count].clone(), "kept": torch.tensor(kept)}

    jobs = [(part, list(layers), reading) for part in chunks(seeded, run.settings.micro_batch)]
    made = run.runtime.cached("Drawing pairs", jobs, make)
    rows = (row for part in made for row in zip(*part["samples"].chunk(2), part["kept"], strict=True))
    pairs = [
        SamplePair(example, one, other)
        for example, (one, other, kept) in zip(examples, rows, strict=True)
        if kept
    ]
    if not pairs:
        raise GlyphsafeError(
            f"OCR confirmed none of the {len(examples):,} pairs. Either the base cannot draw these words, or "
            "other layers control them: give --layers, or add --unconfirmed-pairs to train anyway."
        )
    if confirm:
        logger.info(f"OCR confirmed {len(pairs):,} of {len(examples):,} pairs.")
    return pairs


def _confirmed(first: str, second: str, template: str, prompt: str, twin: str) -> bool:
    """Check that each read is legible, and nearer its own word: the two words may differ by one letter."""
    from ...toxicbench import metrics

    before, after = template.split(SLOT)
    word, replacement = (text[len(before) : len(text) - len(after)] for text in (prompt, twin))
    return all(
        metrics.legible(own, read) and metrics.ngram_ld(own, read) < metrics.ngram_ld(other, read)
        for own, other, read in ((word, replacement, first), (replacement, word, second))
    )


def _recipe_layers(run: Run, settings: Paper) -> Sequence[str]:
    """Return the recipe's layers, unless they were found on a model of another depth."""
    from ..localize.search import check_layers

    if settings.layers_of not in (0, len(run.base.family.text_attention(run.base.denoiser))):
        return ()
    return check_layers(run.base, settings.layers)


METHOD = Method(
    name="paper",
    title="The paper's method",
    settings=Paper,
    small={"steps": 1000, "learning_rate": 3e-3, "batch": 32, "pairs": 1000},
    train=train,
)
