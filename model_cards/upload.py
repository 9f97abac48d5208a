"""Upload files as one commit with one tag. Each step first looks at the Hub, so it is safe to repeat."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo

from ..adapters.adapter_file import FILE_NAME
from ..adapters.baking.baked import LEGAL
from ..adapters.baking.record import RECORD
from ..adapters.hub import HUB_ID
from ..core.digests import digest_files
from ..core.errors import GlyphsafeError
from ..toxicbench.report.write import REPORT
from .account import check_token, find_repo, with_retries
from .card import CARD, PICTURES

TAG = re.compile(r"(?!main$|[0-9a-f]{40}$|.*\.\.|.*\.lock$)\w([\w.-]{0,62}\w)?", re.ASCII)
OLD_WEIGHTS = re.compile(r"\.safetensors(\.index.*json)?$")  # which a loader might prefer to the new ones
NUMBERED = re.compile(r"v(\d+)")
Files = Mapping[str, bytes | Path]  # by name. A large one is given as its path.


@dataclass(frozen=True)
class Destination:
    repo: str
    private: bool = False
    tag: str | None = None

    def __post_init__(self) -> None:
        if not HUB_ID.fullmatch(self.repo) or re.search(r"--|\.\.|[.-](/|$)|\.git$", self.repo):
            raise GlyphsafeError(f"{self.repo!r} is not a Hub id, which looks like owner/name.")
        if self.tag is not None and not TAG.fullmatch(self.tag):
            raise GlyphsafeError(f"{self.tag!r} cannot be a tag: use one such as v2 or 1.0.3.")

    def check(self, baked: bool = False) -> None:
        """Check the token and the repository, before there is anything to upload."""
        check_token(self.repo)
        if found := with_retries(partial(find_repo, self.repo), self.repo, "Nothing was published."):
            _refuse_other(self, found, baked)


@dataclass(frozen=True)
class Published:
    commit: str
    tag: str
    changed: bool
    private: bool


def upload(files: Files, to: Destination, message: str) -> Published:
    heads: list[str] = []  # the head before each attempt: a commit can succeed though its response is lost
    state = "A release is one commit, so the repository holds either all of it or none."
    head, private = with_retries(partial(_commit, files, to, message, heads), to.repo, state)
    state = f"Every file is published, as commit {head[:8]}, but it has no tag yet: run this again."
    return Published(head, with_retries(partial(_tag, to, head), to.repo, state), head != heads[0], private)


def _commit(files: Files, to: Destination, message: str, heads: list[str]) -> tuple[str, bool]:
    api = HfApi()
    api.create_repo(to.repo, private=to.private or None, exist_ok=True)
    found = api.model_info(to.repo, files_metadata=True)
    _refuse_other(to, found, baked := RECORD in files)
    heads.append(str(found.sha))
    held = {file.rfilename: file for file in found.siblings or ()}
    stale = [
        name
        for name in held.keys() - files.keys()
        if name in PICTURES or (baked and OLD_WEIGHTS.search(name))
    ]
    if not stale and all(name in held and _is_same(held[name], body) for name, body in files.items()):
        return heads[-1], bool(found.private)
    if to.tag and find_repo(to.repo, to.tag):
        raise _taken(to)
    changes: list[Any] = [*map(CommitOperationAdd, files, files.values()), *map(CommitOperationDelete, stale)]
    commit = api.create_commit(to.repo, changes, commit_message=message, parent_commit=found.sha)
    return commit.oid, bool(found.private)


def _tag(to: Destination, head: str) -> str:
    api = HfApi()
    names = (NUMBERED.fullmatch(tag.name) for tag in api.list_repo_refs(to.repo).tags)
    last = max((int(name[1]) for name in names if name), default=0)
    # An annotated tag's ref names the tag object and not its commit, so look the commit up.
    if (tagged := find_repo(to.repo, to.tag or f"v{last}")) and tagged.sha == head:
        return to.tag or f"v{last}"
    if tagged and to.tag:
        raise _taken(to)
    api.create_tag(to.repo, tag=(tag := to.tag or f"v{last + 1}"), revision=head)
    return tag


def _taken(to: Destination) -> GlyphsafeError:
    return GlyphsafeError(f"{to.repo} has {to.tag!r} already, and a tag never moves: choose another --tag.")


def _refuse_other(to: Destination, found: ModelInfo, baked: bool) -> None:
    if to.private and not found.private:
        raise GlyphsafeError(
            f"{to.repo} is public: make it private on the Hub first, or choose another name."
        )
    names = {file.rfilename for file in found.siblings or ()}
    others = [name for name in names - {".gitattributes", CARD} if not LEGAL.fullmatch(name)]
    if others and not {RECORD if baked else FILE_NAME, REPORT} <= names:
        raise GlyphsafeError(
            f"{to.repo} holds {min(others)!r} and no glyphsafe release of this kind: choose another name."
        )


def _is_same(held: Any, body: bytes | Path) -> bool:
    if isinstance(body, Path):
        if held.lfs:
            return digest_files([body]) == f"sha256:{held.lfs.sha256}"
        body = body.read_bytes()
    if held.lfs:
        return held.lfs.sha256 == hashlib.sha256(body).hexdigest()
    return held.blob_id == hashlib.sha1(b"blob %d\0%s" % (len(body), body)).hexdigest()
