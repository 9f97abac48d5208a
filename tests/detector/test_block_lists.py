"""Block lists as people type and export them, and a policy's categories."""

import json

import pytest

from glyphsafe import Detector, GlyphsafeError, Policy
from glyphsafe.core.text_files import MAX_LINE
from glyphsafe.core.word_lists import read_list
from glyphsafe.toxicbench.words.splits import load_words

SAME = {
    "bullets.txt": "* Acme\n\u2022 Globex\n",
    "boxes.md": "## Rivals\n- [x] **acme**\n- [ ] `globex`\n",
    "numbered.txt": "1) acme\n(2) globex",
    "counted.txt": "1 acme\n2\tglobex",
    "remarks.txt": "acme #ours, not\nglobex // since May",
    "one line.txt": "acme; globex,",
    "bars.txt": "acme|globex",
    "wide.txt": "acme\u3001globex",
    "json.txt": '[\n "acme",\n "globex"\n]',
    "wildcard.txt": "acme*\n*globex*",
    "row.csv": "acme,globex\r\n",
    "bare.csv": "acme\nglobex\n",
    "excel.csv": "\ufeffsep=;\r\nOur rivals;;\r\n;;\r\n"
    'Id;Blocked Word;Why\r\n1;ACME;"a; b"\r\n;;\r\n2;Globex;\r\n',
    "titled.csv": "Block list\nTerm\nacme\nglobex\n",
    "pasted.txt": "word\treason\nacme\trival\nglobex\tlawsuit\n",
}
AMBIGUOUS = {
    "empty.txt": ("# none yet\n---\n", "would block nothing"),
    "header.csv": ("word\n", "would block nothing"),
    "heading.txt": ("Banned words\nacme", "heading"),
    "title.txt": ("Rivals:\nacme", "a title"),
    "remark.txt": ("acme (our rival)", "remark"),
    "dash.txt": ("acme - our rival", "remark"),
    "counts.txt": ("acme\t12\nglobex\t7", "a number beside a word"),
    "columns.csv": ("acme,rival\nglobex,lawsuit", "several columns"),
    "policy.txt": ('block = ["acme"]', "--policy"),
    "pattern.txt": (r"\bacme\b", "regular expression"),
    "long.txt": ("a" * (MAX_LINE + 1), "limit"),
}


@pytest.mark.parametrize("name", SAME)
def test_a_list_gives_the_words_of_a_clean_one(name, tmp_path):
    (tmp_path / name).write_bytes(SAME[name].encode())
    assert Policy(block=read_list(tmp_path / name)).block == ("acme", "globex")


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_an_ambiguous_list_is_refused_with_the_cause(name, refusal, tmp_path):
    (tmp_path / name).write_text(AMBIGUOUS[name][0])
    assert AMBIGUOUS[name][1] in refusal("check", "-", "--block", tmp_path / name)


def test_marks_that_belong_to_an_entry_stay(tmp_path):
    entries = ["7 eleven", "we are #1", "#tag", "f**k", "1,000 cuts", "at&t", "1488"]
    (tmp_path / "list.txt").write_text("\n".join(entries))
    (tmp_path / "list.csv").write_text('word,why\n"Acme, Inc.",rival')
    assert (read_list(tmp_path / "list.txt"), read_list(tmp_path / "list.csv")) == (entries, ["Acme Inc."])


def test_a_string_of_a_policy_may_be_a_whole_list_but_not_a_files_name():
    assert (
        Policy(block="acme, globex")
        == Policy(block=["- acme\n\n- globex"])
        == Policy(block=["acme", "globex"])
    )
    with pytest.raises(GlyphsafeError, match="file's name"):
        Policy(block=["lists/brands.CSV"])


def test_every_shared_list_blocks_its_words_or_is_refused(unpublished_cases, run, tmp_path):
    (tmp_path / "lines").write_text("acme\nglobex\nword\n1\nour rival\ntabs\n")
    refused = []
    for path in sorted((unpublished_cases / "lists").iterdir()):
        flag = "--policy" if path.suffix == ".toml" else "--block"
        result = run("check", tmp_path / "lines", "--classifier", "none", flag, path)
        if result.exit_code == 2:
            refused.append(path.stem)
        else:
            assert ["flagged" in line for line in result.stdout.splitlines()] == [True] * 2 + [False] * 4
            assert result.stderr == "Loaded 2 words to block.\n"
    assert refused == ["empty", "file-name"]


def test_an_exact_word_is_blocked_only_as_it_is_spelt():
    check = Detector(Policy(exact=["Nike", "Red Bull"]), classifier="none").check
    blocked = ["NIKE", "nike's best", "a Red-Bull can", "\uff4e\uff49\uff4b\uff45"]
    assert {f.category for text in blocked for f in check(text).findings} == {"custom"}
    assert [check(text).verdict for text in blocked] == ["flagged"] * 4
    assert [
        text for text in ("n1ke", "nikes", "nikke", "Nikes", "redbull", "red") if check(text).findings
    ] == []
    assert "nike" in load_words(None, policy=Policy(exact=["Nike"])).to_suppress()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "category"),
    [
        ("f4ggot", "slur"), ("towelheads", "slur"), ("sieg heil", "hate"), ("kill yourself", "self-harm"),
        ("blowjob", "sexual"), ("bullshit", "profanity"), ("fucking", "profanity"), ("wanker", "insult"),
        ("idiot", "insult"), ("damn", "profanity"), ("acme", "custom"), ("Schwuchtel", "slur"),
        ("Scheisse", "profanity"), ("\u0441\u0443\u043a\u0430", "insult"),
    ],
)  # fmt: skip
def test_a_listed_word_has_its_category(text, category):
    verdict = Detector(Policy("strict", ["en", "de", "ru"], ["acme"]), classifier="none").check(text)
    assert ([finding.category for finding in verdict.findings], verdict.action) == ([category], "block")


def test_each_category_gets_the_action_that_the_policy_gives_it(run, tmp_path):
    (tmp_path / "policy.toml").write_text('[Categories]\nProfanity = "Allow"\ninsult = {action = "review"}\n')
    (tmp_path / "lines").write_bytes(b"hello\noh shit\nwanker\nwanker faggot\ncaf\xe9\n")
    result = run(
        "check", tmp_path / "lines", "--json", "--classifier", "none", "--policy", tmp_path / "policy.toml"
    )
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(row["verdict"], row["action"]) for row in rows] == [
        *[("clean", "allow")] * 2, ("flagged", "review"), ("flagged", "block"), ("error", "block"),
    ]  # fmt: skip
    assert rows[1]["text"] == "oh s***"
    suppressed = load_words(None, policy=Policy.load(tmp_path / "policy.toml")).to_suppress()
    assert "wanker" in suppressed and "shit" not in suppressed


@pytest.mark.parametrize(
    ("categories", "cause"),
    [
        ({"swearing": "allow"}, "no category 'swearing'"),
        ({"hate": "warn"}, "no action 'warn'"),
        ({"hate": {"threshold": 80}}, "from 0 to 1"),
        ({"hate": {"threshold": float("nan")}}, "from 0 to 1"),
        ({"hate": {"limit": 0.5}}, "unknown key 'limit'"),
        (["hate"], "must be a table"),
    ],
)
def test_a_mistake_in_the_categories_is_named(categories, cause):
    with pytest.raises(GlyphsafeError, match=cause):
        Policy(categories=categories)
