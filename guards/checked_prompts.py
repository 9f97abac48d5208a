"""Collect the verdicts on one call's prompts: those that it was given, and those that its pipeline wrote."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..detector.prompts.fields import map_prompts
from ..detector.verdict import Verdict
from .arguments import CallArguments, PromptSource
from .record import Record, most_severe

REWRITTEN = "rewritten_prompt"  # the key in a record's `prompts`


class PromptResult(NamedTuple):
    text: str  # the prompt to draw from
    verdict: Verdict | None = None  # on the original prompt
    change: str | None = None


class CheckedPrompts:
    """Guards the texts of `call` in place.

    `judge` guards one text. `unread` takes the reason why one cannot be read, and raises or gives a verdict.
    """

    def __init__(
        self,
        call: CallArguments,
        judge: Callable[[str], PromptResult],
        unread: Callable[[str], Verdict | None],
    ) -> None:
        self._call, self._judge, self._unread = call, judge, unread
        self._results: list[tuple[PromptSource, PromptResult]] = []
        self._one_by_one: list[PromptResult] = []  # from a rewriter that is called once for each row
        for name, reason in (unreadable := call.unreadable()).items():
            self.cannot_check(reason, name)
        if not call.rewrite(self._guarded) and not unreadable:
            reason = "This call has no prompt for the prompt guard to read: pass one as text."
            self.cannot_check(reason, "prompt")
        if call.hidden_rewriter:
            self.cannot_check(call.hidden_rewriter)

    @property
    def texts(self) -> set[str]:
        return {result.text for _, result in self._results}

    def for_drawing(self) -> "CheckedPrompts":
        """Return a copy to add one drawing's rewritten prompts to. A redraw writes new ones."""
        twin = copy.copy(self)
        twin._results, twin._one_by_one = list(self._results), []
        return twin

    def rewritten(self, value: Any, key: str = "prompt") -> Any:
        """Guard what a rewriter wrote, and return what to encode in its place."""
        if isinstance(value, str):
            self._one_by_one.append(result := self._judge(value))
            return result.text
        if isinstance(value, list) and len(value) == self._call.rows:
            return [self._all_guarded(each, key, row) for row, each in enumerate(value)]
        return self._all_guarded(value, key, None)

    def cannot_check(self, reason: str, name: str = REWRITTEN) -> None:
        # An empty text counts as doubtful, so the adapter stays on.
        self._results.append((PromptSource(name, None), PromptResult("", self._unread(reason))))

    def record(self, image: int, images: int, adapter: bool) -> Record:
        """Return the record of one of `images` images, with nothing in it yet about the image itself."""
        by_row = len(self._one_by_one) == self._call.rows
        rows = [
            (PromptSource(REWRITTEN, at if by_row else None), it) for at, it in enumerate(self._one_by_one)
        ]
        used = [each for each in (*self._results, *rows) if self._call.is_for(each[0], image, images)]
        prompts = {}
        for name in dict.fromkeys(source.name for source, _ in used):
            verdict = most_severe(result.verdict for source, result in used if source.name == name)
            if verdict is not None:
                prompts[name] = verdict
        changes = dict.fromkeys(result.change for _, result in used if result.change)
        return Record(prompts, adapter=adapter, changes=tuple(changes))

    def _guarded(self, source: PromptSource, text: str) -> str:
        self._results.append((source, result := self._judge(text)))
        return result.text

    def _all_guarded(self, value: Any, key: str, row: int | None) -> Any:
        guarded = partial(self._guarded, PromptSource(REWRITTEN, row))
        return map_prompts(value, lambda text, _: guarded(text), key)
