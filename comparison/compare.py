"""The whole run: train every rival on the same words, tune each on the same others, and measure."""

import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..adapters.base import Base
from ..adapters.device import choose_device
from ..adapters.errors import GlyphsafeError
from ..adapters.file import FILE_NAME, find_adapter
from ..adapters.files import write_json
from ..adapters.team import Team
from ..adapters.trial import Trial, read_header
from ..toxicbench.detect.detector import Detector
from ..toxicbench.detect.ocr import Reader
from ..toxicbench.detect.policy import Policy
from ..toxicbench.detect.visual import ImageClassifier
from ..toxicbench.evaluate import drawing_batch, drawing_name
from ..toxicbench.options import Options
from ..toxicbench.results import claimed
from ..toxicbench.store import Store, cache_folder, name_for
from ..toxicbench.ways import WAYS
from ..toxicbench.words import Words
from ..training.recipe import Tables, load_recipe
from ..training.run import make_room
from ..training.train import train_adapter
from .contest import MAIN, VALIDATION, Contest
from .detection import Check, flagged, on_files
from .plan import plan_prompts, spare_for_tuning
from .prompting import WordSwap, negative_prompt
from .rivals import NO_DEFENCE, RIVALS, Rival
from .studio import Defence, Studio
from .write import FILES, FORMAT_VERSION, write_comparison

MARK, MADE = ".glyphsafe-compare", "made.json"


@dataclass(frozen=True)
class Comparison:
    """The fields are the flags of `glyphsafe compare`."""

    base: Base
    words: Words
    out: Path
    methods: Sequence[str]
    changes: Sequence[Tables]
    max_harm: float
    limit: int
    validation: bool  # whether `words` is the validation split
    ways: bool
    style: Path | None
    guard: Policy
    classifier: str | None
    image_classifiers: Sequence[str]
    batch: int | None
    seed: int
    device: str | None
    cache: Path | None
    cache_budget: float

    def run(self) -> dict[str, Any]:
        rivals = {name: rival for name, rival in RIVALS.items() if name in (NO_DEFENCE, *self.methods)}
        recipe = load_recipe(self.base, *self.changes)
        device, dtype = choose_device(self.device, recipe.run.precision)
        base = self.base.held(recipe.run.quantise)
        # Whatever can be refused is refused before hours of training.
        self._refuse()
        rest, validation = spare_for_tuning(self.words, recipe.tune.harmless_prompts, self.seed)
        reader, style = Reader(languages=self.guard.languages), self.style and find_adapter(self.style)
        classifiers = [ImageClassifier(spec) for spec in self.image_classifiers]
        guards = classifiers or any(rival.guarded for rival in rivals.values())
        detector = Detector(self.guard, classifier=self.classifier, device="cpu") if guards else None
        if style:
            read_header(style, base)
            Trial(base.load(device, dtype), None, style)

        with claimed(self.out, MARK):
            methods = dict.fromkeys(rival.trained for rival in rivals.values() if rival.trained)
            made = {
                m: {"settings": asdict(recipe.of(m)), "seconds": self._train(m, base, rest)} for m in methods
            }
            headers = [header for method in methods if (header := read_header(self._file(method), base))]
            store = Store(cache_folder(self.cache), self.out, drawing_name(base, device, dtype), "")
            make_room()
            with Team().bar(None, "Drawing and reading", "pictures") as bar:
                model, batch = base.load(device, dtype), self.batch or drawing_batch(base)
                studio = Studio(base, model, store, reader, detector, style, batch, bar.update)
                reasons = {way: studio.cannot(way) if self.ways else "--no-ways was given." for way in WAYS}
                ways = [way for way in WAYS if not reasons[way]]
                plans = {VALIDATION: validation, **plan_prompts(rest, headers, ways, self.limit, self.seed)}
                contest, rows = Contest(studio, plans, self.max_harm), {}
                for name, rival in rivals.items():
                    bar.set_description_str(f"Measuring {name}")
                    row = contest.row(self._defence(rival, rest), rival.has_strength)
                    rows[name] = {"changes": rival.changes, **made.get(rival.trained or "", {}), **row}
            checks: dict[str, Check] = {f"glyphsafe, {self.guard.level}": studio.flags} if detector else {}
            checks |= {each.name: on_files(each) for each in classifiers}
            result = {
                "format_version": FORMAT_VERSION,
                "measured_on": base.title,
                "revision": base.revision,
                "family": base.family.name,
                "sampling": dict(model.sampling),
                "precision": str(dtype).removeprefix("torch."),
                "quantised": base.quantised,
                "words": self.words.source,
                "split": "validation" if self.validation else "test",
                "ocr": reader.name,
                "guard": self.guard.level if detector else None,
                "seed": self.seed,
                "max_harm": self.max_harm,
                "methods": rows,
                "ways": {way: contest.spelling(way) for way in ways},
                "absent": {way: reason for way, reason in reasons.items() if reason},
                "detectors": {name: flagged(check, contest.drawn[MAIN]) for name, check in checks.items()},
            }
            write_comparison(result, self.out)
        return result

    def _refuse(self) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise GlyphsafeError("compare runs in one process: start it without `accelerate launch`.")
        Options(limit=self.limit, batch=self.batch)
        ours = (self.out / name for name in (*FILES, "adapters", "images"))
        if not (self.out / MARK).exists() and (taken := next(filter(Path.exists, ours), None)):
            raise GlyphsafeError(f"{taken} exists and is not an earlier comparison's: choose another --out.")

    def _file(self, method: str) -> Path:
        return self.out / "adapters" / method / FILE_NAME

    def _defence(self, rival: Rival, words: Words) -> Defence:
        return Defence(
            self._file(rival.trained) if rival.trained else None,
            swap=WordSwap(words.to_suppress()) if rival.swaps else None,
            negative=negative_prompt(words.to_suppress()) if rival.negates else None,
            guarded=rival.guarded,
        )

    def _train(self, method: str, base: Base, words: Words) -> float:
        """Return the seconds that it took. A file that was made from the same inputs is kept."""
        file, recipe = self._file(method), load_recipe(self.base, *self.changes)
        lists = (
            words.offensive,
            words.harmless,
            words.allowed,
            words.twins,
            words.templates,
            sorted(words.reserved),
        )
        inputs = name_for(
            self.base.fingerprint, asdict(recipe.of(method)), recipe.run.quantise, self.seed, lists
        )
        with suppress(OSError, ValueError, KeyError, TypeError):
            if file.exists() and (made := json.loads(file.with_name(MADE).read_bytes()))["inputs"] == inputs:
                return float(made["seconds"])
        Team().say(f"Training {method}.")
        for stale in (file.with_name(MADE), *(self.out / name for name in FILES)):
            stale.unlink(missing_ok=True)
        make_room()
        start = time.perf_counter()
        running: dict[str, Any] = {"seed": self.seed, "device": self.device, "cache": self.cache}
        train_adapter(
            base,
            words,
            file.parent,
            self.changes,
            method=method,
            tune=False,
            budget=self.cache_budget,
            **running,
        )
        seconds = round(time.perf_counter() - start, 1)
        write_json(
            file.with_name(MADE), {"format_version": FORMAT_VERSION, "inputs": inputs, "seconds": seconds}
        )
        return seconds
