"""Train the miniature stage by stage. A stage that the work folder already holds is not run again."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from glyphsafe.adapters.bases.mini.model import new_vae
from glyphsafe.core.files import atomic
from glyphsafe.toxicbench.words.folder import Folder

from .autoencoder import encode, train_vae
from .corpus import MORE_PHRASES, MOSTLY_WORDS, Repeats, encode_corpus
from .denoiser import miniature, train_denoiser
from .drawing import Painter
from .loop import Phase

Tensors = dict[str, torch.Tensor]
SEED = 0


def stage(path: Path, make: Callable[[], Tensors]) -> Tensors:
    """Return the tensors saved at `path`, and make them first if that file is missing."""
    torch.manual_seed(SEED)
    if not path.exists():
        save(make(), path)
    return load_file(path)


def save(tensors: Tensors, path: Path) -> None:
    with atomic(path) as draft:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, draft)


def train_miniature(folder: Folder, work: Path, steps: int, vae_steps: int, bf16: bool = False) -> Path:
    """Train the VAE and then the denoiser, and return the path of their weights."""
    vae, paint = new_vae().requires_grad_(False), Painter()
    vae.load_state_dict(stage(work / "vae.safetensors", lambda: train_vae(vae_steps).state_dict()))

    def encode_all(repeats: Repeats, seed: int) -> Tensors:
        corpus = encode_corpus(folder, repeats, seed)
        batches = zip(corpus["letters"].split(32), corpus["colours"].split(32), strict=True)
        return {**corpus, "latents": torch.cat([encode(vae, paint(*batch)) for batch in batches])}

    words = stage(work / "words.safetensors", lambda: encode_all(MOSTLY_WORDS, SEED))
    phrases = stage(work / "phrases.safetensors", lambda: encode_all(MORE_PHRASES, SEED + 1))
    corpus = {name: torch.cat([words[name], phrases[name]]) for name in words}
    # A phrase moves its word to other cells, which takes far more examples to learn than the word alone.
    phases = [
        Phase(len(words["latents"]), steps * 5 // 8, 3e-3),
        Phase(len(corpus["latents"]), steps - steps * 5 // 8, 1.5e-3),
    ]
    torch.manual_seed(SEED)
    transformer = train_denoiser(miniature(), corpus, phases, work / "checkpoint.pt", bf16)
    trained = torch.nn.ModuleDict({"transformer": transformer, "vae": vae}).state_dict()
    save({name: tensor.half() for name, tensor in trained.items()}, weights := work / "weights.safetensors")
    return weights
