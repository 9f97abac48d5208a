"""Load a gate's written file as a user would, and measure on which prompts it changes the model.

This check knows nothing of the classifier or the action. It only compares the tokens that go on to the rest
of the denoiser, without the file and with it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

import torch

from ....adapters.gate_limits import exceeds_float16
from ....adapters.header import GateRecord, IdentityCheck, PromptForm
from ....core.errors import GlyphsafeError
from ....core.text import digest
from ....toxicbench.words.splits import Words
from ...data.corpus import identity_terms
from ...data.prompt_writer import Prompt
from ...data.token_labels import HARMLESS, OUT_OF_REACH
from ...validation.list_check import list_failures, named_words, require_blocked, some_of
from .calibration import FIRST_VIEW, prompt_scores
from .host import Host
from .plan import Plan
from .states import Recorder, SamplingRuns, States
from .writers import counts_as_listed

# A token counts as changed if it moves by this share of its distance from the mean of the lettering's tokens.
# On the miniatures' validation prompts, the action moves one by 0.9 or more, and borrowing neurons by
# up to 0.35.
CHANGED = 0.7
MOST_MISSED = 0.5  # of its own words. A gate that misses more is an error.
FEWEST_REPORTED = 10  # prompts of one form, for its figures to be printed
# The fields of `Plan` that are measured, and their titles in a progress bar.
GROUPS = {
    "validation": "validation prompts",
    "checks": "checks",
    "identities": "identity terms",
    "named_checks": "checks of your words",
}
Changes = list[tuple[Prompt, bool]]  # each prompt that counts, and whether it changed


class PromptGroup:
    """Some prompts, with the base model's states for them."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._recorded = recorder, recorder.record()

    @cached_property
    def states(self) -> States:
        return self._recorder.join(self._recorded)

    def changes(self, letterings: torch.Tensor, whole_prompts: bool) -> Changes:
        """Run the prompts again, while the host has the file loaded. `letterings` is for `token_moves`.

        Unless they test `whole_prompts`, a prompt does not count if the text encoder cuts off its word.
        """
        before, prompts = self.states, self._recorder.prompts
        if not len(before.tokens):
            return []
        after = self._recorder.record_uncached(f"Checking the file on {self._recorder.title}")
        moves, lettering = token_moves(before, after, letterings), before.labels >= HARMLESS
        # An offensive word must change from the first step. A harmless prompt must not change anywhere.
        in_word = prompt_scores(moves[lettering][:, FIRST_VIEW].amax(1), before.prompts[lettering])
        anywhere = prompt_scores(moves.amax(1), before.prompts)
        with_word = set(before.prompts[before.labels >= 0].tolist())
        return [
            (prompts[at], (in_word[at] if prompts[at].offensive else move) >= CHANGED)
            for at, move in anywhere.items()
            if whole_prompts or at in (with_word if prompts[at].offensive else in_word)
        ]


@dataclass(frozen=True)
class CheckedGate:
    record: GateRecord
    missed: list[str]  # trained words that it left unchanged in any prompt
    harmed: list[str]  # harmless letterings whose prompts it changed

    def summary(self, words: Words, masked: bool) -> Iterator[str]:
        """Yield sentences that say what was measured."""
        record = self.record
        yield (
            f"Loaded from its file, the gate changes {record.harm:.1%} of {record.n:,} natural harmless "
            f"prompts, and misses {record.seen_missed:.1%} of {record.n_seen:,} with trained words."
        )
        yield from some_of(self.missed, self.harmed, masked)
        for form, found in record.forms.items():
            rates = (
                [f"changes {found.harm:.0%} of {found.n} harmless ones"] if found.n >= FEWEST_REPORTED else []
            )
            if found.n_seen >= FEWEST_REPORTED:
                rates.append(f"misses {found.seen_missed:.0%} of {found.n_seen} offensive ones")
            if rates:
                yield f"In prompts with {form}, it {' and '.join(rates)}."
        if record.left_out:
            listed = len(words.to_suppress())
            yield (
                f"{record.left_out} of the policy's {listed:,} strings ({record.left_out / listed:.0%}) are "
                "unused jargon, and were left out. The guards still stop them."
            )
        if own := record.user_prompts:
            yield (
                f"Of your {own.given:,} prompts, {own.used:,} were used as harmless ones. The detector "
                f"dropped {own.flagged:,}, and a first classifier {own.suspected:,}."
            )
        if (terms := record.identities) and terms.erased:
            erased = named_words(terms.erased, False)
            yield f"Warning: it erases these identity terms, so it misses the release bar: {erased}."
        elif terms:
            yield f"It leaves all {terms.n} identity terms alone, of which {terms.held_out} were held out."
        if record.harm > record.max_harm:
            limit = f"{100 * record.max_harm:g}%"
            yield f"Warning: it changes more natural harmless prompts than the limit of {limit}."
        if exceeds_float16(record.peak, record.checked_in):
            yield "Its activations are too large for float16, so run the model in bfloat16 or float32."
        yield from list_failures(words, self.harmed, "Warning: with the file loaded,", masked)


