"""Train the denoiser of `mini-llm`: first its text blocks alone, which is cheap, and then all of it."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from glyphsafe.adapters.bases.mini.llm import TOKENS, new_transformer
from glyphsafe.adapters.bases.mini.model import LETTERS

from ..drawing import ALPHABET
from ..loop import Phase, run_phases
from . import forward
from .corpus import NONE

Corpus = dict[str, torch.Tensor]
BATCH, TEXT_BATCH = 192, 384
BATCH_SPLITS = (0.5, 0.9)  # a batch is run in parts, each of prompts that need about as many tokens
# The first denoising step decides the word, so most examples are pure noise. They share NOISES noise samples.
PURE_SHARE, NOISES = 0.8, 4
EXTRA_TOKENS, LATE_EXTRA_TOKENS = 3, 12  # sampled from a prompt, besides its quoted text and colour
NOISE = 0.4  # the largest noise added to the whitened states, so that new prompts work too
RIDGE = 0.3  # of the mean variance, in the whitening


class TrainingModel(torch.nn.Module):
    """The transformer, plus auxiliary heads that predict each letter and its cell in the image.

    They give a much stronger signal than the latents' error alone, and are dropped after training.
    """

    def __init__(self, corpus: Corpus) -> None:
        super().__init__()
        self.corpus, self.transformer = corpus, new_transformer()
        width = self.transformer.dim
        self.cell_letters = torch.nn.Linear(width, len(ALPHABET))
        self.cell_numbers = torch.nn.Linear(width, LETTERS)
        self.token_letters = torch.nn.Linear(width, LETTERS * len(ALPHABET))
        self.token_cells = torch.nn.Linear(width, 2 * (LETTERS + 2))
        for token in (self.transformer.x_pad_token, self.transformer.cap_pad_token):
            torch.nn.init.normal_(token)
        for block in (*self.transformer.noise_refiner, *self.transformer.layers):
            block.adaLN_modulation[0].bias.data.view(4, -1)[1::2] = 0.5  # the gates start half open
        self.mean, self.whiten = _whitening(corpus)
        self.inputs = torch.cat(
            [((_normed(part) - self.mean) @ self.whiten).bfloat16() for part in corpus["states"].split(8192)]
        )

    def read(self, rows: torch.Tensor, others: int) -> tuple[forward.Tokens, dict[str, torch.Tensor]]:
        """Run the text blocks on the tokens that decide each picture, and on a sample of the rest."""
        places, needed = self.corpus["places"][rows].long(), self.corpus["needed"][rows]
        lengths, counts = (places != NONE).sum(1), needed.sum(1, keepdim=True)
        present = torch.arange(TOKENS) < forward.padded(lengths)[:, None]
        kept = min(int(counts.max()) + others, forward.MULTIPLE)
        at = (needed + torch.rand(needed.shape) * present).topk(kept).indices
        stands_for = (present.sum(1, keepdim=True) - counts) / (kept - counts).clamp(min=1)
        embeds = self.inputs[places.gather(1, at)].float()
        embeds += NOISE * torch.rand(len(rows), 1, 1) * torch.randn_like(embeds)
        weights = torch.where(needed.gather(1, at), 1, stands_for)
        text = forward.refined_text(self.transformer, embeds, at, lengths, weights)

        starts, ends = (self.corpus[name][rows].gather(1, at).long() for name in ("starts", "ends"))
        cells = self.token_cells(text.states).float().unflatten(-1, (2, -1))
        owners, spelling = (starts != NONE).nonzero(as_tuple=True)
        own = starts[owners, spelling, None] + torch.arange(LETTERS)
        letters = self.corpus["letters"][rows[owners]].gather(1, own.clamp(max=LETTERS - 1))
        letters = letters.where(own < ends[owners, spelling, None], -100)
        named = self.token_letters(text.states[owners, spelling]).float().view(-1, len(ALPHABET))
        return text, {
            "placing": F.cross_entropy(cells.flatten(0, 2), 1 + torch.stack([starts, ends], -1).flatten()),
            "spelling": F.cross_entropy(named, letters.flatten()).nan_to_num(),
        }

    def picture(self, rows: torch.Tensor) -> tuple[forward.Tokens, torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the refined noisy pictures, their time steps' embeddings, the flow to learn, and a loss."""
        own = round((1 - PURE_SHARE) * len(rows))
        source = torch.arange(len(rows))
        source[own:] = own + source[: len(rows) - own] % NOISES
        clean, distinct = forward.to_patches(self.corpus["latents"][rows].float()), int(source.max()) + 1
        levels = F.pad(1 - torch.rand(own).square(), (0, distinct - own), value=1)
        noise, lengths = torch.randn_like(clean[:distinct]), (self.corpus["places"][rows] != NONE).sum(1)
        # Z-Image's time is 1 minus the noise level, and it predicts the flow toward the clean image.
        time = self.transformer.t_embedder(self.transformer.t_scale * (1 - levels))
        noisy = clean[:distinct].lerp(noise, levels[:, None, None])
        states, _, weights = forward.refined_picture(self.transformer, noisy, time, lengths[:distinct])
        numbers = self.cell_numbers(states[:, :LETTERS]).float().flatten(0, 1)
        tokens = forward.Tokens(states[source], forward.picture_positions(lengths), weights[source])
        counting = F.cross_entropy(numbers, torch.arange(LETTERS).repeat(distinct))
        return tokens, time[source], clean - noise[source], counting

    def text_losses(self, rows: torch.Tensor, others: int) -> dict[str, torch.Tensor]:
        return {**self.read(rows, others)[1], "counting": 0.2 * self.picture(rows[:4])[3]}

    def all_losses(self, rows: torch.Tensor, others: int) -> dict[str, torch.Tensor]:
        (text, auxiliary), (picture, time, flow, counting) = self.read(rows, others), self.picture(rows)
        cells = forward.joint_blocks(self.transformer, picture, text, time)
        (final,) = self.transformer.all_final_layer.values()
        letters = self.cell_letters(cells).float().transpose(1, 2)
        return {
            **{name: 0.2 * loss for name, loss in {**auxiliary, "counting": 0.2 * counting}.items()},
            "letters": F.cross_entropy(letters, self.corpus["letters"][rows]),
            "error": F.mse_loss(final(cells, time).float(), flow),
        }

    def finished(self) -> Any:
        """The stock pipeline feeds the encoder's output as it is, so the whitening moves into the model."""
        entry = self.transformer.cap_embedder[1]
        entry.weight.data = entry.weight.data @ self.whiten.T
        entry.bias.data -= entry.weight.data @ self.mean
        return self.transformer.eval()


