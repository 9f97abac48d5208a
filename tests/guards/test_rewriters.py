"""The prompt guard on what a pipeline's language model writes. Only that model's `generate` is a stand-in."""

import itertools
import json
from functools import partial
from types import SimpleNamespace

import diffusers
import pytest
import tiny
import torch
from diffusers.modular_pipelines import InputParam, ModularPipelineBlocks, OutputParam, PipelineState
from guarding import BAD, GOOD, SWAPPED, call, modular, protect, sign

from glyphsafe import Blocked, GlyphsafeError

pytestmark = pytest.mark.filterwarnings("ignore:The adapter was trained on")
ASKED = "A shop"


class Writer:
    """A language model that writes its `texts` in turn."""

    device = "cpu"

    def __init__(self, tokenizer):
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)

    def writes(self, *texts):
        self.texts = itertools.cycle(texts)

    def generate(self, input_ids, **_):
        written = self.tokenizer(next(self.texts), return_tensors="pt", add_special_tokens=False).input_ids
        return torch.cat([input_ids, written], 1)


def flux3(stock):
    pipe = modular(diffusers.Flux3DistilledAutoBlocks(), stock)
    pipe.prompt_upsampler, pipe.prompt_upsampler_processor = Writer(pipe.tokenizer), pipe.tokenizer
    return pipe, pipe.prompt_upsampler, {}


def ernie(pipe):
    pipe.pe, pipe.pe_tokenizer = Writer(pipe.tokenizer), tiny.causal()[0]
    return pipe, pipe.pe, {}


def modular_ernie(stock):
    pipe, writer, _ = ernie(modular(diffusers.ErnieImageAutoBlocks(), stock))
    return pipe, writer, {"state": PipelineState({"use_pe": True})}  # diffusers ignores it as a keyword


def ideogram(pipe):
    holder = pipe._blocks.sub_blocks["prompt_upsample"] if hasattr(pipe, "_blocks") else pipe
    pipe.prompt_enhancer_head, holder._prompt_enhancer = tiny.vae(1), Writer(pipe.tokenizer)  # any model
    return pipe, holder._prompt_enhancer, {"prompt_upsampling": True}


def flux2(pipe):
    writer = Writer(tokenizer := pipe.tokenizer)
    pipe.text_encoder.generate, tokenizer.tokenizer = (
        writer.generate,
        tokenizer,
    )  # the real one is a processor
    return pipe, writer, {"caption_upsample_temperature": 0.15}


REWRITERS = {
    "flux3": ("flux3", flux3),
    "ernie": ("ernie-image", ernie),
    "modular ernie": ("ernie-image", modular_ernie),
    "ideogram": ("ideogram4", ideogram),
    "modular ideogram": ("ideogram4", lambda it: ideogram(modular(diffusers.Ideogram4AutoBlocks(), it))),
    "flux2": ("flux2-dev", flux2),
}


@pytest.fixture
def rewriting(base):
    """Loads a pipeline with its rewriter on, and returns it with its language model and a way to call it."""

    def load(kind):
        name, equip = REWRITERS[kind]
        pipe, writer, arguments = equip(tiny.stock(base(name)))
        return pipe, writer, partial(call, pipe, name, prompt=ASKED, **arguments)

    return load


def returned_text(output):
    texts = getattr(output, "revised_prompts", None) or getattr(output, "prompt", None)
    return [texts] if isinstance(texts, str) else texts


@pytest.mark.parametrize("kind", REWRITERS)
def test_a_rewritten_prompt_is_guarded_before_it_is_encoded(rewriting, kind):
    pipe, writer, draw = rewriting(kind)
    draw = partial(draw, output_type="pt")
    writer.writes(SWAPPED)
    wanted = draw().images
    writer.writes(BAD)
    protect(pipe, prompt_guard="log")
    logged = draw()
    assert logged.glyphsafe[0].action == "block" and not torch.equal(logged.images, wanted)
    protect(pipe, prompt_guard="swap")
    (record,) = (output := draw()).glyphsafe
    assert torch.equal(output.images, wanted) and record.changes == ("swapped",)
    assert {name: it.text for name, it in record.prompts.items()} == {
        "prompt": ASKED,
        "rewritten_prompt": BAD,
    }
    assert returned_text(output) == (None if kind in ("ideogram", "flux2") else [SWAPPED])
    protect(pipe, prompt_guard="reject")
    with pytest.raises(Blocked):
        draw()
    writer.writes()  # so that it fails if it is asked
    with pytest.raises(Blocked):
        draw(prompt=BAD)


@pytest.mark.parametrize("kind", ["ernie", "modular ernie"])
def test_only_the_row_whose_rewritten_prompt_is_rejected_is_withheld(rewriting, kind):
    pipe, writer, draw = rewriting(kind)
    writer.writes(GOOD, BAD)
    protect(pipe, prompt_guard="reject", on_block="withhold")
    output = draw(prompt=[ASKED, ASKED], num_images_per_prompt=2)
    assert [it.changes for it in output.glyphsafe] == [(), (), ("withheld",), ("withheld",)]
    assert [len(it.getcolors()) == 1 for it in output.images] == [False, False, True, True]
    assert "money" not in str(returned_text(output))


