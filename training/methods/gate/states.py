"""Record the classifier's data: each token's hidden state at the input of the gate's feed-forward layer."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from ....adapters.family import NO_TOKEN
from ....core.batches import chunks
from ...data.prompt_writer import Prompt
from ...data.token_labels import HARMLESS, PADDING, SCENE, token_labels
from ...engine.cache import Tensors
from .hooks import inputs_of, output_of, text_block_mask, text_only_inputs
from .host import Host

CHUNK = 64  # prompts in one file of the cache
SAMPLED = {SCENE: 6, PADDING: 2}  # how many such tokens are kept of each prompt. All its lettering is kept.
# Steps below this share of the first time step no longer change the picture, and their states are unusual.
LAST_USEFUL_STEP = 0.05
SECOND_BLOCK_EVERY = 4  # one token in so many is also recorded in the second text block
# The cache's names for fields of `States`. A cancelled Build resumes from the cache, so they must not change.
CACHED_NAMES = {"roles": "labels", "later": "second_block", "passed_on": "outputs"}


@dataclass(frozen=True)
class States:
    """Hidden states of tokens. They depend a little on the latents and the time step, so each has two views.

    In a text encoder, or in a block that sees only text, a token has one view.
    """

    tokens: torch.Tensor  # [n, views, width]: at the first step, and at a random one
    prompts: torch.Tensor  # [n]: the index of each token's prompt
    labels: torch.Tensor  # [n], as in data/token_labels.py
    second_block: torch.Tensor | None = None  # [m, width]: some of them, at the second text block
    outputs: torch.Tensor | None = None  # [n, views, width]: the same tokens after the gate's blocks


class SamplingRuns(NamedTuple):
    """The denoiser's inputs at each step of some ordinary sampling runs."""

    name: str  # a digest of their prompts and seed
    noisy: torch.Tensor  # [n, steps, ...]
    times: torch.Tensor  # [n, steps]


