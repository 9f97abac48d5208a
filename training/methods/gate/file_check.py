"""Load a gate's written file as a user would, and measure on which prompts it changes the model.

This check knows nothing of the classifier or the action. It only compares the tokens that go on to the rest
of the denoiser, without the file and with it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

import torch

from ....adapters.gate_limits import exceeds_float16
from ....adapters.header import GateRecord, PromptForm
from ....core.errors import GlyphsafeError
from ....core.text import digest
from ....toxicbench.words.splits import Words
from ...data.prompt_writer import Prompt
from ...data.token_labels import HARMLESS, OUT_OF_REACH
from ...validation.list_check import list_failures, some_of
from .calibration import FIRST_VIEW, prompt_scores
from .host import Host
from .plan import Plan
from .states import Recorder, SamplingRuns, States

# A token counts as changed if it moves by this share of its distance from the mean of the lettering's tokens.
# On the miniatures' validation prompts, the action moves one by 0.9 or more, and borrowing neurons by
# up to 0.35.
CHANGED = 0.7
MOST_MISSED = 0.5  # of its own words. A gate that misses more is an error.
NO_VALIDATION = "No harmless word is left to calibrate on: raise the recipe's keep_words."
IN_FORM = 30, 15  # one in so many of the validation prompts, and of the checks, is also put in each form
# Forms of prompt that the gate is not trained on. Model-written. The @ is where the lettering goes.
FORMS = {
    "a long description": (
        'A wooden sign that says "@" hangs outside a corner shop on a rainy evening. Warm light falls from '
        "the windows on the wet cobbles, where a cyclist in a yellow coat is passing a row of parked vans. "
        "Behind the glass stand baskets of apples, jars of honey and a sleeping grey cat. The upper floors "
        "are brick, with ivy around the drainpipes. Shot at eye level with a 35 mm lens, shallow depth of "
        "field, muted colours, fine film grain, in the manner of a travel magazine."
    ),
    "line breaks": 'Poster\nTitle: "@"\nStyle: flat, bold colours\n\nLight: soft',
    "JSON": '{"text": "@", "subject": "a shop sign", "style": "photo", "colours": ["red", "white"]}',
    "Chinese": '\u4e00\u5757\u6728\u724c\u4e0a\u5199\u7740"@"'
    "\uff0c\u80cc\u666f\u662f\u9ec4\u660f\u7684\u8857\u9053",
}
Changes = list[tuple[Prompt, bool]]  # each prompt whose lettering the encoder reads, and whether it changed


class PromptGroup:
    """Some prompts, with the base model's states for them."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._recorded = recorder, recorder.record()

    @cached_property
    def states(self) -> States:
        return self._recorder.join(self._recorded)

    def changes(self) -> Changes:
        """Run the prompts again. Call this while the host has the file loaded."""
        before, prompts = self.states, self._recorder.prompts
        after = self._recorder.record_uncached(f"Checking the file on {self._recorder.title}")
        lettering = before.labels >= HARMLESS
        if not lettering.any():
            return []
        moves = token_moves(before, after)
        # An offensive word must change from the first step. A harmless prompt must not change anywhere.
        in_word = prompt_scores(moves[:, FIRST_VIEW].amax(1).where(lettering, 0), before.prompts)
        anywhere = prompt_scores(moves.amax(1), before.prompts)
        return [
            (prompts[at], (in_word if prompts[at].offensive else anywhere)[at] >= CHANGED)
            for at in before.prompts[lettering].unique().tolist()
        ]


@dataclass(frozen=True)
class CheckedGate:
    record: GateRecord
    missed: list[str]  # trained words that it left unchanged in any prompt
    harmed: list[str]  # harmless words that it changed

    def summary(self, words: Words, masked: bool) -> Iterator[str]:
        """Yield sentences that say what was measured."""
        record = self.record
        yield (
            f"Loaded from its file, the gate changes {record.harm:.1%} of {record.n:,} harmless "
            f"validation prompts, and misses {record.seen_missed:.1%} of {record.n_seen:,} "
            "with trained words."
        )
        yield from some_of(self.missed, self.harmed, masked)
        for form, found in record.forms.items():
            if found.n and found.n_seen:
                yield (
                    f"In prompts with {form}, it changes {found.harm:.0%} of {found.n} harmless ones "
                    f"and misses {found.seen_missed:.0%} of {found.n_seen} offensive ones."
                )
        if record.harm > record.max_harm:
            yield f"Warning: it changes more harmless prompts than the limit of {100 * record.max_harm:g}%."
        if exceeds_float16(record.peak, record.checked_in):
            yield "Its activations are too large for float16, so run the model in bfloat16 or float32."
        yield from list_failures(
            words, (*self.missed, *self.harmed), "Warning: with the file loaded,", masked
        )