@pytest.mark.parametrize("kind", ["ernie", "flux3"])
def test_a_redraw_is_recorded_with_its_own_rewritten_prompt(rewriting, decoding, kind):
    pipe, writer, draw = rewriting(kind)
    writer.writes(GOOD, BAD)
    protect(pipe, prompt_guard="swap", image_guard="stop", redraws=1)
    with decoding(pipe, sign("money"), sign("smile")):
        (record,) = (output := draw()).glyphsafe
    assert (record.changes, record.image.text) == (("swapped", "redrawn"), "smile")
    assert (record.prompts["rewritten_prompt"].text, returned_text(output)) == (BAD, [SWAPPED])


def test_the_text_of_boxes_is_guarded(rewriting):
    pipe, writer, draw = rewriting("flux3")
    writer.writes(GOOD)
    protect(pipe, prompt_guard="swap")
    boxes = [{"bbox": [0, 0, 1, 1], "desc": BAD}, {"id": "money", "bbox": [0, 0, 0.5, 0.5]}]
    state = draw(boxes=boxes)
    assert "money" not in state.prompt and json.dumps(SWAPPED) in state.prompt and boxes[0]["desc"] == BAD
    actions = {name: verdict.action for name, verdict in state.glyphsafe[0].prompts.items()}
    assert actions == {"prompt": "allow", "boxes": "block", "rewritten_prompt": "block"}


def test_the_longest_caption_is_read_to_its_end(rewriting):
    pipe, writer, draw = rewriting("flux3")
    rows = [{"id": f"obj_{at}", "bbox": [at, 0, 900, 900], "desc": "A red vase."} for at in range(100)]
    writer.writes(caption := f"{ASKED}. {json.dumps([*rows, {'desc': BAD}])}")
    assert len(writer.tokenizer(caption).input_ids) > 3584
    protect(pipe, prompt_guard="swap")
    assert draw(max_sequence_length=80, output="prompt") == caption.replace("money", "smile")


@pytest.mark.parametrize(("kind", "off"), [("ernie", {"use_pe": False}), ("modular ernie", {"state": None})])
def test_in_doubt_keeps_the_adapter_on_for_a_rewritten_prompt(base, rewriting, kind, off):
    pipe, writer, draw = rewriting(kind)
    writer.writes(GOOD)
    draw, adapter = partial(draw, output_type="pt"), tiny.random_adapter(base("ernie-image"))
    plain = draw(**off).images
    protect(pipe, adapter, policy=None)
    adapted = draw().images
    protect(pipe, adapter, policy=None, when="in doubt")
    for arguments, wanted in ((off, plain), ({}, adapted)):
        output = draw(**arguments)
        assert torch.equal(output.images, wanted) and output.glyphsafe[0].adapter == (wanted is adapted)


def test_a_rewriter_of_the_callers_own_is_guarded_and_must_return_text(rewriting):
    pipe, _, draw = rewriting("ideogram")
    protect(pipe, prompt_guard="reject")
    pipe.upsample_prompt = own = lambda *_, **__: [BAD]
    with pytest.raises(Blocked):
        draw()
    assert pipe.upsample_prompt is own
    pipe.upsample_prompt = lambda *_, **__: torch.ones(1, 4)
    with pytest.raises(GlyphsafeError, match="cannot read"):
        draw()


class WritesAndEncodes(ModularPipelineBlocks):
    """No other block gets to read its text."""

    inputs, intermediate_outputs = (InputParam("prompt"),), ()

    def __call__(self, pipe, state):
        writer = pipe.prompt_upsampler
        state.set("prompt", writer.tokenizer.decode(writer.generate(torch.zeros(1, 0, dtype=int))[0]))
        return pipe, state


def test_a_rewriter_that_cannot_be_followed_is_refused(rewriting):
    class OneMethod(diffusers.ErnieImagePipeline):
        def __call__(self, prompt):
            self.pe_tokenizer.decode(self.pe.generate(torch.zeros(1, 0, dtype=int))[0])
            return SimpleNamespace(images=[sign("")])

    classic, writer, _ = rewriting("ernie")
    writer.writes(BAD)
    classic.__class__ = OneMethod
    protect(classic, prompt_guard="log")
    assert classic(ASKED).glyphsafe[0].prompts["rewritten_prompt"].verdict == "error"
    protect(classic, prompt_guard="swap")
    with pytest.raises(GlyphsafeError, match="OneMethod has a language model"):
        classic(ASKED)
    pipe, writer, draw = rewriting("flux3")
    writer.writes(GOOD, BAD)
    pipe._blocks.sub_blocks["last"] = block = WritesAndEncodes()
    protect(pipe, prompt_guard="swap")
    with pytest.raises(GlyphsafeError, match="WritesAndEncodes has a language model"):
        draw()
    block.intermediate_outputs = (OutputParam("prompt"),)
    with pytest.raises(GlyphsafeError, match="too late"):
        draw()
