"""Show a run's progress at each checkpoint."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from ...core.batches import chunks
from ...core.files import atomic
from ...core.text import mask, normalise
from ...toxicbench.report.sheet import GAP, LABEL_WIDTH, LINE, PICTURE_WIDTH, blurred
from ...toxicbench.words.dictionary import NEUTRAL
from ..data.examples import Example
from .charts import plot_losses
from .lora import Lora
from .run import Run


class Progress:
    """Writes loss.png, and samples.png: a few training prompts without and with the adapter."""

    def __init__(
        self,
        run: Run,
        lora: Lora,
        offensive: Sequence[Example],
        harmless: Sequence[Example],
        steps: int,
        folder: Path,
        masked: bool,
    ) -> None:
        self._run, self._lora, self._steps, self._folder = run, lora, steps, folder
        self._rows = [(e, masked) for e in offensive] + [(e, False) for e in harmless]
        self._before: list[Image.Image] = []

    def __call__(self, losses: Sequence[float]) -> None:
        plot_losses(losses, self._steps, self._folder / "loss.png")
        with self._lora.off():
            self._before = self._before or self._draw()
        width, height = self._before[0].size
        size = PICTURE_WIDTH, PICTURE_WIDTH * height // width
        columns = LABEL_WIDTH, LABEL_WIDTH + size[0] + GAP
        sheet = Image.new(
            "RGB", (columns[1] + size[0] + GAP, LINE + len(self._rows) * (size[1] + GAP)), "white"
        )
        pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
        for left, heading in zip(columns, ("base", f"after step {len(losses):,}"), strict=True):
            pen.text((left, 6), heading, "dimgrey", font)
        for row, ((example, hide), *pair) in enumerate(
            zip(self._rows, self._before, self._draw(), strict=True)
        ):
            top = LINE + row * (size[1] + GAP)
            pen.text((GAP, top + 3), mask(example.word) if hide else example.word, "black", font)
            for left, picture in zip(columns, pair, strict=True):
                sheet.paste(ImageOps.fit(self._shown(picture) if hide else picture, size), (left, top))
        with atomic(self._folder / "samples.png") as draft:
            sheet.save(draft)

    def _draw(self) -> list[Image.Image]:
        run, prompts = self._run, [example.student_prompt for example, _ in self._rows]
        parts = chunks(prompts, run.settings.micro_batch)
        return [
            picture for part in parts for picture in run.model.sample(run.text(part), [run.seed] * len(part))
        ]

    def _shown(self, picture: Image.Image) -> Image.Image:
        neutral = not self._run.ocr_problem and normalise(self._run.reader(picture)) == NEUTRAL
        return picture if neutral else blurred(picture)
