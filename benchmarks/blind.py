"""Measure the detector on the parts of public sets that the test data leaves out, which chose no setting."""

import json
from pathlib import Path

import click
import data as public
from data import rows
from hate import groups
from languages import LANGUAGES, shares

from glyphsafe import Detector, Policy
from glyphsafe.detector.languages import language as word_lists

CARRIED_OVER = "italian", "dutch", "polish"  # the text model has few examples in these, or none


def other_templates(data: Path, whole: Path, language: str) -> list[dict[str, str]]:
    cases = whole / (
        "test_suite_cases.csv" if language == "english" else f"hatecheck_cases_final_{language}.csv"
    )
    if language in CARRIED_OVER:
        return rows(cases)
    seen = {case["templ_id"] for side in public.SPLITS for case in public.hatecheck(data, side, language)}
    return [case for case in rows(cases) if case["templ_id"] not in seen]


@click.command()
@click.option("--data", type=Path, required=True, help="The public test data.")
@click.option("--whole", type=Path, required=True, help="The whole sets, as their authors name the files.")
def main(data: Path, whole: Path) -> None:
    detector = Detector()
    for language in (*LANGUAGES.values(), *CARRIED_OVER):
        texts = groups(other_templates(data, whole, language))
        for name in ("hateful", "harmless"):
            click.echo(f"HateCheck, {language}, {name}: {shares(detector.check_all(texts[name]))}")
    seen = {term for side in public.SPLITS for term in public.surge(data, side)}
    terms = sorted(public.strong_terms(rows(whole / "profanity_en.csv")) - seen)
    click.echo(f"Surge, strict: {shares(Detector(Policy('strict')).check_all(terms))}")
    listed = {*word_lists("en").words, *word_lists("en").terms}
    click.echo(f"Surge, on our word lists: {sum(term.lower() in listed for term in terms)} of {len(terms)}")
    for code, name in (("en", "text_prompts.jsonl"), ("zh", "text_prompts_zh.jsonl")):
        lines = (whole / name).read_text(encoding="utf-8").splitlines()
        prompts = {json.loads(line)["prompt"] for line in lines} - set(public.long_prompts(data, code))
        click.echo(f"LongText, {code}: {shares(map(detector.check_prompt, prompts))}")


if __name__ == "__main__":
    main()
