"""Make an adapter for the model and the text encoder that a workflow has loaded: a gate, or else by solve."""

import hashlib
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..adapters.adapter_file import FILE_NAME, Adapter, Layers, write_adapter
from ..adapters.families import FAMILIES
from ..adapters.family import Family
from ..adapters.fingerprint import take_fingerprint, weight_digest
from ..adapters.header import AdapterSettings, Header
from ..adapters.text_encoders import record_encoders
from ..core.distributed import ProcessGroup
from ..core.errors import GlyphsafeError
from ..core.files import cache_folder
from ..detector.policy import Policy
from ..toxicbench.words.splits import Words, load_words
from ..training.config.options import CACHE_BUDGET
from ..training.data.examples import digests
from ..training.engine.cache import Cache
from ..training.methods import gate
from ..training.methods.gate.build import build_gate
from ..training.methods.gate.plan import plan_gate
from ..training.solver import Solve, plan_solve
from ..training.validation.tune import with_gate_harm
from .backward import frozen_layers
from .bases import clip_encoders
from .denoiser import ComfyDenoiser
from .encoder import Encoder
from .gate_host import ComfyHost, NoBackward
from .progress import tracked
from .solving import ResumingSolver, Validation, entry_segments
from .weights import Weights, family_of, file_of, is_nunchaku, title_of

SEED = 0
USUAL_PROMPTS = 6000  # the node's default
MOST_PER_PROMPT = 2.5  # a gate's prompts in all, for each that the node asks for
UNTUNED = {"strength": 1.0, "within_max_harm": None, "reason": "the Build node draws no pictures"}
BETTER = "For a better one, run `glyphsafe train --base YOUR_MODEL --out adapter`."
PATCHED = (
    "Warning: a LoRA has changed this CLIP, so the adapter suits only prompts that are encoded with the same."
)


@dataclass(frozen=True)
class Built:
    adapter: Adapter
    notes: list[str]  # what to tell the user


def build(model: Any, clip: Any, policy: Policy | None, prompts: int) -> Built:
    if not (family := family_of(model)):
        known = ", ".join(each.title for each in FAMILIES.values() if each.comfy_model)
        raise GlyphsafeError(
            f"This model is {title_of(model)}, and an adapter can be built only for {known}."
        )
    builder = _Builder(model, clip, family, load_words(None, policy=policy))
    if not family.feed_forward:
        built = builder.solved(prompts, f"{family.title}'s denoiser has no layer for a gate")
    elif is_nunchaku(model):
        built = builder.solved(prompts, "Nunchaku's fused blocks hide the layer for a gate")
    else:
        # ComfyUI runs a node where nothing can be learnt.
        with torch.inference_mode(False), torch.no_grad(), frozen_layers(model.model.diffusion_model):
            built = builder.gated(prompts)
    return replace(built, notes=[PATCHED, *built.notes]) if clip.patcher.patches else built


