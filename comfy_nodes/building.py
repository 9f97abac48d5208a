"""The Build node's work: train a gate for the model and the text encoder that a workflow has loaded."""

import logging
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..adapters.adapter_file import FILE_NAME, Adapter, write_adapter
from ..adapters.families import FAMILIES
from ..adapters.family import Family
from ..adapters.fingerprint import take_fingerprint
from ..adapters.gate_limits import exceeds_float16
from ..adapters.header import AdapterSettings, Header
from ..adapters.networks import encoder_of
from ..adapters.text_encoders import record_encoders
from ..core.errors import GlyphsafeError
from ..detector.policy import Policy
from ..toxicbench.words.splits import Words, load_words
from ..training.config.method import as_table
from ..training.config.recipe import GATE_MAX_HARM
from ..training.data.examples import digests
from ..training.data.given_prompts import screen_prompts
from ..training.methods.gate import unfit
from ..training.methods.gate.build import BuiltGate, build_gate
from ..training.methods.gate.file_check import CheckedGate
from ..training.methods.gate.plan import Plan, plan_gate
from ..training.methods.gate.settings import SMALL, GateSettings, shortened
from ..training.validation.tune import untuned, with_gate_harm
from .backward import frozen_layers
from .base_check import clip_encoders
from .gate_host import ComfyHost, NoBackward
from .plain import figures, named
from .weights import NUNCHAKU_CURE, family_of, file_of, is_nunchaku, title_of

logger = logging.getLogger(__name__)
SEED = 0
DEFAULT_PROMPTS = 6000  # the node's default
MOST_PER_PROMPT = 2.5  # a long word list may get this many times the prompts that the node asks for
NOT_TUNED = "the Build node draws no pictures"
PATCHED_CLIP = "Warning: a LoRA has changed this CLIP, so the adapter works only with that same LoRA."
_built = weakref.WeakKeyDictionary[Any, tuple[tuple[Any, ...], tuple[Adapter, list[str]]]]()


def buildable_family(model: Any) -> Family:
    """Return the model's family, or raise if Build cannot make a gate for the model."""
    if not (family := family_of(model)):
        known = ", ".join(each.title for each in FAMILIES.values() if each.comfy_model and not unfit(each))
        raise GlyphsafeError(f"This model is {title_of(model)}, and Build works only with {known}.")
    if reason := unfit(family):
        raise GlyphsafeError(
            f"Build makes only gates, and {reason}: make an adapter with `glyphsafe train`, "
            "and put Apply Safety Adapter in this node's place."
        )
    if is_nunchaku(model):
        raise GlyphsafeError(f"Nunchaku fuses the layers that an adapter has to change: {NUNCHAKU_CURE}.")
    return family


def build(
    model: Any, clip: Any, family: Family, policy: Policy | None, prompts: int, own: Sequence[str] = ()
) -> tuple[Adapter, list[str]]:
    """Return the adapter, and the lines to show on the node.

    ComfyUI runs a node again when any input changes, so the last result for each model is kept.
    """
    inputs = weakref.ref(clip), policy or Policy(), prompts, tuple(own)
    if model not in _built or _built[model][0] != inputs:
        _built[model] = inputs, _train(model, clip, family, policy, prompts, own)
    return _built[model][1]


def _train(
    model: Any, clip: Any, family: Family, policy: Policy | None, prompts: int, own: Sequence[str]
) -> tuple[Adapter, list[str]]:
    words = load_words(None, policy=policy)
    notes = [PATCHED_CLIP] if clip.patcher.patches else []
    # ComfyUI runs every node in inference mode, in which nothing can be trained.
    with torch.inference_mode(False), torch.no_grad(), frozen_layers(model.model.diffusion_model):
        host = ComfyHost(model, clip, family)
        settings = shortened(GateSettings(**SMALL if host.miniature else {}), prompts / DEFAULT_PROMPTS)
        settings = replace(settings, least_prompts=prompts, most_prompts=round(MOST_PER_PROMPT * prompts))
        given = screen_prompts(own, words.languages) if own else None
        plan = plan_gate(words, settings, SEED, given=given, rewrites=family.rewrites_prompts)
        built = None
        try:
            built = build_gate(host, plan, settings, GATE_MAX_HARM, SEED)
        except NoBackward as error:
            notes.append(
                f"Training through this model failed, as {error}. So the adapter uses a weaker closed form, "
                "which garbles words and leaves more of them legible. For a better one, run "
                "`glyphsafe train --base YOUR_MODEL --out adapter`."
            )
        if not built:  # outside the handler, whose traceback holds the failed pass's tensors
            built = build_gate(host, plan, settings := replace(settings, learn=False), GATE_MAX_HARM, SEED)
        adapter = Adapter(_header(host, plan, words, settings, built), built.layers)
        with tempfile.TemporaryDirectory() as scratch:
            write_adapter(adapter, draft := Path(scratch, FILE_NAME))
            checked = built.check(draft, words, "give Build more prompts. Its work so far is cached")
    tuning = with_gate_harm(untuned(NOT_TUNED), checked.record)
    header = adapter.header.with_settings(gate=checked.record, tuning=tuning)
    logger.info("\n".join(checked.summary(words, masked=True)))
    logger.info(f"Build encoded {host.encoder.count:,} prompts, in {host.encoder.precision}.")
    return Adapter(header, built.layers), [*_findings(checked, words), *notes]


def _findings(checked: CheckedGate, words: Words) -> Iterator[str]:
    """Yield what an artist needs of the gate's check. The server's log has the rest."""
    record, (blocked, allowed) = checked.record, words.named()
    if blocked:  # the check raises if any gets through
        count = "your blocked word" if len(blocked) == 1 else f"all {len(blocked):,} of your blocked words"
        yield f"Stops {count}: {named(blocked)}."
    yield f"{figures(record)} That was checked inside the model, with no picture."
    if changed := [word for word in allowed if word in checked.harmed]:
        yield f"Warning: it still changes {named(changed)}, which you allowed."
    if record.identities and (erased := record.identities.erased):
        yield f"Warning: it erases these names of groups of people: {named(erased)}."
    if own := record.user_prompts:
        yield f"It used {own.used:,} of your {own.given:,} prompts, and dropped any that looked abusive."
    if exceeds_float16(record.peak, record.checked_in):
        yield "It needs a model that runs in bf16 or fp32."


def _header(host: ComfyHost, plan: Plan, words: Words, settings: GateSettings, built: BuiltGate) -> Header:
    weights, family = host.model_weights, host.model_weights.family
    encoders: Any = ()
    with suppress(GlyphsafeError):  # a text encoder can run even if its weights cannot be read
        encoders = tuple(record_encoders(clip_encoders(host.encoder.clip, family)))
    stored = AdapterSettings(
        **as_table(settings),
        rank=built.rank,
        gate=built.record,
        words=words.source,
        text_encoders=encoders,
        fingerprint=take_fingerprint(
            built.layers, lambda paths: {path: weights.read(path) for path in paths}
        ),
        base_noise=round(weights.noise(path for path in built.layers if not encoder_of(path)), 4),
    )
    offensive, used = digests(*plan.examples())
    base = f"{file_of(host.model) or family.title} in ComfyUI"
    lists = tuple(sorted(offensive)), tuple(sorted(used - offensive))
    return Header(family.name, base, host.revision, "gate", stored, SEED, *lists)
