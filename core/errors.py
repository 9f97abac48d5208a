"""The errors that a user can fix."""

from typing import Any


class GlyphsafeError(Exception):
    """An error that the user can fix. Its message is one line, and says how where it can."""


class Blocked(GlyphsafeError):
    """A guard refused a prompt or an image. `eval --comfy` recognises this error by its name."""

    def __init__(self, *args: object, verdict: Any = None) -> None:
        super().__init__(*args)
        self.verdict = verdict  # the detector's verdict on what was refused


def first_line(error: BaseException) -> str:
    """Shorten a library's error so that it can be quoted in ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
