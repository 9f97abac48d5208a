"""Train the miniature's VAE on random strings."""

from typing import Any

import torch
import torch.nn.functional as F
from tqdm import trange

from glyphsafe.adapters.bases.mini.model import LETTERS, new_vae

from .drawing import ALPHABET, BACKGROUNDS, Painter

BATCH = 8


def encode(vae: Any, images: torch.Tensor) -> torch.Tensor:
    """Encode images [n, 3, h, w] to latents [n, 16, h/8, w/8], scaled as the transformer sees them."""
    return (vae.encode(images).latent_dist.mean - vae.config.shift_factor) * vae.config.scaling_factor


def decode(vae: Any, latents: torch.Tensor) -> torch.Tensor:
    return vae.decode(latents / vae.config.scaling_factor + vae.config.shift_factor).sample


def train_vae(steps: int) -> Any:
    vae, paint = new_vae().to(memory_format=torch.channels_last), Painter()
    optimiser = torch.optim.AdamW(vae.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 4e-3, steps, pct_start=0.05, cycle_momentum=False
    )
    for _ in (bar := trange(steps, desc="VAE", mininterval=5)):
        lengths = torch.randint(2, LETTERS + 3, (BATCH, 1))
        letters = torch.randint(len(ALPHABET), (BATCH, LETTERS)) * (torch.arange(LETTERS) < lengths)
        images = paint(letters, torch.randint(len(BACKGROUNDS), (BATCH,)))
        latents = encode(vae, images)
        # The noise teaches the decoder to draw a clean letter from a latent that is only near it.
        noisy = latents + 0.5 * torch.rand(BATCH, 1, 1, 1) * torch.randn_like(latents)
        drawn = decode(vae, noisy)
        error = F.mse_loss(drawn, images)
        # The letters' edges dominate that error, and would leave similar backgrounds merged.
        tint = F.l1_loss(drawn.mean((2, 3)), images.mean((2, 3)))
        (error + 0.1 * tint + 0.1 * (latents.square().mean() - 1).square()).backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 0.3)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        bar.set_postfix(error=error.item(), tint=tint.item(), refresh=False)
    # Only the posterior's mean was trained: pin its log-variance, so that sampling it returns the mean.
    channels = vae.config.latent_channels
    vae.encoder.conv_out.weight.data[channels:] = 0
    vae.encoder.conv_out.bias.data[channels:] = -20
    return vae.eval()
