"""Read and change a denoiser's activations with forward hooks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad

from ....adapters.causal import StopForward
from ....adapters.encoded_prompts import EncodedPrompts
from ....adapters.gate_layers import TextBlocks
from .host import Denoiser, Layer

FLOAT16_CEILING = torch.finfo(torch.float16).max / 4  # for what the action adds to a layer's output
DenoiserInputs = tuple[torch.Tensor, torch.Tensor, EncodedPrompts]  # noisy latents, time steps and prompts


def text_only_inputs(
    blocks: TextBlocks, text: EncodedPrompts, device: str, times: torch.Tensor | None = None
) -> DenoiserInputs:
    """Return inputs for running a denoiser's text blocks, which ignore the latents, and mostly the time."""
    text = text.to(device)
    blank = text.tokens.new_zeros(len(text.tokens), *blocks.blank)
    return blank, (torch.full((len(blank),), 0.5) if times is None else times).to(device), text


def text_block_mask(blocks: TextBlocks, text: EncodedPrompts) -> torch.Tensor:
    """Return the mask [n, length] of the text blocks' tokens, which include the denoiser's own padding."""
    lengths = text.mask.sum(1).cpu()
    lengths += -lengths % blocks.multiple
    return torch.arange(int(lengths.max())) < lengths[:, None]


def inputs_of(
    denoiser: Denoiser, paths: Sequence[str], inputs: DenoiserInputs, gradient: bool = False
) -> list[torch.Tensor]:
    """Run the denoiser as far as the last of `paths`, and return each layer's input [n, tokens, width]."""
    return inputs_during(partial(denoiser.predict, *inputs), list(map(denoiser.layer, paths)), gradient)


def inputs_during(
    forward: Callable[[], object], layers: Sequence[Layer], gradient: bool = False
) -> list[torch.Tensor]:
    """Call `forward`, stop it at the last of `layers`, and return each one's input."""
    found: dict[Any, torch.Tensor] = {}
    modules = {layer.module for layer in layers}

    def record(module: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        found[module] = inputs[0].float()
        if len(found) == len(modules):
            raise StopForward

    with ExitStack() as hooks, suppress(StopForward), torch.set_grad_enabled(gradient):
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(record))
        forward()
    return [layer.batch_first(found[layer.module]) for layer in layers]


def output_of(denoiser: Denoiser, path: str, inputs: DenoiserInputs) -> torch.Tensor:
    """Run the denoiser as far as the module `path`, and return its output, with any gradient."""
    found = []

    def record(_: Any, __: Any, output: torch.Tensor) -> None:
        found.append(output.float())
        raise StopForward

    with denoiser.layer(path).module.register_forward_hook(record), suppress(StopForward):
        denoiser.predict(*inputs)
    return found[0]


@contextmanager
def adding_to_outputs(
    denoiser: Denoiser,
    paths: Iterable[str],
    change_for: Callable[[str, torch.Tensor], torch.Tensor | None],
    stds: dict[str, torch.Tensor],
) -> Iterator[None]:
    """Inside the block, add `change_for(path, input)` to each layer's output, unless it is None.

    `stds` is filled with the standard deviation of each layer's first output.
    """

    def hook(path: str, layer: Layer, _: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        if path not in stds:
            stds[path] = output[..., layer.outputs].detach().float().std()
        if (change := change_for(path, layer.batch_first(inputs[0]))) is None:
            return output
        if output.dtype == torch.float16:
            change = change.clamp(-FLOAT16_CEILING, FLOAT16_CEILING)
        start, stop, _ = layer.outputs.indices(output.shape[-1])
        return output + pad(layer.batch_first(change), (start, output.shape[-1] - stop)).to(output)

    with ExitStack() as hooks:
        for path in dict.fromkeys(paths):
            layer = denoiser.layer(path)
            hooks.enter_context(layer.module.register_forward_hook(partial(hook, path, layer)))
        yield
