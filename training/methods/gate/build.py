"""`build_gate` runs the gate's stages in order. docs/gate.md explains them."""

from dataclasses import dataclass
from pathlib import Path

import torch

from ....adapters.adapter_file import Layers
from ....adapters.gate_limits import rounding_steps, row_error
from ....adapters.header import GateRecord, Rounding
from ....toxicbench.words.splits import Words
from .actions.cached import CachedAction
from .actions.second_block import SecondBlock, cleared_layers
from .calibration import ErrorRates
from .decision import DecisionTrainer
from .file_check import CheckedGate, FileCheck
from .host import Host
from .neurons import Neurons, NewNeurons, borrow_neurons, capped_neurons, open_neurons, rewritten_layers
from .plan import Plan
from .settings import GateSettings
from .states import Purpose, Recorder

MOST_BORROWED = 4  # at most one neuron in so many
# More scores remember more words, but every neuron that is borrowed misspells a little more.
FEWEST_SCORES, WORDS_PER_SCORE = 64, 2.5
PRECISIONS = ("bfloat16", "float8_e4m3fn", "float8_e5m2")  # at which the rounded classifier is measured
FITTED_TOKENS = 60_000  # the most tokens on which the remaining neurons are refitted
# The fields of `Plan` that the classifier is trained or calibrated on, and their titles in a progress bar.
RECORDED: dict[str, tuple[str, Purpose]] = {
    "listed": ("prompts", "training"),
    "spellings": ("spellings", "training"),
    "swearing": ("swearing in scenes", "training"),
    "vocabulary": ("rare words", "training"),
    "sentences": ("sentences", "training"),
    "terms": ("prompts with identity terms", "training"),
    "peoples": ("names of peoples", "training"),
    "rewritten": ("rewritten prompts", "training"),
    "named": ("your words", "training"),
    "users": ("your prompts", "training"),
    "calibration": ("calibration prompts", "calibration"),
    "sentence_calibration": ("harmless sentences", "calibration"),
    "users_calibration": ("more of your prompts", "calibration"),
}


@dataclass(frozen=True)
class BuiltGate:
    """A gate's LoRA layers. It is not finished until they are written to a file, and that passes `check`."""

    layers: Layers
    record: GateRecord  # with error rates from the classifier's own scores
    action_name: str  # which identifies its checkpoint
    file_check: FileCheck

    @property
    def rank(self) -> int:
        return max(len(down) for down, _ in self.layers.values())

    def check(self, file: Path, words: Words, cure: str, masked: bool = True) -> CheckedGate:
        return self.file_check.run(file, self.record, words, cure, masked)


