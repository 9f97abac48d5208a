"""The gate's `Host` for `glyphsafe train`, on a diffusers pipeline."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace

import torch

from ....adapters.apply import apply_adapter
from ....adapters.encoded_prompts import EncodedPrompts
from ....adapters.family import linear_layers
from ....adapters.gate_layers import FeedForward
from ....adapters.model import Model
from ....adapters.networks import set_components
from ....core.devices import cpu_has_bf16, release_memory
from ....core.digests import digest_of
from ....core.quiet import quiet
from ...engine.cache import Tensors
from ...engine.charts import plot_losses
from ...engine.fit import training_loop
from ...engine.job import Job
from ...engine.loop import Loss
from ...engine.memory import trains_through_denoiser
from ...engine.noisy_states import record_runs
from .hooks import inputs_during
from .host import GateLayers, Layer
from .settings import GateSettings

CAUSAL_BATCH = 64  # prompts in a batch, among which a causal encoder finds prefixes to share
BATCH_LETTERS = 10_000  # in a full-size model's batch, counting each prompt as long as the longest


@dataclass(frozen=True)
class PipelineDenoiser:
    model: Model

    def layer(self, path: str) -> Layer:
        turned = bool(re.fullmatch(self.model.family.sequence_first or "", path))
        return Layer(self.model.networks([path]).get_submodule(path), sequence_first=turned)

    def predict(self, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts) -> torch.Tensor:
        return self.model.predict(noisy, times, text)

    def record_runs(self, text: EncodedPrompts, seeds: Sequence[int]) -> Tensors:
        return record_runs(self.model, text, seeds)


class TextBlockDenoiser(PipelineDenoiser):
    def predict(self, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts) -> torch.Tensor:
        return self.model.family.predict_text(self.model.pipe, self.model.sampling, noisy, times, text)


class PipelineHost:
    """Holds either the whole denoiser, or the text encoders and the denoiser's first two blocks."""

    def __init__(self, job: Job, feed_forward: FeedForward) -> None:
        self._job, self._run, self._batch = job, job.run, job.run.encoding_batch
        self.runtime = replace(job.run.runtime, autocast=job.run.device == "cpu" and cpu_has_bf16())
        base, family = job.run.base, job.run.base.family
        if feed_forward.in_encoder:
            activation = base.components[family.gate_encoder or ""].config.hidden_act
            later = list(family.text_attention(base.denoiser).values())
            self.layers = GateLayers(feed_forward, later, None, family.causal, activation)
        else:
            keys = linear_layers(base.denoiser, family.text_keys)
            self.layers = GateLayers.in_denoiser(family, keys, family.text_follows_time(base.denoiser))

    def tokenise(self, prompts: list[str]) -> list[torch.Tensor]:
        model = self._run.encoders
        with quiet():
            return model.family.tokenise(model.pipe, model.sampling, prompts)

    def encode(
        self,
        prompts: Sequence[str],
        upcoming: Sequence[Sequence[str]] = (),
        until: str | None = None,
        exact_until: Sequence[int] = (),
    ) -> list[EncodedPrompts]:
        model = self._run.encoders
        calls = [partial(model.encode, list(prompts[at]), exact_until[at]) for at in self._batches(prompts)]
        if not until:
            return [call() for call in calls]
        layer = PipelineDenoiser(model).layer(until)
        return [EncodedPrompts.unmasked(inputs_during(call, [layer])[0]) for call in calls]

    def _batches(self, prompts: Sequence[str]) -> Iterator[slice]:
        """Long prompts go in smaller batches, so that they take no more memory than short ones."""
        start = 0
        for end in range(1, len(prompts) + 1):
            size = (end + 1 - start) * max(map(len, prompts[start : end + 1]))
            if end in (len(prompts), start + self._batch) or (self._run.base.large and size > BATCH_LETTERS):
                yield slice(start, start := end)

    def denoiser(self, whole: bool = True) -> PipelineDenoiser:
        return PipelineDenoiser(self._run.model if whole else self._first_blocks)

    @cached_property
    def _first_blocks(self) -> Model:
        return self._run.opening(self.layers.later[0][0])

    def _free_first_blocks(self) -> None:
        vars(self).pop("_first_blocks", None)
        release_memory()

    def weights(self, path: str) -> tuple[torch.Tensor, torch.Tensor]:
        return self._run.base.weight_and_bias(path)

    def train(
        self, parameters: list[torch.Tensor], objective: Loss, settings: GateSettings, name: str
    ) -> None:
        plot = partial(plot_losses, steps=settings.steps, path=self._job.out / "progress" / "loss.png")
        network = self.denoiser().model.denoiser.requires_grad_(False)
        training_loop(self._run, network, settings, self.checkpoint(name), plot).run(parameters, objective)

    def checkpoint(self, name: str) -> Path:
        """Return the checkpoint file of the action with this name."""
        base = self._run.base
        digest = digest_of(base.fingerprint, dict(base.sampling), name)
        return self._job.out / f"action-{digest[:12]}.safetensors"

    @contextmanager
    def loaded(self, file: Path) -> Iterator[None]:
        self._free_first_blocks()
        apply_adapter(self._run.model, file)  # on the whole denoiser, so that every layer must load
        self.denoiser(whole=False)
        try:
            yield
        finally:
            self._free_first_blocks()

    def free_memory(self) -> None:
        self._run.free_encoders()


class TextBlockHost(PipelineHost):
    """For a family with text blocks, such as Z-Image. Its states are recorded from those blocks alone."""

    def __init__(self, job: Job, feed_forward: FeedForward) -> None:
        super().__init__(job, feed_forward)
        self._batch, base = max(self._batch, CAUSAL_BATCH), job.run.base
        if (blocks := self.layers.text_blocks) and job.settings.learn and trains_through_denoiser(job.run):
            later = [blocks.attention, *base.family.text_attention(base.denoiser).values()]
            self.layers = self.layers._replace(later=later)

    def denoiser(self, whole: bool = True) -> PipelineDenoiser:
        return super().denoiser() if whole and self.layers.later else TextBlockDenoiser(self._first_blocks)

    @cached_property
    def _first_blocks(self) -> Model:
        self._run.free_denoiser()
        base = self._run.base
        parts = {base.family.denoiser: base.load_text_blocks(self._run.device, self._run.dtype)}
        return Model(base.family, SimpleNamespace(**parts), base.full_sampling())

    @contextmanager
    def loaded(self, file: Path) -> Iterator[None]:
        if self.layers.later:
            model = vars(self)["_first_blocks"] = self._run.model
        else:
            model = self._run.encoders
            set_components(model.pipe, **{model.family.denoiser: self._first_blocks.denoiser})
        try:
            apply_adapter(model, file)
            yield
        finally:
            self._run.free_encoders()
            self._run.free_denoiser()
            self._free_first_blocks()


class TextEncoderHost(PipelineHost):
    """For a gate that lives in a text encoder, as SDXL's does."""

    def weights(self, path: str) -> tuple[torch.Tensor, torch.Tensor]:
        layer = PipelineDenoiser(self._run.encoders).layer(path).module
        return layer.weight.detach().dequantize().float().cpu(), layer.bias.detach().float().cpu()

    @contextmanager
    def loaded(self, file: Path) -> Iterator[None]:
        with self._run.applied(file, 1):
            yield

    def free_memory(self) -> None:
        """The text encoders hold the gate's layer, so they stay loaded."""
