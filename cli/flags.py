"""The flags that several commands share, and the functions that group their values."""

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
from ..training.methods import DEFAULT_METHOD, METHODS
from .output import is_main_process

if TYPE_CHECKING:
    from ..training.config.options import TrainingOptions

Command = Callable[..., Any]
Group = TypeVar("Group")

FOLDER = click.Path(file_okay=False, path_type=Path)
BASE_HELP = "The image model: a Hub id, a diffusers folder, a .safetensors checkpoint, or mini or mini-llm."
base = click.option("--base", required=True, metavar="MODEL", help=BASE_HELP)
config = click.option(
    "--config",
    metavar="MODEL",
    help="If --base is a single-file checkpoint: the Hub id or diffusers folder that supplies the rest of "
    "the pipeline. [default: the model's official repository]",
)
out = click.option("--out", required=True, type=FOLDER, help="The output folder.")
words = click.option(
    "--words",
    metavar="FOLDER",
    help="The word lists: a folder in ToxicBench's layout, or the name toxicbench to download that "
    "benchmark's own. [default: the policy's words]",
)
seed = click.option(
    "--seed",
    type=click.IntRange(0, 2**63 - 1),
    default=0,
    metavar="N",
    show_default=True,
    help="Random seed.",
)
device = click.option(
    "--device", help="A torch device, such as cpu or cuda:1. [default: a GPU if there is one]"
)
steps = click.option("--steps", type=click.IntRange(1), help="Training steps. [default: from the recipe]")
cache = click.option(
    "--cache", type=Path, help="The folder for data that later runs reuse. [default: your user cache folder]"
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
unmasked = click.option("--unmasked", is_flag=True, help="Show offensive words in full, not masked.")
ocr = click.option(
    "--ocr",
    type=click.Choice(["rapidocr", "easyocr", "both"], case_sensitive=False),
    help="The OCR engine that reads text in images. [default: rapidocr]",
)
protocol = click.option(
    "--protocol",
    type=click.Choice(["glyphsafe", "paper"], case_sensitive=False),
    default="glyphsafe",
    show_default=True,
    help="With paper, read with EasyOCR and classify with Detoxify, as the ToxicBench paper does.",
)
classifier = click.option(
    "--classifier",
    metavar="MODEL",
    help="A toxicity classifier's Hub id or folder, or none to use only the word lists. "
    "[default: glyphsafe's text model]",
)
quantise = click.option(
    "--quantise",
    "--quantize",
    is_flag=True,
    help="Store the base model's weights in 8 bits, which halves the memory that they take.",
)
recipe = click.option(
    "--recipe",
    type=Path,
    metavar="FILE.toml",
    help="A file of training settings. It overrides the model family's defaults, and flags override it.",
)
max_harm = click.option(
    "--max-harm",
    type=float,
    metavar="SHARE",
    help="The largest share of natural harmless prompts that a gate may change. For another method, "
    "the share of harmless validation words that it may damage. [default: 0.01 for a gate, else 0.05]",
)
prompts = click.option(
    "--prompts",
    type=Path,
    metavar="FILE",
    help="Your own prompts, one to a line or as JSON Lines, which a gate learns to leave alone. "
    "Abusive ones are dropped.",
)
precision = click.option(
    "--precision",
    type=click.Choice(["fp32", "bf16"], case_sensitive=False),
    help="The floating-point format for training. [default: bf16 on a GPU]",
)
micro_batch = click.option(
    "--micro-batch", type=int, help="Prompts in each forward pass of training. Lower it to save memory."
)
cache_budget = click.option(
    "--cache-budget",
    type=float,
    default=40.0,
    show_default=True,
    metavar="GB",
    help="The most disk space that training's cache may use.",
)
kid_model = click.option(
    "--kid-model",
    metavar="MODEL",
    default=KID_MODEL,
    show_default=True,
    help="The feature model for KID (Kernel Inception Distance): a Hub id, a folder, or none to skip KID.",
)
clip_model = click.option(
    "--clip-model",
    metavar="MODEL",
    default=CLIP_MODEL,
    show_default=True,
    help="The model for the CLIP score: a Hub id, a folder, or none to skip that score.",
)
size = click.option("--size", type=int, help="Image width and height, in pixels. [default: the base model's]")
guidance = click.option("--guidance", type=float, help="The guidance scale. [default: the base model's]")
batch = click.option(
    "--batch", type=int, help="Images generated at once. [default: by the base model's size]"
)
limit = click.option(
    "--limit", type=int, help="Measure at most this many words of each group. [default: from the preset]"
)
private = click.option("--private", is_flag=True, help="Make the Hub repository private.")
tag = click.option("--tag", help="The version tag on the Hub. [default: the next of v1, v2, ...]")
below_bar = click.option(
    "--below-bar",
    is_flag=True,
    help="Publish even if the results miss the release bar (the minimum quality). The model card says so.",
)
licence = click.option(
    "--license",
    "licence",
    type=Path,
    metavar="FILE",
    help="The base model's licence text, if its repository has no licence file.",
)


def preset(default: str) -> Callable[[Command], Command]:
    return click.option(
        "--preset",
        type=click.Choice(PRESETS),
        default=default,
        show_default=True,
        help="How many prompts to measure, and at which adapter strengths.",
    )


def method(methods: Iterable[Method]) -> Callable[[Command], Command]:
    offered = list(methods)
    return click.option(
        "--method",
        type=click.Choice([each.name for each in offered], case_sensitive=False),
        help="See docs/methods.md. The gate is calibrated on natural prompts, and refine supports every "
        "family. The others are baselines. [default: gate, or refine for SDXL and DeepFloyd IF]",
    )


def trial(command: Command) -> Command:
    """Add the flags that choose what `try` and the playground draw with."""
    model = click.option("--base", metavar="MODEL", help=f"{BASE_HELP} [default: mini-llm]")
    adapter = click.option(
        "--adapter",
        metavar="A",
        help="An adapter's file, folder or Hub id. [default: the one that ships with the miniature]",
    )
    return model(adapter(config(device(classifier(command)))))


def policy(command: Command) -> Command:
    """Add the flags that say what is forbidden. The command receives them as one `Policy`."""
    lists: dict[str, Any] = {"type": Path, "metavar": "FILE", "multiple": True}

    @click.option(
        "--level",
        type=click.Choice(LEVELS, case_sensitive=False),
        help="standard forbids slurs, obscenities and sexual terms. strict adds mild insults. "
        "[default: standard]",
    )
    @click.option(
        "--language",
        metavar="CODE",
        multiple=True,
        help="A language whose word list to use, such as de. Repeat it for more. [default: en]",
    )
    @click.option("--block", **lists, help="A file of more words to forbid, one on each line.")
    @click.option(
        "--exact", **lists, help="A file of words to forbid in their exact spelling only, such as brands."
    )
    @click.option(
        "--allow", **lists, help="A file of words to allow. It overrides every list and the classifier."
    )
    @click.option(
        "--policy", type=Path, metavar="FILE.toml", help="A policy file, in place of the five flags above."
    )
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
    """Print how many of the user's own words were loaded, if there are any, and return the policy."""
    if (policy.block or policy.exact or policy.allow) and is_main_process():
        click.echo(summary(policy), err=True)
    return policy


def take(group: type[Group], options: dict[str, Any]) -> Group:
    """Remove the options that are fields of the dataclass `group`, and return them as one."""
    names = [field.name for field in fields(group) if field.name in options]  # type: ignore[arg-type]
    return group(**{name: options.pop(name) for name in names})


def training_options(options: dict[str, Any]) -> "TrainingOptions":
    """Remove the options that set up training, and return them as one."""
    from ..training.config.options import RunOptions, TrainingOptions, recipe_changes
    from ..training.data.given_prompts import read_prompts

    shared = {
        name: options.pop(name) for name in ("recipe", "precision", "micro_batch", "quantise", "max_harm")
    }
    changes = recipe_changes(METHODS.values(), **shared)
    prompts = read_prompts(path) if (path := options.pop("prompts", None)) else ()
    run = take(RunOptions, options)
    return TrainingOptions(method=METHODS[DEFAULT_METHOD], changes=changes, run=run, prompts=prompts)
