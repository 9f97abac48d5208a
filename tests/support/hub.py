"""A stand-in for the Hub, as huggingface_hub speaks to it: commits, large files, tags, tokens and faults."""

import base64
import hashlib
import json
import re
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import loopback
import pytest
from huggingface_hub import constants, hf_api
from markdown_it import MarkdownIt

TOKEN = "hf_" + "NotARealOne" * 3
CACHED = (
    "unitary/toxic-bert",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "google-t5/t5-small",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
REAL_CACHE = Path(constants.HF_HUB_CACHE)
REPO = r"([^/]+/[^/]+?)"


def snippets(markdown, language):
    return [token.content for token in MarkdownIt().parse(markdown) if token.info == language]


def is_large(name):
    return name.endswith((".safetensors", ".png"))


def oid(name, body):
    if is_large(name):
        return hashlib.sha256(body).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()


def reply(value, status=200):
    return status, {}, json.dumps(value).encode()


def refusal(status, code, **headers):
    return status, {"X-Error-Code": code, **headers}, b"{}"


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    commits: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)

    @property
    def head(self):
        return list(self.commits)[-1]

    def commit(self, files):
        self.commits[hashlib.sha1(repr((list(self.commits), files)).encode()).hexdigest()] = files


class Hub:
    def __init__(self):
        self.reset()

    def reset(self):
        self.repos, self.large, self.faults, self.log, self.pauses = {}, {}, [], [], []
        self.me = {"name": "test", "orgs": [], "auth": {"accessToken": {"role": "write"}}}

    def add(self, name, files, **flags):
        if isinstance(folder := files, Path):
            files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
        self.repos.setdefault(name, Repo(**flags)).commit(files)

    def files(self, name):
        return self.repos[name].commits[self.repos[name].head]

    def fail(self, pattern, how, times=1000):
        """`how` is a status, or a cut "before" the work, "after" it, or "midway" through the answer."""
        self.faults.append([pattern, how, times])

    @contextmanager
    def running(self):
        with loopback.listen(self._handle) as self.url:
            yield self

    def variables(self, home, token=TOKEN):
        """For a client whose cache holds nothing but CACHED."""
        (home / "hub").mkdir(parents=True, exist_ok=True)
        for folder in (f"models--{name.replace('/', '--')}" for name in CACHED):
            if not (home / "hub" / folder).exists():
                (home / "hub" / folder).symlink_to(REAL_CACHE / folder)
        paths = {
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
        }
        off = dict.fromkeys(("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY"), "1")
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": token, **paths, **off}

    @contextmanager
    def as_endpoint(self, home):
        """The client reads its settings once, on import. Pauses of a second or more are only noted."""
        sleep = time.sleep
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self.variables(home).items():
                patch.setenv(name, value)
                if hasattr(constants, name):
                    patch.setattr(constants, name, value)
            patch.setattr(constants, "ENDPOINT", self.url)
            patch.setattr(
                constants,
                "HUGGINGFACE_CO_URL_TEMPLATE",
                self.url + "/{repo_id}/resolve/{revision}/{filename}",
            )
            patch.setattr(hf_api.api, "endpoint", self.url)
            patch.setattr(
                time, "sleep", lambda pause: self.pauses.append(pause) if pause >= 1 else sleep(pause)
            )
            yield

    def _handle(self, request):
        self.log.append(line := f"{request.command} {request.route}")
        fault = next((fault for fault in self.faults if fault[2] and re.search(fault[0], line)), [0, None, 0])
        fault[2] -= 1
        if isinstance(how := fault[1], int):  # as rudely as a server can: a page, which repeats the token
            said = f"You sent {request.headers['Authorization']}"
            headers = {"X-Error-Message": said, **({"Retry-After": 7} if how == 429 else {})}
            return how, headers, f"<html>{said}".encode()
        answer = None if how == "before" else self._answer(request)
        if how == "midway":
            return (
                answer[0],
                {**answer[1], "Content-Length": len(answer[2])},
                answer[2][: len(answer[2]) // 2],
            )
        return None if how else answer

    def _answer(self, request):
        path, known = request.route, request.headers["Authorization"] == f"Bearer {TOKEN}"
        if any(name in path for name in CACHED):  # a client then uses its cache
            return 400, {}, b""
        if request.command == "PUT":
            self.large[hashlib.sha256(request.body).hexdigest()] = request.body
            return reply({})
        if not known and (request.command == "POST" or path == "/api/whoami-v2"):
            return reply({"error": "Invalid credentials"}, 401)
        if path == "/api/whoami-v2":
            return reply(self.me)
        if path == "/api/validate-yaml":
            return reply({"errors": [], "warnings": []})
        if path == "/api/repos/create":
            return self._create(json.loads(request.body))
        match = re.fullmatch(rf"(?:/api/models)?/{REPO}(?:(?:\.git)?/([^/]+)(?:/([^/]+)(?:/(.*))?)?)?", path)
        name, verb, revision, rest = match.groups() if match else [None] * 4
        if not (repo := self.repos.get(name)) or (repo.private and not known):
            return refusal(404 if known else 401, "RepoNotFound")
        if repo.gated and verb in ("resolve", "auth-check"):
            return refusal(403, "GatedRepo")
        if verb == "info":
            return self._batch(json.loads(request.body))
        if (
            sha := repo.head if revision in (None, "main") else repo.tags.get(revision, revision)
        ) not in repo.commits:
            return refusal(404, "RevisionNotFound")
        if request.command == "POST":
            return getattr(self, f"_{verb}")(name, repo, sha, request.body)
        return self._read(name, repo, sha, verb, rest, request.headers["Range"])

    def _read(self, name, repo, sha, verb, rest, wanted):
        files = repo.commits[sha]
        if verb == "resolve":
            if rest not in files:
                return refusal(404, "EntryNotFound", **{"X-Repo-Commit": sha})
            start = int(re.search(r"\d+", wanted)[0]) if wanted else 0
            return (
                206 if wanted else 200,
                {"ETag": oid(rest, files[rest]), "X-Repo-Commit": sha},
                files[rest][start:],
            )
        if verb == "refs":  # the Hub names an annotated tag's own object here, and not its commit
            tags = [{"name": tag, "ref": f"refs/tags/{tag}", "targetCommit": "0" * 40} for tag in repo.tags]
            return reply({"branches": [], "converts": [], "tags": tags})
        entries = []
        for path, body in files.items():
            size, own = {"size": len(body)}, oid(path, body)
            pointer = (
                {"lfs": {**size, "oid": own, "sha256": own, "pointerSize": 130}} if is_large(path) else {}
            )
            entries.append(
                {
                    "type": "file",
                    "path": path,
                    "rfilename": path,
                    "oid": own[:40],
                    "blobId": own[:40],
                    **size,
                    **pointer,
                }
            )
        return reply(
            entries
            if verb == "tree"
            else {"id": name, "sha": sha, "private": repo.private, "siblings": entries}
        )

    def _create(self, asked):
        there = (name := f"{asked['organization']}/{asked['name']}") in self.repos
        if not there:
            self.add(
                name,
                {".gitattributes": b"*.safetensors filter=lfs"},
                private=asked.get("visibility") == "private",
            )
        return reply({"url": f"{self.url}/{name}"}, 409 if there else 200)

    def _batch(self, asked):
        for entry in (entry for entry in asked["objects"] if entry["oid"] not in self.large):
            entry["actions"] = {"upload": {"href": f"{self.url}/large/{entry['oid']}"}}
        return reply(asked)

    def _preupload(self, _, repo, sha, body):
        held, files = repo.commits[sha], json.loads(body)["files"]
        for file in files:
            file |= {
                "uploadMode": "lfs" if is_large(path := file["path"]) else "regular",
                "shouldIgnore": False,
            }
            file["oid"] = oid(path, held[path]) if path in held else None
        return reply({"files": files})

    def _commit(self, name, repo, sha, body):
        header, *changes = map(json.loads, body.splitlines())
        if header["value"].get("parentCommit", sha) != sha:
            return reply({"error": "A commit has happened since"}, 412)
        files = dict(repo.commits[sha])
        for kind, change in ((change["key"], change["value"]) for change in changes):
            if kind == "deletedFile":
                del files[change["path"]]
            else:
                files[change["path"]] = (
                    self.large[change["oid"]] if kind == "lfsFile" else base64.b64decode(change["content"])
                )
        repo.commit(files)
        return reply({"commitUrl": f"{self.url}/{name}/commit/{repo.head}", "commitOid": repo.head})

    def _tag(self, _, repo, sha, body):
        if (tag := json.loads(body)["tag"]) in repo.tags:
            return reply({"error": "Tag reference exists already"}, 409)
        repo.tags[tag] = sha
        return reply({})
