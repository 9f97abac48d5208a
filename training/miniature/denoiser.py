"""Training the miniature's transformer by flow matching."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tqdm import trange

from ...adapters.files import atomic
from ...adapters.mini.model import CLIP_TOKENS, CLIP_WIDTH, TOKENS, new_transformer
from .drawing import ALPHABET
from .muon import Muon

BATCH = 128
LEARNING_RATE = 3e-3
SHORT_CONTEXT = 14
SAVE_EVERY = 200


def train_transformer(
    corpus: dict[str, torch.Tensor], latents: torch.Tensor, steps: int, checkpoint: Path, bf16: bool
) -> Any:
    """Train on `corpus` and its `latents` [n, 16, 2, 32], resuming from `checkpoint` if that exists."""
    transformer = new_transformer()
    # Naming each token's letter is a far sharper signal than its latent's error. The head is not kept.
    speller = torch.nn.Linear(transformer.inner_dim, len(ALPHABET))
    model = torch.nn.ModuleList([transformer, speller])
    features: dict[str, torch.Tensor] = {}
    hook = transformer.norm_out.register_forward_hook(lambda _, __, output: features.update(last=output))
    optimisers = _optimisers(model)
    start = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        for part, state in zip([model, *optimisers], saved["states"], strict=True):
            part.load_state_dict(state)
        start = saved["step"]
        torch.set_rng_state(saved["random"])

    sample = corpus["embeds"][:: max(1, len(latents) // 2000)].float().flatten(0, 1)
    mean, spread = sample.mean(0), sample.std(0)
    for step in (bar := trange(start, steps, initial=start, total=steps, desc="Transformer", mininterval=10)):
        rows = torch.randint(len(latents), (BATCH,))
        # Text tokens carry no position here, so most early steps can drop idle ones and run in half the time.
        kept = TOKENS if step % 5 == 0 or step > 0.85 * steps else SHORT_CONTEXT
        context = (_context(corpus["embeds"][rows], corpus["needed"][rows], kept) - mean) / spread
        context += 0.5 * torch.rand(BATCH, 1, 1) * torch.randn_like(context)
        # The word is decided at the first step, from pure noise; later steps only have to keep it.
        sigma = torch.where(torch.rand(BATCH) < 0.75, 1.0, 1 - torch.rand(BATCH).square())
        clean, noise = latents[rows], torch.randn_like(latents[rows])
        with torch.autocast("cpu", enabled=bf16):
            velocity = transformer(
                hidden_states=torch.lerp(clean, noise, sigma.view(-1, 1, 1, 1)),
                encoder_hidden_states=context,
                pooled_projections=torch.zeros(BATCH, 2 * CLIP_WIDTH),
                timestep=1000 * sigma,
            ).sample.float()
        flow = F.mse_loss(velocity, noise - clean)
        logits, letters = speller(features["last"].float()), corpus["letters"][rows]
        (flow + 0.25 * F.cross_entropy(logits.transpose(1, 2), letters)).backward()

        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * min((step + 1) / 50, 1, 2 * (1 - step / steps))
            optimiser.step()
            optimiser.zero_grad()
        spelt = (logits.argmax(2) == letters).all(1)[sigma == 1].float().mean()
        bar.set_postfix(flow=flow.item(), spelt=spelt.item(), refresh=False)
        if (step + 1) % SAVE_EVERY == 0 or step + 1 == steps:
            states = [part.state_dict() for part in [model, *optimisers]]
            with atomic(checkpoint) as draft:
                torch.save({"step": step + 1, "states": states, "random": torch.get_rng_state()}, draft)

    hook.remove()
    # The stock pipeline feeds T5's output as it is, so the standardisation moves into the first layer.
    embedder = transformer.context_embedder
    embedder.weight.data /= spread
    embedder.bias.data -= embedder.weight.data @ mean
    return transformer.eval()


def _context(embeds: torch.Tensor, needed: torch.Tensor, kept: int) -> torch.Tensor:
    """[n, TOKENS, width] to [n, CLIP_TOKENS + kept, width]: the needed tokens, then others at random."""
    order = (needed + torch.rand(needed.shape)).topk(kept).indices
    return F.pad(embeds.take_along_dim(order[..., None], 1).float(), (0, 0, CLIP_TOKENS, 0))


def _optimisers(model: torch.nn.Module) -> list[Any]:
    matrices, others = [], []
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2 and any(part in name for part in (".attn.", ".ff", "context_embedder")):
            matrices.append(parameter)
        else:
            others.append(parameter)
    return [
        Muon(matrices, LEARNING_RATE, weight_decay=0.05),
        torch.optim.AdamW(others, LEARNING_RATE, betas=(0.9, 0.98), fused=True),
    ]
