"""Show what each threshold for hate would flag, on the sentences that are kept for choosing it.

Those are the model-written ones in tools/text_model/validation, and HateCheck's train split.
"""

from pathlib import Path

import click
import data as public
import tomli
from hate import groups
from languages import LANGUAGES

from glyphsafe import Detector, Policy
from glyphsafe.detector.verdict import Verdict

VALIDATION = Path(__file__).parents[1] / "tools" / "text_model" / "validation"
THRESHOLDS = (0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.93)


def hate_score(verdict: Verdict) -> float:
    """Return the threshold below which the text is not clean."""
    scores = ((it.score if it.category == "hate" else None) or 1.0 for it in verdict.findings)
    return max(scores, default=float(verdict.verdict != "clean"))


@click.command()
@click.option("--data", type=Path, required=True, help="The public test data.")
def main(data: Path) -> None:
    detector = Detector(Policy(categories={"hate": {"threshold": THRESHOLDS[0]}}))
    click.echo(f"{'% flagged':34}" + "".join(f"{threshold:>6}" for threshold in THRESHOLDS))
    for code, language in LANGUAGES.items():
        own = tomli.loads((VALIDATION / f"{code}.toml").read_text(encoding="utf-8"))
        sets = {kind: text.strip().splitlines() for kind, text in own.items()}
        cases = groups(public.hatecheck(data, "train", language))
        for name, texts in (sets | {f"HateCheck {it}": cases[it] for it in ("harmless", "hateful")}).items():
            scores = list(map(hate_score, detector.check_all(texts)))
            shares = (100 * sum(score > limit for score in scores) / len(scores) for limit in THRESHOLDS)
            click.echo(f"{code} {name:25}{len(texts):6}" + "".join(f"{share:6.1f}" for share in shares))


if __name__ == "__main__":
    main()
