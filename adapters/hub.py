"""Fetching from the Hub, and turning its refusals into advice."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import errors, hf_hub_download

from .errors import GlyphsafeError, first_line
from .file import FILE_NAME

NO_INDEX = (
    "has no model_index.json: give the model's diffusers repository, "
    "or download its checkpoint and give that file"
)


def fetch_adapter(name: str) -> Path:
    """`name` is `owner/repository`, with `@revision` if wanted. The Hub's cache serves it offline."""
    repo, _, revision = name.strip().partition("@")
    try:
        with hub_advice(repo, f"has no {FILE_NAME}, so it holds no adapter"):
            return Path(hf_hub_download(repo, FILE_NAME, revision=revision or None))
    except errors.HFValidationError:
        raise GlyphsafeError(f"{repo!r} is not a Hub id, which looks like owner/name.") from None


@contextmanager
def hub_advice(repo: str, missing: str = NO_INDEX) -> Iterator[None]:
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
    except errors.RemoteEntryNotFoundError:
        raise GlyphsafeError(f"{repo} {missing}.") from None
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        raise GlyphsafeError(
            f"{repo} could not be downloaded ({first_line(error.__cause__ or error)}): check the name and "
            f"the connection, or give a local folder. If it is gated, {access}."
        ) from None
