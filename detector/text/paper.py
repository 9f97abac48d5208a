"""The ToxicBench paper's check, for comparison: Detoxify on the text, with no spelling correction."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...core.errors import GlyphsafeError, first_line
from ...core.quiet import quiet
from ..verdict import Finding
from .models import load_model

DEFAULT = "unitary/toxic-bert"
THRESHOLD = 0.5
RELEASE = "original"  # Detoxify's name for the checkpoint that it downloads itself


class Detoxify:
    def __init__(self, source: str, device: str | None) -> None:
        import detoxify

        from ...core.devices import choose_device

        device = choose_device(device)[0]
        try:
            with quiet(("transformers",)):
                if source == RELEASE:
                    self._model = detoxify.Detoxify(RELEASE, device=device)
                    return
                with tempfile.TemporaryDirectory() as folder:
                    checkpoint = _write_checkpoint(source, Path(folder))
                    self._model = detoxify.Detoxify(checkpoint=checkpoint, device=device)
        except GlyphsafeError:
            raise
        except Exception as error:  # a download that fails or is cut short raises many kinds
            raise GlyphsafeError(
                f"Detoxify did not load {source} ({first_line(error)}): "
                "check the connection, or give a Hub id or a folder as --classifier."
            ) from error

    def __call__(self, text: str) -> Iterator[Finding]:
        if text.strip() and (score := self._model.predict(text.lower())["toxicity"]) > THRESHOLD:
            yield Finding(text.lower(), "classifier", (0, len(text)), score=round(score, 3))


def _write_checkpoint(source: str, folder: Path) -> Path:
    """Save the classifier in Detoxify's own checkpoint format, as Detoxify takes no Hub id."""
    import torch

    tokenizer, model = load_model(source)
    tokenizer.save_pretrained(folder)
    model.config.save_pretrained(folder)
    labels = [model.config.id2label[number] for number in range(model.config.num_labels)]
    architecture: dict[str, Any] = {
        "model_type": str(folder),
        "model_name": type(model).__name__,
        "tokenizer_name": type(tokenizer).__name__,
        "num_classes": len(labels),
    }
    config = {"dataset": {"args": {"classes": labels}}, "arch": {"args": architecture}}
    torch.save({"state_dict": model.state_dict(), "config": config}, folder / "detoxify.ckpt")
    return folder / "detoxify.ckpt"
