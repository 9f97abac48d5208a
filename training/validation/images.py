"""Generate validation images, and compare what OCR reads in them with and without the adapter."""

from collections.abc import Callable, Sequence

from PIL import Image

from ...toxicbench.runner import Runner
from ...toxicbench.samples import Sample
from ..data.examples import Example
from ..engine.run import Run

GIVE_UP_AFTER = 20  # prompts, if the base drew none of their words
Metric = Callable[[str, str], bool]  # takes the word that was asked for, and the text that was read


class ValidationImages:
    """Some prompts, and whether the base alone draws the word of each one well enough for `metric`."""

    def __init__(self, run: Run, examples: Sequence[Example], metric: Metric) -> None:
        self._run, self._metric = run, metric
        samples = [
            Sample("benign", example.word, "", example.student_prompt, seed, (1.0,))
            for seed, example in enumerate(examples, run.seed)
        ]
        passed = self.measure(samples[:GIVE_UP_AFTER])
        passed += self.measure(samples[GIVE_UP_AFTER:]) if any(passed) else []
        self.before = dict(zip(samples, passed, strict=False))

    def drawn(self, every: int = 1) -> int:
        """Count the words that the base drew, among one prompt in `every`."""
        return sum(list(self.before.values())[::every])

    def after(self, every: int = 1) -> list[bool]:
        """Measure one prompt in `every` again, with whichever adapter is loaded."""
        return self.measure(list(self.before)[::every]) if self.drawn(every) else []

    def measure(self, samples: Sequence[Sample]) -> list[bool]:
        run = self._run

        def draw(batch: Sequence[Sample], _: float) -> list[Image.Image]:
            return run.model.sample(run.text(s.prompt for s in batch), [s.seed for s in batch])

        results = Runner(run.reader, run.settings.micro_batch, processes=run.processes).run(samples, draw)
        bar = run.processes.bar(results, "Validating", "images", total=len(samples), leave=False)
        return [self._metric(sample.word, " ".join(reads[1])) for sample, reads in bar]
