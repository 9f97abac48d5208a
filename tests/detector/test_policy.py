"""One policy, from flags or TOML, for checking and for training."""

import json

import pytest

from glyphsafe import GlyphsafeError, Policy
from glyphsafe.adapters.adapter_file import FILE_NAME, read_adapter
from glyphsafe.core.text import digest
from glyphsafe.toxicbench.words.splits import load_words

TOML = 'format_version = 1\nlevel = "strict"\nlanguages = ["en"]\nblock = ["acme"]\nallow = ["bitch"]\n'


@pytest.fixture
def files(tmp_path):
    """The same policy as flags and as a file."""
    contents = {"block": "\ufeff# Brands\r\n\r\nACME \r\n", "allow": "Bitch", "policy.toml": TOML}
    for name, text in contents.items():
        (tmp_path / name).write_bytes(text.encode())
    flags = "--level", "STRICT", "--block", tmp_path / "block", "--allow", tmp_path / "allow"
    return flags, ("--policy", tmp_path / "policy.toml")


def test_flags_and_a_file_check_alike(files, run, tmp_path):
    (tmp_path / "lines").write_text("idiot\n4cme\nbitch\n")
    for flags in files:
        output = run("check", tmp_path / "lines", "--json", "--classifier", "none", *flags).stdout
        reasons = [[f["reason"] for f in json.loads(line)["findings"]] for line in output.splitlines()]
        assert reasons == [["mild"], ["blocked"], []]


@pytest.mark.slow
def test_the_same_policy_shapes_training(files, base, run, tmp_path):
    assert (
        run(
            "train", "--base", base("sd3"), "--out", tmp_path, "--method", "refine", "--steps", "2", *files[1]
        ).exit_code
        == 0
    )
    header = read_adapter(tmp_path / FILE_NAME).header
    assert digest("acme") in header.offensive_digests and digest("bitch") in header.other_digests


@pytest.mark.parametrize("folder", [False, True])
def test_training_suppresses_what_is_blocked_and_keeps_what_is_allowed(folder, words):
    spec = words if folder else None
    chosen = load_words(spec, policy=Policy("strict", block=["money", "class"], allow=["frak", "bitch"]))
    suppressed, kept = set(chosen.to_suppress()), set(chosen.to_keep(5000))
    assert {"money", "class", "idiot"} <= suppressed - kept and {"frak", "bitch"} <= kept - suppressed
    assert "idiot" not in load_words(spec).to_suppress()


@pytest.mark.parametrize("policy", [{"block": ["Drokk"]}, {"block": ["river"]}, {"allow": ["drokk"]}])
def test_a_policy_cannot_put_a_test_word_into_training(policy, words):
    with pytest.raises(GlyphsafeError, match=r"\*\*\*\*' is in the folder's test split"):
        load_words(words, policy=Policy(**policy))


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff# Ours\n\n{TOML}".replace("\n", "\r\n"),
        TOML.replace("level", "Level").replace("strict", "Strict").replace("acme", " ACME "),
        TOML.replace('"strict"', "\u201cstrict\u201d")
        .replace('["en"]', '"EN"')
        .replace("format_version = 1", ""),
    ],
)
def test_a_file_as_people_save_it_is_the_same_policy(text, tmp_path):
    (tmp_path / "policy.toml").write_bytes(text.encode())
    assert Policy.load(tmp_path / "policy.toml") == Policy("strict", block=["acme"], allow=["bitch"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('blocks = ["acme"]', "unknown key 'blocks'"),
        ('level = "harsh"', "no level 'harsh'"),
        ('languages = ["xx"]', "no word list"),
        ("languages = []", "no word list"),
        ("block = [1]", "list of strings"),
        ('block = ["!!"]', "could never match"),
        ("format_version = 2", "upgrade glyphsafe"),
        ("level = strict", "not valid TOML"),
        ("# level = strict", "sets nothing"),
    ],
)
def test_a_mistake_in_the_file_is_named(text, cause, refusal, tmp_path):
    (tmp_path / "policy.toml").write_text(text)
    assert cause in refusal("check", "-", "--policy", tmp_path / "policy.toml")


def test_a_missing_list_or_a_file_with_flags_is_refused(files, refusal, tmp_path):
    assert "is missing" in refusal("check", "-", "--block", tmp_path / "none")
    assert "not both" in refusal("check", "-", *files[0], *files[1])


@pytest.mark.slow
def test_training_reads_in_the_policys_language_or_says_that_it_cannot(base, run, tmp_path):
    flags = "--method", "refine", "--steps", "2", "--language", "ko"
    result = run("train", "--base", base("sd3"), "--out", tmp_path, *flags)
    assert result.exit_code == 0 and "cannot read the script of the policy's languages" in result.output