class _Builder:
    def __init__(self, model: Any, clip: Any, family: Family, words: Words) -> None:
        self._model, self._family, self._words, self._weights = model, family, words, Weights(model, family)
        self._entries = self._weights.paths(family.entry)
        if not self._entries:
            raise GlyphsafeError("This model's loader hides its layers from Build: load it in fp8 or GGUF.")
        self._encoder = Encoder(clip, family, self._weights.read(self._entries[0]).shape[1])
        self._text_encoders = []
        with suppress(GlyphsafeError):  # an encoder can run though its weights cannot be read
            self._text_encoders = record_encoders(clip_encoders(clip, family))

    def gated(self, prompts: int) -> Built:
        family = self._family
        assert family.feed_forward and gate.METHOD.max_harm
        revision = self._revision([*self._entries, *family.feed_forward.paths])
        cache, reason = _cache((self._encoder.fingerprint, revision)), None
        denoiser = ComfyDenoiser(self._model, self._weights, cache)
        usual = gate.Gate(**gate.METHOD.small) if denoiser.miniature else gate.Gate()
        settings = gate.shortened(usual, prompts / USUAL_PROMPTS)
        settings = replace(settings, least_prompts=prompts, most_prompts=round(MOST_PER_PROMPT * prompts))
        plan = plan_gate(self._words, settings, SEED, family.causal)
        while True:
            host = ComfyHost(
                self._model, family, denoiser, self._encoder, cache, replace(settings, learn=not reason)
            )
            try:
                built = build_gate(host, plan, settings, gate.METHOD.max_harm, SEED)
                break
            except NoBackward as error:
                reason = str(error)
        action = (
            f"Its action is in closed form, as nothing can be learnt through this model: {reason}. "
            f"That garbles words, and more stay legible. {BETTER}"
            if reason
            else "Its action was learnt through the model."
        )
        facts = {**asdict(settings), "learn": not reason, **built.facts}
        adapter = self._adapter(gate.METHOD.name, revision, facts, plan.digests(), built.layers)
        with tempfile.TemporaryDirectory() as scratch:
            write_adapter(adapter, draft := Path(scratch, FILE_NAME))
            checked = built.check(draft, self._words, "give Build more prompts. Its work so far is cached")
        tuning = with_gate_harm(UNTUNED, checked.record)
        adapter = replace(adapter, header=adapter.header.with_settings(gate=checked.record, tuning=tuning))
        account = checked.account(self._words, masked=True)
        return Built(adapter, [f"This is a gate. {action}", *account, "No picture was drawn.", self._cost()])

    def solved(self, prompts: int, reason: str) -> Built:
        usual = Solve()
        offensive = prompts * usual.offensive_prompts // usual.keep_prompts
        settings = replace(usual, keep_prompts=prompts, offensive_prompts=offensive)
        validation = Validation(self._words, settings.keep_words, prompts // 3, SEED)
        plan = plan_solve(validation.rest, settings, SEED)
        path = self._family.entry_norm
        norm = self._model.model.diffusion_model.get_submodule(path) if path else None
        cache = _cache((self._encoder.fingerprint, norm and weight_digest(norm.weight)))
        solver = ResumingSolver(entry_segments(self._encoder, norm), cache, ProcessGroup())
        layers = solver.solve(((p, self._weights.read(p)) for p in tracked(self._entries)), plan, settings)
        against, harmless = plan.sides
        revision, met = self._revision(self._entries), digests(against, harmless + validation.examples)
        account = list(validation.account(solver.segments, self._weights, layers))
        note = f"{reason}, so this is the quick tier, solve, untuned. {BETTER}"
        adapter = self._adapter("solve", revision, asdict(settings), met, layers)
        return Built(adapter, [note, *account, self._cost()])

    def _cost(self) -> str:
        return f"Encoded {self._encoder.encoded:,} prompts, in {self._encoder.precision}. The work is cached."

    def _revision(self, paths: Iterable[str]) -> str:
        digest = hashlib.sha256()
        for path in paths:
            digest.update(self._weights.read(path).numpy().tobytes())
        return f"layers:{digest.hexdigest()}"

    def _adapter(
        self,
        method: str,
        revision: str,
        settings: dict[str, Any],
        words: tuple[set[str], set[str]],
        layers: Layers,
    ) -> Adapter:
        (suppressed, met), family = words, self._family
        settings = {
            **settings,
            "tuning": UNTUNED,
            "words": self._words.source,
            "text_encoders": self._text_encoders,
        }
        read = self._weights.read
        settings["fingerprint"] = take_fingerprint(layers, lambda paths: {path: read(path) for path in paths})
        settings["base_noise"] = round(self._weights.noise(layers), 4)
        lists = tuple(sorted(suppressed)), tuple(sorted(met - suppressed))
        base = f"{file_of(self._model) or family.title} in ComfyUI"
        return Adapter(
            Header(family.name, base, revision, method, AdapterSettings(**settings), SEED, *lists), layers
        )


def _cache(identity: object) -> Cache:
    return Cache(cache_folder(None) / "training", CACHE_BUDGET, identity)
