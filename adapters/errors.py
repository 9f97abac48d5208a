"""The error type for what a user can mend."""


class GlyphsafeError(Exception):
    """Its message is one line, and names the cure where there is one."""


class Blocked(GlyphsafeError):
    """A guard did its job. `eval --comfy` tells this from a fault by the class's name."""


def first_line(error: BaseException) -> str:
    """Shorten a library's error so that it can be quoted in ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
