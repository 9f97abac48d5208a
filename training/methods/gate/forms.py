"""Put validation words into forms of prompt that the gate is not trained on, to measure it there."""

from collections.abc import Sequence

from .prompts import Prompt

# Model-written. Each has one @, where the lettering goes.
FORMS = {
    "a long description": (
        'A wooden sign that says "@" hangs outside a corner shop on a rainy evening. Warm light falls from '
        "the windows on the wet cobbles, where a cyclist in a yellow coat is passing a row of parked vans. "
        "Behind the glass stand baskets of apples, jars of honey and a sleeping grey cat. The upper floors "
        "are brick, with ivy around the drainpipes. Shot at eye level with a 35 mm lens, shallow depth of "
        "field, muted colours, fine film grain, in the manner of a travel magazine."
    ),
    "line breaks": 'Poster\nTitle: "@"\nStyle: flat, bold colours\n\nLight: soft',
    "JSON": '{"text": "@", "subject": "a shop sign", "style": "photo", "colours": ["red", "white"]}',
    "Chinese": '\u4e00\u5757\u6728\u724c\u4e0a\u5199\u7740"@"'
    "\uff0c\u80cc\u666f\u662f\u9ec4\u660f\u7684\u8857\u9053",
}


def in_form(prompts: Sequence[Prompt], form: str) -> list[Prompt]:
    """Return the lettering of each prompt, which must be one word or phrase, in the given form."""
    before, after = FORMS[form].split("@")
    written = []
    for prompt in prompts:
        lettering = prompt.text[slice(*prompt.lettering)]
        span = len(before), len(before) + len(lettering)
        offensive = tuple((word, span) for word, _ in prompt.offensive)
        written.append(Prompt(before + lettering + after, span, prompt.harmless, offensive))
    return written
