"""`Validation` decides before training what will be checked, and afterwards checks the written file."""

import logging
import tempfile
from pathlib import Path

from ...adapters.adapter_file import FILE_NAME, Layers
from ...adapters.encoder_edit import EncoderEdit
from ...adapters.lora_hook import scaled
from ...core.files import write_bytes
from ...toxicbench.words.splits import Words
from ..config.options import TrainingOptions
from ..engine.job import Job
from ..engine.memory import Footprint, available_memory
from ..engine.output import adapter_bytes
from ..engine.run import Run
from .list_check import check_lists, plan_list_check
from .tune import check_strength, choose_strength, plan_validation, untuned, with_gate_harm

logger = logging.getLogger(__name__)


class Validation:
    def __init__(self, run: Run, words: Words, options: TrainingOptions) -> None:
        self._settings, self._skipped = options.recipe(run.base).tune, _reason_to_skip(run, options)
        self.draws = not self._skipped  # whether it generates images
        self.training_words, self._prompts = words, None
        if self.draws:
            run.reader  # noqa: B018 - a missing OCR library should fail now, not after training
            self.training_words, self._prompts = plan_validation(
                words, self._settings, run.seed, options.method.is_gate
            )
        self._named = plan_list_check(self.training_words, self._settings, run.seed)

    def encode(self, job: Job) -> None:
        """Encode the validation prompts. Call this before the method, which frees the text encoders."""
        if self._prompts:
            job.encode([], [*self._prompts.harmless, *self._prompts.offensive])
            job.run.encode(example.student_prompt for example in self._named)

    def check(self, job: Job, result: Layers | EncoderEdit) -> Layers | EncoderEdit:
        """Measure the adapter, record that in `job.facts`, and return the adapter at its tuned strength.

        Every figure comes from a draft file that stock diffusers loads, as a user's would be.
        """
        with tempfile.TemporaryDirectory() as scratch:
            if job.check_file or self._prompts:
                write_bytes(draft := Path(scratch, FILE_NAME), adapter_bytes(job, result))
            if job.check_file:
                job.check_file(draft)
            if self._prompts and isinstance(result, dict):
                tune = check_strength if job.options.method.is_gate else choose_strength
                tuning = tune(job.run, draft, self._prompts, self._settings)
                if self._named:
                    job.facts["lists"] = check_lists(job, draft, tuning.strength, self._named)
                result = scaled(result, tuning.strength)
            else:
                tuning = untuned(self._skipped)
                if self._named:
                    logger.info("Your blocked and allowed words were not checked on images.")
        job.facts["tuning"] = with_gate_harm(tuning, job.facts.get("gate"))
        return result


def _reason_to_skip(run: Run, options: TrainingOptions) -> str:
    """Return why no images will be generated, or an empty string if they will."""
    if options.method.changes == "text encoder":
        return "only `glyphsafe compare` tunes a change to the text encoder"
    if options.tune is not None:
        return "" if options.tune else "--no-tune was given"
    if run.base.large and not options.method.loads_denoiser(run.base.family):
        needed = Footprint(run.base, run.dtype, run.settings).drawing
        if run.device == "cpu" or needed > available_memory(run.device):
            return "generating images needs the whole denoiser, which is loaded here only with --tune"
    return run.ocr_problem
