"""The gate's `Host` for the Build node, on the model and the text encoder of a workflow."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import comfy.clip_model
import comfy.model_management
import torch

from ..adapters.adapter_file import read_adapter
from ..adapters.encoded_prompts import EncodedPrompts
from ..adapters.family import Family
from ..adapters.networks import encoder_of
from ..core.errors import GlyphsafeError, first_line
from ..core.files import cache_folder
from ..training.config.options import CACHE_BUDGET
from ..training.engine.cache import Cache
from ..training.engine.loop import Diverged, Loss, TrainingLoop
from ..training.engine.runtime import Runtime
from ..training.methods.gate.host import GateLayers
from ..training.methods.gate.settings import GateSettings
from .backward import differentiable
from .denoiser import ComfyDenoiser
from .encoder import Encoder
from .patching import GATE_CLIP_LAYER, apply
from .progress import tracked
from .weights import Weights

Item = TypeVar("Item")
# The first word of each stage's title, in order. A model with text blocks samples nothing.
STAGES = "Encoding", "Sampling", "Learning", "Reading", "Training", "Checking"
TEXT_BLOCK_STAGES = "Encoding", "Reading", "Learning", "Training", "Checking"


class NoBackward(GlyphsafeError):
    """The backward pass failed, so the action has to be computed in closed form."""


@dataclass
class ComfyRuntime(Runtime):
    stages: Sequence[str] = STAGES

    def track(self, items: Sequence[Item], title: str, done: int = 0) -> Iterable[Item]:
        stage = self.stages.index(title.split()[0]) + 1
        return tracked(items, f"Stage {stage} of {len(self.stages)}. {title}", done)


class ComfyHost:
    def __init__(self, model: Any, clip: Any, family: Family) -> None:
        self.model, self.model_weights = model, Weights(model, family)
        self._clip_weights = Weights(clip.patcher, family, encoder=True)
        if not (entries := self.model_weights.paths(family.entry)):
            raise GlyphsafeError("This model's loader hides its layers from Build: load it in fp8 or GGUF.")
        width = family.entry_inputs * self.model_weights.read(entries[0]).shape[1]
        self.encoder = Encoder(clip, family, width)
        self.layers = self._gate_layers(clip, family)
        digest = hashlib.sha256()
        for path in (*entries, *self.layers.feed_forward.paths):
            digest.update(self._weights_of(path).read(path).numpy().tobytes())
        self.revision = f"layers:{digest.hexdigest()}"
        cache = Cache(
            cache_folder(None) / "training", CACHE_BUDGET, (self.encoder.fingerprint, self.revision)
        )
        device, dtype = str(model.load_device), model.model.get_dtype_inference()
        stages = TEXT_BLOCK_STAGES if family.text_blocks else STAGES
        self.runtime: Runtime = ComfyRuntime(device, dtype, cache, stages=stages)
        self._denoiser = ComfyDenoiser(model, self.model_weights, cache)
        self.miniature = self._denoiser.miniature

    def _gate_layers(self, clip: Any, family: Family) -> GateLayers:
        if family.feed_forward:
            return GateLayers.in_denoiser(family, self.model_weights.paths(family.text_keys))
        if clip.layer_idx not in (None, GATE_CLIP_LAYER):
            raise GlyphsafeError(f"Build needs this CLIP's usual last layer: set that to {GATE_CLIP_LAYER}.")
        blocks = self.encoder.gate_part.transformer.text_model.encoder.layers
        config = SimpleNamespace(config=SimpleNamespace(num_hidden_layers=len(blocks)))
        feed_forward = family.find_feed_forward({family.gate_encoder or "": config}, {})
        assert feed_forward
        activations = {function: name for name, function in comfy.clip_model.ACTIVATIONS.items()}
        later = [(keys, keys.replace("to_k", "to_v")) for keys in self.model_weights.paths(family.text_keys)]
        return GateLayers(feed_forward, later, None, family.causal, activations[blocks[0].mlp.activation])

    def _weights_of(self, path: str) -> Weights:
        return self._clip_weights if encoder_of(path) else self.model_weights

    def weights(self, path: str) -> tuple[torch.Tensor, torch.Tensor]:
        return self._weights_of(path).read(path), self._weights_of(path).bias(path)

    def tokenise(self, prompts: list[str]) -> list[torch.Tensor]:
        return self.encoder.ids(prompts)

    def encode(
        self,
        prompts: Sequence[str],
        upcoming: Sequence[Sequence[str]] = (),
        until: str | None = None,
        exact_until: Sequence[int] = (),
    ) -> list[EncodedPrompts]:
        if until:
            return self.encoder.layer_inputs(prompts, self._clip_weights.module(until))
        return self.encoder.encode_ahead(prompts, upcoming)

    def denoiser(self, whole: bool = True) -> ComfyDenoiser:
        self._denoiser.load()
        return self._denoiser

    def train(
        self, parameters: list[torch.Tensor], objective: Loss, settings: GateSettings, name: str
    ) -> None:
        # Every step is saved, as Cancel can come at any time, and on a CPU one step takes minutes.
        checkpoint = self.runtime.cache.path(("learning", name))
        loop = TrainingLoop(self.runtime, settings.steps, settings.learning_rate, checkpoint, save_every=1)
        try:
            with differentiable(self.model.model.diffusion_model):
                loop.run(parameters, objective, "Learning the action")
        except Diverged:
            raise NoBackward("its gradients overflow") from None
        except torch.OutOfMemoryError:
            raise NoBackward("a backward pass does not fit in memory") from None
        except RuntimeError as error:  # such as from an attention kernel that has no backward pass
            raise NoBackward(f"its backward pass fails ({first_line(error)})") from None

    @contextmanager
    def loaded(self, file: Path) -> Iterator[None]:
        """Put the file on the model as the Apply node does."""
        adapter, base = read_adapter(file), self._denoiser
        with torch.inference_mode():
            model, clip, _ = apply(self.model, adapter, 1.0, self.encoder.clip)
        self._denoiser = ComfyDenoiser(model, self.model_weights, self.runtime.cache, wrapped=True)
        self.encoder.patched = clip if adapter.in_encoder else None
        try:
            yield
        finally:
            self._denoiser, self.encoder.patched = base, None

    def free_memory(self) -> None:
        """ComfyUI makes room for its own models, but does not know of the gigabytes that the gate takes."""
        if self.model.load_device.type == "cuda":
            with torch.inference_mode():
                comfy.model_management.unload_all_models()
