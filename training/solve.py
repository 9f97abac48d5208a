"""solve: an edit, in closed form, of the layers that read the text encoder. No denoiser is loaded."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from ..adapters.errors import GlyphsafeError
from ..adapters.families.family import linear_layers
from ..adapters.file import Layers
from ..adapters.model import Model
from ..adapters.quiet import quiet
from ..toxicbench.words import Words
from .closed_form import Moment, solve_layers
from .examples import STRESS, Example, keep_examples, offensive_examples, plain_examples
from .recipe import Solve
from .run import Run, chunks

# What one allowed word weighs beside all the harmless ones, and the most that they weigh together.
ALLOWED_WEIGHT, MOST_ALLOWED = 0.1, 0.5


def plan_solve(
    words: Words, settings: Solve, seed: int
) -> tuple[list[Example], list[Example], list[Example]]:
    """The offensive, harmless and allowed prompts. The harmless ones ignore the user's own lists, so that
    their statistics stay in the cache when those change."""
    unlisted = tuple(word for word in words.offensive if word not in words.blocked) or words.offensive
    common = replace(words, offensive=unlisted, blocked=(), allowed=())
    allowed = [word for word in words.to_keep(0) if word in words.allowed]
    return (
        offensive_examples(words, settings.offensive_prompts, seed),
        keep_examples(common, settings.keep_prompts, settings.keep_words, seed),
        plain_examples(allowed, words, min(2 * STRESS * len(allowed), settings.keep_prompts), seed),
    )


def solve(
    run: Run,
    offensive: Sequence[Example],
    keep: Sequence[Example],
    allowed: Sequence[Example],
    settings: Solve,
) -> Layers:
    weights = run.base.layer_weights(linear_layers(run.base.denoiser, run.base.family.entry))
    key = "harmless statistics", [example.prompt for example in keep]
    if not all(run.team.gather(run.cache.has(key))):  # the team measures together, or not at all
        run.cache.put(key, {"moment": _harmless(run, keep, "Measuring harmless words")})
    harmless = run.cache.get(key, lambda: {"moment": _harmless(run, keep, "Measuring them again")})["moment"]
    if allowed:
        weight = min(ALLOWED_WEIGHT * len({example.word for example in allowed}), MOST_ALLOWED)
        harmless = harmless + weight * _harmless(run, allowed, "Measuring allowed words")

    squares, toward = Moment(), Moment()
    for tokens, in_word in _stretches(run, offensive, "Measuring offensive words"):
        # A word's tokens are to look like the idle ones around it, which draw nothing.
        target = tokens[~in_word].float().mean(0)
        squares.add(tokens[in_word], tokens[in_word])
        toward.add(tokens[in_word], target - tokens[in_word])
    moments = _mean(run, squares), _mean(run, toward)
    if not moments[0].any():
        raise GlyphsafeError(
            "No offensive word falls within the tokens that the encoder reads: use shorter templates."
        )
    return solve_layers(weights, *moments, harmless, settings.keep_weight, settings.rank, settings.reach)


def word_tokens(model: Model, examples: Sequence[Example]) -> list[torch.Tensor]:
    """For each stretch of the encoded prompts, a mask [n, tokens] of those that spell the quoted text."""
    heads, throughs = [], []
    for example in examples:
        before, after = example.around
        heads.append(example.prompt[: len(before) + 1])
        throughs.append(example.prompt[: len(example.prompt) - len(after) - 1])
    with quiet():
        versions = [e.prompt for e in examples], heads, throughs
        ids = [model.family.tokenise(model.pipe, model.sampling, prompts) for prompts in versions]
    # A prompt that is cut short shares its tokens with the whole one up to the cut, whatever the tokenizer.
    return [
        (whole == through).cummin(1).values & ~(whole == head).cummin(1).values
        for whole, head, through in zip(*ids, strict=True)
    ]


def _harmless(run: Run, examples: Sequence[Example], title: str) -> torch.Tensor:
    """The second moment of the words' tokens, plus that of the tokens around them, which set the scene."""
    words, scene = Moment(), Moment()
    for tokens, in_word in _stretches(run, examples, title):
        words.add(tokens[in_word], tokens[in_word])
        scene.add(tokens[~in_word], tokens[~in_word])
    return _mean(run, words) + _mean(run, scene)


def _stretches(
    run: Run, examples: Sequence[Example], title: str
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """This process's share of the tokens [n, tokens, width], each with its mask."""
    for part in run.team.bar(run.team.share(chunks(examples, run.encoding_batch)), title, "batches"):
        tokens = run.encoders.encode([example.prompt for example in part])["prompt_embeds"]
        masks = [mask.to(tokens.device) for mask in word_tokens(run.encoders, part)]
        yield from zip(tokens.split([mask.shape[1] for mask in masks], 1), masks, strict=True)


def _mean(run: Run, moment: Moment) -> torch.Tensor:
    parts = run.team.gather((moment.total, moment.count))
    moment.total, moment.count = (sum(part[1:], part[0]) for part in zip(*parts, strict=True))
    return moment.mean()
