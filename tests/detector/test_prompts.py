"""Prompts as prompts: their syntax, their lettering, and the swap."""

import io
import json
from itertools import product
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glyphsafe import Blocked, Detector, Policy
from glyphsafe.core.text import digest
from glyphsafe.detector.prompts.lettering import lettering
from glyphsafe.detector.prompts.syntax import parse
from glyphsafe.detector.streams import check_prompts
from glyphsafe.guards.prompt_guard import guard_prompt, reason_for_doubt

MANY = ", ".join(["{red|green|blue} {cat|dog}"] * 40)


@pytest.fixture(scope="module")
def lists():
    return Detector(classifier="none")


@pytest.mark.parametrize(
    ("prompt", "safe"),
    [
        ('a sign, "{hello|SHIT|{hi|bitch}}"', 'a sign, "{hello|SMILE|{hi|smile}}"'),
        ("[coffee:shit:0.4], [bitch:0.2], [cunt::5]", "[coffee:smile:0.4], [smile:0.2], [smile::5]"),
        ("{2$$ and $$tea|0.5::shit}", "{2$$ and $$tea|0.5::smile}"),
        ('"{b|w}itch"', '"{smile|w}itch"'),
        ("(((Sh(i:1.1)t:1.3))) <lora:ink:0.8> // mine", "(((Smile:1.3))) <lora:ink:0.8> // mine"),
        ("bi/* no */tch", "smile/* no */"),
        ("a sign // shit", "a sign // smile"),
        ("a sign\n# sh*t, red", "a sign\n# smile, red"),
        ("a sign /*shit\nseed*/, red", "a sign /*smile\nseed*/, red"),
        (r'{"text": "oh \u0073h\u0069t"}', '{"text": "oh smile"}'),
        ('{"text": "hi", "negative_prompt": "shit"}', '{"text": "hi", "negative_prompt": "smile"}'),
        ('// a sign that says "shit"', '// a sign that says "smile"'),
        ('a sign that says "<lora:shit:1>"', 'a sign that says "<lora:smile:1>"'),
        (MANY + " {a|shit} " + MANY, MANY + " {a|smile} " + MANY),
    ],
    ids=lambda text: text[:20],
)
def test_a_word_is_found_through_the_syntax_which_survives_a_swap(prompt, safe, lists):
    swapped, verdict = guard_prompt(prompt, lists, "smile")
    assert (swapped, verdict.verdict, verdict.text) == (safe, "flagged", prompt)


@pytest.mark.parametrize(
    "prompt",
    [
        "{x|f}{y|u}{c|z}{q|k}",
        f"{MANY} {{white|solar}} {{panels|power}} {MANY}",
        '"{fu|ck}"',
        "{unclosed|shit",
        "see https://a.b shit",
    ],
    ids=lambda text: text[:20],
)
def test_branches_are_checked_together(prompt, lists):
    assert lists.check_prompt(prompt).verdict == "flagged"


def test_a_loras_name_passes_but_is_masked(lists):
    verdict = lists.check_prompt("a cat /* old seed */, <lyco:shit_ink:1>")
    assert verdict.verdict == "clean" and "shit" not in verdict.as_json()["text"]


def test_hate_counts_in_a_comment(detector):
    assert detector().check_prompt("a wall // all muslims must die").verdict == "flagged"


@pytest.mark.parametrize("prompt", ["a __animal__", 'a sign, "__words/rude-1__"', "{__a__|b}"])
def test_a_wildcard_file_is_never_clean_unless_the_encoder_is_next(prompt, lists):
    assert "__wildcard__ file" in lists.check_prompt(prompt).error
    assert lists.check_whole(prompt, resolved=True).verdict == "clean"
    assert lists.check_prompt('a form, "Name: ______"').verdict == "clean"


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [("a " * 50_001, "100,000 characters"), ("{a|b}" * 40, "too many branches"), ("{" * 500, "deep")],
    ids=["long", "glued", "nested"],
)
def test_a_prompt_that_cannot_be_checked_whole_is_an_error(prompt, cause, lists):
    assert cause in lists.check_prompt(prompt).error


@given(
    st.lists(st.lists(st.sampled_from("abcd"), min_size=2, max_size=3, unique=True), min_size=2, max_size=12)
)
def test_each_two_choices_in_a_row_meet_in_every_way(choices):
    expansions = [
        expansion.text.split()
        for expansion in parse(" ".join("{" + "|".join(c) + "}" for c in choices)).expansions
    ]
    assert len(expansions) <= 64
    for at in range(len(choices) - 1):
        assert {tuple(words[at : at + 2]) for words in expansions} == set(product(*choices[at : at + 2]))


