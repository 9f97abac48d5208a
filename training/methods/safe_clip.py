"""Safe-CLIP (Poppi et al., 2024) trains the text encoder to embed offensive prompts like safe ones.

The embeddings of harmless prompts are kept as they are. Only the paper's text losses are used. A denoiser
reads every token, so each token is matched, not only the pooled embedding. A "twin" is a replacement word.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ...core.batches import shuffled_batch
from ...core.quiet import quiet
from ..config.method import Count, Method, Needs, Positive, Rank

if TYPE_CHECKING:
    from torch import Tensor

    from ...adapters.encoder_edit import EncoderEdit
    from ..data.examples import Example
    from ..engine.job import Job
    from ..engine.run import Run

# T5's attention and feed-forward layers, and those of CLIP and of the causal models.
LAYERS = r".+\.(SelfAttention\.[qkvo]|DenseReluDense\.w\w+|self_attn\.\w+_proj|mlp\.(fc[12]|\w+_proj))"


@dataclass(frozen=True)
class SafeClip:
    steps: Count = 2000
    rank: Rank = 16
    learning_rate: Positive = 2e-4
    batch: Count = 2  # offensive prompts, and as many harmless
    keep_weight: Positive = 3.0  # of the harmless prompts' loss
    offensive_prompts: Count = 2000
    keep_prompts: Count = 3000
    keep_words: Count = 20000  # harmless words are sampled from this many of the most frequent
    own_twins: bool = False  # whether to aim at each word's own twin, where a folder gives one


def train(job: Job, settings: SafeClip) -> EncoderEdit:
    from ...adapters.encoder_edit import EncoderEdit
    from ..data.examples import keep_examples, offensive_examples, paired_examples

    run, words, most = job.run, job.words, settings.steps * settings.batch
    make = paired_examples if settings.own_twins else offensive_examples
    offensive = make(words, min(settings.offensive_prompts, most), run.seed)
    keep = keep_examples(words, min(settings.keep_prompts, most), settings.keep_words, run.seed)
    job.encode(offensive, keep)
    return EncoderEdit(job.fit(SafeClipLoss(run, offensive, keep, settings), keep))


class SafeClipLoss:
    def __init__(
        self, run: Run, offensive: Sequence[Example], keep: Sequence[Example], settings: SafeClip
    ) -> None:
        from ...adapters.encoder_edit import text_encoders
        from ...adapters.family import linear_layers
        from ..engine.lora import Lora

        self._run, self._settings = run, settings
        self._sides = (offensive, 1.0), (keep, settings.keep_weight)
        encoders = text_encoders(run.encoders.pipe)
        self.lora = Lora(encoders, linear_layers(encoders, LAYERS), settings.rank, run.seed)

    def batch(self, step: int) -> list[tuple[Example, float]]:
        count = self._settings.batch
        return [
            (example, weight / count)
            for side, (examples, weight) in enumerate(self._sides)
            for example in shuffled_batch(examples, count, step, f"{self._run.seed} {side}")
        ]

    def loss(self, items: Sequence[tuple[Example, float]]) -> Tensor:
        import torch
        from torch.nn.functional import cosine_similarity

        from ..data.word_tokens import word_tokens

        run, model, (examples, weights) = self._run, self._run.encoders, zip(*items, strict=True)
        with quiet():
            student = model.family.encode(model.pipe, model.sampling, [e.student_prompt for e in examples])
        teacher = run.text(example.teacher_prompt for example in examples)
        own = word_tokens(model, examples)
        twins = word_tokens(model, [replace(e, student_prompt=e.teacher_prompt) for e in examples])
        errors = []
        if student.pooled is not None and teacher.pooled is not None:
            errors.append(1 - cosine_similarity(student.pooled.float(), teacher.pooled.float()))
        students, teachers = (
            student.split([m.shape[1] for m in own]),
            teacher.split([m.shape[1] for m in twins]),
        )
        for ours, theirs, word, twin in zip(students, teachers, own, twins, strict=True):
            places, word = counterparts(word, twin).to(run.device), word.to(run.device)
            targets = theirs.tokens.float().take_along_dim(places[..., None], 1)
            apart = 1 - cosine_similarity(ours.tokens.float(), targets, dim=2)
            # The word's few tokens weigh as much as the whole prompt.
            errors += [(apart * mask).sum(1) / mask.sum(1).clamp(min=1) for mask in (ours.mask, word)]
        return (torch.tensor(weights, device=run.device) * sum(errors)).sum()


def counterparts(word: Tensor, twin: Tensor) -> Tensor:
    """Return where [n, length] each token's match is in the twin's prompt, from the two words' masks."""
    import torch

    ours, theirs = word.sum(1, keepdim=True), twin.sum(1, keepdim=True)
    passed = word.cumsum(1) - word.long()  # of the word's tokens, before this one
    places = torch.arange(word.shape[1]) - passed + passed * theirs // ours.clamp(min=1)
    return places.clamp(max=twin.shape[1] - 1)


METHOD = Method(
    name="safe-clip",
    title="Safe-CLIP",
    settings=SafeClip,
    small={"steps": 600, "learning_rate": 2e-3, "keep_weight": 4.0, "keep_prompts": 6000, "batch": 16},
    train=train,
    changes="text encoder",
    needs=lambda footprint, settings: Needs({"training": footprint.encoder_training}),
)
