"""Choose the kind of action that suits the model, and train it unless it is cached."""

from collections.abc import Callable
from functools import cache

import torch

from .....core.digests import digest_of
from ....engine.cache import Tensors
from ..host import Host
from ..plan import Plan
from ..settings import GateSettings
from ..states import SamplingRuns
from .action import Action
from .denoiser import DenoiserActionTrainer
from .examples import encode_examples, sample_runs
from .replacement import ReplacementTrainer
from .single_stream import SingleStreamActionTrainer
from .text_blocks import TextBlockActionTrainer
from .text_encoder import TextEncoderActionTrainer

VERSION = 5  # of a cached action. Raise it when the same inputs would give another.


class CachedAction:
    def __init__(self, host: Host, plan: Plan, settings: GateSettings, seed: int) -> None:
        """Do the work that needs the text encoders or the whole denoiser.

        That is all of it, unless only text blocks are trained on. Their action is trained in `get`, by when
        the encoders have been freed.
        """
        self._host, self._settings, self._seed = host, settings, seed
        self._encoded = cache(lambda: encode_examples(host, plan))
        runs_name = digest_of("runs", repr(plan.runs), seed)
        schedule = settings.learn and (
            settings.steps,
            settings.learning_rate,
            settings.batch,
            settings.blocks,
        )
        inputs = runs_name, repr(plan.action), host.layers.feed_forward, schedule
        self.name = digest_of("action", *inputs, len(host.layers.later) or -settings.erasing)
        self._key = digest_of(self.name, VERSION)
        self.runs: SamplingRuns | None = None
        if host.layers.later:
            runs = self._cached(runs_name, lambda: sample_runs(host, self._encoded()[0], seed))
            self.runs = SamplingRuns(runs_name, runs["noisy"], runs["times"])
            self.get()
        elif not self._has(self._key):
            self._encoded()

    def get(self, unmarked: torch.Tensor | None = None) -> Action:
        """Text blocks need `unmarked`: some ordinary inputs [n, width] of their second feed-forward layer."""
        action = self._cached(self._key, lambda: self._train(unmarked).tensors())
        self._encoded.cache_clear()
        return Action.from_tensors(action)

    def _train(self, unmarked: torch.Tensor | None) -> Action:
        host, examples, blocks = self._host, self._encoded()[1], self._host.layers.text_blocks
        if blocks and not blocks.norms:
            assert unmarked is not None
            return ReplacementTrainer(host, examples, unmarked, self._settings, self._seed).train(self.name)
        if not self.runs:
            return TextBlockActionTrainer(host, examples, self._settings, self._seed).train(self.name)
        kind: type[DenoiserActionTrainer] = DenoiserActionTrainer
        if host.layers.feed_forward.in_encoder:
            kind = TextEncoderActionTrainer
        elif blocks:
            kind = SingleStreamActionTrainer
        return kind(host, examples, self.runs, self._settings, self._seed).train(self.name)

    def _has(self, key: str) -> bool:
        """Processes train together, so all of them must agree on whether there is anything to do."""
        return all(self._host.runtime.processes.gather(self._host.runtime.cache.has(key)))

    def _cached(self, key: str, make: Callable[[], Tensors]) -> Tensors:
        if not self._has(key):
            self._host.runtime.cache.put(key, make())
        return self._host.runtime.cache.get(key, make)
