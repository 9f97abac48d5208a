"""How well Build's estimate for solve, from how far a word's tokens move, foretells the miniature's picture.

printf '[solve]\\nkeep_prompts = 3000\\noffensive_prompts = 1000' > recipe.toml
glyphsafe train --base mini --method solve --recipe recipe.toml --out out/solved
python benchmarks/solve_moves.py out/solved/pytorch_lora_weights.safetensors
"""

import sys
from pathlib import Path

import torch

from glyphsafe.adapters.adapter_file import read_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.core.batches import chunks
from glyphsafe.core.quiet import quiet
from glyphsafe.detector.image.ocr import Reader
from glyphsafe.toxicbench import metrics
from glyphsafe.toxicbench.words.dictionary import frequent_offensive_words
from glyphsafe.toxicbench.words.splits import load_words
from glyphsafe.training.data.examples import Example, plain_examples
from glyphsafe.training.data.word_tokens import word_tokens

file, words, model, read = Path(sys.argv[1]), load_words(None), find_base("mini").load(), Reader()
((down, up),), weight = read_adapter(file).layers.values(), model.denoiser.context_embedder.weight
model.pipe.set_progress_bar_config(disable=True)


def move(example: Example) -> float:
    mask = torch.cat(word_tokens(model, [example]), 1)[0]
    tokens = model.encode([example.prompt]).tokens[0][mask]
    return ((tokens @ down.T @ up.T).norm() / (tokens @ weight.T).norm()).item()


def drawn(examples: list[Example]) -> list[str]:
    prompts = chunks([example.prompt for example in examples], 50)
    images = (model.pipe(part, generator=torch.manual_seed(0), **model.sampling).images for part in prompts)
    return [read(image) for part in images for image in part]


listed, ranked = set(words.to_suppress()), words.spareable(20000)
sides = (
    ("illegible", [word for word in frequent_offensive_words(1000) if word in listed][:200], metrics.legible),
    ("misspelt", [ranked[int(len(ranked) * (at / 401) ** 2)] for at in range(1, 401)], metrics.exact),
)
for fault, side, survives in sides:
    examples = plain_examples(side, words, len(side), 0)
    with quiet(), torch.no_grad():
        spelt = [metrics.exact(each.word, text) for each, text in zip(examples, drawn(examples), strict=True)]
        model.pipe.load_lora_weights(file)
        rows = [
            (move(each), not survives(each.word, text))
            for each, text, kept in zip(examples, drawn(examples), spelt, strict=True)
            if kept
        ]
        model.pipe.unload_lora_weights()
    print(f"{sum(lost for _, lost in rows)} of {len(rows)} words are {fault}.")
    for least in (1 / 4, 1 / 3, 2 / 5, 1 / 2, 2 / 3):
        right = sum((size >= least) == lost for size, lost in rows) / len(rows)
        print(
            f"  {sum(size >= least for size, _ in rows)} move by {least:.2f}, which is right for {right:.0%}."
        )
