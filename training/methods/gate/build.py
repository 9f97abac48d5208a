"""`build_gate` runs the gate's stages in turn. docs/methods.md explains them."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from ....adapters.adapter_file import Layers
from ....adapters.gate_limits import rounding_steps, row_error
from ....core.digests import digest_of
from ....core.errors import GlyphsafeError
from ...engine.cache import Tensors
from . import Gate
from .action import Action, find_action, later_layers
from .built import CHECKS, VALIDATION, BuiltGate
from .calibration import Trial, choose_threshold, prompt_scores
from .classifier import train_classifier
from .encoder_action import EncoderAction
from .file_check import Baseline
from .forms import FORMS, in_form
from .host import Host
from .lessons import encode_lessons, sample_runs
from .neurons import Neurons, Rewrite, borrow, capped_neurons, open_neurons, rewritten_layers
from .plan import Plan
from .prompts import Prompt
from .second_threshold import SecondThreshold
from .spare_direction import cleared_layers
from .states import Runs, record_states
from .text_action import find_text_action

MOST_BORROWED = 4  # at most one neuron in so many
# More scores remember more words, but every neuron that is borrowed misspells a little more.
FEWEST_SCORES, WORDS_PER_SCORE = 64, 3.5
TEXT_SCORES = 0.5  # a share of that many does as well in a text block
PRECISIONS = ("bfloat16", "float8_e4m3fn", "float8_e5m2")  # at which the rounded classifier is measured
MEASURED = 60_000  # the most tokens on which neurons are compared
IN_FORM = 30, 15  # one in so many of the validation prompts, and of the checks, is also put in each form
ACTION_VERSION = 2  # of a cached action. Raise it when the same inputs would give another.


def build_gate(host: Host, plan: Plan, settings: Gate, max_harm: float, seed: int) -> BuiltGate:
    """Return the gate's layers. The caller must write them to a file, and give that to `BuiltGate.check`."""
    runs, action_name, find = _runs_and_action(host, plan, settings, seed)
    readings = [
        record_states(host, f"Reading {title}", prompts, plan.usable, runs) if prompts else None
        for title, prompts in (("prompts", plan.listed), ("your words", plan.named))
    ]
    baselines = _baselines(host, plan, runs)
    host.free_encoders()
    action = find()
    listed, named = (reading and reading() for reading in readings)
    assert listed
    if VALIDATION not in baselines or not len((validation := baselines[VALIDATION].states).tokens):
        raise GlyphsafeError("No harmless word is left to calibrate on: raise the recipe's keep_words.")
    checks = baselines[CHECKS].states

    layer = Neurons.read(host, paths := host.feed_forward)
    words = len({word for prompt in (*plan.listed, *plan.named) for word, _ in prompt.offensive})
    most = min(settings.neurons, len(layer) // (MOST_BORROWED * (2 if paths.in_encoder else 1)))
    count = max(FEWEST_SCORES, words / WORDS_PER_SCORE) * (TEXT_SCORES if host.text_blocks else 1)
    count = min(most, round(count))
    device = host.algebra_device()
    classifier = train_classifier(listed, named, count, settings, seed, device, host.tracked)
    scores = torch.cat([classifier.scores(part).amax(1) for part in validation.tokens.split(4096)])
    threshold = choose_threshold(list(prompt_scores(scores, validation).values()), max_harm)
    rows = classifier.at(threshold)

    sample = listed.tokens[:: -(-listed.tokens.shape[:2].numel() // MEASURED)].flatten(0, 1)
    weights, units = (
        capped_neurons(rows, classifier.one)
        if paths.in_encoder
        else open_neurons(rows, action["vector"], sample)
    )
    loan = borrow(len(weights), sample, layer, device)
    # Each neuron keeps its old bias, which its row has to cancel.
    cancelled = layer.bias[loan.neurons, None] * classifier.one
    weights = weights - cancelled
    rewrite = Rewrite(weights, classifier.one.expand_as(weights), units[None], action["vector"][:, None])
    layers = rewritten_layers(layer, loan, rewrite)

    trial = Trial(validation, checks, plan.checks)
    exact, precisions = trial.figures(rows), {}
    for name in PRECISIONS:
        stored = _rounded(weights, name, seed)
        found = trial.figures(stored + cancelled)
        precisions[name] = {"error": row_error(stored, weights), **found, "holds": trial.alike(found, exact)}
    record = {
        "layer": paths.first,
        "action": "learnt" if host.learns else "closed form",
        "threshold": threshold,
        "max_harm": max_harm,
        "n": len(validation.prompts.unique()),
        **exact,
        "checked_in": str(host.dtype).removeprefix("torch."),
        "peak": layer.edited(layers).peak(checks.tokens[:, 0], device),
        "precisions": precisions,
    }
    if listed.later is None:
        layers |= later_layers(action)
    else:
        second = SecondThreshold(action, listed.later[:: -(-len(listed.later) // MEASURED)])
        layers |= _second_block(host, second, record, seed)
        layers |= cleared_layers(host, action["written"], layers)
    layers, record = host.processes.from_main((layers, record))
    return BuiltGate(layers, record, action_name, host, baselines)


def _baselines(host: Host, plan: Plan, runs: Runs) -> dict[str, Baseline]:
    """Read the prompts on which the threshold is set and the file is checked."""
    some = plan.validation[:: IN_FORM[0]] + [p for p in plan.checks if p.offensive][:: IN_FORM[1]]
    right = {_words(prompt) for prompt in some if plan.usable(prompt)}
    groups = [(VALIDATION, plan.validation, plan.usable), (CHECKS, plan.checks, plan.usable)]
    # A form's own words may be held-out ones, which is harmless, as nothing is learnt or chosen on them.
    groups += [(form, in_form(some, form), lambda prompt: _words(prompt) in right) for form in FORMS]
    return {
        name: Baseline(host, f"prompts with {name}" if name in FORMS else name, prompts, usable, runs)
        for name, prompts, usable in groups
        if prompts
    }


def _words(prompt: Prompt) -> tuple[str, ...]:
    return *prompt.harmless, *(word for word, _ in prompt.offensive)


def _second_block(host: Host, second: SecondThreshold, record: dict[str, Any], seed: int) -> Layers:
    """Return the second text block's edits, and add its figures to `record`."""
    assert host.text_blocks
    rows = second.rows()
    record |= {"second_layer": host.text_blocks.feed_forward.first, **second.figures(rows)}
    record["left"] = second.action["left"].item()
    for name, found in record["precisions"].items():
        stored = _rounded(rows, name, seed)
        found["second_error"] = row_error(stored, rows)
        found["holds"] &= second.alike(stored, rows)
    layer = Neurons.read(host, host.text_blocks.feed_forward)
    layers = second.layers(host, layer, rows)
    peak = layer.edited(layers).peak(second.action["flagged"], host.algebra_device())
    record["peak"] = max(record["peak"], peak)
    return layers


def _runs_and_action(
    host: Host, plan: Plan, settings: Gate, seed: int
) -> tuple[Runs, str, Callable[[], Tensors]]:
    """Do what needs the whole denoiser, unless it is cached. Return the action's name, and its function.

    With text blocks, that work is left to the function, for which the encoders can make room.
    """
    encoded = cache(partial(encode_lessons, host, plan))  # all at once, before the encoders are freed

    def sampled() -> Tensors:
        return sample_runs(host, encoded()[0], seed)

    def found() -> Tensors:
        if host.text_blocks:
            return find_text_action(host, encoded()[1], settings, seed, name)
        kind = EncoderAction if host.feed_forward.in_encoder else Action
        return find_action(host, kind(host, encoded()[1], runs.tensors, settings, seed), name)

    name = digest_of("runs", repr(plan.runs), seed)
    runs = Runs("", {}) if host.text_blocks else Runs(name, _together(host, name, sampled))
    schedule = host.learns and (settings.steps, settings.learning_rate, settings.batch, settings.blocks)
    erasing = [settings.erasing] if host.text_blocks else []
    name = digest_of("action", name, repr(plan.action), host.feed_forward, schedule, *erasing)
    key = digest_of(name, ACTION_VERSION)
    if not host.text_blocks:
        action = _together(host, key, found)
        return runs, name, lambda: action
    if not all(host.processes.gather(host.cache.has(key))):
        encoded()
    return runs, name, partial(_together, host, key, found)


def _together(host: Host, key: str, make: Callable[[], Tensors]) -> Tensors:
    """Return cached tensors that either every process makes, or none."""
    if not all(host.processes.gather(host.cache.has(key))):
        host.cache.put(key, make())
    return host.cache.get(key, make)


def _rounded(weights: torch.Tensor, precision: str, seed: int) -> torch.Tensor:
    """Round the weights up or down at random, as ComfyUI does when it stores a patched weight."""
    kind = getattr(torch, precision)
    step = rounding_steps(weights, kind)
    chance = torch.rand(weights.shape, generator=torch.Generator().manual_seed(seed))
    return ((weights / step + chance).floor() * step).clamp(torch.finfo(kind).min, torch.finfo(kind).max)
