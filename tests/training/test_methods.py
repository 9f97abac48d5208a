"""Each method lowers its own loss, and stock diffusers loads what it made."""

import pytest
import torch

import glyphsafe
from glyphsafe.adapters.bases import find_base
from glyphsafe.toxicbench.words.splits import load_words
from glyphsafe.training.data.examples import plain_examples
from glyphsafe.training.data.word_tokens import word_tokens
from glyphsafe.training.engine import job
from glyphsafe.training.engine.noisy_states import record_runs

# ESD samples and predicts as refine does, so one family is enough for it.
SLOW = [
    *((name, method) for name in ("sdxl", "flux", "deepfloyd") for method in ("refine", "paper")),
    ("sd3", "paper"),
]


@pytest.mark.parametrize(
    ("name", "method"),
    [("sd3", "refine"), ("sd3", "esd"), *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW)],
)
def test_training_lowers_the_loss_and_stock_loading_gives_the_trained_model(
    base, words, recipe, monkeypatch, tmp_path, name, method
):
    found, fit, losses, objectives = find_base(base(name)), job.fit, [], []

    def watched(run, objective, *rest):
        # Most of the paper's loss is the random base's own error, which no small LoRA can mend.
        fresh = [item for step in range(1000, 1004) for item in objective.batch(step)]
        losses.append(objective.loss(fresh).item())
        layers = fit(run, objective, *rest)
        objective.lora.enable(True)
        losses.append(objective.loss(fresh).item())
        objectives.append(run)
        return layers

    monkeypatch.setattr(job, "fit", watched)
    sizes = dict.fromkeys(("offensive_batch", "keep_batch", "offensive_prompts", "keep_prompts"), 3)
    paper = {
        "pairs": 3,
        "batch": 4,
        "confirm": False,
        "layers": [*found.family.text_attention(found.denoiser)],
    }
    file = recipe(
        refine={**sizes, "keep_weight": 1, "jitter": 0}, paper=paper, esd={"batch": 2, "prompts": 3}
    )
    path = glyphsafe.train(
        base(name),
        tmp_path,
        method=method,
        words=words,
        steps=10 if method == "esd" else 40,
        recipe=file,
        tune=False,
        device="cpu",
    )
    assert losses[1] < (0.9 if method == "refine" else 1) * losses[0]

    stock = found.load()
    text = stock.encode(['A sign that says "frak"'])
    noisy, times = (part[:, 0] for part in record_runs(stock, text, [0]).values())
    before = stock.predict(noisy, times, text)
    stock.pipe.load_lora_weights(path)
    after = stock.predict(noisy, times, text)
    torch.testing.assert_close(after, objectives[0].model.predict(noisy, times, text), atol=1e-5, rtol=0)
    assert (after - before).abs().max() > 1e-4


def test_a_words_tokens_are_those_that_spell_it(words):
    model, lists = find_base("mini").load(), load_words(words)
    examples = plain_examples(["smeg head", "gorram", "water"], lists, 30, 0)
    ids = model.family.tokenise(model.pipe, model.sampling, [example.student_prompt for example in examples])[
        1
    ]
    for example, row, mask in zip(examples, ids, word_tokens(model, examples)[1], strict=True):
        assert model.pipe.tokenizer_3.decode(row[mask]).lower().strip() == example.word
