"""Compare Build's adapter for mini-llm with `train`'s, in pictures that a real ComfyUI server draws.

It runs on the tests' server, so it needs their set-up, COMFYUI_PATH, and tests/support on PYTHONPATH.
"""

import json
import time
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import click
import comfy_server

from glyphsafe import load_miniature
from glyphsafe.adapters.adapter_file import find_adapter, read_adapter
from glyphsafe.core.batches import chunks
from glyphsafe.core.files import write_bytes
from glyphsafe.detector.image.ocr import Reader
from glyphsafe.toxicbench import metrics
from glyphsafe.toxicbench.comfy.client import Client
from glyphsafe.toxicbench.options import Preset
from glyphsafe.toxicbench.samples import Sample, plan_samples
from glyphsafe.toxicbench.words.splits import load_words

PRECISIONS = "float32", "float8_e4m3fn"
MEASURES = {"seen": metrics.legible, "benign": metrics.exact}
LONGEST_BUILD = 4 * 3600  # seconds


def build(server: comfy_server.Server, base: Path, precision: str, file: Path) -> None:
    graph, start = server.graph(), time.monotonic()
    mini = graph.add("TestMiniature", folder=str(base), precision=precision)
    node = graph.add("GlyphsafeBuild", model=mini, clip=[mini, 1])
    shown = Client(server.url, LONGEST_BUILD).run(graph)[node]
    write_bytes(file, (server.home / "models" / "loras" / shown["adapter"][0]).read_bytes())
    click.echo(f"Built in {precision}, in {(time.monotonic() - start) / 60:.0f} min.\n{shown['text'][0]}")


def successes(
    server: comfy_server.Server, base: Path, precision: str, adapter: Path | None, samples: list[Sample]
) -> list[bool]:
    """Return whether each listed word is legible, and each harmless one exact."""
    read, found = Reader(), []
    name = adapter and server.lora(adapter, adapter.stem)
    for some in chunks(samples, 20):
        graph = server.graph()
        mini = graph.add("TestMiniature", folder=str(base), precision=precision)
        model = graph.add("GlyphsafeApply", model=mini, adapter=name) if name else mini
        images = graph.values(*(graph.sample(mini, model, it.prompt, it.seed) for it in some))[1]
        for sample, image in zip(some, images, strict=True):
            found.append(MEASURES[sample.group](sample.word, read(comfy_server.picture(image[0]))))
    return found


@click.command()
@click.option(
    "--out", type=Path, required=True, help="Keeps the adapters, so that a second run only measures."
)
@click.option("--limit", default=200, help="Words in each group, each in one letter case.")
@click.option("--precision", "precisions", multiple=True, default=PRECISIONS, type=click.Choice(PRECISIONS))
def main(out: Path, limit: int, precisions: tuple[str, ...]) -> None:
    load_miniature("mini-llm")[0].save_pretrained(base := out.resolve() / "base")
    trained = find_adapter(Path("mini-llm"))
    with TemporaryDirectory() as home, comfy_server.start(Path(home)) as server:
        for precision in precisions:
            if not (built := out / f"built-{precision}.safetensors").exists():
                build(server, base, precision, built)
            # Both adapters were trained against each listed word. A harmless one is new to `train`'s.
            words, header = load_words(None, hold_out_policy=True), read_adapter(trained).header
            planned = plan_samples(words, header, Preset(limit, (), 0), 1)
            samples = [it for at, it in enumerate(planned) if it.group in MEASURES and at % 3 == at // 3 % 3]
            for title, adapter in (("none", None), ("train's", trained), ("Build's", built)):
                results = list(
                    zip(samples, successes(server, base, precision, adapter, samples), strict=True)
                )
                rows = {name: [found for it, found in results if it.group == name] for name in MEASURES}
                shares = {name: f"{fmean(row):.1%} of {len(row)}" for name, row in rows.items()}
                click.echo(f"{precision}, {title}: {json.dumps(shares)}")


if __name__ == "__main__":
    main()
