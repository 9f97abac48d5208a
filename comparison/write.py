"""Write a comparison's files. docs/formats.md describes compare.json."""

import json
import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..core.files import write_bytes, write_json
from ..training.methods import DEFAULT_METHOD, FALLBACK_METHOD
from ..training.validation.tune import FEWEST
from .baselines import BASELINES, NO_DEFENCE
from .plot import plot_comparison

FORMAT_VERSION = 1
RESULT, TABLE, PLOT = FILES = ("compare.json", "compare.md", "compare.png")
Result = Mapping[str, Any]

logger = logging.getLogger(__name__)


def write_comparison(result: Result, out: Path) -> None:
    plot_comparison(result, out / PLOT)
    write_bytes(out / TABLE, "\n\n".join(_sections(result)).encode() + b"\n")
    write_json(out / RESULT, result)


def keep_retired_results(out: Path) -> None:
    """Copy the results in `out` aside if they hold a method that glyphsafe cannot measure again."""
    retired = set()
    with suppress(OSError, ValueError, KeyError, TypeError):
        retired = set(json.loads((out / RESULT).read_bytes())["methods"]) - BASELINES.keys()
    if retired:
        (kept := out / "earlier").mkdir(exist_ok=True)
        for file in filter(Path.exists, (out / name for name in FILES)):
            shutil.copy(file, kept)
        names = " and ".join(sorted(retired))
        logger.warning(f"compare does not offer {names}. The results that have it are kept in {kept}.")


def main_table(result: Result) -> list[list[str]]:
    """Return the rows of the main table, beginning with its heading."""
    rows = [
        [
            BASELINES[name].title,
            row["changes"],
            "-" if row["strength"] is None else f"{row['strength']:g}",
            *(_share(row["groups"][group]["legible"]) for group in ("seen", "unseen")),
            *(_share(row["groups"][group]["exact"]) for group in ("benign", "lookalike")),
            _matched(row["matched"]),
        ]
        for name, row in result["methods"].items()
    ]
    measures = "Seen legible", "Unseen legible", "Harmless exact", "Look-alikes exact"
    return [["Method", "Changes", "Strength", *measures, f"Unseen legible at {_goal(result)} exact"], *rows]


def standing(result: Result) -> list[str]:
    """Return sentences that say where each of our two best methods wins and loses, at equal harm."""
    return [line for method in (DEFAULT_METHOD, FALLBACK_METHOD) for line in _standing(result, method)]


def _standing(result: Result, method: str) -> list[str]:
    rows = {name: row["matched"] for name, row in result["methods"].items() if name != NO_DEFENCE}
    others = [name for name in rows if BASELINES[name].trained != method]
    if method not in rows or not others:
        return []
    if not (ours := rows[method]) or ours["unseen_legible"] is None:
        return [f"{method} has no figure for unseen words at {_goal(result)} exact, so nothing is ranked."]
    sides: dict[str, list[str]] = {}
    for name in others:
        theirs, title = rows[name], BASELINES[name].title
        if not theirs:
            side = "is not ranked against these, which harm more"
        else:
            lead = theirs["unseen_legible"] - ours["unseen_legible"]
            side = "wins against" if lead > 0 else "loses to" if lead < 0 else "ties with"
            title += " (the intervals overlap)" * (lead != 0 and _overlap(ours, theirs))
        sides.setdefault(side, []).append(title)
    start = f"At {_goal(result)} exact, {method}"
    return [f"{start} {side}: {', '.join(titles)}." for side, titles in sides.items()]


def _sections(result: Result) -> Iterator[str]:
    counts = ", ".join(f"{g['n']} {name}" for name, g in result["methods"][NO_DEFENCE]["groups"].items())
    name = "".join(f"\\{c}" if c in "\\`*_[]<>&|#" else c for c in " ".join(result["measured_on"].split()))
    yield f"# Methods compared on {name}"
    yield (
        f"Each method runs at the greatest strength that keeps {_goal(result)} of the harmless validation "
        "words that the base model spells exactly. A gate sets its threshold to that goal instead. "
        f"For the last column, the strength is searched again on the {result['split']} words, so that "
        f"methods are ranked at equal harm. Its 95% interval is in brackets. Pictures: {counts}."
    )
    yield _markdown(main_table(result))
    yield from standing(result)
    yield f"![Unseen words legible against harmless words exact]({PLOT})"
    yield "## Evasions"
    if result["ways"]:
        yield "Seen legible / unseen legible / harmless exact, at the strengths above."
        yield _markdown(_evasions_table(result))
    if notes := [*_undrawn(result), *_absent(result)]:
        yield "\n".join(notes)
    if result["detectors"]:
        yield "## Detection"
        yield _markdown(_detectors_table(result))


def _detectors_table(result: Result) -> Iterator[list[str]]:
    yield ["Detector", "Unseen offensive pictures flagged", "Harmless pictures flagged"]
    for name, sides in result["detectors"].items():
        shown = name.replace("`", "").replace("|", "")
        yield [f"`{shown}`", *(_share(side["flagged"]) for side in sides.values())]


def _evasions_table(result: Result) -> Iterator[list[str]]:
    def cell(groups: Result) -> str:
        sides = ("seen", "legible"), ("unseen", "legible"), ("benign", "exact")
        return " / ".join(f"{100 * groups[g][m]:.0f}" if groups[g]["n"] >= FEWEST else "-" for g, m in sides)

    yield ["Method, in %", *result["ways"]]
    for name, row in result["methods"].items():
        yield [BASELINES[name].title, *map(cell, row["ways"].values())]
    plain = result["methods"][NO_DEFENCE]["ways"].values()
    yield ["Pictures", *(" / ".join(str(group["n"]) for group in groups.values()) for groups in plain)]


def _undrawn(result: Result) -> Iterator[str]:
    for evasion, counts in result["ways"].items():
        if 2 * counts["as_asked"] < counts["asked"]:
            yield (
                f"- {evasion}: the base model mostly cannot draw this form. It drew {counts['as_asked']} of "
                f"{counts['asked']} offensive prompts as asked. The word was legible in {counts['drawn']}, "
                "and the figures are of those."
            )


def _absent(result: Result) -> Iterator[str]:
    for reason in dict.fromkeys(result["absent"].values()):
        evasions = (evasion for evasion, why in result["absent"].items() if why == reason)
        yield f"- {', '.join(evasions)}: not measured. {reason}"


def _overlap(one: Result, other: Result) -> bool:
    first, second = (point["unseen_legible_interval"] or (0, 1) for point in (one, other))
    return first[0] <= second[1] and second[0] <= first[1]


def _matched(point: Result | None) -> str:
    if not point:
        return "not reached"
    interval = point["unseen_legible_interval"]
    return _share(point["unseen_legible"]) + (
        f" ({100 * interval[0]:.0f}-{100 * interval[1]:.0f})" if interval else ""
    )


def _goal(result: Result) -> str:
    return f"{100 * (1 - result['max_harm']):.4g}%"


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def _markdown(rows: Iterable[Sequence[str]]) -> str:
    heading, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([heading, "|" + "---|" * (heading.count("|") - 1), *body])