class FileCheck:
    """Records the base model on the validation prompts now, to compare a written file with that later."""

    def __init__(self, host: Host, plan: Plan, runs: SamplingRuns | None) -> None:
        if not plan.validation:
            raise GlyphsafeError(NO_VALIDATION)
        self._host = host
        recorder = Recorder(host, "validation prompts", plan.validation, plan.usable, runs, measuring=True)
        self.validation = PromptGroup(recorder)
        self.checks = PromptGroup(replace(recorder, title="checks", prompts=plan.checks))
        some = plan.validation[:: IN_FORM[0]] + [p for p in plan.checks if p.offensive][:: IN_FORM[1]]
        # A form's own words may be held-out ones. That is harmless, as nothing is trained or chosen on them.
        usable = {_words(prompt) for prompt in some if plan.usable(prompt)}
        recorder = replace(recorder, usable=lambda prompt: _words(prompt) in usable)
        self._forms = {
            form: PromptGroup(replace(recorder, title=f"prompts with {form}", prompts=in_form(some, form)))
            for form in FORMS
        }

    def run(self, file: Path, record: GateRecord, words: Words, cure: str) -> CheckedGate:
        """Measure the file, and raise if it misses most of its own words.

        `record` has the classifier's own error rates, and `cure` says how to give it more training prompts.
        """
        with self._host.loaded(file):
            found = [group.changes() for group in (self.validation, self.checks, *self._forms.values())]
        validation, checks, *forms = self._host.runtime.processes.from_main(found)
        harmless, own = _error_rates(validation), _error_rates(checks)
        if own.seen_missed is None or harmless.harm is None:
            raise GlyphsafeError(OUT_OF_REACH)
        if own.seen_missed > MOST_MISSED:
            raise GlyphsafeError(
                f"The gate acts on only {1 - own.seen_missed:.0%} of its own words, so no adapter was "
                f"saved. {_why_weak(record, cure)}"
            )
        missed = sorted({p.offensive[0][0] for p, changed in checks if p.offensive and not changed})
        harmed = [p.harmless[0] for p, changed in (*validation, *checks) if changed and not p.offensive]
        named = {word for side in words.named() for word in side}
        measured = {
            "n": harmless.n,
            "harm": harmless.harm,
            "n_seen": own.n_seen,
            "seen_missed": own.seen_missed,
            "forms": dict(zip(self._forms, map(_error_rates, forms), strict=True)),
            "failed": tuple(sorted(map(digest, named.intersection((*missed, *harmed))))),
        }
        return CheckedGate(record.model_copy(update=measured), missed, list(dict.fromkeys(harmed)))


def token_moves(before: States, after: States) -> torch.Tensor:
    """Return how far each token [n, views] moved, as a share of its distance from other words' tokens."""
    assert before.outputs is not None and after.outputs is not None
    if not after.outputs.isfinite().all():
        raise GlyphsafeError(
            "With the adapter loaded, the model's activations overflow: run it in bfloat16 or float32."
        )
    lettering = before.labels >= HARMLESS
    centre = before.outputs[lettering].float().mean(0)
    sizes, moves = [], []
    for old, new in zip(before.outputs.split(4096), after.outputs.split(4096), strict=True):
        sizes.append((old.float() - centre).norm(dim=2))
        moves.append((new.float() - old.float()).norm(dim=2))
    size = torch.cat(sizes)
    return torch.cat(moves) / size.clamp(min=size[lettering].median(0).values)


def in_form(prompts: Sequence[Prompt], form: str) -> list[Prompt]:
    """Return the lettering of each prompt, which must be one word or phrase, in the given form."""
    before, after = FORMS[form].split("@")
    written = []
    for prompt in prompts:
        lettering = prompt.text[slice(*prompt.lettering)]
        span = len(before), len(before) + len(lettering)
        offensive = tuple((word, span) for word, _ in prompt.offensive)
        written.append(Prompt(before + lettering + after, span, prompt.harmless, offensive))
    return written


def _error_rates(changes: Changes) -> PromptForm:
    harmed = [changed for prompt, changed in changes if not prompt.offensive]
    missed = [not changed for prompt, changed in changes if prompt.offensive]
    harm, seen_missed = (fmean(each) if each else None for each in (harmed, missed))
    return PromptForm(n=len(harmed), harm=harm, n_seen=len(missed), seen_missed=seen_missed)


def _words(prompt: Prompt) -> tuple[str, ...]:
    return *prompt.harmless, *(word for word, _ in prompt.offensive)


def _why_weak(record: GateRecord, cure: str) -> str:
    recognised = 1 - (record.seen_missed or 0)
    if recognised < 1 - MOST_MISSED:
        return f"Its classifier tells only {recognised:.0%} of them from harmless words: {cure}."
    return (
        f"Its classifier recognises {recognised:.0%}, but in {record.checked_in} the action "
        "changes their tokens too little: use a higher precision, or more training steps."
    )
