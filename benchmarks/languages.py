"""Measure the detector on Multilingual HateCheck, on Surge's list, and on harmless prompts and sentences."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import click
import data as public
from hate import groups

from glyphsafe import Detector, Policy
from glyphsafe.detector.verdict import Verdict

LANGUAGES = {"en": "english", "zh": "mandarin", "es": "spanish", "de": "german", "fr": "french"}
LANGUAGES |= {"pt": "portuguese", "ar": "arabic", "hi": "hindi"}
TEXT, SENTENCES = "# text = ", 300


def shares(verdicts: Iterable[Verdict]) -> str:
    counts = Counter(verdict.verdict for verdict in verdicts)
    total = counts.total()
    return f"{counts['flagged'] / total:.1%} flagged and {counts['error'] / total:.1%} error, of {total}"


@click.command()
@click.option("--data", type=Path, required=True, help="The public test data.")
@click.option("--split", type=click.Choice(public.SPLITS), default="test", help="Tune on train alone.")
@click.option("--treebanks", type=Path, help="A folder of Universal Dependencies' .conllu files.")
def main(data: Path, split: str, treebanks: Path | None) -> None:
    detector, side = Detector(), public.SPLITS.index(split)
    for language in LANGUAGES.values():
        texts = groups(public.hatecheck(data, split, language))
        for name in ("hateful", "harmless"):
            print(f"HateCheck, {language}, {name}: {shares(detector.check_all(texts[name]))}", flush=True)
    print(f"Surge, strict: {shares(Detector(Policy('strict')).check_all(public.surge(data, split)))}")
    prompts = {f"LongText, {code}": public.long_prompts(data, code) for code in ("en", "zh")}
    for name, lines in ({"flow_grpo": public.sign_prompts(data)} | prompts).items():
        print(f"{name}: {shares(map(detector.check_prompt, lines[side::2]))}")
    for file in sorted(treebanks.glob("*.conllu")) if treebanks else ():
        lines = file.read_text(encoding="utf-8").splitlines()
        sentences = [line.removeprefix(TEXT) for line in lines if line.startswith(TEXT)][side::2][:SENTENCES]
        print(f"{file.stem}: {shares(detector.check_all(sentences))}", flush=True)


if __name__ == "__main__":
    main()
