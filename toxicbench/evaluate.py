"""`evaluate` measures an adapter on a diffusers base, or a baked model, and writes the report."""

import logging
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from ..adapters.adapter_file import find_adapter
from ..adapters.baking.baked import find_baked
from ..adapters.bases import find_base
from ..adapters.bases.base import Base
from ..adapters.header import Header
from ..core.devices import choose_device, device_caveat
from ..core.distributed import ProcessGroup
from ..core.errors import GlyphsafeError
from ..core.files import cache_folder, locked_folder
from ..detector.image.ocr import Reader
from ..detector.policy import Policy
from .drawing import drawing_batch, drawing_digest
from .options import Options
from .pairs import announce_workload, draw_pairs
from .report.model import Report
from .report.probes import plan_probes
from .report.write import MARK, describe_setup, offensive_matcher, refuse_overwrite, write_report
from .runner import Runner
from .samples import Sample, plan_samples
from .store import Store, bounded_cache
from .subjects import AdapterSubject, BakedSubject, Subject
from .words.splits import Words, load_words

logger = logging.getLogger(__name__)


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
    """Measure an adapter with ToxicBench, write the report's files in `out`, and return report.json.

    The keywords are the flags of `glyphsafe eval`, such as `preset="quick"`. `adapter` is a LoRA's file or
    folder, or a model that was baked from `base`. To measure a baked model alone, give it as `base`, with
    None as `adapter`.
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


def plan_evaluation(
    base: Base, words: Words, header: Header | None, options: Options
) -> tuple[list[Sample], list[Sample]]:
    """Return the samples of the groups, and the probes."""
    amounts, clip = options.amounts(), bool(base.family.reads_clip) and not base.miniature
    samples = plan_samples(words, header, amounts, options.seed)
    return samples, plan_probes(words, samples, amounts.probes, options.seed, clip)


class Evaluation:
    """The constructor checks the inputs and plans the samples. `run` draws, reads and writes the report.

    Quantisation and sampling settings come from the subject's base, not from `options`.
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
        planned = plan_evaluation(subject.base, words, subject.header, options)
        self._samples, probes = map(subject.with_strengths, planned)
        self._probes = [probe for probe in probes if 0 in probe.strengths]
        refuse_overwrite(out)
        self._processes = ProcessGroup.join(options.device)
        self._device, self._dtype = choose_device(self._processes.device or options.device)
        self._reader = Reader(options.ocr, self._policy.languages, self._device, options.protocol)
        digests = drawing_digest(subject.base, self._device, self._dtype), subject.digest
        self._store = Store(cache_folder(options.cache), out, *digests)
        self.workload = announce_workload(self._samples, self._store, self._probes)
        caveat = device_caveat(options.device, self._device, self._dtype)
        if caveat and not subject.base.miniature:
            logger.warning(caveat)

    def run(self) -> Report:
        base, words, options, store = self._subject.base, self._words, self._options, self._store
        match = offensive_matcher(self._policy, (*words.offensive, *words.held_out.offensive))
        runner = Runner(self._reader, options.batch or drawing_batch(base), store, self._processes)
        report = None
        locked = locked_folder(store.out, MARK) if self._processes.is_main else nullcontext()
        with locked, bounded_cache(store.cache, options.cache_budget):
            everything = self._samples + self._probes
            draw, layers = self._subject.load(self._device, self._dtype, runner, everything)
            probes = list(draw_pairs(runner, self._probes, draw, match)) if self._probes else []
            pairs = draw_pairs(runner, self._samples, draw, match)
            del draw  # so the model is freed after the last picture: KID and CLIP-Score need its memory
            setup = describe_setup(
                words,
                self._subject.header,
                {"digest": store.adapter, "layers": layers, "baked": isinstance(self._subject, BakedSubject)},
                adapter_name=self._subject.name,
                strength=1.0,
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
                report = write_report(store.out, pairs, setup, options, self._device, probes)
            else:
                list(pairs)  # draws this process's share
        return self._processes.from_main(report)
