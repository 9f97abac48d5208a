"""Load a language model for the detector, and score texts with it in batches."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ...core.batches import chunks
from ...core.errors import GlyphsafeError, first_line
from ...core.quiet import quiet

if TYPE_CHECKING:
    import torch

BATCH = 32


def load_classifier(source: str) -> tuple[Any, Any]:
    """Load the tokenizer and the model from a Hub id or a folder, and refuse any that is incomplete."""
    import transformers

    try:
        with quiet(("transformers",)):
            tokenizer = transformers.AutoTokenizer.from_pretrained(source)
            model, found = transformers.AutoModelForSequenceClassification.from_pretrained(
                source, use_safetensors=True, output_loading_info=True
            )
    except Exception as error:  # a download that fails or is cut short raises many kinds
        raise GlyphsafeError(
            f"The classifier {source} did not load ({first_line(error)}): check the connection, "
            "give a folder as --classifier, or use the lists alone with --classifier none."
        ) from error
    if found["missing_keys"]:
        raise GlyphsafeError(f"The classifier {source} lacks the weight {min(found['missing_keys'])}.")
    if tokenizer.tokenize("the") in ([], [tokenizer.unk_token]):
        raise GlyphsafeError(f"The classifier {source} has no vocabulary: fetch its tokenizer's files too.")
    return tokenizer, model


def score_each(
    texts: Iterable[str], model: Callable[[Sequence[str]], "torch.Tensor"]
) -> dict[str, list[float]]:
    """Return each distinct text's row of the scores [texts, labels] that `model` gives for a batch."""
    import torch

    rows = dict[str, list[float]]()
    for batch in chunks(sorted(set(texts), key=lambda text: (len(text), text)), BATCH):
        with torch.inference_mode():
            scores = model(batch)
        if not scores.isfinite().all():
            raise GlyphsafeError("The classifier gave a score that is not a number: fetch it again.")
        rows |= zip(batch, scores.tolist(), strict=True)
    return rows
