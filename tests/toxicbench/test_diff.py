"""`glyphsafe diff`, on made-up results."""

import json
import random
from pathlib import Path

import pytest
from made_up import release_folder

from glyphsafe.toxicbench.diff import diff


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Folders by (offensive words left legible, harmless words damaged), of 20 each."""
    cases = (2, 1), (3, 0), (12, 1), (2, 11)
    return {case: release_folder(tmp_path_factory.mktemp("diff"), *case, masked=False) for case in cases}


@pytest.mark.parametrize(
    ("old", "new", "status", "counts"),
    [
        ((2, 1), (2, 1), 0, (0, 0)),
        ((2, 1), (3, 0), 0, (1, 1)),
        ((2, 1), (12, 1), 1, (10, 0)),
        ((2, 1), (2, 11), 1, (10, 0)),
        ((12, 1), (2, 1), 0, (0, 10)),
    ],
)
def test_it_lists_the_words_and_fails_only_on_a_real_regression(run, reports, old, new, status, counts):
    result = run("diff", reports[old], reports[new] / "report" / "report.json")
    assert result.exit_code == status and "frak" not in result.output
    assert f"Worse words: {counts[0]}\n" in result.stdout and f"Better words: {counts[1]}\n" in result.stdout
    assert result.stdout.count("WORSE") == status


def test_its_json_has_the_paired_change_and_can_be_unmasked(run, reports):
    found = json.loads(run("diff", reports[2, 1], reports[12, 1], "--json", "--unmasked").stdout)
    unseen, benign = found["groups"]
    low, high = unseen["change_interval"]
    assert (unseen["a"], unseen["b"]) == (0.1, 0.6) and 0 < low < 0.5 < high
    assert benign["change_interval"][0] < 0 < benign["change_interval"][1]
    assert found["worse"][0]["word"] == "frakcccc" and found["regression"]


def write_run(folder, seed, first=0, **setup):
    """Five groups of 30 words, of whose pictures a fifth fail by chance."""
    rng, rows = random.Random(seed), []
    for number in range(first, first + 450):
        group, good = (
            ("seen", "unseen", "unproven", "benign", "lookalike")[number // 90 % 5],
            rng.random() > 0.2,
        )
        word = {"group": group, "truth": f"w{number // 3}", "word_digest": str(number // 3), "before": None}
        rows.append(
            {"format_version": 1, "id": str(number), **word, "after": {"legible": not good, "exact": good}}
        )
    folder.mkdir(exist_ok=True)
    (folder / "samples.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)), "utf-8")
    (folder / "report.json").write_text(json.dumps({"format_version": 1, "prompts": 450, **setup}))
    return folder


@pytest.mark.slow
def test_two_equally_good_adapters_seldom_raise_an_alarm(tmp_path):
    runs = ((write_run(tmp_path / "a", seed), write_run(tmp_path / "b", -seed - 1000)) for seed in range(100))
    assert sum(diff(*pair).regression for pair in runs) <= 5


def test_reports_that_cannot_be_paired_are_refused_and_other_differences_named(run, refusal, tmp_path):
    old = write_run(tmp_path / "a", 0, ocr="one")
    said = run("diff", old, write_run(tmp_path / "b", 0, 3, ocr="other")).stdout
    assert "Left out: 6 prompts" in said and "differ in: ocr" in said
    assert "too few" in refusal("diff", old, write_run(tmp_path / "b", 0, 450))
    assert "is incomplete" in refusal("diff", old, write_run(tmp_path / "b", 0, prompts=451))
    assert "upgrade" in refusal("diff", old, write_run(tmp_path / "b", 0, format_version=2))
    assert "has no samples.jsonl" in refusal("diff", old, tmp_path / "missing")
    (old / "samples.jsonl").write_text('{"id": 1')
    assert "line 1, is damaged" in refusal("diff", old, old)


def test_a_stored_report_can_be_compared():
    report = Path(__file__).parents[1] / "released" / "7469d03" / "report"
    found = diff(report, report)
    assert found.groups and not (found.regression or found.worse or found.better or found.unpaired)


def test_a_few_words_that_all_move_alike_raise_no_alarm(tmp_path):
    old, new = (release_folder(tmp_path / str(legible), legible, 0, words=3) for legible in (0, 3))
    found = diff(old, new)
    assert len(found.worse) == 3 and not found.regression
