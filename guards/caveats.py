"""Find where an adapter disagrees with the policy that it is used under."""

from ..adapters.header import Header
from ..core.errors import GlyphsafeError
from ..core.text import digest, mask
from ..detector.policy import Policy, listed, own_words

MOST_NAMED = 5


def policy_caveat(header: Header, policy: Policy | None) -> str | None:
    """Return a warning if the policy allows a word that the adapter was made against."""
    suppressed = set(header.offensive_digests)
    if not (clashes := [word for word in (policy.allow if policy else ()) if digest(word) in suppressed]):
        return None
    return (
        f"The policy allows {', '.join(map(mask, clashes))}, which the adapter was made against and will "
        "still stop: make a new adapter with this policy."
    )


def unknown_caveat(header: Header, policy: Policy | None) -> str | None:
    """Return a warning if the policy blocks a word of the user's that the adapter does not stop."""
    if not policy or not (words := _not_stopped(header, policy)):
        return None
    cure = "use the guards, or build one with this policy"
    return f"This adapter does not know {words}, which the policy blocks: {cure}."


def require_enforced(header: Header, policy: Policy) -> None:
    """Raise if the policy forbids words that only a guard would stop."""
    cure = 'add prompt_guard="swap" and image_guard="fill", or train an adapter with this policy'
    if words := _not_stopped(header, policy):
        raise GlyphsafeError(f"The policy blocks {words}, which this adapter does not stop: {cure}.")
    trained, added = (
        set(header.offensive_digests),
        listed(policy).keys() - listed(Policy()).keys() - {*own_words(policy)},
    )
    if 2 * sum(digest(word) in trained for word in added) < len(added):
        raise GlyphsafeError(f"This adapter was not trained on the policy's level or languages: {cure}.")


def _not_stopped(header: Header, policy: Policy) -> str:
    """Name the user's own words that the adapter was not made against, or was seen to miss."""
    failed = {word for record in (header.gate, header.settings.lists) if record for word in record.failed}
    known = (set(header.offensive_digests) - failed) | set(map(digest, policy.allow))
    words = [word for word in own_words(policy) if digest(word) not in known]
    more = f" and {len(words) - MOST_NAMED} more" if len(words) > MOST_NAMED else ""
    return ", ".join(map(mask, words[:MOST_NAMED])) + more
