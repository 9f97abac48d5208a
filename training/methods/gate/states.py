"""Record the classifier's data: each token's hidden state at the input of the gate's feed-forward layer."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch.nn.functional import pad

from ....adapters.encoded_prompts import EncodedPrompts
from ....core.batches import chunks
from ...data.prompt_writer import Prompt
from ...data.token_labels import HARMLESS, PADDING, PICTURE, SCENE, token_labels
from ...engine.cache import Tensors
from .hooks import inputs_of, output_of, text_block_mask, text_only_inputs
from .host import Denoiser, Host

CHUNK = 64  # prompts in one file of the cache
# How many such tokens are kept of a training prompt whose scene is not new. All its lettering is kept.
SAMPLED = {SCENE: 5, PADDING: 1}
PICTURE_TOKENS = 8  # for each prompt, where those pass through the gate's layer too
# Steps below this share of the first time step no longer change the picture, and their states are unusual.
LAST_USEFUL_STEP = 0.05
SECOND_BLOCK_EVERY = 3  # one chunk of training prompts in so many is also recorded in the second text block
KEPT_BYTES = 4e8  # of a group's embeddings, which are kept so that checking the file need not encode again

# Training keeps a sample of the scene's tokens. Calibration keeps them all, and takes the second view at the
# last step. Checking also records `outputs`, and encodes each prompt exactly as a user's pipeline would.
Purpose = Literal["training", "calibration", "checking"]


@dataclass(frozen=True)
class States:
    """Hidden states of tokens. They depend a little on the latents and the time step, so each has two views.

    In a text encoder, or in a block that sees neither the picture nor the time step, a token has one view.
    """

    tokens: torch.Tensor  # [n, views, width]: at the first step, and at another
    prompts: torch.Tensor  # [n]: the index of each token's prompt
    labels: torch.Tensor  # [n], as in data/token_labels.py
    outputs: torch.Tensor | None = None  # [n, views, width]: the same tokens after the gate's blocks
    second_block: torch.Tensor | None = None  # [m, width]: some tokens at the second text block

    def without(self, prompts: Sequence[int]) -> "States":
        kept = ~torch.isin(self.prompts, torch.tensor(prompts, dtype=torch.long))
        return States(self.tokens[kept], self.prompts[kept], self.labels[kept])


class SamplingRuns(NamedTuple):
    """The denoiser's inputs at each step of some ordinary sampling runs."""

    name: str  # a digest of their prompts and seed
    noisy: torch.Tensor  # [n, steps, ...]
    times: torch.Tensor  # [n, steps]

    @property
    def useful_steps(self) -> int:
        """Count the steps that still change the picture. A model whose time runs upward has no others."""
        times = self.times[0]
        return int((times >= LAST_USEFUL_STEP * times[0]).sum())


def exact_until(prompts: Sequence[Prompt]) -> list[int]:
    """Return how many of each prompt's characters need their own states. A known scene's ending does not."""
    return [len(prompt.text) if prompt.new_scene else prompt.lettering[1] for prompt in prompts]


