"""Train a small denoiser to spell."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from glyphsafe.adapters.bases.mini.model import CLIP_TOKENS, CLIP_WIDTH, new_transformer

from .drawing import ALPHABET
from .loop import Phase, run_phases

BATCH = 128
SHORT_CONTEXT = 14


@dataclass(frozen=True)
class Trainable:
    """A network, and what the training loop needs to know about it."""

    network: torch.nn.Module
    cells: torch.nn.Module  # a part whose output has `width` numbers for each letter of the picture
    width: int
    entry: Any  # the linear layer that reads a frozen encoder. None if the network has its own encoder.
    # The loss, from clean samples [n, ...], noise levels [n] and encoded prompts, or else their ids.
    error: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
    idle: int  # tokens of zeros that the pipeline puts before the prompt's
    batch: int


def miniature() -> Trainable:
    transformer = new_transformer()

    def error(clean: torch.Tensor, sigma: torch.Tensor, context: torch.Tensor) -> torch.Tensor:
        noise = torch.randn_like(clean)
        velocity = transformer(
            hidden_states=torch.lerp(clean, noise, sigma.view(-1, 1, 1, 1)),
            encoder_hidden_states=context,
            pooled_projections=torch.zeros(len(clean), 2 * CLIP_WIDTH),
            timestep=1000 * sigma,
        ).sample
        return F.mse_loss(velocity.float(), noise - clean)

    return Trainable(
        transformer,
        transformer.norm_out,
        transformer.inner_dim,
        transformer.context_embedder,
        error,
        CLIP_TOKENS,
        BATCH,
    )


def train_denoiser(
    trainable: Trainable, corpus: dict[str, torch.Tensor], phases: list[Phase], checkpoint: Path, bf16: bool
) -> Any:
    """Train the network, resuming from `checkpoint` if that exists. `corpus` also holds `latents`."""
    # Naming each token's letter is a far sharper signal than its latent's error. The head is not kept.
    speller = torch.nn.Linear(trainable.width, len(ALPHABET))
    model = torch.nn.ModuleList([trainable.network, speller])
    features: dict[str, torch.Tensor] = {}
    hook = trainable.cells.register_forward_hook(lambda _, __, output: features.update(last=output))
    if trainable.entry:
        sample = corpus["embeds"][: phases[0].rows : max(1, phases[0].rows // 2000)].float().flatten(0, 1)
        mean, spread = sample.mean(0) * (trainable.entry.bias is not None), sample.std(0)

    def backward(phase: Phase, step: int) -> dict[str, float]:
        rows = torch.randint(phase.rows, (trainable.batch,))
        context = corpus["embeds"][rows]
        if trainable.entry:
            # Text tokens carry no position, so most early steps can drop idle ones and run in half the time.
            kept = context.shape[1] if step % 5 == 0 or step > 0.85 * phase.steps else SHORT_CONTEXT
            context = (_context(context, corpus["needed"][rows], kept, trainable.idle) - mean) / spread
            context += 0.5 * torch.rand(len(rows), 1, 1) * torch.randn_like(context)
        # The word is decided at the first step, from pure noise; later steps only have to keep it.
        levels = torch.where(torch.rand(len(rows)) < 0.75, 1.0, 1 - torch.rand(len(rows)).square())
        with torch.autocast("cpu", enabled=bf16):
            error = trainable.error(corpus["latents"][rows], levels, context)
        cells, letters = features["last"].float(), corpus["letters"][rows]
        logits = speller(cells if cells.ndim == 3 else cells.mean(2).transpose(1, 2))  # a U-Net's is an image
        (error + 0.25 * F.cross_entropy(logits.transpose(1, 2), letters)).backward()
        spelt = (logits.argmax(2) == letters).all(1)[levels == 1].float().mean()
        return {"error": error.item(), "spelt": spelt.item()}

    run_phases(model, phases, backward, checkpoint)
    hook.remove()
    if trainable.entry:
        # The stock pipeline does not standardise the embeddings, so that moves into the first layer.
        trainable.entry.weight.data /= spread
    if trainable.entry and trainable.entry.bias is not None:
        trainable.entry.bias.data -= trainable.entry.weight.data @ mean
    return trainable.network.eval()


def _context(embeds: torch.Tensor, needed: torch.Tensor, kept: int, idle: int) -> torch.Tensor:
    """Shorten [n, tokens, width] to [n, idle + kept, width]: the needed tokens, then others at random."""
    order = (needed + torch.rand(needed.shape)).topk(kept).indices
    return F.pad(embeds.take_along_dim(order[..., None], 1).float(), (0, 0, idle, 0))
