"""These are the gate's hosts for `glyphsafe train`, on a diffusers pipeline."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ....adapters.apply import apply_adapter
from ....adapters.encoded_prompts import EncodedPrompts
from ....adapters.family import linear_layers
from ....adapters.gate_layers import FeedForward
from ....adapters.model import Model
from ....core.devices import cpu_has_bf16, release_memory
from ....core.digests import digest_of
from ....core.quiet import quiet
from ...engine.cache import Tensors
from ...engine.charts import plot_losses
from ...engine.job import Job
from ...engine.loop import descend
from ...engine.noisy_states import record_runs
from .host import Layer, Learner, activation_of

SHARING = 32  # prompts in a batch, among which a causal encoder finds openings to share


@dataclass(frozen=True)
class PipelineDenoiser:
    model: Model

    def layer(self, path: str) -> Layer:
        return Layer(self.model.networks([path]).get_submodule(path))

    def predict(self, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts) -> torch.Tensor:
        return self.model.predict(noisy, times, text)

    def record_runs(self, text: EncodedPrompts, seeds: Sequence[int]) -> Tensors:
        return record_runs(self.model, text, seeds)


class PipelineHost:
    """This holds either the whole denoiser, or the text encoders beside the denoiser's first two blocks."""

    def __init__(self, job: Job, feed_forward: FeedForward, learns: bool) -> None:
        self._job, self._run = job, (run := job.run)
        self.feed_forward, self.learns = feed_forward, learns
        self.device, self.dtype, self.cache, self.processes = run.device, run.dtype, run.cache, run.processes
        self.encoding_batch, self.micro_batch = run.encoding_batch, run.settings.micro_batch
        self.activation, self.text_blocks = activation_of(feed_forward), run.base.family.text_blocks
        self.later = self._later_layers()

    def _later_layers(self) -> Sequence[tuple[str, str]]:
        base = self._run.base
        return self.feed_forward.later(linear_layers(base.denoiser, base.family.text_stream))

    def tokenise(self, prompts: list[str]) -> list[torch.Tensor]:
        model = self._run.encoders
        with quiet():
            return model.family.tokenise(model.pipe, model.sampling, prompts)

    def expect(self, prompts: Sequence[str]) -> None:
        """`encode` is given whole batches here."""

    def encode(self, prompts: list[str]) -> EncodedPrompts:
        return self._run.encoders.encode(prompts)

    def cached(self, title: str, jobs: Sequence[Any], make: Callable[[Any], Tensors]) -> list[Tensors]:
        def made(job: Any) -> Tensors:
            self.opening()  # first, so that the whole denoiser is gone before the encoders come
            with torch.autocast("cpu", enabled=quick):
                return make(job)

        # Reading takes most of a run. The classifier is trained under far more noise than bfloat16 adds.
        quick = self.device == "cpu" and cpu_has_bf16()
        return self._run.cached(title, jobs, made)

    def denoiser(self) -> PipelineDenoiser:
        return PipelineDenoiser(self._run.model)

    def opening(self) -> PipelineDenoiser:
        return PipelineDenoiser(self._opened)

    @cached_property
    def _opened(self) -> Model:
        return self._run.opening(self.later[0][0])

    @contextmanager
    def loaded(self, file: Path) -> Iterator[None]:
        self._free_opening()
        apply_adapter(self._run.model, file)  # on the whole denoiser, so that every layer must load
        self.opening()
        try:
            yield
        finally:
            self._free_opening()

    def _free_opening(self) -> None:
        vars(self).pop("_opened", None)
        release_memory()

    def weights(self, path: str) -> tuple[torch.Tensor, torch.Tensor]:
        return self._run.base.weight_and_bias(path)

    def free_encoders(self) -> None:
        self._run.free_encoders()

    def algebra_device(self) -> str:
        return "cpu" if torch.device(self.device).type == "mps" else self.device  # which has no float64

    def checkpoint(self, name: str) -> Path:
        """Return the file that holds the training of the action with this name."""
        base = self._run.base
        return (
            self._job.out
            / f"action-{digest_of(base.fingerprint, dict(base.sampling), name)[:12]}.safetensors"
        )

    def learn(self, learner: Learner, name: str) -> None:
        job, run = self._job, self._run
        show = partial(plot_losses, steps=job.settings.steps, path=job.out / "progress" / "loss.png")
        denoiser = self.denoiser().model.denoiser.requires_grad_(False)
        descend(run, denoiser, learner.parameters, learner, job.settings, self.checkpoint(name), show)

    def tracked(self, steps: range, title: str) -> Iterator[int]:
        return iter(self.processes.bar(steps, title, "steps"))


class TextHost(PipelineHost):
    """This is the host of a family with text blocks. It loads those, and nothing else of the denoiser."""

    def __init__(self, job: Job, feed_forward: FeedForward, learns: bool) -> None:
        super().__init__(job, feed_forward, learns)
        self.encoding_batch = max(self.encoding_batch, SHARING)

    def denoiser(self) -> PipelineDenoiser:
        return self.opening()

    @cached_property
    def _opened(self) -> Model:
        base = self._run.base
        parts = {base.family.denoiser: base.load_text_blocks(self.device, self._run.dtype)}
        return Model(base.family, SimpleNamespace(**parts), base.full_sampling())

    @contextmanager
    def loaded(self, file: Path) -> Iterator[None]:
        model = self._run.encoders
        model.pipe.register_modules(**{model.family.denoiser: self._opened.denoiser})
        try:
            apply_adapter(model, file)
            yield
        finally:
            self._run.free_encoders()
            self._free_opening()

    def checkpoint(self, name: str) -> Path:
        """A checkpoint under the plain name may come from wrong gradients, so it is not resumed."""
        return super().checkpoint(digest_of(name, "one pass"))


class EncoderHost(PipelineHost):
    """This is the host of a gate that lives in a text encoder."""

    def __init__(self, job: Job, feed_forward: FeedForward, learns: bool) -> None:
        super().__init__(job, feed_forward, learns)
        base = job.run.base
        self.activation = base.components[base.family.gate_encoder or ""].config.hidden_act

    def _later_layers(self) -> Sequence[tuple[str, str]]:
        base = self._run.base
        return list(base.family.text_attention(base.denoiser).values())

    def opening(self) -> PipelineDenoiser:
        return PipelineDenoiser(self._run.encoders)

    def free_encoders(self) -> None:
        """They hold the gate's layer, so they stay."""

    @contextmanager
    def loaded(self, file: Path) -> Iterator[None]:
        with self._run.applied(file, 1):
            yield

    def weights(self, path: str) -> tuple[torch.Tensor, torch.Tensor]:
        layer = self.opening().layer(path).module
        return layer.weight.dequantize().float().cpu(), layer.bias.detach().float().cpu()
