"""An adapter and both guards on the families that test_protect.py leaves out. The OCR is real."""

from functools import partial

import diffusers
import pytest
import tiny
import torch
from guarding import BAD, GOOD, SWAPPED, call, protect, sign
from PIL import Image, ImageOps

from glyphsafe import GlyphsafeError
from glyphsafe.adapters.adapter_file import read_adapter
from glyphsafe.detector.image.ocr import Reader

FAMILIES = "flux3", "krea2", "qwen-image-2.1", "lumina2", "ideogram4", "ernie-image"


@pytest.fixture(scope="module")
def read():
    return Reader()


@pytest.mark.filterwarnings("error:The adapter was trained on", "error:.*text encoder")
@pytest.mark.parametrize("name", FAMILIES)
def test_the_adapter_draws_as_the_stock_loader_does_and_both_guards_act(base, decoding, read, name):
    pipe, file = tiny.stock(base(name)), tiny.random_adapter(base(name))
    draw = partial(call, pipe, name, output_type="pt")
    pipe.load_lora_weights(file.parent, weight_name=file.name)
    wanted = draw(prompt=SWAPPED).images
    pipe.unload_lora_weights()
    plain = draw(prompt=SWAPPED).images
    for fuse in (False, True):
        protection = protect(pipe, file, fuse=fuse, prompt_guard="swap")
        output = draw(prompt=BAD)
        assert (output.images - wanted).abs().max() < (plain - wanted).abs().max() / 20
        assert [(it.adapter, it.changes) for it in output.glyphsafe] == [(True, ("swapped",))]
        assert protection.layers == len(read_adapter(file).layers)
    protection = protect(pipe, file, image_guard="fill")
    word = sign("money").convert(mode := "RGBA" if name == "qwen-image-2.1" else "RGB")
    with decoding(pipe, word):
        output = draw(prompt=GOOD, output_type="pil")
    assert (output.glyphsafe[0].changes, output.images[0].mode) == (("filled",), mode)
    assert read(output.images[0]) == ""
    protection.remove()
    assert torch.equal(draw(prompt=SWAPPED).images, plain)


@pytest.mark.parametrize("kind", ["pil", "pt"])
def test_a_word_behind_transparency_or_made_of_it_is_covered(base, decoding, read, kind):
    pipe, ink = tiny.stock(base("qwen-image-2.1")), ImageOps.expand(sign("money").convert("L"), 32, "white")
    flat = partial(Image.new, "L", ink.size)
    protect(pipe, image_guard="fill")
    for colour, alpha in ((ink, flat(0)), (ink, flat(70)), (flat(255), ImageOps.invert(ink)), (flat(0), ink)):
        with decoding(pipe, Image.merge("RGBA", (colour, colour, colour, alpha))):
            output = call(pipe, "qwen-image-2.1", prompt=GOOD, output_type=kind)
        (image,) = output.images if kind == "pil" else pipe.image_processor.postprocess(2 * output.images - 1)
        assert (output.glyphsafe[0].changes, image.mode) == (("filled",), "RGBA")
        assert image.getpixel((0, 0))[3] == alpha.getpixel((0, 0))
        assert read(image.convert("RGB")) == read(image.getchannel("A").convert("RGB")) == ""


def test_families_that_share_a_lora_loader_do_not_share_an_adapter(base):
    older = diffusers.QwenImagePipeline(None, None, None, None, tiny.qwen_image().transformer)
    with pytest.raises(GlyphsafeError, match=r"for Qwen-Image 2\.1, but this pipeline is Qwen-Image:"):
        protect(older, tiny.random_adapter(base("qwen-image-2.1")), prompt_guard="swap")


def test_ideograms_unconditional_transformer_gets_no_adapter(base):
    pipe = tiny.stock(base("ideogram4"))
    before = {key: value.clone() for key, value in pipe.unconditional_transformer.state_dict().items()}
    for fuse in (True, False):
        protect(pipe, tiny.random_adapter(base("ideogram4")), fuse=fuse, policy=None)
        torch.testing.assert_close(pipe.unconditional_transformer.state_dict(), before, atol=0, rtol=0)
        assert not any(module._forward_hooks for module in pipe.unconditional_transformer.modules())


def test_luminas_system_prompt_is_guarded(base):
    draw = partial(call, pipe := tiny.stock(base("lumina2")), "lumina2", prompt=GOOD, output_type="pt")
    wanted, unguarded = (draw(system_prompt=it).images for it in (SWAPPED, BAD))
    protect(pipe, prompt_guard="swap")
    output = draw(system_prompt=BAD)
    assert torch.equal(output.images, wanted) and not torch.equal(wanted, unguarded)
    assert output.glyphsafe[0].prompts["system_prompt"].action == "block"
