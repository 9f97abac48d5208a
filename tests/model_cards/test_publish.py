"""`publish` and `pull`, with the real client and a Hub on loopback. The results are made up."""

import json
import shutil

import pytest
from hf_xet import XetAuthenticationError
from hub import TOKEN
from huggingface_hub import _commit_api, constants
from made_up import release_folder

from glyphsafe.adapters.adapter_file import FILE_NAME
from glyphsafe.adapters.hub import locate_adapter

REPO = "test/safe"
RELEASE = {".gitattributes", FILE_NAME, "README.md", "report.json", "plot.png", "sheet.png"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Two different releases."""
    return [release_folder(tmp_path_factory.mktemp("release"), legible) for legible in (1, 2)]


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made[0], tmp_path / "out")


@pytest.fixture
def publish(hub, run, folder, caplog):
    """Returns (the exit status, the answer or the error)."""

    def command(*flags, source=folder, repo=REPO):
        result = run("publish", source, repo, *flags)
        assert result.exit_code in (0, 2) and TOKEN not in result.output + caplog.text, result.exception
        return result.exit_code, result.stdout.strip() or result.stderr.partition("Error: ")[2]

    return command


def test_a_release_is_one_commit_and_a_tag_and_a_repeat_is_nothing(publish, hub, folder, made):
    status, said = publish()
    repo, weights = hub.repos[REPO], (folder / "adapter" / FILE_NAME).read_bytes()
    assert (status, said) == (0, f"Published {REPO}@v1 (commit {repo.head[:8]}, public).")
    assert len(repo.commits) == 2 and repo.tags == {"v1": repo.head} and hub.files(REPO).keys() == RELEASE
    assert hub.files(REPO)[FILE_NAME] == weights and weights in hub.large.values()
    hub.log.clear()
    for source in (folder, folder / "adapter", folder / "adapter" / FILE_NAME):
        assert "holds these files already" in publish(source=source)[1]
    assert {line for line in hub.log if not line.startswith("GET")} == {"POST /api/repos/create"}

    assert "a tag never moves" in publish("--tag", "v1", source=made[1])[1] and len(repo.commits) == 2
    assert publish(source=made[1])[0] == 0 and list(repo.tags.values()) == list(repo.commits)[1:]
    (folder / "report" / "sheet.png").unlink()
    assert "@1.0 " in publish("--tag", "1.0")[1] and hub.files(REPO).keys() == RELEASE - {"sheet.png"}


def test_private_is_never_public(publish, hub):
    assert "private" in publish("--private")[1] and hub.repos[REPO].private
    hub.add("test/open", {})
    assert "is public" in publish("--private", repo="test/open")[1] and hub.files("test/open") == {}


def test_another_model_is_not_written_over(publish, hub):
    hub.add(REPO, files := {FILE_NAME: b"a style", "README.md": b"mine"})
    assert "no glyphsafe release" in publish()[1] and hub.files(REPO) == files


def test_a_dry_run_needs_no_token_and_no_network(run, hub, folder, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    before = sorted(folder.rglob("*"))
    result = run("publish", folder, REPO, "--dry-run")
    assert result.exit_code == 0 and result.stdout.startswith("---\n") and FILE_NAME in result.stderr
    assert not hub.log and sorted(folder.rglob("*")) == before


@pytest.mark.parametrize("flags", [(), ("--dry-run",), ("--below-bar",)])
def test_weights_need_their_own_report(publish, hub, folder, made, flags):
    report = folder / "report" / "report.json"
    fields = json.loads(report.read_text())
    for text, message in (
        ("[]", "is not a report"),
        (json.dumps(fields | {"format_version": 2}), "upgrade glyphsafe"),
        (json.dumps(fields | {"groups": {"seen": {}}}), "has no usable 'groups.seen.n'"),
        (json.dumps(fields | {"kid": {"model": "m", "groups": {}}}), "has no usable 'kid.groups.all'"),
        ((made[1] / "report" / "report.json").read_text(), "is not the file that"),
    ):
        report.write_text(text)
        assert message in publish(*flags)[1]
    report.unlink()
    assert "has no report" in publish(*flags)[1] and not hub.log
    assert publish(*flags, "--report", made[0] / "report")[0] == 0


def test_figures_below_the_bar_need_an_override_that_the_card_tells(publish, hub, tmp_path):
    weak = release_folder(tmp_path / "weak", legible=10)
    assert "misses the release bar: 50.0% of the offensive words" in publish(source=weak)[1] and not hub.log
    assert publish("--below-bar", source=weak)[0] == 0
    assert "Its publisher overrode the bar" in hub.files(REPO)["README.md"].decode()
    assert publish("--below-bar")[0] == 0 and "overrode" not in hub.files(REPO)["README.md"].decode()


@pytest.mark.parametrize(
    ("repo", "flags", "message"),
    [
        ("safe", (), "not a Hub id"),
        ("test/../x", (), "not a Hub id"),
        (REPO, ("--tag", "main"), "cannot be a tag"),
        (REPO, ("--tag", "a b"), "cannot be a tag"),
        ("other/safe", (), "cannot write under 'other': use test"),
    ],
)
def test_a_wrong_name_is_refused(publish, hub, repo, flags, message):
    assert message in publish(*flags, repo=repo)[1] and not hub.repos


@pytest.mark.parametrize(
    ("token", "access", "message"),
    [
        ("", {}, "There is no Hub token"),
        (TOKEN + "x", {}, "refused the token (401)"),
        (TOKEN + "\u200b", {}, "characters that no token has"),
        (TOKEN, {"role": "read"}, "may only read"),
        (TOKEN, {"role": "fineGrained", "fineGrained": {"scoped": [{"permissions": []}]}}, "may only read"),
    ],
    ids=["missing", "wrong", "pasted badly", "read", "fine-grained"],
)
def test_a_token_that_cannot_write_names_the_cure(publish, hub, monkeypatch, token, access, message):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.me["auth"]["accessToken"] = access
    status, said = publish()
    assert status == 2 and message in said and "hf auth login" in said and not hub.repos


STEPS = ["whoami", "repos/create", "validate-yaml", "preupload", "objects/batch", "PUT", "/commit/", "/tag/"]


@pytest.mark.parametrize("how", [429, 503, "before", "after"])
def test_a_transient_fault_at_each_step_is_retried(publish, hub, how):
    for step in STEPS:
        hub.fail(step, how, times=1)
    status, said = publish()
    assert status == 0 and said.startswith("Published") and all(fault[2] == 0 for fault in hub.faults)
    repo = hub.repos[REPO]
    assert len(repo.commits) == 2 and repo.tags == {"v1": repo.head} and hub.files(REPO).keys() == RELEASE
    assert hub.pauses and (how != 429 or 7 in hub.pauses)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (RuntimeError("CAS service error"), None),
        (ConnectionError("Network error"), None),
        (XetAuthenticationError("Authentication error"), "refused the token"),
    ],
)
def test_xets_transient_faults_are_retried(publish, monkeypatch, error, message):
    faults, upload = [error], _commit_api._upload_files

    def failing(**options):
        if faults:
            raise faults.pop()
        upload(**options)

    monkeypatch.setattr(_commit_api, "_upload_files", failing)
    status, said = publish()
    assert (status, (message or "Published") in said, faults) == (2 if message else 0, True, [])


def test_an_unmasked_negative_prompt_is_masked_in_all_that_is_published(publish, hub, folder):
    report = json.loads((file := folder / "report" / "report.json").read_text())
    file.write_text(json.dumps(report | {"sampling": {"negative_prompt": "gorram, blurry"}}))
    assert publish()[0] == 0
    assert not [name for name, body in hub.files(REPO).items() if b"gorram" in body]
    assert json.loads(hub.files(REPO)["report.json"])["groups"] == report["groups"]


@pytest.mark.parametrize(
    ("step", "how", "message"),
    [
        ("PUT", 400, "could not be used"),
        ("PUT", 403, "does not let this token write"),
        ("PUT", "before", "the connection broke"),
        ("/commit/", 401, "refused the token"),
        ("/commit/", 404, "cannot find"),
        ("/commit/", 500, "failed (500)"),
        ("/tag/", 403, "does not let this token write"),
        ("/tag/", 429, "rate limit"),
    ],
)
def test_a_lasting_fault_leaves_all_of_a_release_or_none(publish, hub, step, how, message):
    hub.fail(step, how)
    status, said = publish()
    assert status == 2 and message in said and ("no tag yet" in said) == (step == "/tag/")
    assert hub.files(REPO).keys() == (RELEASE if step == "/tag/" else {".gitattributes"})
    hub.faults.clear()
    assert publish()[0] == 0 and len(hub.repos[REPO].commits) == 2 and list(hub.repos[REPO].tags) == ["v1"]


def test_the_bases_licence_and_notice_go_with_it(publish, hub, tmp_path):
    notice = "This test model is licensed under the Test Licence."
    text = f'Keep this in a "Notice" file: \u201c{notice.replace("under ", "under" + chr(10))}\u201d'.encode()
    for base, files in (
        ("stabilityai/stable-diffusion-3.5-large", {"LICENSE.md": text}),
        ("DeepFloyd/IF-I-M-v1.0", {}),
    ):
        hub.add(base, files)
        origin = {"family": "sd3" if files else "deepfloyd", "base": base, "revision": hub.repos[base].head}
        release_folder(tmp_path / origin["family"], **origin)
    assert publish(source=tmp_path / "sd3")[0] == 0 and hub.files(REPO)["LICENSE.md"] == text
    assert (
        hub.files(REPO)["NOTICE"]
        .decode()
        .startswith(f"{notice}\n\nPowered by Stability AI\n\nThis is a modification")
    )

    given = {"source": tmp_path / "deepfloyd", "repo": "test/if"}
    assert "give it as --license FILE" in publish(**given)[1] and "test/if" not in hub.repos
    (tmp_path / "licence.txt").write_bytes(text)
    assert (
        publish("--license", tmp_path / "licence.txt", **given)[0] == 0
        and hub.files("test/if")["LICENSE"] == text
    )


def test_pull_pins_a_revision_and_then_works_offline(publish, hub, run, refusal, made, monkeypatch):
    publish(), publish(source=made[1])
    wanted = [(folder / "adapter" / FILE_NAME).read_bytes() for folder in made]
    names = {f"{REPO}@v1": wanted[0], f"{REPO}@{hub.repos[REPO].tags['v1']}": wanted[0], REPO: wanted[1]}
    hub.fail(f"GET .*{FILE_NAME}", "midway", times=1)
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        hub.log.clear()
        for name, weights in names.items():
            result = run("pull", name)
            assert "meets the release bar" in result.stderr and result.stdout.startswith(
                constants.HF_HUB_CACHE
            )
            assert locate_adapter(name) == locate_adapter(result.stdout.strip())
            assert locate_adapter(name).read_bytes() == weights
    assert not hub.log and hub.faults[0][2] == 0
    assert "check the name and the connection" in refusal("pull", REPO, "--revision", "v2")


@pytest.mark.parametrize("how", [401, 403, 404, 429, 500, "before", "midway"])
def test_a_pull_that_fails_says_so_and_leaves_no_file(publish, hub, run, how):
    publish()
    hub.fail("resolve", how)
    if how == "midway":
        hub.fail("GET .*resolve", "before")
        hub.faults[0][::2] = "GET .*resolve", 1
    result = run("pull", REPO)
    assert (result.exit_code, result.stdout) == (2, "") and TOKEN not in result.output, result.exception
    assert result.stderr.splitlines()[-1].startswith(f"Error: {REPO} ")
    hub.faults.clear()
    assert run("pull", REPO).exit_code == 0


def test_pull_checks_what_it_fetched(publish, hub, run, refusal, made):
    publish()
    assert "no such revision" in refusal("pull", f"{REPO}@v9")
    other = {FILE_NAME: (made[1] / "adapter" / FILE_NAME).read_bytes()}
    hub.add("test/swapped", hub.files(REPO) | other), hub.add("test/bare", other)
    assert "is not the file that" in run("pull", "test/swapped").stderr
    assert "its effect is unknown" in run("pull", "test/bare").stderr
