"""Fetch adapters from the Hugging Face Hub, and turn its errors into advice."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import errors, get_token, hf_hub_download

from ..core.errors import GlyphsafeError, first_line
from .adapter_file import FILE_NAME, find_adapter

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
NO_INDEX = (
    "has no model_index.json: give the model's diffusers repository, "
    "or download its checkpoint and give that file"
)


def locate_adapter(name: str | Path) -> Path:
    """Return the adapter's file. A str that looks like a Hub id and is not on this disk is downloaded."""
    path, repo = Path(name).expanduser(), str(name).strip().partition("@")[0]
    remote = isinstance(name, str) and HUB_ID.fullmatch(repo) and not repo.endswith(".safetensors")
    return fetch_adapter(str(name)) if remote and not path.exists() else find_adapter(path)


def fetch_adapter(name: str) -> Path:
    """Download `owner/repository` or `owner/repository@revision`. The Hub's cache serves it offline."""
    repo, _, revision = name.strip().partition("@")
    try:
        with hub_advice(repo, f"has no {FILE_NAME}, so it holds no adapter"):
            return Path(hf_hub_download(repo, FILE_NAME, revision=revision or None))
    except errors.HFValidationError:
        raise GlyphsafeError(f"{repo!r} is not a Hub id, which looks like owner/name.") from None


@contextmanager
def hub_advice(repo: str, missing: str = NO_INDEX) -> Iterator[None]:
    """Turn any error of the Hub's client inside the block into one line that says what to do."""
    access = f"accept its licence at https://huggingface.co/{repo}, then run `hf auth login`"
    try:
        yield
    except errors.GatedRepoError:
        raise GlyphsafeError(f"{repo} is gated: {access}.") from None
    except errors.RepositoryNotFoundError:
        raise GlyphsafeError(
            f"{repo} is neither on this disk nor on the Hub: check the name; if it is private, "
            "run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise GlyphsafeError(f"{repo} has no such revision: give one of its tags, or a commit.") from None
    except errors.HFValidationError:
        raise
    except Exception as error:  # the HTTP library under the client differs among ComfyUI's installs
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, FileNotFoundError):
            raise GlyphsafeError(f"{repo} {missing}.") from None
        raise GlyphsafeError(
            f"{repo} could not be downloaded ({quoted(error.__cause__ or error)}): check the name and "
            f"the connection, or give a local folder. If it is gated, {access}."
        ) from None


def quoted(error: BaseException) -> str:
    """Return the error's first line, with any Hub token in it hidden."""
    line, token = first_line(error), get_token()
    return re.sub(r"Bearer .*", "Bearer ***", line.replace(token, "***") if token else line)
