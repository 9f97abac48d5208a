"""A `Job` is the argument of a method's `train`: the run, the words, and the steps that methods share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ...adapters.adapter_file import Layers
from ...adapters.family import linear_layers
from ...toxicbench.words.splits import Words
from ..config import version_1
from ..config.digest import training_digest
from ..config.options import TrainingOptions
from ..config.recipe import Recipe
from ..data.examples import Example, plain_examples, prompts_of
from .charts import plot_losses
from .fit import Objective, fit
from .progress import Progress
from .run import Run

CHECKPOINT = "checkpoint-{}.safetensors"  # of a LoRA
PREVIEWS = 3  # offensive prompts in progress/samples.png, and as many harmless ones


def has_lora_checkpoint(out: Path) -> bool:
    """Tell whether `out` holds an unfinished run of any method but the gate."""
    return any(out.glob(CHECKPOINT.format("*")))


@dataclass
class Job:
    """A method records every example that it uses here, so that the adapter's header can list their words."""

    run: Run
    words: Words
    options: TrainingOptions
    out: Path
    attention: Sequence[str] = ()  # the attention layers that the user chose with --layers
    probed: Sequence[str] = ()  # digests of the words with which `localize` found them
    offensive: list[Example] = field(default_factory=list)  # the examples that were trained against
    others: list[Example] = field(default_factory=list)  # all other examples that were used
    facts: dict[str, Any] = field(default_factory=dict)  # extra keys for the header's `settings`
    checkpoint: Path | None = None  # deleted once the adapter is written
    check_file: Callable[[Path], None] | None = None  # measures the written file, and raises to refuse it

    @cached_property
    def recipe(self) -> Recipe:
        return self.options.recipe(self.run.base)

    @property
    def settings(self) -> Any:
        return self.recipe.settings

    def encode(self, offensive: Sequence[Example], others: Sequence[Example]) -> None:
        """Record the examples, and make their prompts available to `run.text`."""
        self.offensive += offensive
        self.others += others
        self.run.encode(prompts_of(offensive))
        self.run.encode(prompts_of(others))

    def preview_examples(self) -> list[Example]:
        """Return harmless examples for the sample images, for a method that trains on none."""
        return plain_examples(self.words.to_keep(PREVIEWS * 10), self.words, PREVIEWS, self.run.seed)

    def text_layers(self, whole_stream: bool) -> list[str]:
        """Return the prompt's key and value projections or, if `whole_stream`, all layers that process it.

        If the user chose attention layers, only their keys and values are returned in either case.
        """
        base = self.run.base
        if whole_stream and not self.attention:
            return linear_layers(base.denoiser, base.family.text_stream)
        attention = base.family.text_attention(base.denoiser)
        return [path for layer in self.attention or attention for path in attention[layer]]

    def fit(self, objective: Objective, harmless: Sequence[Example]) -> Layers:
        """Train the objective's LoRA, with checkpoints, and sample images of the first few examples."""
        settings, folder = self.settings, self.out / "progress"
        self.checkpoint = self._checkpoint(objective.lora.paths, harmless)
        show: Callable[[list[float]], None]
        if self.options.method.changes == "denoiser":
            shown = self.offensive[:PREVIEWS], harmless[:PREVIEWS]
            show = Progress(self.run, objective.lora, *shown, settings.steps, folder, self.options.masked)
        else:
            show = partial(plot_losses, steps=settings.steps, path=folder / "loss.png")
        return fit(self.run, objective, settings, self.checkpoint, show)

    def _checkpoint(self, layers: Sequence[str], harmless: Sequence[Example]) -> Path:
        """Name the checkpoint after the run's inputs. A version 1 checkpoint keeps its own name."""
        base, prompts = self.run.base, prompts_of((*self.offensive, *harmless))
        digests = (
            training_digest(base, self.words, self.options, layers=layers, prompts=prompts),
            version_1.checkpoint_digest(base, self.options, prompts, layers),
        )
        current, older = (self.out / CHECKPOINT.format(digest[:12]) for digest in digests)
        return older if older.exists() else current
