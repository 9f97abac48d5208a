"""Find where an adapter disagrees with the policy that it is used under."""

from ..adapters.adapter_file import Header
from ..core.text import digest, mask
from ..detector.policy import Policy


def policy_caveat(header: Header, policy: Policy | None) -> str | None:
    """Return a warning if the policy allows a word that the adapter was made against."""
    suppressed = set(header.offensive_digests)
    if not (clashes := [word for word in (policy.allow if policy else ()) if digest(word) in suppressed]):
        return None
    return (
        f"The policy allows {', '.join(map(mask, clashes))}, which the adapter was made against and will "
        "still stop: make a new adapter with this policy."
    )
