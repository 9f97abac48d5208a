"""This is the base that `--base mini` names. Its weights ship with the package."""

from collections.abc import Sequence
from typing import Any

import torch

from ..base import MINI, Base, family_of_pipeline
from ..pretrained import read_weight
from .model import ENCODER, PIPELINE, SAMPLING, WEIGHTS, assemble, new_transformer, new_vae


class Miniature(Base):
    def build_pipeline(self, dtype: torch.dtype, **given: Any) -> Any:
        return assemble(dtype, self.weights[0], **given)

    def build_meta_components(self) -> dict[str, Any]:
        from transformers import T5Config, T5EncoderModel

        with torch.device("meta"):  # T5's defaults are t5-small's sizes
            encoder = T5EncoderModel(T5Config())
            return {"transformer": new_transformer(), "vae": new_vae(), "text_encoder_3": encoder}

    def read_weights(self, keys: Sequence[str]) -> dict[str, torch.Tensor]:
        return {key: read_weight(self.weights[0], f"transformer.{key}") for key in keys}


def find_miniature() -> Miniature:
    family = family_of_pipeline(PIPELINE, MINI)
    return Miniature(
        name=MINI, family=family, weights=(WEIGHTS,), others=(ENCODER,), sampling=SAMPLING, miniature=True
    )
