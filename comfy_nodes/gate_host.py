"""This is the gate's `Host` for the Build node, on the model and the text encoder of a workflow."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import comfy.model_management
import torch

from ..adapters.adapter_file import read_adapter
from ..adapters.encoded_prompts import EncodedPrompts
from ..adapters.family import Family
from ..core.batches import chunks
from ..core.distributed import ProcessGroup
from ..core.errors import GlyphsafeError, first_line
from ..training.engine.cache import Cache, Tensors
from ..training.engine.checkpoint import capture, read_checkpoint, restore, write_checkpoint
from ..training.methods.gate import Gate
from ..training.methods.gate.host import Learner, activation_of
from .backward import differentiable
from .denoiser import ComfyDenoiser
from .encoder import Encoder
from .patching import apply
from .progress import saving, tracked
from .weights import Weights

STAGES = "Encoding", "Sampling", "Learning", "Reading", "Training", "Checking"
TEXT_STAGES = "Encoding", "Reading", "Learning", "Training", "Checking"  # in a family with text blocks


class NoBackward(GlyphsafeError):
    """The backward pass failed, so the action has to be taken in closed form."""


class ComfyHost:
    encoding_batch = micro_batch = 1

    def __init__(
        self,
        model: Any,
        family: Family,
        denoiser: ComfyDenoiser,
        encoder: Encoder,
        cache: Cache,
        settings: Gate,
    ) -> None:
        assert family.feed_forward
        self._model, self._denoiser, self._encoder, self._settings = model, denoiser, encoder, settings
        self._weights, self.cache, self.processes = Weights(model, family), cache, ProcessGroup()
        self.device, self.learns, self.feed_forward = (
            str(model.load_device),
            settings.learn,
            family.feed_forward,
        )
        self.activation, self.text_blocks = activation_of(family.feed_forward), family.text_blocks
        self.later: Sequence[tuple[str, str]] = self.feed_forward.later(
            self._weights.paths(family.text_stream)
        )
        self.dtype = model.model.get_dtype_inference()
        self._parts: list[Sequence[str]] = []
        self._ready: dict[str, EncodedPrompts] = {}

    def tokenise(self, prompts: list[str]) -> list[torch.Tensor]:
        return self._encoder.ids(prompts)

    def expect(self, prompts: Sequence[str]) -> None:
        self._parts, self._ready = list(chunks(prompts, self._encoder.ahead)), {}

    def encode(self, prompts: list[str]) -> EncodedPrompts:
        (prompt,) = prompts
        if prompt not in self._ready:
            # The parts are fixed, so a resumed job encodes the same batches and gives the same adapter.
            at = next(at for at, part in enumerate(self._parts) if prompt in part)
            self._parts = self._parts[at:] + self._parts[:at]
            self._ready.clear()
            self._ready.update(zip(self._parts[0], self._encoder.encode(self._parts[0]), strict=True))
        return self._ready[prompt]

    def denoiser(self) -> ComfyDenoiser:
        self._denoiser.load()
        return self._denoiser

    opening = denoiser

    @contextmanager
    def loaded(self, file: Path) -> Iterator[None]:
        """Put the file on the model as Apply does."""
        with torch.inference_mode():
            patched = apply(self._model, read_adapter(file), 1.0)[0]
        base, self._denoiser = self._denoiser, ComfyDenoiser(patched, self._weights, self.cache, wrapped=True)
        try:
            yield
        finally:
            self._denoiser = base

    def weights(self, path: str) -> tuple[torch.Tensor, torch.Tensor]:
        return self._weights.read(path), self._weights.bias(path)

    def free_encoders(self) -> None:
        """ComfyUI does that itself, when it needs the room."""

    def algebra_device(self) -> str:
        """Those stages take gigabytes that ComfyUI does not know of. A Mac's GPU has no float64."""
        if self._model.load_device.type != "cuda":
            return "cpu"
        with torch.inference_mode():
            comfy.model_management.unload_all_models()
        return self.device

    def cached(self, title: str, jobs: Sequence[Any], make: Callable[[Any], Tensors]) -> list[Tensors]:
        # What is there is taken first, so that the rest does not evict it.
        found = {
            job: self.cache.get((title, job), partial(make, job))
            for job in jobs
            if self.cache.has((title, job))
        }
        for job in tracked([job for job in jobs if job not in found], self._stage(title), len(found)):
            found[job] = self.cache.get((title, job), partial(make, job))
        return [found[job] for job in jobs]

    def learn(self, learner: Learner, name: str) -> None:
        steps, rate = self._settings.steps, self._settings.learning_rate
        optimiser = torch.optim.AdamW(learner.parameters, rate, betas=(0.9, 0.99))
        checkpoint = self.cache.path(("learning", name))
        losses = restore(optimiser, saved) if (saved := read_checkpoint(checkpoint)) else []
        remaining = tracked(range(len(losses), steps), self._stage("Learning the action"), len(losses))

        def save() -> None:
            if losses:
                write_checkpoint(capture(optimiser, losses), checkpoint)

        with differentiable(self._model.model.diffusion_model), torch.enable_grad(), saving(save) as pause:
            for step in remaining:
                loss = _gradients(learner, step)
                optimiser.param_groups[0]["lr"] = rate * (1 - step / steps)
                optimiser.step()
                optimiser.zero_grad()
                losses.append(loss)
                pause()

    def tracked(self, steps: range, title: str) -> Iterator[int]:
        return tracked(steps, self._stage(title))

    def _stage(self, title: str) -> str:
        """Return the title with its place among the stages, by its first word."""
        stages = TEXT_STAGES if self.text_blocks else STAGES
        return f"Stage {stages.index(title.split()[0]) + 1} of {len(stages)}. {title}"


def _gradients(learner: Learner, step: int) -> float:
    """Put a step's gradients on the learner's parameters, and return its loss."""
    total = 0.0
    try:
        for item in learner.batch(step):
            (loss := learner.loss([item])).backward()
            total += loss.item()
    except torch.OutOfMemoryError:
        raise NoBackward("a backward pass does not fit in memory") from None
    except RuntimeError as error:  # such as from an attention kernel that has no backward pass
        raise NoBackward(f"its backward pass fails ({first_line(error)})") from None
    if not torch.nn.utils.clip_grad_norm_(learner.parameters, 1.0).isfinite():
        raise NoBackward("its gradients overflow")
    return total