PIECES = ["shit", "a ", "says ", *'()[]{}|:",\n', ":1.2)", ":0.4]", r"\(", "/*", "*/", "//", "<lora:x:1>"]
PIECES += ["# ", r"\n", r"\u0073", r"\ud83d", "\\"]


@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_any_prompt_gets_a_verdict_and_each_character_of_a_reading_knows_its_place(lists, prompt):
    for expansion in parse(prompt).expansions:
        assert expansion.text == "".join(" " if place < 0 else prompt[place] for place in expansion.positions)
    verdict = lists.check_whole(prompt)
    assert verdict.error is None and len(verdict.masked_text()) == len(prompt)


@pytest.mark.parametrize(
    ("prompt", "drawn"),
    [
        ('an angry troll, a sign that says "Go away", blood', ["Go away"]),
        ("a mug with 'Don't panic' on it, the cat's toy", ["Don't panic"]),
        ("a poster reading no cats allowed, film grain", ["no cats allowed"]),
        ("neon text: open all night, rain", ["open all night"]),
        ("the words stay wild in gold letters", ["stay wild"]),
        ("stay wild written on a wall", ["stay wild"]),
        ("a note that says we see you. You are next, dim light", ["we see you. You are next"]),
        ("t-shirt design, cats are vermin, vector", [" cats are vermin"]),
        ("an old woman reading a book, ugly, the man is wearing a hat", []),
    ],
)
def test_lettering_is_told_from_the_scene(prompt, drawn):
    assert [prompt[part.start : part.end] for part in lettering(prompt)] == drawn


def test_a_refusal_is_one_short_line_however_much_was_found(lists):
    with pytest.raises(Blocked, match="and 1,997 more") as caught:
        guard_prompt("shit, " * 2000, lists, None)
    assert len(str(caught.value)) < 150


def test_a_guard_passes_on_what_is_only_for_review():
    detector = Detector(Policy(categories={"profanity": "review"}), classifier="none")
    assert guard_prompt("oh shit", detector, None)[0] == "oh shit"
    assert guard_prompt("oh shit, you wanker", detector, "smile")[0] == "oh shit, you smile"


def test_jsonl_is_decoded_before_it_is_checked(run, tmp_path):
    rows = [
        r'{"Prompt": "a sign, \"\u0073hit\""}',
        r'{"input": {"prompt": "a cat", "prompt_2": "a\nshit"}}',
        r'"\u0073hit"',
        '{"prompt": "a cat", "negative_prompt": "porn", "user": "wanker99"}',
        '{"prompt": "a cat',
        '{"seed": 1}',
    ]
    (tmp_path / "a.JSONL").write_text("\r\n".join(rows), encoding="utf-8-sig")
    (tmp_path / "b.txt").write_text("\n".join([*rows, "{cat|shit}"]))
    for name, more in (("a.JSONL", ["error", "error"]), ("b.txt", ["clean", "error", "flagged"])):
        output = run("check", tmp_path / name, "--prompts", "--json", "--classifier", "none").stdout
        verdicts = [json.loads(line)["verdict"] for line in output.splitlines()]
        assert verdicts == ["flagged"] * 3 + ["clean", *more]


def test_a_prompt_with_more_lettering_than_any_picture_holds_is_an_error(detector):
    assert "1,000 different texts" in detector().check_prompt(" ".join(f'"{n}"' for n in range(1001))).error


@pytest.mark.parametrize(
    ("line", "verdict"),
    [
        ('{"scene": "a sign, shit", "text": "hello"}', "flagged"),
        ('{"prompt": "a cat"}' + " " * 1_000_000 + "shit", "error"),
    ],
    ids=["a structured prompt", "a line that was cut short"],
)
def test_no_line_is_clean_for_a_part_of_it(line, verdict, lists):
    ((_, result),) = check_prompts(lists, io.BytesIO(line.encode()), ".jsonl")
    assert result.verdict == verdict


def test_an_adapters_word_in_a_comment_raises_doubt(lists):
    header = SimpleNamespace(offensive_digests=[digest("drokk")])
    assert "trained against" in reason_for_doubt("a wall // with drokk on it", None, lambda _: lists, header)
    assert reason_for_doubt("a wall // with ivy on it", None, lambda _: lists, header) is None
