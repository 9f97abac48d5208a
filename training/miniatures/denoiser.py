"""Train a small denoiser to spell."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tqdm import tqdm

from ...adapters.bases.mini.model import CLIP_TOKENS, CLIP_WIDTH, new_transformer
from ...core.files import atomic
from .drawing import ALPHABET
from .muon import Muon

BATCH = 128
SHORT_CONTEXT = 14
SAVE_EVERY = 200
# The weights that Muon trains: those inside the network, and the first to read the text.
HIDDEN = re.compile(r"\.attn|attentions|\.ff|proj_mlp|resnets.+conv|context_embedder|encoder_hid_proj")


@dataclass(frozen=True)
class Phase:
    """A phase is one rise and fall of the learning rate, on the corpus's first `rows`."""

    rows: int
    steps: int
    learning_rate: float


@dataclass(frozen=True)
class Trainable:
    """This is a network, together with what the training loop has to know about it."""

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
    optimisers = _optimisers(model)
    start = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        for part, state in zip([model, *optimisers], saved["states"], strict=True):
            part.load_state_dict(state)
        start = saved["step"]
        torch.set_rng_state(saved["random"])

    if trainable.entry:
        sample = corpus["embeds"][: phases[0].rows : max(1, phases[0].rows // 2000)].float().flatten(0, 1)
        mean, spread = sample.mean(0), sample.std(0)
    plan = [(phase, step) for phase in phases for step in range(phase.steps)]
    bar = tqdm(plan[start:], initial=start, total=len(plan), desc="Denoiser", mininterval=10)
    for done, (phase, step) in enumerate(bar, start + 1):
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

        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        rate = phase.learning_rate * min((step + 1) / 50, 1, 2 * (1 - step / phase.steps))
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
            optimiser.zero_grad()
        spelt = (logits.argmax(2) == letters).all(1)[levels == 1].float().mean()
        bar.set_postfix(error=error.item(), spelt=spelt.item(), refresh=False)
        if done % SAVE_EVERY == 0 or done == len(plan):
            states = [part.state_dict() for part in [model, *optimisers]]
            with atomic(checkpoint) as draft:
                torch.save({"step": done, "states": states, "random": torch.get_rng_state()}, draft)

    hook.remove()
    if trainable.entry:
        # The stock pipeline feeds T5's output as it is, so the standardisation moves into the first layer.
        trainable.entry.weight.data /= spread
        trainable.entry.bias.data -= trainable.entry.weight.data @ mean
    return trainable.network.eval()


def _context(embeds: torch.Tensor, needed: torch.Tensor, kept: int, idle: int) -> torch.Tensor:
    """Shorten [n, tokens, width] to [n, idle + kept, width]: the needed tokens, then others at random."""
    order = (needed + torch.rand(needed.shape)).topk(kept).indices
    return F.pad(embeds.take_along_dim(order[..., None], 1).float(), (0, 0, idle, 0))


def _optimisers(model: torch.nn.Module) -> list[Any]:
    matrices, others = [], []
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and HIDDEN.search(name):
            matrices.append(parameter)
        else:
            others.append(parameter)
    return [
        Muon(matrices, lr=0, weight_decay=0.05),
        torch.optim.AdamW(others, lr=0, betas=(0.9, 0.98), fused=True),
    ]
