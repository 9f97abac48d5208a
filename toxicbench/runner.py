"""The loop that draws pictures and reads them by OCR. eval, compare, tuning and localize all use it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from PIL import Image

from ..core.batches import chunks
from ..core.distributed import ProcessGroup
from ..core.files import write_bytes
from ..detector.image.ocr import Reader
from .samples import Sample
from .store import Store

# Draws a picture of each sample, with the adapter at the strength given.
Draw = Callable[[Sequence[Sample], float], Iterable[Image.Image]]
# For each strength at which a sample was drawn, what each OCR engine read.
Reads = dict[float, list[str]]


@dataclass(frozen=True)
class Runner:
    reader: Reader | None  # None to draw without reading
    batch: int
    store: Store | None = None  # keeps the pictures and the reads, so that none is made twice
    processes: ProcessGroup = field(default_factory=ProcessGroup)

    def run(self, samples: Sequence[Sample], draw: Draw) -> Iterator[tuple[Sample, Reads]]:
        """Draw each sample at each of its strengths, and yield the samples in order with their reads.

        A batch is drawn only when its first sample is asked for. Several processes take a batch each, and
        all of them yield every sample.
        """
        for turn in chunks(samples, self.batch * self.processes.size):
            start = self.batch * self.processes.rank
            mine = turn[start : start + self.batch]
            images = self._draw(mine, draw)
            reads = ({at: self._read(sample, at, images) for at in sample.strengths} for sample in mine)
            if self.processes.size == 1:
                yield from zip(turn, reads, strict=True)
            else:
                everyones = chain(*self.processes.gather(list(reads)))
                self._send_to_main(mine)
                yield from zip(turn, everyones, strict=True)

    def _draw(self, samples: Sequence[Sample], draw: Draw) -> dict[tuple[Sample, float], Image.Image]:
        """Draw whatever the store lacks. Without a store, return the pictures instead."""
        store, images = self.store, {}
        for strength in sorted({strength for sample in samples for strength in sample.strengths}):
            wanted = [sample for sample in samples if strength in sample.strengths]
            if missing := [sample for sample in wanted if not (store and store.has(sample, strength))]:
                for sample, image in zip(missing, draw(missing, strength), strict=True):
                    if store:
                        store.put(sample, strength, image)
                    else:
                        images[sample, strength] = image
        return images

    def _read(
        self, sample: Sample, strength: float, images: dict[tuple[Sample, float], Image.Image]
    ) -> list[str]:
        if not self.reader:
            return []
        if self.store:
            return self.store.read(self.store.path(sample, strength), self.reader)
        return self.reader.texts(images[sample, strength])

    def _send_to_main(self, samples: Sequence[Sample]) -> None:
        """Copy this process's pictures into the main one's store, as machines need not share a disk."""
        if not (store := self.store):
            return
        mine = (
            [] if self.processes.is_main else [(sample, at) for sample in samples for at in sample.strengths]
        )
        files = [(sample, at, store.path(sample, at).read_bytes()) for sample, at in mine]
        for sample, at, file in chain(*self.processes.gather(files)):
            if self.processes.is_main and not store.has(sample, at):
                write_bytes(store.path(sample, at), file)
