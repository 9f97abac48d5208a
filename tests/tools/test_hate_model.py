"""The hate model's examples, and its training on a tiny encoder."""

import random

import torch
import transformers
from safetensors.torch import save_file

from glyphsafe.detector.text import hate
from hate_model import corpus
from hate_model.fit import Stage, fit


def test_every_pattern_is_filled_and_no_near_copy_of_a_test_case_is_kept():
    examples = [*corpus.from_patterns(random.Random(0)), *corpus.contrasts(random.Random(0))]
    assert [example.text for example in examples if set(example.text) & set("{}()|")] == []
    near, far = (corpus.LabelledText(text, 0, 0) for text in ("we welcome all refugee", "fresh bread"))
    assert corpus.without_test_cases([near, far], ["We welcome all refugees. "]) == [far]


def test_the_detector_loads_what_training_learnt(monkeypatch, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hate.ENCODER)
    size = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 128}

    def encoder():
        torch.manual_seed(0)
        return transformers.AutoModel.from_config(
            transformers.AutoConfig.from_pretrained(hate.ENCODER, **size)
        ).eval()

    targets = torch.tensor([[1, 0, torch.nan], [0, 1, 0]])
    save_file(
        fit(tokenizer, encoder(), [Stage(["red", "blue sky"], targets, 100, 2e-3)]), tmp_path / "weights"
    )
    monkeypatch.setattr(hate, "WEIGHTS", tmp_path / "weights")
    monkeypatch.setattr(hate, "load_encoder", lambda: (tokenizer, encoder()))
    model = hate.HateModel()
    scores = {text: model(text) for text in ("red", "blue sky")}
    assert min(scores["red"].hate, scores["blue sky"].threat) > 0.8
    assert max(scores["red"].threat, scores["blue sky"].hate) < 0.2
