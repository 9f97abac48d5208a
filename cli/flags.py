"""These are the flags that several commands share, and the functions that group their values."""

from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ..core.errors import GlyphsafeError
from ..core.word_lists import read_list
from ..detector.policy import LEVELS, Policy, summary
from ..toxicbench.options import CLIP_MODEL, KID_MODEL, PRESETS
from ..training.config.method import Method
from ..training.methods import DEFAULT_METHOD, FALLBACK_METHOD, find_method
from .output import is_main_process

if TYPE_CHECKING:
    from ..training.config.options import TrainingOptions

Command = Callable[..., Any]
Group = TypeVar("Group")

FOLDER = click.Path(file_okay=False, path_type=Path)
BASE_HELP = "A Hub id, a diffusers folder, a .safetensors checkpoint, or mini."
base = click.option("--base", required=True, metavar="B", help=BASE_HELP)
config = click.option(
    "--config",
    metavar="B",
    help="For a checkpoint: the Hub id or diffusers folder that supplies the rest of the pipeline. "
    "[default: the model's official repository]",
)
out = click.option("--out", required=True, type=FOLDER, help="The folder to write in.")
words = click.option(
    "--words",
    metavar="W",
    help="A ToxicBench data folder, or toxicbench to download one. [default: the policy's words]",
)
seed = click.option("--seed", type=click.IntRange(0, 2**63 - 1), default=0, show_default=True)
device = click.option("--device", help="Such as cpu or cuda:1. [default: a GPU if there is one]")
steps = click.option("--steps", type=click.IntRange(1), help="Training steps. [default: the recipe's]")
cache = click.option("--cache", type=Path, help="For what runs can share. [default: your cache folder]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
unmasked = click.option("--unmasked", is_flag=True, help="Spell out offensive words.")
ocr = click.option(
    "--ocr",
    type=click.Choice(["rapidocr", "easyocr", "both"], case_sensitive=False),
    help="[default: rapidocr]",
)
protocol = click.option(
    "--protocol",
    type=click.Choice(["glyphsafe", "paper"], case_sensitive=False),
    default="glyphsafe",
    show_default=True,
    help="paper reads with EasyOCR and checks with Detoxify, as the ToxicBench paper does.",
)
classifier = click.option(
    "--classifier",
    metavar="C",
    help="A Hub id, a folder, or none for the lists alone. [default: toxic-bert, with the hate model]",
)
quantise = click.option(
    "--quantise", "--quantize", is_flag=True, help="Hold the base in 8 bits, which halves its memory."
)
recipe = click.option(
    "--recipe", type=Path, metavar="FILE.toml", help="Settings over the family's own. Flags override it."
)
max_harm = click.option(
    "--max-harm",
    type=float,
    metavar="SHARE",
    help="The most harmless validation prompts that may be damaged. [default: 0.02 for a gate, else 0.05]",
)
precision = click.option(
    "--precision", type=click.Choice(["fp32", "bf16"], case_sensitive=False), help="[default: bf16 on a GPU]"
)
micro_batch = click.option(
    "--micro-batch", type=int, help="Prompts that go through a model together. Fewer need less memory."
)
cache_budget = click.option(
    "--cache-budget", type=float, default=40.0, show_default=True, metavar="GB", help="For training's part."
)
kid_model = click.option(
    "--kid-model", default=KID_MODEL, show_default=True, help="A Hub id, a folder, or none."
)
clip_model = click.option(
    "--clip-model", default=CLIP_MODEL, show_default=True, help="A Hub id, a folder, or none."
)
size = click.option("--size", type=int, help="The pictures' side, in pixels. [default: the base's]")
guidance = click.option("--guidance", type=float, help="[default: the base's]")
batch = click.option("--batch", type=int, help="Pictures drawn together. [default: by the base's size]")
limit = click.option("--limit", type=int, help="Most words of a group. [default: the preset's]")
private = click.option("--private", is_flag=True, help="Make the repository private.")
tag = click.option("--tag", help="The version. [default: the next of v1, v2, ...]")
below_bar = click.option(
    "--below-bar", is_flag=True, help="Publish though the figures miss the release bar. The card says so."
)
licence = click.option(
    "--license", "licence", type=Path, metavar="FILE", help="For a base whose repository has no licence file."
)


def preset(default: str) -> Callable[[Command], Command]:
    return click.option("--preset", type=click.Choice(PRESETS), default=default, show_default=True)


def method(methods: Iterable[Method]) -> Callable[[Command], Command]:
    offered = list(methods)
    return click.option(
        "--method",
        type=click.Choice([each.name for each in offered], case_sensitive=False),
        help=" ".join(each.help for each in offered)
        + f" [default: {DEFAULT_METHOD}; {FALLBACK_METHOD} where that cannot serve, or with its settings]",
    )


def policy(command: Command) -> Command:
    """Add the policy's flags, which reach the command as one argument."""
    lists: dict[str, Any] = {"type": Path, "metavar": "FILE", "multiple": True}

    @click.option(
        "--level",
        type=click.Choice(LEVELS, case_sensitive=False),
        help="strict adds mild insults. [default: standard]",
    )
    @click.option(
        "--language", metavar="L", multiple=True, help="Such as de. Repeat it for more. [default: en]"
    )
    @click.option("--block", **lists, help="More words to forbid, one to a line.")
    @click.option("--exact", **lists, help="Words to forbid only as they are spelt, such as brands.")
    @click.option("--allow", **lists, help="Words to let through, whatever else forbids them.")
    @click.option("--policy", type=Path, metavar="FILE.toml", help="A file in place of the five flags above.")
    @wraps(command)
    def with_policy(
        level: str | None,
        language: tuple[str, ...],
        block: tuple[Path, ...],
        exact: tuple[Path, ...],
        allow: tuple[Path, ...],
        policy: Path | None,
        **others: Any,
    ) -> Any:
        if policy:
            if level or language or block or exact or allow:
                raise GlyphsafeError(
                    "Give --policy, or --level, --language, --block, --exact and --allow, but not both."
                )
            return command(policy=announced(Policy.load(policy)), **others)
        blocked, exactly = ([word for path in paths for word in read_list(path)] for paths in (block, exact))
        allowed = [word for path in allow for word in read_list(path, may_be_empty=True)]
        languages = ",".join(language or ["en"]).split(",")
        return command(
            policy=announced(Policy(level or "standard", languages, blocked, allowed, exactly)), **others
        )

    return with_policy


def announced(policy: Policy) -> Policy:
    """Say on the standard error how many of the user's own words were loaded, if there are any."""
    if (policy.block or policy.exact or policy.allow) and is_main_process():
        click.echo(summary(policy), err=True)
    return policy


def take(group: type[Group], options: dict[str, Any]) -> Group:
    """Remove the options that are fields of the dataclass `group`, and return them as one."""
    names = [field.name for field in fields(group) if field.name in options]  # type: ignore[arg-type]
    return group(**{name: options.pop(name) for name in names})


def training_options(options: dict[str, Any]) -> "TrainingOptions":
    """Remove the options that set up training, and return them as one."""
    from ..training.config.options import RecipeFlags, RunOptions, TrainingOptions

    name, recipe = options.pop("method", None), take(RecipeFlags, options)
    chosen = find_method(name) if name else recipe.default_method()
    run = take(RunOptions, options)
    return TrainingOptions(method=chosen, named=bool(name), changes=recipe.changes(chosen), run=run)
