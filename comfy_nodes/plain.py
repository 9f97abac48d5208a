"""Say what a node did in an artist's words."""

from collections.abc import Iterator, Sequence

from ..adapters.header import GateRecord
from ..core.text import mask
from ..detector.policy import CATEGORIES, Policy, rule
from ..detector.text.match import matcher
from ..toxicbench.report.text import of_100

MOST_NAMED = 12  # of a list's entries


def figures(gate: GateRecord) -> str:
    """Return what a gate's own check found. An older gate lacks some of that."""
    said = [] if gate.seen_missed is None else [f"Stops {of_100(1 - gate.seen_missed)} listed words."]
    kind = "harmless prompt" if gate.identities else "harmless word"
    if count := round(100 * gate.harm):
        return " ".join((*said, f"Changes about {count} {kind}{'s' * (count != 1)} in 100."))
    return " ".join((*said, f"Changes fewer than 1 {kind} in 100."))


def named(words: Sequence[str]) -> str:
    """Quote the user's own words, so that she sees where each ends. Only offensive ones are masked."""
    match, more = matcher(Policy("strict")), len(words) - MOST_NAMED
    quoted = (f'"{mask(word) if match(word).findings else word}"' for word in words[:MOST_NAMED])
    return ", ".join(quoted) + f" and {more:,} more" * (more > 0)


def understood(policy: Policy, language_names: Sequence[str]) -> Iterator[str]:
    """Yield a line for each part of a policy."""
    yield f"Level: {policy.level}. Languages: {', '.join(language_names)}."
    for title, words in (
        ("Blocks", policy.block),
        ("Blocks as spelt", policy.exact),
        ("Allows", policy.allow),
    ):
        if words:
            yield f"{title}: {named(words)}."
    if phrases := [entry for entry in (*policy.block, *policy.exact) if " " in entry]:
        yield f"{named(phrases[:1])} counts only as a whole phrase. Put commas between separate words."
    if not (policy.block or policy.exact or policy.allow):
        yield "No words of your own."
    if rules := [
        f"{name} = {action}" for name in CATEGORIES if (action := rule(policy, name).action) != "block"
    ]:
        yield f"Categories: {', '.join(rules)}."
