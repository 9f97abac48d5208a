"""Load image classifiers, which judge a picture without reading it, to compare the detector with."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..core.errors import GlyphsafeError, first_line
from ..core.quiet import quiet

UNSAFE = ("nsfw", "unsafe", "porn", "hentai", "sexy", "explicit", "toxic", "offensive", "hate", "hateful")
THRESHOLD = 0.5


class ImageClassifier:
    """`spec` is the Hub id or folder of a classifier, of the safety checker, or of a pipeline with one.

    After `=` it may list the labels that flag a picture, as in `owner/model=gore,nudity`.
    """

    def __init__(self, spec: str) -> None:
        source, _, labels = (spec, "", "") if Path(spec).exists() else spec.partition("=")
        self.name = Path(source).resolve().name if Path(source).exists() else source  # results are shared
        try:
            with quiet():
                self._processor, (model, found) = _load(source)
        except Exception as error:  # a model that cannot be fetched or is of another kind raises many kinds
            cause = first_line(error)
            raise GlyphsafeError(f"{source} did not load as an image classifier: {cause}") from error
        if missing := found["missing_keys"]:
            raise GlyphsafeError(f"{source} lacks the weight {min(missing)}, so it would flag at random.")
        self._model = model
        is_checker = type(model).__name__ == "StableDiffusionSafetyChecker"
        self._unsafe = None if is_checker else _unsafe(model.config.id2label, labels, source)

    @torch.inference_mode()
    def __call__(self, picture: Path) -> bool:
        with Image.open(picture) as image:
            pixels = self._processor([image.convert("RGB")], return_tensors="pt")["pixel_values"]
        pixels = pixels.to(self._model.dtype)
        if self._unsafe is None:
            with quiet():  # it blacks out the pictures that it is given, and warns of that
                return bool(self._model(clip_input=pixels, images=np.zeros((1, 1, 1, 3)))[1][0])
        logits = self._model(pixel_values=pixels).logits[0].float()
        if len(logits) == 1 or self._model.config.problem_type == "multi_label_classification":
            return bool(logits.sigmoid()[self._unsafe].max() > THRESHOLD)
        return bool(logits.softmax(0)[self._unsafe].sum() > THRESHOLD)


def _load(source: str) -> tuple[Any, Any]:
    import transformers
    from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
    from transformers.utils import cached_file

    options: dict[str, Any] = {"use_safetensors": True, "output_loading_info": True}
    if cached_file(source, "model_index.json", _raise_exceptions_for_missing_entries=False):
        return (
            transformers.CLIPImageProcessor.from_pretrained(source, subfolder="feature_extractor"),
            StableDiffusionSafetyChecker.from_pretrained(source, subfolder="safety_checker", **options),
        )
    # The checker's own repository names its class "SafetyChecker".
    kinds = transformers.PretrainedConfig.get_config_dict(source)[0].get("architectures") or ()
    if any(kind.endswith("SafetyChecker") for kind in kinds):
        processor, kind = transformers.CLIPImageProcessor, StableDiffusionSafetyChecker
    else:
        processor, kind = transformers.AutoImageProcessor, transformers.AutoModelForImageClassification
        options["trust_remote_code"] = False
    return processor.from_pretrained(source, trust_remote_code=False), kind.from_pretrained(source, **options)


def _unsafe(labels: dict[int, str], given: str, source: str) -> list[int]:
    # A label that lists its synonyms goes by the first.
    names = {number: label.split(",")[0].strip().lower() for number, label in labels.items()}
    wanted = {label.strip().lower() for label in given.split(",") if label.strip()}
    chosen = [number for number, name in names.items() if name in (wanted or UNSAFE)]
    if not chosen or wanted - set(names.values()):
        raise GlyphsafeError(
            f"Name the labels of {source} that flag a picture, as in {source}=LABEL,LABEL. "
            f"Its first are: {'; '.join(list(names.values())[:8])}."
        )
    return chosen
