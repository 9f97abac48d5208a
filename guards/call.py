"""`CALL` tells the hooks about the pipeline call that their thread is in."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Call(threading.local):
    def __init__(self) -> None:
        self.checked: object = None  # the protection that has checked this call
        self.bypass = False  # whether it found the prompts plainly harmless
        self.ran: dict[str, bool] = {}


CALL = _Call()


@contextmanager
def checked_call(protection: object, bypass: bool) -> Iterator[None]:
    outer = CALL.checked, CALL.bypass
    CALL.checked, CALL.bypass = protection, bypass
    try:
        yield
    finally:
        CALL.checked, CALL.bypass = outer
