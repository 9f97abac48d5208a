"""Train `mini-llm` stage by stage. A stage that the work folder already holds is not run again."""

from dataclasses import dataclass
from pathlib import Path

import torch

from glyphsafe.adapters.bases.mini.llm import load_vae

from ..autoencoder import encode
from ..drawing import Painter
from ..recipe import SEED, Tensors, save, stage
from . import forward
from .corpus import encode_corpus
from .denoiser import train_denoiser
from .prompts import Templates


@dataclass(frozen=True)
class Schedule:
    text_steps: int = 700  # for the text blocks alone
    steps: int = 2200
    bf16: bool = False
    compiled: bool = False


def train_mini_llm(words: list[str], templates: Templates, work: Path, schedule: Schedule) -> Path:
    """Train the denoiser, and return the path of its weights."""
    paint = Painter()
    corpus = stage(work / "corpus.safetensors", lambda: encode_corpus(words, templates, SEED, schedule.bf16))
    corpus |= stage(work / "latents.safetensors", lambda: _latents(corpus, paint))
    torch.manual_seed(SEED)
    with forward.compiled(schedule.compiled):
        transformer = train_denoiser(corpus, schedule.text_steps, schedule.steps, work, schedule.bf16)
    trained = {f"transformer.{name}": tensor.half() for name, tensor in transformer.state_dict().items()}
    save(trained, weights := work / "weights.safetensors")
    return weights


@torch.no_grad()
def _latents(corpus: Tensors, paint: Painter) -> Tensors:
    vae = load_vae().to(memory_format=torch.channels_last)
    requested = torch.cat([corpus["letters"], corpus["colours"][:, None]], 1)
    pictures, which = requested.unique(dim=0, return_inverse=True)
    latents = [encode(vae, paint(part[:, :-1], part[:, -1])).half() for part in pictures.split(32)]
    return {"latents": torch.cat(latents)[which]}
