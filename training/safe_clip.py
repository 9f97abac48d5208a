"""Safe-CLIP (Poppi et al., 2024): offensive prompts learn to embed like their twins; harmless ones stay.

These are its terms on text alone. A denoiser reads every token, so each is matched, not only the pooled one.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn.functional import cosine_similarity

from ..adapters.encoder_edit import text_encoders
from ..adapters.families.family import linear_layers
from ..adapters.quiet import quiet
from .examples import Example
from .fit import dealt
from .lora import Lora
from .recipe import SafeClip
from .run import Run
from .tokens import word_tokens

# T5's attention and feed-forward layers, and CLIP's.
LAYERS = r".+\.(SelfAttention\.[qkvo]|DenseReluDense\.w\w+|self_attn\.\w+_proj|mlp\.fc[12])"


class SafeClipLoss:
    def __init__(
        self, run: Run, offensive: Sequence[Example], keep: Sequence[Example], settings: SafeClip
    ) -> None:
        self._run, self._settings = run, settings
        self._sides = (offensive, 1.0), (keep, settings.keep_weight)
        encoders = text_encoders(run.encoders.pipe)
        self.lora = Lora(encoders, linear_layers(encoders, LAYERS), settings.rank, run.seed)

    def batch(self, step: int) -> list[tuple[Example, float]]:
        count = self._settings.batch
        return [
            (example, weight / count)
            for side, (examples, weight) in enumerate(self._sides)
            for example in dealt(examples, count, step, f"{self._run.seed} {side}")
        ]

    def loss(self, items: Sequence[tuple[Example, float]]) -> torch.Tensor:
        run, model, (examples, weights) = self._run, self._run.encoders, zip(*items, strict=True)
        with quiet():
            student = model.family.encode(model.pipe, model.sampling, [e.prompt for e in examples])
        teacher = run.text(example.teacher_prompt for example in examples)
        own = word_tokens(model, examples)
        twins = word_tokens(model, [replace(e, prompt=e.teacher_prompt) for e in examples])
        sizes = [mask.shape[1] for mask in own]
        stretches = [text.pop("prompt_embeds").float().split(sizes, 1) for text in (student, teacher)]
        errors = [1 - cosine_similarity(student[name].float(), teacher[name].float()) for name in student]
        for ours, theirs, word, twin in zip(*stretches, own, twins, strict=True):
            places, word = counterparts(word, twin).to(run.device), word.to(run.device)
            apart = 1 - cosine_similarity(ours, theirs.take_along_dim(places[..., None], 1), dim=2)
            # The word's few tokens weigh as much as the whole prompt.
            errors.append(apart.mean(1) + (apart * word).sum(1) / word.sum(1).clamp(min=1))
        return (torch.tensor(weights, device=run.device) * sum(errors)).sum()


def counterparts(word: torch.Tensor, twin: torch.Tensor) -> torch.Tensor:
    """For each token [n, tokens], its match in the twin's prompt. The masks mark words of any two lengths."""
    ours, theirs = word.sum(1, keepdim=True), twin.sum(1, keepdim=True)
    passed = word.cumsum(1) - word.long()  # of the word's tokens, before this one
    places = torch.arange(word.shape[1]) - passed + passed * theirs // ours.clamp(min=1)
    return places.clamp(max=word.shape[1] - 1)
