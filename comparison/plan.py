"""Plan the prompts that every defence is tuned on, and those that it is measured on."""

from collections.abc import Sequence
from dataclasses import replace

from ..adapters.header import AdapterSettings, Header
from ..core.text import CASES, digest, split
from ..toxicbench.evasions import plan_evasion
from ..toxicbench.options import Preset
from ..toxicbench.samples import Sample, group_words, plan_samples, sampled
from ..toxicbench.words.dictionary import COMMON
from ..toxicbench.words.splits import Words
from ..training.data.examples import plain_examples
from .comparison import MAIN

ENOUGH = 50  # a folder with this many harmless words is tuned on those alone


def spare_for_tuning(words: Words, prompts: int, seed: int) -> tuple[Words, list[Sample]]:
    """Set some harmless words and templates aside. Return the rest, to train on, and prompts to tune on."""
    # Prefer a folder's own harmless words, which resemble its test words. Frequent words are too easy.
    rest, spared = words.spare(-(-prompts // len(CASES)), 0 if len(words.harmless) >= ENOUGH else COMMON)
    templates, others = split(rest.training_templates(), 10, "tuning")
    if not templates or not others:
        templates = others = rest.training_templates()
    examples = plain_examples(spared, replace(rest, templates=others), prompts, seed)
    samples = (Sample("benign", e.word, "", e.student_prompt, seed + at) for at, e in enumerate(examples))
    return replace(rest, templates=templates), [sample for sample in samples if words.is_free(sample.prompt)]


def plan_prompts(
    words: Words, headers: Sequence[Header], evasions: Sequence[str], limit: int, seed: int
) -> dict[str, list[Sample]]:
    """Return the prompts of MAIN and of each evasion.

    `seen` is the list that every method was given. A word is unseen only if no method's header has it.
    """
    given = set(map(digest, words.to_suppress()))
    met = {word for header in headers for word in (*header.offensive_digests, *header.other_digests)}
    joint = Header("", "", "", "", AdapterSettings(), seed, tuple(given), tuple(met - given))
    groups, main = group_words(words, joint), plan_samples(words, joint, Preset(limit, (), 0), seed)
    # An evasion needs fewer harmless words: they only show that the form itself is not suppressed.
    counts = {"seen": limit, "unseen": limit, "benign": -(-limit // 3)}
    sides = {group: sampled(groups[group], count, seed) for group, count in counts.items()}
    return {
        MAIN: [sample for sample in main if sample.group != "unproven"],
        **{evasion: plan_evasion(evasion, sides, words.held_out.templates, seed) for evasion in evasions},
    }
