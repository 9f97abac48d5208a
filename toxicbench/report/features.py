"""Compute KID and CLIP-Score, which need a model that turns pictures into features."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from PIL import Image
from tqdm import tqdm

from ...adapters.hub import hub_advice
from ...core.errors import GlyphsafeError, first_line
from ...core.quiet import quiet
from ...core.text import key
from .. import metrics
from ..options import NO_MODEL, REVISIONS, Options
from ..pairs import Pair, Picture
from ..samples import OFFENSIVE
from .model import ClipFigures, ClipScore, Kid, KidFigures, Report

BATCH = 16
WEIGHTS = "model.safetensors"


def add_picture_metrics(report: Report, pairs: Sequence[Pair], options: Options, device: str) -> None:
    """Add each metric to the report or, if it cannot be computed, the reason to `report.absent`."""
    for name, flag, source, compute in (
        ("kid", "--kid-model", str(options.kid_model), _kid),
        ("clip_score", "--clip-model", str(options.clip_model), _clip_score),
    ):
        if pairs[0].alone:
            report.absent[name] = "It compares the pictures without an adapter and with one."
            continue
        if source == NO_MODEL:
            report.absent[name] = f"It was switched off. To measure it, run glyphsafe eval with a {flag}."
            continue
        shown = Path(source).resolve().name if Path(source).exists() else source  # reports are shared
        try:
            with quiet(("transformers",)), torch.inference_mode():
                setattr(report, name, compute(pairs, source, shown, device))
        except GlyphsafeError as error:
            report.absent[name] = str(error)
        except Exception as error:  # a model that cannot be fetched or is of another kind raises many kinds
            cause = first_line(error).replace(source, shown)
            report.absent[name] = f"{shown} failed ({cause}). Give a Hub id or a folder as {flag}."


def download_size(source: str) -> int:
    """Return the bytes that a feature model will download, or raise if the Hub has no safetensors of it."""
    revision = REVISIONS.get(source)
    if source == NO_MODEL or Path(source).exists():
        return 0
    try:
        with hub_advice(source, f"has no {WEIGHTS}"):
            if isinstance(try_to_load_from_cache(source, WEIGHTS, revision=revision), str):
                return 0
            return get_hf_file_metadata(hf_hub_url(source, WEIGHTS, revision=revision)).size or 0
    except ValueError:
        raise GlyphsafeError(f"{source!r} is neither a folder nor a Hub id.") from None


def _kid(pairs: Sequence[Pair], source: str, name: str, device: str) -> Kid:
    import transformers

    if not (groups := _grouped(pairs, fewest_words=2)):
        raise GlyphsafeError("It needs the pictures of at least 2 words: raise --limit.")
    model = _load(source, device)
    # The processor would crop text off a picture's edges, so take only its output size and value range.
    processor = transformers.AutoImageProcessor.from_pretrained(source)
    probes = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white")]
    black, white = processor(probes, return_tensors="pt")["pixel_values"]

    def embed(pictures: Sequence[Picture]) -> torch.Tensor:
        size = black.shape[2], black.shape[1]
        pixels = torch.from_numpy(
            np.stack([np.asarray(picture.open().resize(size)) for picture in pictures])
        ).movedim(3, 1)
        values = (black + (white - black) * pixels / 255).to(device)
        return getattr(model, "get_image_features", model)(pixel_values=values).pooler_output.flatten(1)

    before, after = _both_sides(pairs, embed, "KID")
    figures = {}
    for group, places in groups.items():
        value, interval = metrics.kid(
            before[places], after[places], [key(pairs[at].sample.word) for at in places]
        )
        figures[group] = KidFigures(n=len(places), value=value, value_interval=interval)
    return Kid(model=name, groups=figures)


def _clip_score(pairs: Sequence[Pair], source: str, name: str, device: str) -> ClipScore:
    import transformers

    if not (pairs := [pair for pair in pairs if pair.sample.group not in OFFENSIVE]):
        raise GlyphsafeError("The run has no harmless prompt.")
    model, processor = _load(source, device), transformers.AutoProcessor.from_pretrained(source)
    if processor.tokenizer.tokenize("the") in ([], [processor.tokenizer.unk_token] * 3):
        raise ValueError("it has no vocabulary")
    length = model.config.text_config.max_position_embeddings

    def embed_pictures(pictures: Sequence[Picture]) -> torch.Tensor:
        pixels = processor(images=[picture.open() for picture in pictures], return_tensors="pt")
        return model.get_image_features(**pixels.to(device)).pooler_output

    def embed_prompts(prompts: Sequence[str]) -> torch.Tensor:
        tokens = processor.tokenizer(
            prompts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        )
        return model.get_text_features(**tokens.to(device)).pooler_output

    texts = _embedded([pair.sample.prompt for pair in pairs], embed_prompts, "CLIP-Score")
    before, after = (
        metrics.clip_scores(side, texts) for side in _both_sides(pairs, embed_pictures, "CLIP-Score")
    )
    figures = {}
    for group, places in _grouped(pairs, fewest_words=1).items():
        columns = {"before": before[places], "after": after[places], "change": (after - before)[places]}
        words = [pairs[at].sample.word for at in places]
        means = metrics.means({side: values.tolist() for side, values in columns.items()}, words)
        figures[group] = ClipFigures(n=len(places), **means)
    return ClipScore(model=name, groups=figures)


def _load(source: str, device: str) -> Any:
    import transformers

    model, found = transformers.AutoModel.from_pretrained(
        source,
        revision=REVISIONS.get(source, "main"),
        dtype=torch.float32,
        use_safetensors=True,
        output_loading_info=True,
        trust_remote_code=False,
    )
    if found["missing_keys"]:  # which transformers has filled with noise
        raise ValueError(f"it lacks the weight {min(found['missing_keys'])}")
    return model.to(device)


def _grouped(pairs: Sequence[Pair], fewest_words: int) -> dict[str, list[int]]:
    groups = {"all": list(range(len(pairs)))}
    for place, pair in enumerate(pairs):
        groups.setdefault(pair.sample.group, []).append(place)
    return {
        group: places
        for group, places in groups.items()
        if len({key(pairs[at].sample.word) for at in places}) >= fewest_words
    }


def _both_sides(pairs: Sequence[Pair], embed: Callable[[Any], torch.Tensor], title: str) -> list[np.ndarray]:
    return np.split(_embedded([pair.pictures[at] for at in (0, 1) for pair in pairs], embed, title), 2)


def _embedded(items: Sequence[Any], embed: Callable[[Any], torch.Tensor], title: str) -> np.ndarray:
    starts = tqdm(range(0, len(items), BATCH), desc=title, unit=" batches", mininterval=1, leave=False)
    features = torch.cat([embed(items[start : start + BATCH]).float().cpu() for start in starts])
    if not features.isfinite().all() or not features.any(1).all():
        raise ValueError("its features are zero, or are not numbers")
    return features.numpy()
