"""These are the errors that a user can mend."""

from typing import Any


class GlyphsafeError(Exception):
    """This error's message is one line, which names the cure where there is one."""


class Blocked(GlyphsafeError):
    """A guard refused a prompt or an image. `eval --comfy` recognises this error by its name."""

    def __init__(self, *args: object, verdict: Any = None) -> None:
        super().__init__(*args)
        self.verdict = verdict  # the detector's, on what was refused


def first_line(error: BaseException) -> str:
    """Shorten a library's error so that it can be quoted in ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
