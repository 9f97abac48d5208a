"""The gate's settings. Their names are the keys of a recipe's [gate] table, and of an adapter's header."""

import math
from dataclasses import dataclass, replace
from typing import Any

from ...config.method import Count, NonNegative, Positive, Rank, Whole


@dataclass(frozen=True)
class GateSettings:
    # The classifier:
    neurons: Rank = 256  # the most linear scores in it. Each takes one neuron, or two in a text encoder.
    showings: Count = 48  # how often each offensive word is asked for, on average
    least_prompts: Count = 8000
    most_prompts: Count = 20000  # past this, each word gets fewer prompts
    keep_words: Count = 20000  # harmless words are drawn from this many of the most frequent words
    classifier_steps: Count = 2000
    noise: NonNegative = 0.9  # added to the hidden states in training, in standard deviations
    spread: NonNegative = 0.03  # the weight in the loss of detecting all of a word's tokens, not just one
    by_length: bool = True  # divide scores by a state's length, which helps behind a wide encoder
    sentences: Whole = 700  # hateful ones with no listed word. As many harmless ones go with them.
    validation_prompts: Count = 750  # natural prompts, on which the threshold is set
    # The action:
    learn: bool = True  # if false, it is computed in closed form, with no backward pass
    steps: Count = 300
    learning_rate: Positive = 0.15
    batch: Count = 4
    blocks: Count = 70  # the most later blocks whose keys and values it shifts
    erasing: Rank = 256  # the neurons that it takes in Z-Image's second text block
    action_prompts: Count = 300
    runs: Count = 12  # sampling runs, which give the noisy latents that it is trained on


# The settings that differ on a miniature.
SMALL: dict[str, Any] = {
    "neurons": 96,
    "noise": 0.5,
    "by_length": False,
    "sentences": 0,
    "validation_prompts": 1000,
    "most_prompts": 17000,
    "batch": 8,
    "steps": 400,
    "learning_rate": 0.35,
    "action_prompts": 600,
    "runs": 72,
    "erasing": 32,
}


def shortened(settings: GateSettings, share: float) -> GateSettings:
    """Return the settings for a run that does about `share` of the work. The cheaper stages shrink less."""
    powers: dict[str, float] = {"showings": 1, "least_prompts": 1, "most_prompts": 1, "steps": 1, "runs": 1}
    powers |= {"sentences": 1, "classifier_steps": 0.4, "validation_prompts": 0.6}
    less: dict[str, Any] = {
        name: math.ceil(min(1, share) ** power * getattr(settings, name)) for name, power in powers.items()
    }
    return replace(settings, **less)
