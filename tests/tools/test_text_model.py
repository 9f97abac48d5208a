"""The text model's examples, and its training on a tiny encoder."""

import random

import pytest
import torch
import transformers
from safetensors.torch import save_file

from glyphsafe.detector.text import text_model
from text_model import corpus, own_examples
from text_model.fit import Stage, fit
from text_model.own_examples import Example


@pytest.mark.parametrize("code", own_examples.languages("patterns"))
def test_every_pattern_is_filled(code):
    examples = list(own_examples.from_patterns(code, 3000, random.Random(0)))
    assert len(examples) > 2900
    assert [example.text for example in examples if set(example.text) & set("{}()|")] == []


def test_no_near_copy_of_a_test_case_is_kept():
    near, far = (Example(text, {}) for text in ("we welcome all refugee", "fresh bread"))
    assert corpus.without_test_cases([near, far], ["We welcome all refugees. "]) == [far]


def test_the_detector_loads_what_training_learnt(monkeypatch, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_model.ENCODER)
    size = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 3, "intermediate_size": 128}

    def encoder():
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(text_model.ENCODER, **size)
        return transformers.AutoModel.from_config(config, attn_implementation="eager").eval()

    examples = [Example("red", {"hate": 1, "threat": 0}), Example("blue sky", {"hate": 0, "threat": 1})]
    save_file(fit(tokenizer, encoder(), Stage(examples * 1200, 5e-3)), tmp_path / "weights")
    monkeypatch.setattr(text_model, "WEIGHTS", tmp_path / "weights")
    monkeypatch.setattr(text_model, "load_encoder", lambda: (tokenizer, encoder()))
    red, blue = map(text_model.TextModel(), ("red", "blue sky"))
    assert min(red["hate"], blue["threat"]) > 0.8 and max(red["threat"], blue["hate"]) < 0.2
