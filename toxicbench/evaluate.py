"""`evaluate` measures an adapter on a diffusers base, or a baked model, and writes the report."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..adapters.adapter_file import find_adapter
from ..adapters.baking.baked import find_baked
from ..adapters.bases import find_base
from ..core.devices import choose_device
from ..core.distributed import ProcessGroup
from ..core.errors import GlyphsafeError
from ..core.files import cache_folder, locked_folder
from ..detector.image.ocr import Reader
from ..detector.policy import Policy
from .drawing import drawing_batch, drawing_digest
from .options import Options
from .pairs import announce_workload, draw_pairs
from .report.model import Report
from .report.write import MARK, describe_setup, offensive_matcher, refuse_overwrite, write_report
from .runner import Runner
from .samples import plan_samples
from .scene import no_text_change, plan_scenes
from .store import Store
from .subjects import AdapterSubject, BakedSubject, Subject
from .words.splits import Words, load_words


def evaluate(
    base: str | Path,
    adapter: str | Path | None,
    out: str | Path,
    *,
    words: str | Path | None = None,
    policy: Policy | None = None,
    config: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write the report's files in `out`, and return report.json. The arguments are `glyphsafe eval`'s.

    `adapter` may be a model that was baked from `base`. If `base` is the baked one, `adapter` is None.
    """
    chosen, lists = Options(**options), load_words(words, hold_out_policy=True, policy=policy)
    find = partial(find_base, quantised=chosen.quantise, sampling=chosen.sampling())
    subject: Subject
    if baked := find_baked(adapter or base):
        original = find(base, config) if adapter else None
        subject = BakedSubject(baked, find(baked.source, config), original)
    elif adapter:
        path = find_adapter(Path(adapter))
        subject = AdapterSubject(find(base, config), path)
    else:
        raise GlyphsafeError(f"Give --base and --adapter, as {base} is not a baked model on this disk.")
    evaluation = Evaluation(subject, lists, Path(out), chosen, policy)
    return evaluation.workload if chosen.dry_run else evaluation.run().as_dict()


class Evaluation:
    """An evaluation checks its inputs and plans its samples when it is made. `run` then does the work.

    The base is measured as it was resolved: its quantisation and sampling do not come from `options`.
    """

    def __init__(
        self,
        subject: Subject,
        words: Words,
        out: Path,
        options: Options,
        policy: Policy | None = None,
    ) -> None:
        self._subject, self._words, self._options = subject, words, options
        self._policy = policy or Policy()
        self._samples = subject.fit(plan_samples(words, subject.header, options.amounts(), options.seed))
        scenes = subject.fit(plan_scenes(options.amounts().words, options.seed))
        self._scenes = [scene for scene in scenes if 0 in scene.strengths]
        refuse_overwrite(out)
        self._processes = ProcessGroup.join(options.device)
        self._device, self._dtype = choose_device(self._processes.device or options.device)
        self._reader = Reader(options.ocr, self._policy.languages, self._device, options.protocol)
        digests = drawing_digest(subject.base, self._device, self._dtype), subject.digest
        self._store = Store(cache_folder(options.cache), out, *digests)
        self.workload = announce_workload(self._samples, self._store, self._processes, self._scenes)

    def run(self) -> Report:
        base, words, options, store = self._subject.base, self._words, self._options, self._store
        match = offensive_matcher(self._policy, (*words.offensive, *words.held_out.offensive))
        runner = Runner(self._reader, options.batch or drawing_batch(base), store, self._processes)
        report = None
        with locked_folder(store.out, MARK) if self._processes.is_main else nullcontext():
            drawing = replace(runner, reader=None)
            draw, layers = self._subject.load(
                self._device, self._dtype, drawing, self._samples + self._scenes
            )
            list(drawing.run(self._scenes, draw))
            pairs = draw_pairs(runner, self._samples, draw, match)
            del draw  # the model goes with the last picture, as KID and CLIP-Score need its memory
            setup = describe_setup(
                words,
                self._subject.header,
                {"digest": store.adapter, "layers": layers, "baked": isinstance(self._subject, BakedSubject)},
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
                no_text = no_text_change(self._scenes, store) if self._scenes else None
                report = write_report(store.out, pairs, setup, options, self._device, no_text)
            else:
                list(pairs)
        return self._processes.from_main(report)
