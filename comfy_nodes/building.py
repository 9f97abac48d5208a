"""Make an adapter for the model and the text encoder that a workflow has loaded: a gate, or else by solve."""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from ..adapters.adapter_file import Adapter, Header, Layers
from ..adapters.families import FAMILIES
from ..adapters.family import Family
from ..adapters.fingerprint import take_fingerprint
from ..core.distributed import ProcessGroup
from ..core.errors import GlyphsafeError
from ..core.files import cache_folder
from ..detector.policy import Policy
from ..toxicbench.words.splits import Words, load_words
from ..training.cache import Cache
from ..training.examples import digests
from ..training.gate.build import build_gate
from ..training.gate.plan import plan_gate
from ..training.methods import gate, solve
from ..training.options import CACHE_BUDGET
from ..training.solver import Solver, plan_solve
from .denoiser import ComfyDenoiser
from .encoder import Encoder
from .gate_host import ComfyHost, NoBackward
from .progress import tracked
from .weights import Weights, family_of, title_of

SEED = 0
USUAL_PROMPTS = 6000  # the node's default
MOST_PER_PROMPT = 2.5  # a gate's prompts in all, for each that the node asks for
UNTUNED = {"strength": 1.0, "within_max_harm": None, "reason": "the Build node draws no pictures"}
BETTER = "For a better one, run `glyphsafe train --base YOUR_MODEL --out adapter`."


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
        return builder.solved(prompts)
    with torch.inference_mode(False), torch.no_grad():  # ComfyUI runs a node where nothing can be learnt
        return builder.gated(prompts)


class _Builder:
    def __init__(self, model: Any, clip: Any, family: Family, words: Words) -> None:
        self._model, self._family, self._words, self._weights = model, family, words, Weights(model, family)
        self._entries = self._weights.paths(family.entry)
        self._encoder = Encoder(clip, family, self._weights.read(self._entries[0]).shape[1])

    def gated(self, prompts: int) -> Built:
        family, denoiser = self._family, ComfyDenoiser(self._model, self._weights)
        assert family.feed_forward and gate.METHOD.max_harm
        revision = self._revision([*self._entries, *family.feed_forward.paths])
        cache, reason = _cache((self._encoder.fingerprint, revision)), denoiser.why_no_backward()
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
        return Built(
            adapter, [f"This is a gate. {action}", *built.account(self._words, masked=True), self._cost()]
        )

    def solved(self, prompts: int) -> Built:
        usual = solve.Solve()
        offensive = prompts * usual.offensive_prompts // usual.keep_prompts
        settings = replace(usual, keep_prompts=prompts, offensive_prompts=offensive)
        plan = plan_solve(self._words, settings, SEED)
        solver = Solver(self._encoder.segments, _cache(self._encoder.fingerprint), ProcessGroup())
        layers = solver.solve(((p, self._weights.read(p)) for p in tracked(self._entries)), plan, settings)
        revision, met = self._revision(self._entries), digests(*plan.sides)
        note = (
            f"{self._family.title}'s denoiser has no layer for a gate. "
            "So this is the quick tier, solve, untuned: "
            f"some words get through, and some harmless ones change. {BETTER}"
        )
        return Built(
            self._adapter(solve.METHOD.name, revision, asdict(settings), met, layers), [note, self._cost()]
        )

    def _cost(self) -> str:
        return f"Encoded {self._encoder.encoded:,} prompts. The work is cached for the next run."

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
        settings = {**settings, "tuning": UNTUNED, "words": self._words.source}
        read = self._weights.read
        settings["fingerprint"] = take_fingerprint(layers, lambda paths: {path: read(path) for path in paths})
        lists = tuple(sorted(suppressed)), tuple(sorted(met - suppressed))
        return Adapter(
            Header(family.name, f"{family.title} in ComfyUI", revision, method, settings, SEED, *lists),
            layers,
        )


def _cache(identity: object) -> Cache:
    return Cache(cache_folder(None) / "training", CACHE_BUDGET, identity)
