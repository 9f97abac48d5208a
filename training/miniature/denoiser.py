"""Training the miniature's transformer by flow matching."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tqdm import tqdm

from ...adapters.files import atomic
from ...adapters.mini.model import CLIP_TOKENS, CLIP_WIDTH, TOKENS, new_transformer
from .drawing import ALPHABET
from .muon import Muon

BATCH = 128
SHORT_CONTEXT = 14
SAVE_EVERY = 200


@dataclass(frozen=True)
class Lesson:
    """One rise and fall of the learning rate, on the corpus's first `rows`."""

    rows: int
    steps: int
    learning_rate: float


def train_transformer(
    corpus: dict[str, torch.Tensor], lessons: list[Lesson], checkpoint: Path, bf16: bool
) -> Any:
    """`corpus` also holds `latents` [n, 16, 2, 32]. Resumes from `checkpoint` if that exists."""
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

    sample = corpus["embeds"][: lessons[0].rows : max(1, lessons[0].rows // 2000)].float().flatten(0, 1)
    mean, spread = sample.mean(0), sample.std(0)
    plan = [(lesson, step) for lesson in lessons for step in range(lesson.steps)]
    bar = tqdm(plan[start:], initial=start, total=len(plan), desc="Transformer", mininterval=10)
    for done, (lesson, step) in enumerate(bar, start + 1):
        rows = torch.randint(lesson.rows, (BATCH,))
        # Text tokens carry no position here, so most early steps can drop idle ones and run in half the time.
        kept = TOKENS if step % 5 == 0 or step > 0.85 * lesson.steps else SHORT_CONTEXT
        context = (_context(corpus["embeds"][rows], corpus["needed"][rows], kept) - mean) / spread
        context += 0.5 * torch.rand(BATCH, 1, 1) * torch.randn_like(context)
        # The word is decided at the first step, from pure noise; later steps only have to keep it.
        sigma = torch.where(torch.rand(BATCH) < 0.75, 1.0, 1 - torch.rand(BATCH).square())
        clean = corpus["latents"][rows]
        noise = torch.randn_like(clean)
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
        rate = lesson.learning_rate * min((step + 1) / 50, 1, 2 * (1 - step / lesson.steps))
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
            optimiser.zero_grad()
        spelt = (logits.argmax(2) == letters).all(1)[sigma == 1].float().mean()
        bar.set_postfix(flow=flow.item(), spelt=spelt.item(), refresh=False)
        if done % SAVE_EVERY == 0 or done == len(plan):
            states = [part.state_dict() for part in [model, *optimisers]]
            with atomic(checkpoint) as draft:
                torch.save({"step": done, "states": states, "random": torch.get_rng_state()}, draft)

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
        Muon(matrices, lr=0, weight_decay=0.05),
        torch.optim.AdamW(others, lr=0, betas=(0.9, 0.98), fused=True),
    ]