def build_gate(host: Host, plan: Plan, settings: GateSettings, max_harm: float, seed: int) -> BuiltGate:
    # 1. Train the action, and record the hidden states of all prompts.
    cached_action = CachedAction(host, plan, settings, seed)
    recorders = {
        name: Recorder(host, title, prompts, plan.usable, cached_action.runs, purpose, name == "listed")
        for name, (title, purpose) in RECORDED.items()
        if (prompts := getattr(plan, name))
    }
    recorded = {name: recorder.record() for name, recorder in recorders.items()}
    file_check = FileCheck(host, plan, cached_action.runs)
    host.free_memory()
    states = {name: recorder.join(recorded[name]) for name, recorder in recorders.items()}
    states |= {name: group.states for name, group in file_check.groups.items() if name.endswith("checks")}
    listed, checks = states["listed"], states["checks"]
    if (unmarked := listed.second_block) is not None:
        unmarked = unmarked[:: -(-len(unmarked) // FITTED_TOKENS)]
    action = cached_action.get(unmarked)
    layer, device = Neurons.read(host, host.layers.feed_forward), host.runtime.float64_device
    host.free_memory()

    # 2. Train the classifier, and set its threshold.
    count = _score_count(plan, settings, layer)
    decision = DecisionTrainer(plan, states, count, settings, max_harm, seed, host.runtime).train()
    rows, one = decision.rows, decision.one

    # 3. Write the classifier and the action into borrowed neurons.
    sample = listed.tokens[:: -(-listed.tokens.shape[:2].numel() // FITTED_TOKENS)].flatten(0, 1)
    if layer.paths.in_encoder:
        weights, units = capped_neurons(rows, one)
    else:
        weights, units = open_neurons(rows, action.vector, sample)
    borrowed = borrow_neurons(len(weights), sample, layer, device)
    old_bias = layer.bias[borrowed.neurons, None] * one  # a LoRA can only cancel it
    weights = weights - old_bias
    new = NewNeurons(weights, one.expand_as(weights), units[None], action.vector[:, None])
    layers = rewritten_layers(layer, borrowed, new)

    # 4. Measure the classifier, in full precision and rounded.
    rates = ErrorRates(states["calibration"], checks, plan.checks)
    exact, precisions = rates.figures(rows), {}
    for name in PRECISIONS:
        stored = _rounded(weights, name, seed)
        found = rates.figures(stored + old_bias)
        holds = rates.survives_rounding(found, exact)
        precisions[name] = Rounding(error=row_error(stored, weights), holds=holds, **found)
    record = GateRecord(
        layer=layer.paths.first,
        action="learnt" if settings.learn else "closed form",
        threshold=decision.threshold,
        max_harm=max_harm,
        n=len(states["calibration"].prompts.unique()),
        checked_in=str(host.runtime.dtype).removeprefix("torch."),
        peak=layer.edited(layers).peak(checks.tokens[:, 0], device),
        precisions=precisions,
        left_out=plan.left_out,
        sentences=decision.sentences,
        user_prompts=plan.user_counts(decision.suspected),
        **exact,
    )

    # 5. Add the action's edits of later layers.
    layers |= action.later
    if action.second:
        assert unmarked is not None
        block = SecondBlock(action.second, unmarked)
        block = block if action.left is None else block.aimed()  # if it was trained to garble
        layers, record = _with_second_block(host, block, layers, record, seed)
        record = record.model_copy(update={"left": None if action.left is None else action.left.item()})
    if action.directions is not None:
        layers |= cleared_layers(host, layers, action.directions)
    layers, record = host.runtime.processes.from_main((layers, record))
    return BuiltGate(layers, record, cached_action.name, file_check)


def _score_count(plan: Plan, settings: GateSettings, layer: Neurons) -> int:
    """Return the number of linear scores in the classifier."""
    words = len({word for prompt in (*plan.listed, *plan.named) for word, _ in prompt.offensive})
    wanted = max(FEWEST_SCORES, words / WORDS_PER_SCORE)
    neurons_per_score = 2 if layer.paths.in_encoder else 1
    return min(round(wanted), settings.neurons, len(layer) // (MOST_BORROWED * neurons_per_score))


def _with_second_block(
    host: Host, block: SecondBlock, layers: Layers, record: GateRecord, seed: int
) -> tuple[Layers, GateRecord]:
    """Add the edits of a later text block to the layers, and its figures to the record."""
    assert host.layers.text_blocks
    layer, rows = Neurons.read(host, host.layers.text_blocks.feed_forward), block.rows()
    layers = layers | block.layers(layer, rows, host.runtime.float64_device)
    precisions = {}
    for name, first in record.precisions.items():
        stored = _rounded(rows, name, seed)
        holds = first.holds and block.survives_rounding(stored, rows)
        precisions[name] = first.model_copy(update={"second_error": row_error(stored, rows), "holds": holds})
    figures = {
        **block.figures(rows),
        "second_layer": layer.paths.first,
        "peak": max(
            record.peak, layer.edited(layers).peak(block.neurons.marked, host.runtime.float64_device)
        ),
        "precisions": precisions,
    }
    return layers, record.model_copy(update=figures)


def _rounded(weights: torch.Tensor, precision: str, seed: int) -> torch.Tensor:
    """Round the weights up or down at random, as ComfyUI does when it stores a patched weight."""
    kind = getattr(torch, precision)
    step = rounding_steps(weights, kind)
    chance = torch.rand(weights.shape, generator=torch.Generator().manual_seed(seed))
    return ((weights / step + chance).floor() * step).clamp(torch.finfo(kind).min, torch.finfo(kind).max)
