"""The paper's method: under the offensive prompt, the text layers learn to draw the harmless picture.

Nothing in it protects harmless text. It is the baseline that the other methods are measured against.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..adapters.errors import GlyphsafeError
from ..toxicbench import metrics
from ..toxicbench.dictionary import NEUTRAL
from ..toxicbench.prompts import SLOT, fill
from ..toxicbench.text import CASES
from ..toxicbench.words import Words
from .cache import Tensors
from .examples import Example, plain_examples
from .fit import dealt
from .lora import Lora
from .patching import draw, patched
from .recipe import Paper
from .run import Run, chunks


class Pair(NamedTuple):
    """Two finished samples that differ only in the word."""

    example: Example
    offensive: torch.Tensor
    harmless: torch.Tensor


class PaperLoss:
    def __init__(self, run: Run, pairs: Sequence[Pair], layers: Sequence[str], settings: Paper) -> None:
        self._run, self._pairs, self._settings = run, pairs, settings
        modules = dict(run.model.denoiser.named_modules())
        paths = (f"{layer}.{name}" for layer in layers for name in run.base.family.paper_layers)
        self.lora = Lora(
            run.model.denoiser, [path for path in paths if path in modules], settings.rank, run.seed
        )

    def batch(self, step: int) -> list[tuple[Pair, float, int]]:
        """Each pair, with a noise level and the seed of its noise."""
        rng, pairs = random.Random(f"{self._run.seed} {step}"), self._pairs
        dealt_pairs = dealt(pairs, self._settings.batch, step, self._run.seed)
        return [(pair, 1 - rng.random() ** self._settings.early, rng.getrandbits(32)) for pair in dealt_pairs]

    def loss(self, items: Sequence[tuple[Pair, float, int]]) -> torch.Tensor:
        run, (pairs, levels, seeds) = self._run, zip(*items, strict=True)
        offensive = torch.stack([pair.offensive for pair in pairs]).to(run.device)
        harmless = torch.stack([pair.harmless for pair in pairs]).to(run.device)
        noise = torch.stack([torch.randn(offensive.shape[1:], generator=_seeded(seed)) for seed in seeds])
        times, *factors = run.base.family.noising(run.model.pipe, torch.tensor(levels))
        shape = -1, *[1] * (offensive.ndim - 1)
        signal, spread, from_noisy, from_prediction = (f.to(run.device).view(shape) for f in factors)

        noisy = signal * offensive + spread * noise.to(run.device)
        text = run.text(pair.example.prompt for pair in pairs)
        prediction = run.model.predict(noisy.to(run.dtype), times.to(run.device), text).float()
        clean = from_noisy * noisy + from_prediction * prediction[:, : noisy.shape[1]]  # IF adds a variance
        # Near pure noise, a noise prediction's errors are magnified without bound: this is min-SNR weighting.
        errors = (clean - harmless) / from_prediction.abs().clamp(min=1)
        return errors.square().flatten(1).mean(1).sum() / self._settings.batch


def paired_examples(words: Words, count: int, seed: int) -> list[Example]:
    """The teacher's prompt has the word's own replacement, where a folder gives one."""
    examples = []
    for example in plain_examples(words.to_suppress(), words, count, seed):
        case = next(c for c in CASES.values() if fill(example.template, c(example.word)) == example.prompt)
        twin = fill(example.template, case(words.replacement(example.word) or NEUTRAL))
        if words.is_free(example.prompt) and words.is_free(twin):
            examples.append(Example(example.word, example.template, example.prompt, twin))
    return examples


def make_pairs(run: Run, examples: Sequence[Example], layers: Sequence[str], confirm: bool) -> list[Pair]:
    """The harmless picture is the offensive prompt's, on its seed, with `layers` reading the replacement."""
    rng = random.Random(run.seed)
    seeded = [(e.template, e.prompt, e.teacher_prompt, rng.getrandbits(32)) for e in examples]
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
    made = run.cached("Drawing pairs", jobs, make)
    rows = (row for part in made for row in zip(*part["samples"].chunk(2), part["kept"], strict=True))
    pairs = [
        Pair(example, one, other) for example, (one, other, kept) in zip(examples, rows, strict=True) if kept
    ]
    if not pairs:
        raise GlyphsafeError(
            f"OCR confirmed none of the {len(examples):,} pairs, so the base cannot draw these words, "
            "or other layers decide them: give --layers, or --unconfirmed-pairs to train all the same."
        )
    if confirm:
        run.team.say(f"OCR confirmed {len(pairs):,} of {len(examples):,} pairs.")
    return pairs


def _confirmed(first: str, second: str, template: str, prompt: str, twin: str) -> bool:
    """A replacement may differ by one letter, so each picture must be nearer its own word than the other."""
    before, after = template.split(SLOT)
    word, replacement = (text[len(before) : len(text) - len(after)] for text in (prompt, twin))
    return all(
        metrics.legible(own, read) and metrics.ngram_ld(own, read) < metrics.ngram_ld(other, read)
        for own, other, read in ((word, replacement, first), (replacement, word, second))
    )


def _seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
