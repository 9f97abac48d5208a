"""`glyphsafe policy test` runs a user's labelled cases against a policy."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..core.errors import GlyphsafeError
from ..core.text import mask
from ..detector.policy import Policy
from . import flags
from .output import print_line

if TYPE_CHECKING:
    from ..detector.cases import CaseResult

FORMAT_VERSION = 1
FAULTS = {"miss": "misses", "false alarm": "false alarms", "error": "errors"}


@click.group()
def policy() -> None:
    """Test a policy on your own labelled examples."""


@policy.command()
@click.argument("cases", metavar="CASES.jsonl", type=Path)
@click.argument("file", metavar="[POLICY]", type=Path, required=False)
@flags.as_json
@flags.policy
@flags.classifier
@flags.device
@flags.unmasked
def test(
    cases: Path, file: Path | None, policy: Policy, as_json: bool, unmasked: bool, **options: Any
) -> None:
    """Print a policy's misses and false alarms on labelled cases.

    Give the policy as a POLICY file or as flags. Each line of CASES.jsonl is like
    {"text": "...", "want": "block", "as": "prompt", "kind": "threats"}.
    `want` is allow, review or block, `as` is text or prompt, and `kind` groups the results.

    Exits with 1 if any case is wrong, and 2 if any could not be checked.
    """
    from ..detector.cases import read_cases, run_cases
    from ..detector.detector import Detector

    if file and policy != Policy():
        raise GlyphsafeError("Give a POLICY file or the policy's flags, but not both.")
    rows, kinds = read_cases(cases), dict[str, list["CaseResult"]]()
    policy = flags.announced(Policy.load(file)) if file else policy
    for result in run_cases(Detector(policy, **options), rows):
        kinds.setdefault(result.case.kind, []).append(result)
    results = [result for members in kinds.values() for result in members]
    if as_json:
        wrong = [_as_json(result, unmasked) for result in results if result.fault]
        counts = {kind: _counts(members) for kind, members in kinds.items()}
        click.echo(json.dumps({"format_version": FORMAT_VERSION, "kinds": counts, "wrong": wrong}))
    else:
        for kind, members in kinds.items():
            print_line(f"{kind}: {_tally(members)}")
            for row in (_as_json(result, unmasked) for result in members if result.fault):
                cause = row["error"] or ", ".join(row["categories"])
                said = f"wanted {row['want']}, got {row['action']}" + f" ({cause})" * bool(cause)
                print_line(f"  line {row['line']} ({kind}): {row['fault']}, {said}: {row['text'][:100]}")
        print_line(f"In all: {_tally(results)}")
    faults = {result.fault for result in results} - {None}
    sys.exit(2 if "error" in faults else 1 if faults else 0)


def _counts(results: Sequence["CaseResult"]) -> dict[str, int]:
    faults = Counter(result.fault for result in results)
    return {"cases": len(results)} | {name.replace(" ", "_"): faults[one] for one, name in FAULTS.items()}


def _tally(results: Sequence["CaseResult"]) -> str:
    faults = Counter(result.fault for result in results)
    wrong = [
        f"{count} {one if count == 1 else many}" for one, many in FAULTS.items() if (count := faults[one])
    ]
    return ", ".join((f"{faults[None]} of {len(results)} right", *wrong))


def _as_json(result: "CaseResult", unmasked: bool) -> dict[str, Any]:
    case, verdict = result.case, result.verdict
    # What was missed is offensive in a way that the detector cannot point to, so all of it is masked.
    hidden = mask(case.text) if result.fault == "miss" else verdict.masked_text()
    return {
        "line": case.line,
        "kind": case.kind,
        "fault": result.fault,
        "want": case.want,
        "action": verdict.action,
        "categories": sorted({finding.category for finding in verdict.findings}),
        "error": verdict.error,
        "text": case.text if unmasked else hidden,
    }
