"""The noise schedules that the models were trained with, and what each kind predicts."""

from typing import Any, NamedTuple

import torch

from ..core.errors import GlyphsafeError


class Noising(NamedTuple):
    """The timestep and the coefficients [n] for each of n samples.

    noisy = signal * clean + spread * noise

    estimate of clean = from_noisy * noisy + from_prediction * prediction
    """

    times: torch.Tensor
    signal: torch.Tensor
    spread: torch.Tensor
    from_noisy: torch.Tensor
    from_prediction: torch.Tensor


def flow(scheduler: Any, levels: torch.Tensor, last_time: float = 1) -> Noising:
    """Return the schedule of rectified flow, which predicts a velocity. `last_time` is pure noise."""
    shift = scheduler.config.get("shift", 1)
    sigma = shift * levels / (1 + (shift - 1) * levels)
    return Noising(last_time * sigma, 1 - sigma, sigma, torch.ones_like(sigma), -sigma)


def backward_flow(scheduler: Any, levels: torch.Tensor) -> Noising:
    """Like `flow`, for a model whose time runs from 0 at pure noise to 1 at the image."""
    usual = flow(scheduler, levels)
    return usual._replace(times=1 - usual.times, from_prediction=-usual.from_prediction)


def diffusion(scheduler: Any, levels: torch.Tensor) -> Noising:
    """Return DDPM's forward process, on which a U-Net is trained whichever scheduler samples it."""
    kind = scheduler.config.get("prediction_type")
    if not hasattr(scheduler, "alphas_cumprod") or kind not in ("epsilon", "v_prediction"):
        raise GlyphsafeError(
            f"The noise schedule of {type(scheduler).__name__} is unknown: use --method refine."
        )
    times = (levels * (len(scheduler.alphas_cumprod) - 1)).round().long()
    kept = scheduler.alphas_cumprod[times]
    signal, spread = kept.sqrt(), (1 - kept).sqrt()
    if kind == "epsilon":
        return Noising(times, signal, spread, 1 / signal, -spread / signal)
    return Noising(times, signal, spread, signal, -spread)
