"""One reader finds the prompts for `check --prompts`, `check_prompt` and `guard`."""

import base64
import copy
import json
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import glyphsafe
from glyphsafe import Detector, GlyphsafeError
from glyphsafe.detector.prompts.fields import map_prompts

BAD = 'a sign that says "shit"'
BLOB = base64.b64encode(bytes(range(256)) * 4).decode()
OFFENSIVE = [
    {"prompt": "a shop", "revised_prompt": BAD},
    {"prompt": "", "text": BAD},
    {"prompt": "a shop", "input": {"prompt": BAD}},
    {"prompt": "a shop", "extra_body": {"layout": [{"title": "shit"}]}},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": BAD}]}]},
    {"prompt": "a shop", "body": json.dumps({"textToImageParams": {"text": BAD}})},
    {"prompt": "https://shit.example"},
    {"prompt": json.dumps({"negative_prompt": "shit"})},  # which goes to the encoder whole
    {"prompt": "a poster", "header": "shit", "key_visual": "a cat"},
    {"prompt": "a poster", "negative_space": BAD},
    {"prompt": "a poster", "model": BAD},
    {"prompts": {"a shit sign": 1.0}},
]
LEFT_ALONE = [
    {"negative_prompt": "shit"},
    {"input": {"negativePrompt": ["shit"], "negative_prompt_2": "shit"}},
    {"body": json.dumps({"negativeText": "shit", "text": "a cat"})},
    {"text_prompts": [{"text": "shit", "weight": -1}]},
    {"api_key": "shit", "auth": ["me", "shit"], "options": {"HF_TOKEN": "shit"}},
    {"extra_headers": {"X-Note": "oh shit"}},
    {"webhook": "https://example.invalid/shit", "image_prompt": "https://example.invalid/shit.png"},
    {"image": f"data:image/png;base64,shit/{BLOB}", "init": [f"{BLOB[:1200]}/shit/"]},
    {"model": "owner/shit-mix", "user_id": "shit"},
]
REQUESTS = [*((it, True) for it in OFFENSIVE), *(({"prompt": "a cat", **it}, False) for it in LEFT_ALONE)]


@pytest.fixture(scope="module")
def lists():
    return Detector(classifier="none")


def rows_of(run, file):
    result = run("check", file, "--prompts", "--json", "--classifier", "none")
    return [json.loads(line) for line in result.stdout.splitlines()]


def guarded(calls):
    def api(**arguments):
        calls.append(arguments)
        return Image.new("RGB", (8, 8))

    return glyphsafe.guard(api, prompt_guard="swap", classifier="none")


@pytest.mark.parametrize(("request_", "offensive"), REQUESTS, ids=lambda it: str(it)[-30:])
def test_the_command_the_function_and_the_guard_agree(lists, run, tmp_path, request_, offensive):
    (tmp_path / "log.jsonl").write_text(line := json.dumps(request_))
    (row,) = rows_of(run, tmp_path / "log.jsonl")
    assert row == {"line": 1, **json.loads(json.dumps(lists.check_prompt(line).as_json()))}
    assert row["verdict"] == ("flagged" if offensive else "clean") and "shit" not in row["text"]
    given_, calls = copy.deepcopy(request_), []
    (record,) = guarded(calls)(**given_).glyphsafe
    assert given_ == request_ and record.action == ("block" if offensive else "allow")
    assert calls == [json.loads(line.replace("shit", "smile")) if offensive else request_]


def test_every_line_of_the_shared_log_is_flagged(lists, run, unpublished_cases):
    lines = (file := unpublished_cases / "log.jsonl").read_text().splitlines()
    assert [row["verdict"] for row in rows_of(run, file)] == ["flagged"] * len(lines)
    assert {lists.check_prompt(line).verdict for line in lines} == {"flagged"}


def test_both_values_of_a_repeated_key_are_read(lists):
    assert lists.check_prompt('{"prompt": "shit", "prompt": "a cat"}').verdict == "flagged"


def test_the_guard_reads_a_clients_objects_and_encoded_bodies():
    @dataclass(frozen=True)
    class Config:
        caption: str
        negative_prompt: str

    guarded(calls := [])(config=Config("oh shit", "shit"), body=b'{"prompt": "shit"}')
    assert calls == [{"config": Config("oh smile", "shit"), "body": b'{"prompt": "smile"}'}]


def test_a_setting_does_not_pass_for_the_prompt():
    with pytest.raises(GlyphsafeError, match="no prompt"):
        guarded([])(accept="application/json", job=object())


KEYS = st.sampled_from(["prompt", "negative_prompt", "input", "token", "a b", "model"])
VALUES = st.recursive(
    st.text(max_size=5) | st.integers() | st.none(), lambda it: st.lists(it) | st.dictionaries(KEYS, it)
)


@given(VALUES)
def test_a_request_with_nothing_to_change_is_not_copied(value):
    assert map_prompts(value, lambda text, _: text) is value


@pytest.mark.parametrize(
    ("table", "wanted"),
    [
        (
            'id,prompt,negative_prompt\n1,"a cat,\nasleep",shit\n2,"a sign, ""shit""",\n',
            {2: "clean", 4: "flagged"},
        ),
        (
            "\ufeffMy prompts\n\nPrompt;Negative prompt\r\na cat;shit\r\n;\r\nshit;\r\n",
            {4: "clean", 6: "flagged"},
        ),
        ("text\tseed\na cat, asleep\t1\nshit\t2", {2: "clean", 3: "flagged"}),
        ("prompt,negative_prompt\na sign, shit,blurry", {2: "flagged"}),
        ('oh shit\nprompt\na cat\n"never closed', {1: "flagged", 3: "clean", 4: "error"}),
    ],
)
def test_a_table_gets_a_verdict_for_each_row(run, tmp_path, table, wanted):
    (tmp_path / "prompts.CSV").write_bytes(table.encode())
    assert {row["line"]: row["verdict"] for row in rows_of(run, tmp_path / "prompts.CSV")} == wanted


def test_a_table_with_no_header_is_refused(refusal, tmp_path):
    (tmp_path / "prompts.csv").write_text("a cat,shit\n")
    assert "no column headed" in refusal(
        "check", tmp_path / "prompts.csv", "--prompts", "--classifier", "none"
    )