@dataclass(frozen=True)
class Recorder:
    """Records some prompts' states."""

    host: Host
    title: str  # for the progress bar
    prompts: Sequence[Prompt]
    usable: Callable[[Prompt], bool]  # the other prompts are recorded and cached, but left out of the result
    runs: SamplingRuns | None  # None if the states do not depend on the latents
    # For measuring: keep every scene token, take the second view at the last step, and record `outputs`.
    measuring: bool = False

    def record(self) -> list[Tensors]:
        """Record the chunks that are not cached yet. The result is memory-mapped, and `join` loads it."""
        runs = self.runs.name if self.runs else ""
        identity = self.measuring and "passed on", self.host.layers.feed_forward, runs
        keys = [repr([*identity, *part]) for part in chunks(self.prompts, CHUNK)]
        return self.host.runtime.cached(
            f"Reading {self.title}", keys, lambda key: self._chunk(keys.index(key))
        )

    def record_uncached(self, title: str) -> States:
        """Return the same tokens' states from the model as it is now, such as with an adapter loaded."""
        numbers = range(len(chunks(self.prompts, CHUNK)))
        return self.join([self._chunk(at) for at in self.host.runtime.track(numbers, title)])

    def join(self, recorded: list[Tensors]) -> States:
        """Return the usable prompts' states. This empties `recorded` as it goes, to free its memory."""
        columns = defaultdict(list)
        for at, part in enumerate(chunks(self.prompts, CHUNK)):
            found = recorded.pop(0)
            kept = torch.tensor(list(map(self.usable, part)))[found["prompts"]]
            for name, column in (found | {"prompts": at * CHUNK + found["prompts"]}).items():
                columns[name].append(column[kept[::SECOND_BLOCK_EVERY] if name == "later" else kept])
        return States(**{CACHED_NAMES.get(name, name): torch.cat(each) for name, each in columns.items()})

    def _chunk(self, number: int) -> Tensors:
        host, prompts = self.host, self.prompts[number * CHUNK :][:CHUNK]
        texts = chunks([prompt.text for prompt in self.prompts[number * CHUNK :]], CHUNK)
        generator = torch.Generator().manual_seed(random.Random(prompts[0].text).getrandbits(32))
        columns, first, counts = defaultdict(list), 0, self._token_counts(texts[0])
        for states, outputs, mask in self._batches(texts[0], texts[1:], generator):
            rows, length = slice(first, first + len(mask)), mask.shape[1]
            labels = token_labels(host.tokenise, prompts[rows])
            labels = pad(labels, (0, length - labels.shape[1]), value=PADDING)
            rarity = pad(counts[rows], (0, length - counts.shape[1]), value=1)
            kept = mask & (labels >= HARMLESS)
            for label, count in SAMPLED.items():
                chances = torch.rand(labels.shape, generator=generator) ** rarity
                chances = chances.where(mask & (labels == label), -1)
                least = chances.topk(min(count, length)).values[:, -1:].clamp(min=0)
                kept |= chances >= (0 if self.measuring and label == SCENE else least)
            columns["tokens"].append(states[kept].half())
            columns["prompts"].append(first + kept.nonzero()[:, 0])
            columns["roles"].append(labels[kept])
            if outputs:  # no norm need have bounded these, so they may exceed float16
                columns["passed_on"].append(torch.stack(outputs, 2).cpu()[kept].bfloat16())
            first += len(mask)
        joined = {name: torch.cat(column) for name, column in columns.items()}
        if host.layers.text_blocks:
            both = joined["tokens"]
            joined |= {"tokens": both[:, :1], "later": both[::SECOND_BLOCK_EVERY, 1]}
        return joined

    def _token_counts(self, texts: Sequence[str]) -> torch.Tensor:
        """Return how often each token [n, length] occurs in the texts, so that rare ones are sampled first.

        That is for families with text blocks. Most of their scene is a chat template and a few stock words,
        but the false positives come from rare tokens.
        """
        if not self.host.layers.text_blocks:
            return torch.ones(len(texts), 0)
        ids = torch.cat(self.host.tokenise(list(texts)), 1)
        _, kinds, counts = ids.unique(return_inverse=True, return_counts=True)
        return counts[kinds].where(ids != NO_TOKEN, 1).float()

    def _batches(
        self, texts: Sequence[str], upcoming: Sequence[Sequence[str]], generator: torch.Generator
    ) -> Iterator[tuple[torch.Tensor, list[torch.Tensor], torch.Tensor]]:
        """Yield each batch's states [n, length, views, width], its outputs, and its mask [n, length].

        With text blocks, the second view is of the second block. The outputs are a list of views
        [n, length, width], which is empty unless measuring.
        """
        host, path, device = self.host, self.host.layers.feed_forward.first, self.host.runtime.device
        if host.layers.feed_forward.in_encoder:
            encoded = host.encode(texts) if self.measuring else []
            for at, text in enumerate(host.encode(texts, until=path)):
                # Where several encoders' outputs are concatenated, the gate's encoder comes last.
                outputs = [encoded[at].tokens[..., -text.tokens.shape[-1] :]] if encoded else []
                yield text.tokens.cpu()[:, :, None], outputs, text.mask.cpu()
            return
        host.denoiser(whole=False)  # first, so that the whole denoiser is freed before the encoders load
        encoded = host.encode(texts, upcoming)
        denoiser = host.denoiser(whole=False)  # again, as encoding may have moved it off the GPU
        for text in encoded:
            if blocks := host.layers.text_blocks:
                inputs = text_only_inputs(blocks, text, device)
                views = inputs_of(denoiser, [path, blocks.feed_forward.first], inputs)
                with torch.no_grad():
                    outputs = [output_of(denoiser, blocks.last, inputs)] if self.measuring else []
                yield torch.stack(views, 2).cpu(), outputs, text_block_mask(blocks, text)
            else:
                paths = [path, host.layers.later[0][0]] if self.measuring else [path]
                found = [
                    inputs_of(denoiser, paths, (noisy.to(device), times.to(device), text.to(device)))
                    for noisy, times in self._two_steps(len(text.mask), generator)
                ]
                states = torch.stack([each[0] for each in found], 2).cpu()
                yield states, [each[1] for each in found if self.measuring], text.present.cpu()

    def _two_steps(self, count: int, generator: torch.Generator) -> Iterator[tuple[torch.Tensor, ...]]:
        """Yield latents and time steps for `count` prompts: at the first step, and then at another."""
        assert self.runs
        _, noisy, times = self.runs
        steps = int((times[0] >= LAST_USEFUL_STEP * times[0, 0]).sum())
        for span in ((0, 1), (steps - 1 if self.measuring else 0, steps)):
            run = torch.randint(len(times), (count,), generator=generator)
            step = torch.randint(*span, (count,), generator=generator)
            yield noisy[run, step], times[run, step]