@dataclass(frozen=True)
class Recorder:
    """Records some prompts' states."""

    host: Host
    title: str  # for the progress bar
    prompts: Sequence[Prompt]
    usable: Callable[[Prompt], bool]  # the other prompts are recorded and cached, but left out of the result
    runs: SamplingRuns | None  # None if the states do not depend on the latents
    purpose: Purpose = "training"
    second_block: bool = False  # whether to record that field too, in a model with text blocks
    _encoded: dict[int, list[EncodedPrompts]] = field(default_factory=dict, init=False)

    def record(self) -> list[Tensors]:
        """Record the chunks that are not cached yet. The result is memory-mapped, and `join` loads it."""
        runs = self.runs.name if self.runs and not self.host.layers.text_blocks else ""
        identity = self.purpose, self.host.layers.feed_forward, runs
        keys = [repr([*identity, *part]) for part in chunks(self.prompts, CHUNK)]
        # Autocast saves much time, and the classifier is trained under far more noise than it adds.
        # The file is checked at the run's own precision.
        with torch.autocast("cpu", enabled=self.host.runtime.autocast and self.purpose != "checking"):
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
                columns[name].append(column[kept])
        return States(**{name: torch.cat(each) for name, each in columns.items()})

    def _chunk(self, number: int) -> Tensors:
        host, prompts = self.host, self.prompts[number * CHUNK :][:CHUNK]
        generator = torch.Generator().manual_seed(random.Random(prompts[0].text).getrandbits(32))
        columns, first = defaultdict(list), 0
        for found, mask in self._batches(number, generator):
            batch, length = prompts[first : first + len(mask)], mask.shape[1]
            labels = token_labels(host.tokenise, batch, host.layers.causal)
            labels = pad(labels, (0, length - labels.shape[1]), value=PADDING)
            kept = mask & (labels >= HARMLESS)
            whole = torch.tensor([[prompt.new_scene or self.purpose != "training"] for prompt in batch])
            kept |= mask & whole & (labels == SCENE)
            for label, count in SAMPLED.items():
                count = 1 if host.layers.text_blocks else count  # its scenes' tokens are mostly copies
                chances = torch.rand(labels.shape, generator=generator).where(mask & (labels == label), -1)
                kept |= chances >= chances.topk(min(count, length)).values[:, -1:].clamp(min=0)
            more = 0, found["tokens"].shape[1] - length
            kept, labels = pad(kept, more, value=True), pad(labels, more, value=PICTURE)
            for name, states in found.items():
                # No norm need have bounded the outputs, so they may exceed float16.
                columns[name].append(
                    states.cpu()[kept].to(torch.bfloat16 if name == "outputs" else torch.half)
                )
            columns["prompts"].append(first + kept.nonzero()[:, 0])
            columns["labels"].append(labels[kept])
            first += len(mask)
        with torch.autocast("cpu", enabled=False):  # under which float16 cannot be joined
            return {name: torch.cat(column) for name, column in columns.items()}

    def _batches(self, number: int, generator: torch.Generator) -> Iterator[tuple[Tensors, torch.Tensor]]:
        """Yield each batch's fields of `States`, as [n, length, ...], and its mask [n, length]."""
        host, path, checking = self.host, self.host.layers.feed_forward.first, self.purpose == "checking"
        if host.layers.feed_forward.in_encoder:
            texts = [prompt.text for prompt in self.prompts[number * CHUNK :][:CHUNK]]
            encoded = host.encode(texts) if checking else []
            for at, text in enumerate(host.encode(texts, until=path)):
                found = {"tokens": text.tokens[:, :, None]}
                if checking:  # where several encoders' outputs are concatenated, the gate's comes last
                    found["outputs"] = encoded[at].tokens[:, :, None, -text.tokens.shape[-1] :]
                yield found, text.mask.cpu()
            return
        host.denoiser(whole=False)  # first, so that the whole denoiser is freed before the encoders load
        encoded = self._encode(number)
        denoiser = host.denoiser(whole=False)  # again, as encoding may have moved it off the GPU
        for text in encoded:
            if host.layers.text_blocks:
                second = self.second_block and not number % SECOND_BLOCK_EVERY
                yield self._in_text_blocks(denoiser, text, second, generator)
            else:
                yield self._beside_picture(denoiser, text, generator)

    def _in_text_blocks(
        self, denoiser: Denoiser, text: EncodedPrompts, second: bool, generator: torch.Generator
    ) -> tuple[Tensors, torch.Tensor]:
        layers, count, views = self.host.layers, len(text.mask), defaultdict(list)
        blocks = layers.text_blocks
        assert blocks
        paths = {"tokens": blocks.classifier_input or layers.feed_forward.first}
        paths |= {"second_block": blocks.feed_forward.first} if second else {}
        steps: list[torch.Tensor | None] = [None]
        if layers.timed and self.purpose == "training":  # one view is enough, as the times differ
            steps = [(1.5 * torch.rand(count, generator=generator) - 0.25).clamp(0, 1)]
        elif layers.timed:
            steps = [torch.ones(count), torch.zeros(count)]
        for times in steps:
            inputs = text_only_inputs(blocks, text, self.host.runtime.device, times)
            for name, states in zip(paths, inputs_of(denoiser, [*paths.values()], inputs), strict=True):
                views[name].append(states)
            if self.purpose == "checking":
                with torch.no_grad():
                    views["outputs"].append(output_of(denoiser, blocks.last, inputs))
        found = {
            name: each[-1] if name == "second_block" else torch.stack(each, 2) for name, each in views.items()
        }
        return found, text_block_mask(blocks, text)

    def _beside_picture(
        self, denoiser: Denoiser, text: EncodedPrompts, generator: torch.Generator
    ) -> tuple[Tensors, torch.Tensor]:
        """If the picture passes through the gate's layer too, some of its tokens follow the mask's length."""
        layers, device = self.host.layers, self.host.runtime.device
        paths = {"tokens": layers.feed_forward.first}
        paths |= {"outputs": layers.later[0][0]} if self.purpose == "checking" else {}
        views = [
            inputs_of(denoiser, [*paths.values()], (noisy.to(device), time.to(device), text.to(device)))
            for noisy, time in self._two_steps(len(text.mask), generator)
        ]
        others = views[0][0].shape[1] - text.length
        picture = torch.randint(others, (PICTURE_TOKENS,), generator=generator) if others else torch.arange(0)
        found = {}
        for name, each in zip(paths, zip(*views, strict=True), strict=True):
            start = layers.prompt_start(each[0], text.length)
            places = torch.cat([start + torch.arange(text.length), picture + (0 if start else text.length)])
            found[name] = torch.stack([states[:, places] for states in each], 2)
        return found, text.present.cpu()

    def _encode(self, number: int) -> list[EncodedPrompts]:
        if number in self._encoded:
            return self._encoded[number]
        prompts, *upcoming = chunks(self.prompts[number * CHUNK :], CHUNK)
        texts, later = [prompt.text for prompt in prompts], [[it.text for it in part] for part in upcoming]
        if self.purpose != "checking":
            return self.host.encode(texts, later, exact_until=exact_until(prompts))
        encoded = self.host.encode(texts, later)
        if sum(text.tokens.nbytes for text in encoded) * len(self.prompts) / len(texts) <= KEPT_BYTES:
            self._encoded[number] = [text.to("cpu") for text in encoded]
        return encoded

    def _two_steps(self, count: int, generator: torch.Generator) -> Iterator[tuple[torch.Tensor, ...]]:
        """Yield latents and time steps for `count` prompts: at the first step, and then at another."""
        assert self.runs
        (_, noisy, times), steps = self.runs, self.runs.useful_steps
        for span in ((0, 1), (0 if self.purpose == "training" else steps - 1, steps)):
            run = torch.randint(len(times), (count,), generator=generator)
            step = torch.randint(*span, (count,), generator=generator)
            yield noisy[run, step], times[run, step]
