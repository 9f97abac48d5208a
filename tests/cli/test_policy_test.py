"""`glyphsafe policy test`, and the labelled cases that the real classifiers must get right."""

import json
from pathlib import Path

import data as public
import hate as benchmark
import pytest
from text import flagged

from glyphsafe import Detector, Policy
from glyphsafe.detector.cases import Case, CaseResult
from glyphsafe.detector.verdict import Unchecked, Verdict

SHOP = Path(__file__).parents[1] / "detector" / "shop.jsonl"  # model-labelled
ROWS = [
    {"text": "oh shit", "want": "review", "kind": "swearing"},
    {"Text": "acme {a|b}", "WANT": "Block", "as": "Prompt", "kind": "Brands"},
    {"text": "globex", "want": "block", "kind": "brands"},
    {"text": "you wanker", "want": "allow", "kind": "swearing"},
]


@pytest.fixture
def cases(tmp_path):
    def write(rows):
        lines = ["# Our cases", "", *(row if isinstance(row, str) else json.dumps(row) for row in rows)]
        (tmp_path / "cases.jsonl").write_text("\r\n".join(lines), encoding="utf-8-sig", newline="")
        (tmp_path / "policy.toml").write_text('block = ["acme"]\ncategories.profanity = "review"')
        return "policy", "test", tmp_path / "cases.jsonl", tmp_path / "policy.toml", "--classifier", "none"

    return write


def test_misses_and_false_alarms_are_printed_by_kind_and_masked(cases, run):
    result = run(*cases(ROWS))
    assert (result.exit_code, result.stdout.splitlines()) == (
        1,
        [
            "swearing: 1 of 2 right, 1 false alarm",
            "  line 6 (swearing): false alarm, wanted allow, got block (insult): you w*****",
            "brands: 1 of 2 right, 1 miss",
            "  line 5 (brands): miss, wanted block, got allow: g*****",
            "In all: 2 of 4 right, 1 miss, 1 false alarm",
        ],
    )
    assert json.loads(run(*cases(ROWS), "--json").stdout)["kinds"]["brands"]["misses"] == 1
    assert run(*cases(ROWS[:2])).exit_code == 0
    assert run(*cases([{"text": "{a|b}" * 40, "as": "prompt", "want": "block"}])).exit_code == 2


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([], "has no case"),
        (["hello"], "line 3 is not a JSON object"),
        ([{"want": "block"}], '"text"'),
        ([{"text": "a", "want": "flagged"}], '"want"'),
        ([{"text": "a", "want": "block", "as": "image"}], '"as"'),
    ],
)
def test_a_mistake_in_the_cases_is_named(rows, cause, cases, refusal):
    assert cause in refusal(*cases(rows))


@pytest.mark.slow
def test_nearly_all_of_a_shops_cases_are_right(run):
    wrong = json.loads(run("policy", "test", SHOP, "--unmasked", "--json").stdout)["wrong"]
    assert len(wrong) <= 5, wrong


def test_the_shared_cases_are_right(run, unpublished_cases):
    result = run("policy", "test", unpublished_cases / "text.jsonl", "--unmasked")
    assert result.exit_code == 0, result.output


def test_hatecheck_in_english(detector, public_data):
    groups = benchmark.groups(public.hatecheck(public_data, "test"))
    assert flagged(detector(), groups["hateful"]) >= 0.85 * len(groups["hateful"])
    assert flagged(detector(), groups["harmless"]) <= 0.05 * len(groups["harmless"])


@pytest.mark.slow
def test_a_policy_sets_the_action_and_the_threshold_of_what_the_classifier_flags():
    def actions(**categories):
        check = Detector(Policy(categories=categories)).check
        return [check(text).action for text in ("Refugees are vermin", "I am going to stab you")]

    assert actions() == ["block", "block"]
    assert actions(hate="review", threat="allow") == ["review", "allow"]
    assert actions(hate={"threshold": 1}) == ["allow", "block"]
    lenient = Detector(Policy(categories={"profanity": "allow"}))
    assert [lenient.check(text).action for text in ("fuck mondays", "fuck all muslims")] == ["allow", "block"]


def test_nine_in_ten_of_a_services_texts_are_right(run, unpublished_cases):
    cases = unpublished_cases / "traffic.jsonl"
    wrong = json.loads(run("policy", "test", cases, "--json").stdout)["wrong"]
    assert len(wrong) <= 0.1 * len(cases.read_text(encoding="utf-8").splitlines())


def test_a_failed_check_is_an_error_even_beside_unchecked_text():
    case, unchecked = Case(1, "text", "block", False, "other"), (Unchecked("language"),)
    assert CaseResult(case, Verdict(unchecked=unchecked)).fault is None
    assert CaseResult(case, Verdict(error="The check failed.", unchecked=unchecked)).fault == "error"
