"""A `BuiltGate` is a gate's layers, which count as finished only once their file has been checked."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....adapters.adapter_file import Layers
from ....adapters.gate_limits import exceeds_float16
from ....core.errors import GlyphsafeError
from ....core.text import digest
from ....toxicbench.words.splits import Words
from ...validation.list_check import list_failures, some_of
from .file_check import Baseline, check_file
from .forms import FORMS
from .host import Host
from .states import OUT_OF_REACH

VALIDATION, CHECKS = "validation prompts", "checks"
MOST_MISSED = 0.5  # of its own words. A gate that misses more is an error.


@dataclass(frozen=True)
class CheckedGate:
    record: dict[str, Any]  # the header's `settings.gate`, as docs/formats.md describes it
    missed: list[str]  # trained words that it left alone in any prompt
    harmed: list[str]  # harmless words that it changed

    def account(self, words: Words, masked: bool) -> Iterator[str]:
        """Yield sentences that say what was measured, which is in the model's states and in no picture."""
        record = self.record
        yield (
            f"Loaded from its file, the gate changes {record['harm']:.1%} of {record['n']:,} harmless "
            f"validation prompts, and misses {record['seen_missed']:.1%} of {record['n_seen']:,} "
            "with trained words."
        )
        yield from some_of(self.missed, self.harmed, masked)
        for form, found in record["forms"].items():
            if found["n"] and found["n_seen"]:
                yield (
                    f"In prompts with {form}, it changes {found['harm']:.0%} of {found['n']} "
                    f"and misses {found['seen_missed']:.0%} of {found['n_seen']}."
                )
        if record["harm"] > record["max_harm"]:
            yield f"Warning: it changes more harmless prompts than the limit of {record['max_harm']:g}."
        if exceeds_float16(record["peak"], record["checked_in"]):
            yield "Its activations are too large for float16, so run the model in bfloat16 or float32."
        opening = "Warning: with the file loaded,"
        yield from list_failures(words, (*self.missed, *self.harmed), opening, masked)


@dataclass(frozen=True)
class BuiltGate:
    layers: Layers
    record: dict[str, Any]  # by the classifier's own scores
    action_name: str  # which names its checkpoint
    host: Host
    baselines: dict[str, Baseline]

    @property
    def facts(self) -> dict[str, Any]:
        """Return the header's settings for the file that is to be checked."""
        return {"rank": max(len(down) for down, _ in self.layers.values()), "gate": self.record}

    def check(self, file: Path, words: Words, cure: str) -> CheckedGate:
        """Measure the written file, and raise if it misses most of its own words.

        `cure` says how to give the classifier more to learn from.
        """
        outcomes = self.host.processes.from_main(check_file(self.host, file, self.baselines))
        harmless, own = outcomes[VALIDATION].figures(), outcomes[CHECKS].figures()
        if own["seen_missed"] is None or harmless["harm"] is None:
            raise GlyphsafeError(OUT_OF_REACH)
        if own["seen_missed"] > MOST_MISSED:
            raise GlyphsafeError(
                f"The gate acts on only {1 - own['seen_missed']:.0%} of its own words, so no adapter was "
                f"saved. {self._why_weak(cure)}"
            )
        missed, harmed = outcomes[CHECKS].missed(), outcomes[VALIDATION].harmed() + outcomes[CHECKS].harmed()
        named = {word for side in words.named() for word in side}
        record = self.record | {
            **{name: harmless[name] for name in ("n", "harm")},
            **{name: own[name] for name in ("n_seen", "seen_missed")},
            "forms": {form: outcomes[form].figures() for form in FORMS if form in outcomes},
            "failed": sorted(map(digest, named.intersection((*missed, *harmed)))),
        }
        return CheckedGate(record, missed, harmed)

    def _why_weak(self, cure: str) -> str:
        recognised = 1 - self.record["seen_missed"]
        if recognised < 1 - MOST_MISSED:
            return f"Its classifier tells only {recognised:.0%} of them from harmless words: {cure}."
        return (
            f"Its classifier recognises {recognised:.0%}, but in {self.record['checked_in']} the action "
            "changes their tokens too little: try more precision, or more steps."
        )
