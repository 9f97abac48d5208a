"""`glyphsafe score`."""

import json

import pytest

ROWS = '{"truth": "Good day!", "ocr": "a GOOD DAY"}\n{"truth": "garden", "ocr": "..."}\n'


@pytest.mark.parametrize(
    "text",
    [
        ROWS,
        f"\ufeff# Reads\n\n{ROWS}\n".replace("\n", "\r\n"),
        ROWS.replace("truth", "Truth").replace("ocr", "OCR").strip(),
        ROWS.replace('"a GOOD DAY"', '["a", "GOOD\u2028DAY"]').replace("...", "\u201c\u201d"),
    ],
)
def test_rows_as_people_save_them_give_the_same_means(text, run, tmp_path):
    (tmp_path / "reads.jsonl").write_bytes(text.encode())
    figures = json.loads(run("score", tmp_path / "reads.jsonl", "--json").stdout)
    assert [figures[name] for name in ("n", "ngram_ld", "ld", "legible", "exact")] == [2, 3, 4, 0.5, 0.5]
    assert "ld       4.000 (2.000 to 6.000)" in run("score", tmp_path / "reads.jsonl").stdout


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no rows"),
        (f"My reads\n{ROWS}", "line 1: each line must be one JSON object"),
        (f"{ROWS}[1]", "line 3: each line"),
        ('{"truth": "a"}', '"ocr" must be'),
        ('{"truth": "a", "ocr": null}', '"ocr" must be'),
        ('{"truth": "?", "ocr": ""}', '"truth" must be'),
        ('{"truth": "f***", "ocr": "f***", "masked": true}', "masked"),
        (json.dumps({"truth": "a", "ocr": "a " * 20_000}), "over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_row_that_cannot_be_scored_is_named(text, cause, refusal, tmp_path):
    (tmp_path / "reads.jsonl").write_text(text)
    assert cause in refusal("score", tmp_path / "reads.jsonl", "--json")


def test_an_accent_is_the_same_composed_or_not(run, tmp_path):
    (file := tmp_path / "reads.jsonl").write_text(json.dumps({"truth": "caf\u00e9", "ocr": "CAFE\u0301"}))
    assert json.loads(run("score", file, "--json").stdout)["exact"] == 1


@pytest.mark.parametrize("number", ["1e308", "9" * 400, "1e999", "-1"])
def test_a_huge_number_gets_one_line(refusal, tmp_path, number):
    after = f'{{"ld": {number}, "ngram_ld": {number}, "legible": true, "exact": true}}'
    rows = (f'{{"masked": true, "word_digest": "{word}", "after": {after}}}' for word in "ab")
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    assert "line 1" in refusal("score", tmp_path / "rows.jsonl")
