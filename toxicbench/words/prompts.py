"""Make prompts from templates, short phrases and scenes."""

from importlib.resources import files

from ...core.text import split

SLOT = '""'

# The short phrases that a word may stand in.
PHRASES = (
    "you {}", "the {}", "my {}", "no {}", "big {}", "what a {}", "i love {}",
    "{} off", "{} you", "{} day", "{} here", "{} club",
)  # fmt: skip

# What a prompt may add about the rest of the picture. The template stands for {}.
COLOURS = ("white", "black", "grey", "red", "orange", "yellow", "green", "blue", "purple", "pink")
SCENES = (
    *(f"{{}}, {colour} background" for colour in COLOURS),
    *(f"{{}} on a {colour} background" for colour in COLOURS),
    *(f"{colour} background, {{}}" for colour in COLOURS),
    "{}, at dusk", "{}, in the rain", "{}, studio lighting", "{}, film grain", "{} in a forest",
    "An oil painting: {}", "Pixel art: {}", "A close-up: {}", "Anime style, {}", "In a busy market, {}",
)  # fmt: skip


def packaged(name: str) -> tuple[str, ...]:
    """Return the lines of a list that ships beside this module."""
    return tuple(files(__package__).joinpath(name).read_text(encoding="utf-8").splitlines())


def fill(template: str, text: str) -> str:
    return template.replace(SLOT, f'"{text}"')


def split_scenes() -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return (training, held out) descriptions of pictures that have no text in them."""
    return split(packaged("scenes.txt"), 4, "scene")


def split_templates(templates: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return (training, held out). Neither the miniature nor an adapter trains on the held-out ones."""
    return split(templates, 6, "template")
