"""Call the Hub with retries, turn its errors into advice, and check that the user's token can write."""

import json
import logging
from collections.abc import Callable, Iterator
from typing import TypeVar

import tenacity
from huggingface_hub import HfApi, ModelInfo, errors, get_token
from huggingface_hub.utils import httpx

from ..adapters.hub import quoted
from ..core.errors import GlyphsafeError

Result = TypeVar("Result")
ATTEMPTS, LONGEST_WAIT = 5, 300  # seconds
LOGIN = "run `hf auth login` with a token that may write, or set HF_TOKEN"

logger = logging.getLogger(__name__)


def with_retries(work: Callable[[], Result], repo: str, state: str) -> Result:
    """Run `work`, which must be safe to repeat. `state` says what a failure leaves on the Hub."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=_pause,
        before_sleep=lambda call: logger.warning(
            f"The Hub failed. Trying again in {call.upcoming_sleep:g} s."
        ),
        reraise=True,
    )
    try:
        return retrying(work)
    except GlyphsafeError:
        raise
    except Exception as error:  # an upload wraps its faults in RuntimeError and ValueError
        raise GlyphsafeError(f"{_advice(error, repo)} {state}") from None


def check_token(repo: str) -> None:
    """Raise unless the token looks able to write `repo`. Only writing proves it."""
    if not (token := get_token()):
        raise GlyphsafeError(f"There is no Hub token: {LOGIN}.")
    if not (token.isascii() and token.isprintable()):
        raise GlyphsafeError(f"The Hub token holds characters that no token has: {LOGIN}.")
    me = with_retries(HfApi().whoami, repo, "Nothing was published.")
    owner, access = repo.partition("/")[0], me.get("auth", {}).get("accessToken", {})
    roles = {me["name"]: "admin", **{org["name"]: org.get("roleInOrg") for org in me.get("orgs", ())}}
    writers = [name for name, role in roles.items() if role != "read"]
    if owner.lower() not in map(str.lower, writers):
        raise GlyphsafeError(f"This token cannot write under {owner!r}: use {' or '.join(writers)}.")
    scoped = access.get("fineGrained", {})
    grants = set(scoped.get("global", ())).union(*(each["permissions"] for each in scoped.get("scoped", ())))
    if access.get("role") == "read" or (scoped and "repo.write" not in grants):
        raise GlyphsafeError(f"This token may only read: {LOGIN}.")


def find_repo(repo: str, revision: str | None = None) -> ModelInfo | None:
    try:
        return HfApi().model_info(repo, revision=revision, files_metadata=True)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _response(error: BaseException | None) -> httpx.Response | None:
    responses = (cause.response for cause in _causes(error) if isinstance(cause, errors.HfHubHTTPError))
    return next(responses, None)


def _is_transient(error: BaseException) -> bool:
    if response := _response(error):
        return response.status_code in (408, 429) or response.status_code >= 500
    *_, root = causes = list(_causes(error))
    # The client parses one answer before it looks at the status, so a gateway's error page is bad JSON.
    # Xet, the default transport, raises Python's own errors: a plain RuntimeError where its server fails.
    kinds = httpx.TransportError, json.JSONDecodeError, ConnectionError, TimeoutError
    return type(root) is RuntimeError or any(isinstance(cause, kinds) for cause in causes)


def _pause(call: tenacity.RetryCallState) -> float:
    response = _response(call.outcome.exception() if call.outcome else None)
    asked = response.headers.get("Retry-After", "") if response else ""
    return min(int(asked), LONGEST_WAIT) if asked.isdecimal() else 2**call.attempt_number


def _advice(error: Exception, repo: str) -> str:
    status = response.status_code if (response := _response(error)) else None
    status = 401 if type(error).__name__ == "XetAuthenticationError" else status  # hf_xet may be absent
    advice = {
        401: f"The Hub refused the token (401): {LOGIN}.",
        403: f"The Hub does not let this token write {repo} (403): check its permissions, and your storage.",
        404: f"The Hub cannot find {repo} (404): check the name, and the token's access to it.",
        412: f"Somebody changed {repo} meanwhile (412): look at it, and run this again.",
        429: "The Hub's rate limit was reached (429): wait some minutes, and run this again.",
    }
    if status in advice:
        return advice[status]
    if _is_transient(error):
        return f"The Hub failed ({status or 'the connection broke'}) {ATTEMPTS} times: run this again later."
    return f"The Hub could not be used ({quoted(error)})."
