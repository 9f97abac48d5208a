"""A `Host` is a model as the gate's stages see it, whether diffusers or ComfyUI runs it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch.nn.functional import pad

from ....adapters.encoded_prompts import EncodedPrompts
from ....adapters.gate_layers import FeedForward, TextBlocks
from ....core.distributed import ProcessGroup
from ...engine.cache import Cache, Tensors

CEILING = torch.finfo(torch.float16).max / 4  # for what the action adds to a layer's output in float16


def activation_of(layer: FeedForward) -> str:
    """Return transformers' name for the activation in a denoiser's feed-forward layer."""
    return "silu" if layer.values else "gelu_pytorch_tanh"


class Layer(NamedTuple):
    """A layer is a linear module, or some of the outputs of one that fuses several layers."""

    module: Any
    outputs: slice = slice(None)


class Denoiser(Protocol):
    def layer(self, path: str) -> Layer: ...

    def predict(self, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts) -> torch.Tensor: ...

    def record_runs(self, text: EncodedPrompts, seeds: Sequence[int]) -> Tensors:
        """Sample, and return what `predict` was given: `noisy` [n, steps, ...] and `times` [n, steps]."""


class Learner(Protocol):
    """This is what `Host.learn` trains. The methods are those of a training run's `Objective`."""

    parameters: list[torch.Tensor]

    def batch(self, step: int) -> Sequence[Any]: ...

    def loss(self, items: Sequence[Any]) -> torch.Tensor: ...


class Host(Protocol):
    """The stages ask for the text encoders and the whole denoiser in turn, so a host need not hold both."""

    device: str
    dtype: torch.dtype  # that the denoiser computes in
    cache: Cache
    learns: bool  # whether it can run a backward pass through the denoiser
    processes: ProcessGroup
    feed_forward: FeedForward
    text_blocks: TextBlocks | None  # if the family has them, `denoiser` need run no further than their end
    activation: str  # between its two halves, by transformers' name
    later: Sequence[tuple[str, str]]  # the paths that make the prompt's keys and values in each later block
    encoding_batch: int  # prompts that go through the encoders and the opening together
    micro_batch: int  # prompts that go through the whole denoiser together

    def tokenise(self, prompts: list[str]) -> list[torch.Tensor]:
        """Return the ids [n, length] behind `encode`'s tokens, with a tensor for each tokenizer's segment."""

    def expect(self, prompts: Sequence[str]) -> None:
        """Say which prompts `encode` may be asked for next, so that a host can encode them together."""

    def encode(self, prompts: list[str]) -> EncodedPrompts: ...

    def denoiser(self) -> Denoiser: ...

    def opening(self) -> Denoiser:
        """Return a denoiser that need only run into its second block, and can be used beside `encode`."""

    def loaded(self, file: Path) -> AbstractContextManager[None]:
        """Load an adapter's file as a user would. Inside the block, `encode` and `opening` run with it."""

    def free_encoders(self) -> None:
        """Make room for the stages that need no text encoder."""

    def algebra_device(self) -> str:
        """Make room for the last stages, which run no model but need float64, and return their device."""

    def weights(self, path: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a layer's weight, and its bias or else zeros, in float32 and in main memory."""

    def cached(self, title: str, jobs: Sequence[Any], make: Callable[[Any], Tensors]) -> list[Tensors]:
        """Return `make(job)` for each job, unless it is cached. `make` uses `encode` and `opening`."""

    def learn(self, learner: Learner, name: str) -> None:
        """Train the learner's parameters through the denoiser. `name` names the checkpoint."""

    def tracked(self, steps: range, title: str) -> Iterator[int]:
        """Yield the steps, and show the progress."""


class _Reached(Exception):
    """This ends a forward pass that has gone far enough."""


def alone(host: Host, text: EncodedPrompts) -> tuple[torch.Tensor, torch.Tensor, EncodedPrompts]:
    """Return the denoiser's arguments for running its text blocks, which ignore the picture and the time."""
    assert host.text_blocks
    text = text.to(host.device)
    blank = text.tokens.new_zeros(len(text.tokens), *host.text_blocks.blank)
    return blank, torch.full((len(blank),), 0.5, device=host.device), text


def refined_mask(blocks: TextBlocks, text: EncodedPrompts) -> torch.Tensor:
    """Return the mask [n, length] of the text blocks' tokens, which include the denoiser's own padding."""
    lengths = text.mask.sum(1).cpu()
    lengths += -lengths % blocks.multiple
    return torch.arange(int(lengths.max())) < lengths[:, None]


def inputs_of(
    denoiser: Denoiser, paths: Sequence[str], noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts
) -> list[torch.Tensor]:
    """Run the denoiser no further than the last of `paths`, and return each one's input."""
    return inputs_during(lambda: denoiser.predict(noisy, times, text), list(map(denoiser.layer, paths)))


def output_of(
    denoiser: Denoiser, path: str, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts
) -> torch.Tensor:
    """Run the denoiser no further than the module `path`, and return its output, with any gradient."""
    found = []

    def record(_: Any, __: Any, output: torch.Tensor) -> None:
        found.append(output.float())
        raise _Reached

    with denoiser.layer(path).module.register_forward_hook(record), suppress(_Reached):
        denoiser.predict(noisy, times, text)
    return found[0]


def inputs_during(work: Callable[[], object], layers: Sequence[Layer]) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def record(_: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        found.append(inputs[0].float())
        if len(found) == len(layers):
            raise _Reached

    hooks = [layer.module.register_forward_pre_hook(record) for layer in layers]
    with removed(hooks), suppress(_Reached), torch.no_grad():
        work()
    return found


@contextmanager
def adding(denoiser: Denoiser, paths: Iterable[str], hook: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Let `hook(path, outputs, module, inputs, output)` replace each layer's output until the block ends."""
    layers = {path: denoiser.layer(path) for path in paths}
    with removed(
        [module.register_forward_hook(partial(hook, path, at)) for path, (module, at) in layers.items()]
    ):
        yield


def added(output: torch.Tensor, outputs: slice, change: torch.Tensor) -> torch.Tensor:
    """Return a module's output, with `change` added to the part that belongs to one `Layer`."""
    start, stop, _ = outputs.indices(output.shape[-1])
    change = change.clamp(-CEILING, CEILING) if output.dtype == torch.float16 else change
    return output + pad(change, (start, output.shape[-1] - stop)).to(output)


@contextmanager
def removed(hooks: Sequence[AbstractContextManager[Any]]) -> Iterator[None]:
    """Remove the hooks when the block ends."""
    with ExitStack() as stack:
        for hook in hooks:
            stack.push(hook)
        yield
