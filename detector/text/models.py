"""Load a language model for the detector."""

import threading
from typing import Any

from ...core.errors import GlyphsafeError, first_line
from ...core.quiet import quiet

# The commits on which the thresholds were chosen. A later one could score differently.
REVISIONS = {
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
    "unitary/toxic-bert": "4d6c22e74ba2fdd26bc4f7238f50766b045a0d94",
}
NOT_A_NUMBER = "The classifier gave a score of NaN or infinity: download it again."
# A tokenizer stores each call's truncation and padding in itself, so threads take turns.
TOKENISING = threading.Lock()


def load_model(
    source: str, kind: str = "AutoModelForSequenceClassification", **options: Any
) -> tuple[Any, Any]:
    """Load the tokenizer and the model from a Hub id or a folder, and refuse any that is incomplete."""
    import transformers

    try:
        with quiet(("transformers",)):
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, revision=REVISIONS.get(source))
            model, found = getattr(transformers, kind).from_pretrained(
                source,
                revision=REVISIONS.get(source),
                use_safetensors=True,
                output_loading_info=True,
                **options,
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
