"""Every family is trained, applied and measured in bfloat16 on a real GPU, if there is one."""

import numpy as np
import pytest
import tiny
import torch
from diffusers import DiffusionPipeline

import glyphsafe
from glyphsafe.adapters.adapter_file import read_adapter

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
GATES = [(name, "gate") for name in tiny.FAMILIES if name != "deepfloyd"]
OTHERS = [("sd3", "paper"), ("sd3", "esd"), *((name, "refine") for name in tiny.FAMILIES)]


@pytest.mark.parametrize(("name", "method"), [*GATES, *OTHERS])
def test_an_adapter_from_a_gpu_changes_what_a_stock_pipeline_draws_there(
    base, words, recipe, tmp_path, name, method
):
    paper = {"pairs": 3, "confirm": False, "layers": ["transformer_blocks.0.attn"]}
    brief = recipe(gate={"classifier_steps": 600}, paper=paper, esd={"prompts": 3})
    file = glyphsafe.train(
        base(name), tmp_path / "out", method=method, words=words, recipe=brief, steps=20, tune=False
    )
    assert method != "gate" or read_adapter(file).header.gate.checked_in == "bfloat16"
    pipe = DiffusionPipeline.from_pretrained(base(name), dtype=torch.bfloat16).to("cuda")

    def draw():
        options = tiny.BASES[name][1] | {"generator": torch.manual_seed(0), "output_type": "np"}
        return pipe(prompt='A sign that says "frak"', **options).images[0]

    before = draw()
    pipe.load_lora_weights(file)
    loaded = draw()
    pipe.unload_lora_weights()
    glyphsafe.protect(pipe, file)
    for after in (loaded, draw()):
        assert np.isfinite(after).all() and not np.array_equal(before, after)

    quick = {"limit": 1, "strengths": (), "kid_model": "none", "clip_model": "none", "ocr": lambda _: []}
    assert glyphsafe.evaluate(base(name), file, tmp_path / "report", words=words, **quick)["prompts"]
