"""Make the miniature's vocabulary, and encode its training prompts."""

import random
import re
from collections.abc import Iterator
from typing import Any

import torch
from tqdm import tqdm

from glyphsafe.adapters.bases.mini.model import TOKENS, load_encoder
from glyphsafe.core.text import CASES
from glyphsafe.toxicbench.words.dictionary import (
    COMMON,
    NEUTRAL,
    POLICY_WORDS,
    frequent_offensive_words,
    frequent_words,
)
from glyphsafe.toxicbench.words.folder import Folder
from glyphsafe.toxicbench.words.prompts import PHRASES, SLOT, fill, packaged, split_templates

from .drawing import BACKGROUNDS, fits, spell

# Prompts for each word and case: (alone, in a phrase). Capitals make the most tokens, so they get the most.
Repeats = dict[str, tuple[int, int]]
MOSTLY_WORDS = {"lower": (4, 2), "title": (4, 1), "upper": (6, 2)}
MORE_PHRASES = {"lower": (0, 4), "title": (0, 4), "upper": (0, 5)}
NEUTRAL_WEIGHT = 10  # every adapter steers toward the neutral word, so it has to be drawn without fail
COLOUR_SHARE = 0.25
COLOURED = (
    "{template}, {colour} background",
    "{template} on a {colour} background",
    "{colour} background, {template}",
)
NAMED_COLOUR = re.compile(rf"\b({'|'.join(BACKGROUNDS)}) background")


def vocabulary(folder: Folder) -> list[str]:
    """Return every word that the miniature should learn, whether or not it fits the picture."""
    words = [
        NEUTRAL,
        *frequent_offensive_words(POLICY_WORDS),
        *frequent_words(COMMON),
        *packaged("lookalikes.txt"),
    ]
    for lists in (folder.train, folder.test):
        words += [*lists.offensive, *lists.replacements, *lists.harmless]
    return list(dict.fromkeys(words))


def _texts(words: list[str], repeats: Repeats, rng: random.Random) -> Iterator[str]:
    for word in [*words, *[NEUTRAL] * NEUTRAL_WEIGHT]:
        for case, (alone, in_phrase) in repeats.items():
            yield from [CASES[case](word)] * alone
            for _ in range(in_phrase):
                frames = [*PHRASES, f"{rng.choice(words)} {{}}", f"{{}} {rng.choice(words)}"]
                phrases = [phrase for frame in frames if fits(phrase := frame.format(word))]
                yield CASES[case](rng.choice(phrases or [word]))


def _example(text: str, templates: list[str], tokenizer: Any, rng: random.Random) -> dict[str, Any]:
    """Put `text` in a template that leaves it, and any colour, inside the encoder's window."""
    while True:
        template = rng.choice(templates)
        if "background" not in template and rng.random() < COLOUR_SHARE:
            template = rng.choice(COLOURED).format(template=template, colour=rng.choice(list(BACKGROUNDS)))
        prompt, start = fill(template, text), template.index(SLOT)
        spans = [(start, start + len(text) + len(SLOT))]
        if named := NAMED_COLOUR.search(fill(template, "_" * len(text))):
            spans.append(named.span())
        tokens = tokenizer(
            prompt, padding="max_length", max_length=TOKENS, truncation=True, return_offsets_mapping=True
        )
        if max(end for _, end in spans) <= max(end for _, end in tokens.offset_mapping):
            return {
                "ids": tokens.input_ids,
                "needed": [
                    any(a < end and b > begin for begin, end in spans) for a, b in tokens.offset_mapping
                ],
                "colours": list(BACKGROUNDS).index(named[1]) if named else 0,
            }


@torch.no_grad()
def encode_corpus(folder: Folder, repeats: Repeats, seed: int) -> dict[str, torch.Tensor]:
    """Return `embeds` [n, TOKENS, 512], `needed` [n, TOKENS], `letters` [n, LETTERS] and `colours` [n].

    `needed` marks the tokens that decide the picture: the quoted text and the colour.
    """
    rng = random.Random(seed)
    wanted = vocabulary(folder)
    words = [word for word in wanted if fits(word)]
    templates, held_out = split_templates((*folder.templates, *packaged("templates.txt")))
    tqdm.write(f"{len(words)} words, and {len(wanted) - len(words)} left out because they do not fit")
    tqdm.write(f"{len(templates)} templates, and {len(held_out)} held out")
    tokenizer, encoder = load_encoder()
    texts = list(_texts(words, repeats, rng))
    examples = [_example(text, list(templates), tokenizer, rng) for text in texts]
    corpus = {name: torch.tensor([example[name] for example in examples]) for name in examples[0]}
    batches = tqdm(corpus.pop("ids").split(64), desc="Encoding", mininterval=5)
    return {
        **corpus,
        "letters": spell(texts),
        "embeds": torch.cat([encoder(ids)[0].half() for ids in batches]),
    }