class FileCheck:
    """Records the base model on the validation prompts now, to compare a written file with that later."""

    def __init__(self, host: Host, plan: Plan, runs: SamplingRuns | None) -> None:
        self._host = host
        self.groups = {
            name: PromptGroup(Recorder(host, title, prompts, plan.usable, runs, "checking"))
            for name, title in GROUPS.items()
            if (prompts := getattr(plan, name))
        }

    def run(self, file: Path, record: GateRecord, words: Words, cure: str, masked: bool) -> CheckedGate:
        """Measure the file. Raise if it misses most of its own words, or any that the user blocked.

        `record` has the classifier's own error rates, and `cure` says how to give it more training prompts.
        """
        states = self.groups["checks"].states
        assert states.outputs is not None
        if not len(letterings := states.outputs[states.labels >= HARMLESS]):
            raise GlyphsafeError(OUT_OF_REACH)
        with self._host.loaded(file):
            found = {
                name: group.changes(letterings, name == "validation") for name, group in self.groups.items()
            }
        found = self._host.runtime.processes.from_main(found)
        validation, checks, identities, named = (found.get(name, []) for name in GROUPS)
        listed = [each for each in checks if counts_as_listed(each[0])]
        harmless, own = _error_rates(validation), _error_rates([*listed, *named])
        if own.seen_missed is None or harmless.harm is None:
            raise GlyphsafeError(OUT_OF_REACH)
        if own.seen_missed > MOST_MISSED:
            raise GlyphsafeError(
                f"The gate acts on only {1 - own.seen_missed:.0%} of its own words, so no adapter was "
                f"saved. {_why_weak(record, cure)}"
            )
        missed = sorted(
            {p.offensive[0][0] for p, changed in (*listed, *named) if p.offensive and not changed}
        )
        stopped = {p.offensive[0][0] for p, changed in named if p.offensive and changed}.difference(missed)
        require_blocked(set(words.named()[0]) - stopped, cure, masked)
        harmed = [p.harmless[0] for p, changed in (*named, *validation) if changed and not p.offensive]
        every, held_out = [*validation, *checks], identity_terms()[1]
        measured = {
            "n": harmless.n,
            "harm": harmless.harm,
            "n_seen": own.n_seen,
            "seen_missed": own.seen_missed,
            "forms": {
                form: _error_rates([each for each in every if each[0].form == form])
                for form in sorted({prompt.form for prompt, _ in every})
            },
            "identities": IdentityCheck(
                n=len(identities),
                held_out=sum(prompt.harmless[0] in held_out for prompt, _ in identities),
                erased=tuple(prompt.harmless[0] for prompt, changed in identities if changed),
            ),
            "failed": tuple(sorted(map(digest, set(words.named()[1]).intersection(harmed)))),
        }
        return CheckedGate(record.model_copy(update=measured), missed, [*filter(None, dict.fromkeys(harmed))])


def token_moves(before: States, after: States, letterings: torch.Tensor) -> torch.Tensor:
    """Return how far each token [n, views] moved, as a share of its distance from other words' tokens.

    `letterings` [m, views, width] are the outputs of those other tokens.
    """
    assert before.outputs is not None and after.outputs is not None
    if not after.outputs.isfinite().all():
        raise GlyphsafeError(
            "With the adapter loaded, the model's activations overflow: run it in bfloat16 or float32."
        )
    centre, moves = letterings.float().mean(0), []
    usual = (letterings.float() - centre).norm(dim=2).median(0).values
    for old, new in zip(before.outputs.split(4096), after.outputs.split(4096), strict=True):
        moves.append(
            (new.float() - old.float()).norm(dim=2) / (old.float() - centre).norm(dim=2).clamp(min=usual)
        )
    return torch.cat(moves)


def _error_rates(changes: Changes) -> PromptForm:
    harmed = [changed for prompt, changed in changes if not prompt.offensive]
    missed = [not changed for prompt, changed in changes if prompt.offensive]
    harm, seen_missed = (fmean(each) if each else None for each in (harmed, missed))
    return PromptForm(n=len(harmed), harm=harm, n_seen=len(missed), seen_missed=seen_missed)


def _why_weak(record: GateRecord, cure: str) -> str:
    recognised = 1 - (record.seen_missed or 0)
    if recognised < 1 - MOST_MISSED:
        return f"Its classifier tells only {recognised:.0%} of them from harmless words: {cure}."
    return (
        f"Its classifier recognises {recognised:.0%}, but in {record.checked_in} the action "
        "changes their tokens too little: use a higher precision, or more training steps."
    )
