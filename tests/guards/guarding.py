"""What the tests of the guards share."""

from functools import partial

import diffusers
import tiny
import torch
from PIL import Image, ImageDraw, ImageFont

import glyphsafe

GOOD, BAD, SWAPPED = (f'A sign that says "{word}"' for word in ("water", "money", "smile"))
LISTS = {"policy": glyphsafe.Policy(block=["money"]), "classifier": "none"}
protect = partial(glyphsafe.protect, **LISTS)


def sign(text):
    image = Image.new("RGB", (192, 32), "white")
    ImageDraw.Draw(image).text((20, 0), text, "black", ImageFont.load_default(26))
    return image


def modular(blocks, classic):
    """Return a modular pipeline with the components of another pipeline."""
    pipe = blocks.init_pipeline()
    shared = classic.components.keys() & pipe.pretrained_component_names
    pipe.update_components(**{name: classic.components[name] for name in shared})
    return pipe


def call(pipe, name, **arguments):
    """Call a pipeline of the tiny base `name`, from a fixed seed."""
    sampling = tiny.BASES[name][1]
    if isinstance(pipe, diffusers.ModularPipeline):
        sampling = {key: value for key, value in sampling.items() if key in pipe.default_call_parameters}
    return pipe(**{"generator": torch.Generator().manual_seed(0), **sampling, **arguments})
