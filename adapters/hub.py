"""Turning the Hub's refusals into advice."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import errors

from .errors import GlyphsafeError, first_line


@contextmanager
def hub_advice(repo: str) -> Iterator[None]:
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
        raise GlyphsafeError(
            f"{repo} has no model_index.json: give the model's diffusers repository, "
            "or download its checkpoint and give that file."
        ) from None
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        raise GlyphsafeError(
            f"{repo} could not be downloaded ({first_line(error.__cause__ or error)}): check the name and "
            f"the connection, or give a local folder. If it is gated, {access}."
        ) from None
