"""An adapter records its text encoders, and `protect` and `verify` notice others."""

import warnings

import pytest
import tiny
import torch
from diffusers import DiffusionPipeline

import glyphsafe
from glyphsafe.adapters.adapter_file import read_adapter
from glyphsafe.adapters.bases.quantise import quantise


def warned(pipe, file):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        glyphsafe.protect(pipe, file).remove()
    return [str(each.message) for each in caught if "text encoder" in str(each.message)]


def round_to_4_bits(encoder):
    for weight in (each for each in encoder.parameters() if each.ndim == 2):
        step = weight.abs().amax(1, keepdim=True) / 7
        weight.data = (weight / step).round() * step


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_half_precision_is_the_same_encoder_and_4_bits_is_another(base, lora, name):
    pipe = tiny.stock(base(name)).to(torch.bfloat16)
    assert read_adapter(lora(name)).header.settings.text_encoders and not warned(pipe, lora(name))
    round_to_4_bits([part for key, part in pipe.components.items() if key.startswith("text_encoder")][-1])
    (warning,) = warned(pipe, lora(name))
    assert "not the one that the adapter was made with: its layers differ by about" in warning


def test_quantised_offloaded_and_missing_encoders_are_told_apart(base, lora):
    pipe, file = DiffusionPipeline.from_pretrained(base("flux")), lora("flux")
    quantise(pipe.text_encoder_2)
    pipe.text_encoder_2.to(torch.bfloat16)
    assert not warned(pipe, file)
    pipe.text_encoder_2 = None
    assert "are missing, or are another model's" in warned(pipe, file)[0]
    pipe.text_encoder.to("meta")
    assert "could not be checked" in warned(pipe, file)[0]


def test_verify_warns_of_another_encoder_in_one_line(base, lora, run, tmp_path):
    round_to_4_bits((pipe := DiffusionPipeline.from_pretrained(base("sd3"))).text_encoder_3)
    pipe.save_pretrained(tmp_path)
    (line,) = run("verify", lora("sd3"), "--base", tmp_path).stderr.splitlines()
    assert line.startswith("Warning: The text encoder is not the one")
    assert not run("verify", lora("sd3"), "--base", base("sd3")).stderr


@pytest.mark.slow
def test_the_miniatures_own_encoders_raise_no_warning(miniature, words, tmp_path):
    file = glyphsafe.train("mini", tmp_path, method="refine", words=words, steps=1, tune=False)
    assert not warned(DiffusionPipeline.from_pretrained(miniature), file)
