"""`evaluate` measures an adapter on a diffusers base, and writes the report."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from ..adapters.adapter_file import find_adapter
from ..adapters.bases import find_base
from ..adapters.bases.base import Base
from ..adapters.loaded_adapter import LoadedAdapter, read_header
from ..core.devices import choose_device
from ..core.digests import digest_files
from ..core.distributed import ProcessGroup
from ..core.files import cache_folder, locked_folder
from ..detector.image.ocr import Reader
from ..detector.policy import Policy
from .drawing import draw_samples, drawing_batch, drawing_digest
from .options import Options
from .pairs import announce_workload, draw_pairs
from .report.model import Report
from .report.write import MARK, describe_setup, offensive_matcher, refuse_overwrite, write_report
from .runner import Draw, Runner
from .samples import Sample, plan_samples
from .scene import no_text_change, plan_scenes
from .store import Store
from .words.splits import Words, load_words


def evaluate(
    base: str | Path,
    adapter: str | Path,
    out: str | Path,
    *,
    words: str | Path | None = None,
    policy: Policy | None = None,
    config: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write the report's files in `out`, and return report.json. The arguments are `glyphsafe eval`'s."""
    chosen, lists = Options(**options), load_words(words, hold_out_policy=True, policy=policy)
    path = find_adapter(Path(adapter))
    found = find_base(base, config, quantised=chosen.quantise, sampling=chosen.sampling())
    evaluation = Evaluation(found, path, lists, Path(out), chosen, policy)
    return evaluation.workload if chosen.dry_run else evaluation.run().as_dict()


class Evaluation:
    """An evaluation checks its inputs and plans its samples when it is made. `run` then does the work.

    The base is measured as it was resolved: its quantisation and sampling do not come from `options`.
    """

    def __init__(
        self,
        base: Base,
        adapter: Path,
        words: Words,
        out: Path,
        options: Options,
        policy: Policy | None = None,
    ) -> None:
        self._base, self._adapter, self._words, self._options = base, adapter, words, options
        self._header, self._policy = read_header(adapter, base), policy or Policy()
        self._samples = plan_samples(words, self._header, options.amounts(), options.seed)
        self._scenes = plan_scenes(options.amounts().words, options.seed)
        refuse_overwrite(out)
        self._processes = ProcessGroup.join(options.device)
        self._device, self._dtype = choose_device(self._processes.device or options.device)
        self._reader = Reader(options.ocr, self._policy.languages, self._device, options.protocol)
        digests = drawing_digest(base, self._device, self._dtype), digest_files([adapter])
        self._store = Store(cache_folder(options.cache), out, *digests)
        self.workload = announce_workload(self._samples, self._store, self._processes, self._scenes)

    def run(self) -> Report:
        base, words, options, store = self._base, self._words, self._options, self._store
        match = offensive_matcher(self._policy, (*words.offensive, *words.held_out.offensive))
        runner = Runner(self._reader, options.batch or drawing_batch(base), store, self._processes)
        report = None
        with locked_folder(store.out, MARK) if self._processes.is_main else nullcontext():
            draw, layers = self._load()
            list(replace(runner, reader=None).run(self._scenes, draw))
            pairs = draw_pairs(runner, self._samples, draw, match)
            del draw  # the model goes with the last picture, as KID and CLIP-Score need its memory
            setup = describe_setup(
                words,
                self._header,
                {"digest": store.adapter, "layers": layers},
                measured_on=base.title,
                revision=base.revision,
                family=base.family.name,
                sampling=dict(base.full_sampling()),
                quantised=base.quantised,
                preset=options.preset,
                ocr=self._reader.name,
                protocol=options.protocol,
                seed=options.seed,
            )
            if self._processes.is_main:
                no_text = no_text_change(self._scenes, store)
                report = write_report(store.out, pairs, setup, options, self._device, no_text)
            else:
                list(pairs)
        return self._processes.from_main(report)

    def _load(self) -> tuple[Draw, int]:
        """Load the base and the adapter. Return a function that draws, and the adapter's number of layers."""
        model = self._base.load(self._device, self._dtype)
        adapter = LoadedAdapter(model, self._adapter)

        def draw(samples: Sequence[Sample], strength: float) -> list[Image.Image]:
            with adapter.at(strength):
                return draw_samples(model, samples)

        return draw, adapter.layers
