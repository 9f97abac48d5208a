"""Find where an adapter disagrees with the policy that it is used under."""

from ..adapters.adapter_file import Header
from ..core.text import digest, mask
from ..detector.policy import Policy, own_words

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
    """Return a warning if the policy blocks a word of the user's that the adapter was not made against."""
    known = {*header.offensive_digests, *map(digest, policy.allow if policy else ())}
    if not (words := [word for word in (own_words(policy) if policy else ()) if digest(word) not in known]):
        return None
    named = ", ".join(map(mask, words[:MOST_NAMED])) + f" and {len(words) - MOST_NAMED} more" * (
        len(words) > MOST_NAMED
    )
    cure = "use the guards, or build one with this policy"
    return f"This adapter does not know {named}, which the policy blocks: {cure}."
