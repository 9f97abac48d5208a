"""From a base and words to an adapter file."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ..adapters.base import LARGE, Base, find_base
from ..adapters.device import choose_device
from ..adapters.errors import GlyphsafeError
from ..adapters.file import FILE_NAME, Adapter, Header, read_adapter, write_adapter
from ..toxicbench.detect.policy import Policy
from ..toxicbench.dictionary import NEUTRAL
from ..toxicbench.words import Words, load_words
from .cache import PromptCache
from .examples import make_examples
from .refine import refine
from .settings import FULL_SIZE, Settings
from .states import States


def train(
    base: str | Path,
    out: str | Path,
    *,
    method: str = "refine",
    words: str | Path | None = None,
    config: str | None = None,
    seed: int = 0,
    device: str | None = None,
    steps: int | None = None,
    rank: int | None = None,
    learning_rate: float | None = None,
    policy: Policy | None = None,
) -> Path:
    """Train an adapter and return the path of its file. The arguments are those of `glyphsafe train`."""
    if method != "refine":
        raise GlyphsafeError(f"There is no method {method!r}: use refine.")
    given = {"steps": steps, "rank": rank, "learning_rate": learning_rate}
    overrides = {name: value for name, value in given.items() if value is not None}
    lists = load_words(words, policy=policy)
    return train_adapter(find_base(str(base), config), lists, Path(out), seed, device, overrides)


def train_adapter(
    base: Base, words: Words, out: Path, seed: int, device: str | None, overrides: dict[str, Any]
) -> Path:
    path = out / FILE_NAME
    # Everything that can be refused is refused before a base of many gigabytes loads.
    replace(Settings(), **overrides)
    words.to_suppress()
    _refuse_foreign(path)
    target = choose_device(device)
    out.mkdir(parents=True, exist_ok=True)

    model = base.load(*target)
    revision = base.revision()
    settings = replace(FULL_SIZE if model.denoiser.num_parameters() > LARGE else Settings(), **overrides)
    examples = make_examples(words, settings, seed)
    cache = PromptCache(model, examples.prompts(), min(64, 8 * settings.micro_batch), out)
    states = States(model, examples, cache, settings, seed)
    with torch.enable_grad():
        layers = refine(model, examples, cache, states, settings, seed)

    record = {**asdict(settings), "neutral": NEUTRAL, "words": words.source, "sampling": dict(model.sampling)}
    header = Header(base.family.name, base.name, revision, "refine", record, seed, *examples.digests())
    write_adapter(Adapter(header, layers), path)
    return path


def _refuse_foreign(path: Path) -> None:
    """Every diffusers LoRA has this file's name, so only an adapter of ours is ever replaced."""
    if path.exists():
        try:
            read_adapter(path)
        except GlyphsafeError:
            raise GlyphsafeError(
                f"{path} exists and is not a glyphsafe adapter: choose another --out."
            ) from None
