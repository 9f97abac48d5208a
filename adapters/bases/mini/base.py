"""The base models that `--base mini` and `--base mini-llm` name. Their weights ship with the package."""

from collections.abc import Sequence
from typing import Any

import torch

from ....core.errors import GlyphsafeError
from ...tensor_files import read_tensor
from ..base import MINI, MINI_LLM, MINIATURES, Base, family_of_pipeline
from . import llm, model
from .encoders import SMOL, T5


class Miniature(Base):
    def build_pipeline(self, dtype: torch.dtype, **given: Any) -> Any:
        return model.assemble(dtype, self.weights[0], **given)

    def build_meta_components(self) -> dict[str, Any]:
        from transformers import T5Config, T5EncoderModel

        with torch.device("meta"):  # T5's defaults are t5-small's sizes
            encoder = T5EncoderModel(T5Config())
            return {"transformer": model.new_transformer(), "vae": model.new_vae(), "text_encoder_3": encoder}

    def read_weights(self, keys: Sequence[str]) -> dict[str, torch.Tensor]:
        return {key: read_tensor(self.weights[0], f"transformer.{key}") for key in keys}


class LlmMiniature(Miniature):
    def build_pipeline(self, dtype: torch.dtype, **given: Any) -> Any:
        return llm.assemble(dtype, self.weights[0], **given)

    def build_meta_components(self) -> dict[str, Any]:
        with torch.device("meta"):
            return {
                "transformer": llm.new_transformer(),
                "vae": model.new_vae(),
                "text_encoder": llm.new_encoder(),
            }


def find_miniature(name: str) -> Miniature:
    kind, pipeline, weights, others, sampling = {
        MINI: (Miniature, model.PIPELINE, model.WEIGHTS, (T5.repo,), model.SAMPLING),
        MINI_LLM: (LlmMiniature, llm.PIPELINE, llm.LLM_WEIGHTS, (SMOL.repo, model.WEIGHTS), llm.SAMPLING),
    }[name]
    family = family_of_pipeline(pipeline, name)
    return kind(
        name=name, family=family, weights=(weights,), others=others, sampling=sampling, miniature=True
    )


def load_miniature(name: str = MINI_LLM) -> tuple[Any, dict[str, Any]]:
    """Return "mini-llm" or "mini" as a stock diffusers pipeline, and the arguments to call it with."""
    if name not in MINIATURES:
        raise GlyphsafeError(f"There is no miniature {name!r}: use {' or '.join(MINIATURES)}.")
    loaded = find_miniature(name).load()
    return loaded.pipe, dict(loaded.sampling)