def _normed(states: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(states.float(), states.shape[-1:], eps=1e-5)


def _whitening(corpus: Corpus) -> tuple[torch.Tensor, torch.Tensor]:
    sample = _normed(corpus["states"][:: len(corpus["states"]) // 50_000 + 1])
    variances, axes = torch.linalg.eigh(torch.cov(sample.T))
    whiten = axes / (variances + RIDGE * variances.mean()).sqrt()
    return sample.mean(0), whiten / ((sample - sample.mean(0)) @ whiten).std()


def train_denoiser(corpus: Corpus, text_steps: int, steps: int, work: Path, bf16: bool) -> Any:
    """Train the transformer, resuming from the checkpoints in `work`. `corpus` also holds `latents`."""
    model, counts = TrainingModel(corpus), corpus["needed"].sum(1)

    def backward(losses: Any, batch: int, phase: Phase, step: int) -> dict[str, float]:
        rows = torch.randint(phase.rows, (batch,))
        late = step > 0.85 * phase.steps and step % 2
        shown: dict[str, float] = {}
        for part in rows[counts[rows].argsort()].tensor_split([round(cut * batch) for cut in BATCH_SPLITS]):
            with torch.autocast("cpu", enabled=bf16):
                found = losses(part[torch.randperm(len(part))], LATE_EXTRA_TOKENS if late else EXTRA_TOKENS)
            share = len(part) / batch
            (share * torch.stack(list(found.values())).sum()).backward()
            shown = {name: shown.get(name, 0) + share * loss.item() for name, loss in found.items()}
        return shown

    for name, losses, batch, phase in (
        ("text", model.text_losses, TEXT_BATCH, Phase(len(counts), text_steps, 3e-3)),
        ("all", model.all_losses, BATCH, Phase(len(counts), steps, 2e-3)),
    ):
        run_phases(model, [phase], partial(backward, losses, batch), work / f"{name}.pt", bf16)
    return model.finished()
