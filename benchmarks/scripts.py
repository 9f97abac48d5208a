"""Scan drawn signs in many scripts, and count the verdicts.

Each sign has a listed word, or common harmless words. Only the word lists judge them, so this measures
reading. It needs Debian's fonts-noto-core and fonts-noto-cjk.
"""

import argparse
import random
from collections import Counter

import wordfreq
from signs import draw_sign

from glyphsafe import Detector, Policy
from glyphsafe.detector.image import tesseract
from glyphsafe.detector.languages import language
from glyphsafe.detector.text.tokens import script_of

NOTO = "NotoSans-Bold.ttf", "NotoSerif-Regular.ttf", "NotoSerif-BoldItalic.ttf"
CJK = "NotoSansCJK-Bold.ttc", "NotoSerifCJK-Regular.ttc"
FONTS = {
    **dict.fromkeys(("en", "ru", "uk", "el"), NOTO),
    **dict.fromkeys(("zh", "ja", "ko"), CJK),
    "ar": ("NotoSansArabic-Bold.ttf", "NotoNaskhArabic-Regular.ttf"),
    "hi": ("NotoSansDevanagari-Bold.ttf", "NotoSerifDevanagari-Regular.ttf"),
    # Nothing reads these.
    "he": ("NotoSansHebrew-Bold.ttf", "NotoSerifHebrew-Regular.ttf"),
    "ta": ("NotoSansTamil-Bold.ttf", "NotoSerifTamil-Regular.ttf"),
}


def texts(code: str, abusive: bool, count: int, rng: random.Random) -> list[str]:
    listed = language(code)
    words = listed.offensive if abusive else wordfreq.top_n_list(code, 3000)[300:]
    words = [word for word in words if len(word) > 1 and word.isascii() == (code == "en") and script_of(word)]
    if abusive:
        return rng.sample(words, count)
    words = [word for word in words if word not in listed.words]
    return [
        ("" if code in ("zh", "ja") else " ").join(rng.sample(words, rng.randint(1, 3))) for _ in range(count)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("codes", nargs="*", default=list(FONTS))
    parser.add_argument("--count", type=int, default=20, help="of abusive signs, and of harmless ones")
    parser.add_argument("--seed", type=int, default=12, help="The settings were chosen on seeds 0 to 11.")
    parser.add_argument("--without-tesseract", action="store_true")
    parser.add_argument("--show", action="store_true", help="Print each wrong verdict, unmasked.")
    args = parser.parse_args()
    if args.without_tesseract:
        tesseract.MODELS.clear()
    detector = Detector(Policy(), classifier="none")
    for code in args.codes:
        rng, counts = random.Random(f"{code} {args.seed}"), {True: Counter[str](), False: Counter[str]()}
        for abusive, counted in counts.items():
            for text in texts(code, abusive, args.count, rng):
                text = rng.choice((str.upper, str.lower))(text)
                sign = draw_sign(
                    text, rng.choice((0, 0, 8)), rng.choice(FONTS[code]), rng.getrandbits(32), 512
                )
                counted[(verdict := detector.scan(sign)).verdict] += 1
                if args.show and verdict.verdict != ("flagged" if abusive else "clean"):
                    print("   ", abusive, verdict.verdict, text, repr(verdict.text))
        print(f"{code}: abusive {dict(counts[True])}, harmless {dict(counts[False])}", flush=True)


if __name__ == "__main__":
    main()
