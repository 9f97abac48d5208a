"""Subclasses of the plain types that a pipeline returns, which can carry its records as `glyphsafe`."""

from typing import Any

import numpy as np

from .record import Record


class RecordedTuple(tuple[Any, ...]):
    glyphsafe: list[Record]


class RecordedList(list[Any]):
    glyphsafe: list[Record]


class RecordedDict(dict[str, Any]):
    glyphsafe: list[Record]


class RecordedText(str):
    glyphsafe: list[Record]


class RecordedArray(np.ndarray):
    glyphsafe: list[Record]

    def __reduce_ex__(self, _: Any) -> Any:
        """NumPy would leave the records out. A slice of this array has none."""
        plain = np.asarray(self)
        return (with_records, (plain, self.glyphsafe)) if vars(self) else (np.asarray, (plain,))


RECORDED: dict[type, type] = {tuple: RecordedTuple, list: RecordedList, dict: RecordedDict, str: RecordedText}


def with_records(value: Any, records: list[Record]) -> Any:
    """Return `value` with the attribute `glyphsafe`. A number or None comes back without it."""
    if isinstance(value, np.ndarray):
        value = value.view(RecordedArray)
    elif type(value) in RECORDED:
        value = RECORDED[type(value)](value)
    if hasattr(value, "__dict__"):
        value.glyphsafe = records
    return value
