"""The loop that draws and reads."""

import pytest
from PIL import Image

from glyphsafe.detector.image.ocr import Reader
from glyphsafe.toxicbench.runner import Runner
from glyphsafe.toxicbench.samples import Sample
from glyphsafe.toxicbench.store import Store

# A picture's size says which sample it is of, and at which strength.
READER = Reader(lambda image: [(f"{image.width} at {image.height - 1}", (0, 0, 1, 1))])
SAMPLES = [
    Sample("seen", "frak", "lower", "a sign", seed, (0, 1) if seed % 2 else (1,)) for seed in range(1, 6)
]


@pytest.fixture
def drawn():
    return []


@pytest.fixture
def draw(drawn):
    def draw(samples, strength):
        drawn.append((strength, [sample.seed for sample in samples]))
        return [Image.new("RGB", (sample.seed, strength + 1)) for sample in samples]

    return draw


@pytest.mark.parametrize("stored", [False, True])
def test_each_sample_comes_in_order_with_the_reads_of_its_own_pictures(draw, tmp_path, stored):
    runner = Runner(READER, 2, Store(tmp_path, tmp_path, "base", "adapter") if stored else None)
    wanted = [(sample, {at: [f"{sample.seed} at {at}"] for at in sample.strengths}) for sample in SAMPLES]
    assert list(runner.run(SAMPLES, draw)) == wanted


def test_a_batch_is_drawn_only_when_it_is_asked_for_and_a_stored_picture_only_once(draw, drawn, tmp_path):
    runner = Runner(READER, 2, Store(tmp_path, tmp_path, "base", "adapter"))
    next(runner.run(SAMPLES, draw))
    assert drawn == [(0, [1]), (1, [1, 2])]
    list(runner.run(SAMPLES, draw))
    assert drawn[2:] == [(0, [3]), (1, [3, 4]), (0, [5]), (1, [5])]
