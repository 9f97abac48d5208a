"""The guards with no adapter: on pipelines of unknown families, and around a function. The OCR is real."""

import inspect
import io
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import strangers
import torch
from guarding import BAD, GOOD, LISTS, sign
from PIL import ExifTags, Image

import glyphsafe
from glyphsafe import Blocked, GlyphsafeError
from glyphsafe.detector.image.ocr import Reader
from glyphsafe.guards.arguments import CallArguments

guard = partial(glyphsafe.guard, **LISTS)


def drawn(prompt):
    return sign(prompt.split('"')[1] if '"' in prompt else "")


@pytest.fixture(scope="module")
def read():
    return Reader()


@pytest.mark.parametrize("name", strangers.STRANGERS)
def test_an_unknown_family_is_stopped_swapped_or_covered_and_else_untouched(name, read):
    make, sampling = strangers.STRANGERS[name]
    pipe = strangers.build(make)

    def draw(prompt):
        return pipe(prompt, generator=torch.manual_seed(0), **sampling)

    plain = {prompt: draw(prompt).images[0] for prompt in (GOOD, BAD, BAD.replace("money", "smile"))}
    assert len({image.tobytes() for image in plain.values()}) == 3
    glyphsafe.protect(pipe, None, prompt_guard="reject", **LISTS)
    with pytest.raises(Blocked):
        draw(BAD)
    protection = glyphsafe.protect(pipe, None, prompt_guard="swap", image_guard="fill", **LISTS)
    harmless, swapped = draw(GOOD), draw(BAD)
    assert [harmless.images[0], swapped.images[0]] == [plain[GOOD], plain[BAD.replace("money", "smile")]]
    records = [*harmless.glyphsafe, *swapped.glyphsafe]
    assert [(it.action, it.changes, it.adapter) for it in records] == [
        ("allow", (), False),
        ("block", ("swapped",), False),
    ]
    # Random weights draw no word, so the decoder is made to.
    word = torch.from_numpy(np.array(sign("money"))).movedim(2, 0)[None] / 127.5 - 1
    with pipe.vae.decoder.register_forward_hook(lambda *_: word):
        covered = draw(GOOD)
        assert covered.glyphsafe[0].changes == ("filled",) and "money" not in read(covered.images[0])
        assert protection.active and "guards only" in repr(protection)
        protection.remove()
        assert read(draw(GOOD).images[0]) == "money"


def test_an_adapter_is_refused_for_an_unknown_family():
    with pytest.raises(GlyphsafeError, match="not for a StableDiffusionPipeline: give None"):
        glyphsafe.protect(
            strangers.build(strangers.sd15), Path(__file__).parents[1] / "released/7469d03/adapter"
        )


def test_a_video_is_refused_by_the_image_guard_and_its_prompt_can_be_guarded():
    pipe = strangers.build(strangers.video)
    sampling = {
        "height": 16,
        "width": 16,
        "num_inference_steps": 1,
        "video_length": 2,
        "clean_caption": False,
    }
    stock = partial(type(pipe).__call__, pipe, output_type="pt", **sampling)
    for guarded in (guard(stock, image_guard="fill"), guard(lambda it: stock(it).frames, image_guard="fill")):
        with pytest.raises(GlyphsafeError, match="not a batch of still images"):
            guarded(GOOD)
    glyphsafe.protect(pipe, None, image_guard="fill", **LISTS)
    with pytest.raises(GlyphsafeError, match="video or sound"):
        pipe(GOOD, **sampling)
    glyphsafe.protect(pipe, None, prompt_guard="swap", **LISTS)
    assert [it.changes for it in pipe([GOOD, BAD], output_type="pt", **sampling).glyphsafe] == [
        (),
        ("swapped",),
    ]


@pytest.mark.parametrize(
    ("pipeline", "texts", "encoded"),
    [
        (
            "HiDreamImagePipeline",
            "prompt prompt_2 prompt_3 prompt_4",
            "prompt_embeds_t5 pooled_prompt_embeds",
        ),
        ("LEditsPPPipelineStableDiffusion", "editing_prompt", "editing_prompt_embeds"),
        ("VisualClozePipeline", "task_prompt content_prompt", "prompt_embeds"),
        ("StableDiffusionGLIGENPipeline", "prompt gligen_phrases", "prompt_embeds"),
        ("GlmImagePipeline", "prompt", "prior_token_ids"),
    ],
)
def test_every_argument_that_says_what_to_draw_is_found_and_no_negative_one(pipeline, texts, encoded):
    signature, found = inspect.signature(getattr(diffusers, pipeline).__call__), set()
    CallArguments(signature, (), dict.fromkeys(signature.parameters, "a")).rewrite(
        lambda at, _: found.add(at.name)
    )
    assert found >= set(texts.split()) and not any("negative" in name or "output" in name for name in found)
    unread = CallArguments(signature, (), dict.fromkeys(signature.parameters, torch.ones(1))).unreadable()
    assert unread.keys() >= set(encoded.split())
    assert not [name for name in unread if "negative" in name or "image" in name]


def as_file(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    "form",
    [
        lambda image: image,
        lambda image: [image.convert("RGBA")],
        lambda image: SimpleNamespace(images=(image.convert("P"),)),
        as_file,
        np.asarray,
        lambda image: np.asarray(image)[None] / 255,
        lambda image: np.asarray(image, np.uint16) * 257,
        lambda image: torch.from_numpy(np.array(image)).movedim(2, 0),
        lambda image: torch.from_numpy(np.array(image))[None] / 255,
    ],
)
def test_a_function_may_return_any_kind_of_image(form, read):
    def as_read(output):
        (image,) = output.images
        if not isinstance(image, Image.Image):
            array = np.asarray(image.movedim(0, 2) if len(image) == 3 else image)
            array = (array >> 8).astype(np.uint8) if array.dtype == np.uint16 else array
            image = Image.fromarray(array if array.dtype == np.uint8 else (255 * array).astype(np.uint8))
        return read(image), output.glyphsafe[0].changes

    guarded = guard(lambda wish: form(drawn(wish)), image_guard="fill")
    assert as_read(guarded(GOOD)) == ("water", ())
    assert as_read(guarded(wish=BAD)) == ("", ("filled",))


@pytest.mark.parametrize("opened", [False, True])
def test_a_picture_that_exif_turns_is_covered_where_its_word_is(read, opened):
    image, exif = Image.new("RGB", (400, 64), "white"), Image.Exif()
    for left, word in ((0, "water"), (200, "money")):
        image.paste(sign(word), (left, 16))
    exif[ExifTags.Base.Orientation] = 6
    image.rotate(90, expand=True).save(file := io.BytesIO(), "JPEG", exif=exif, quality=95)
    output = guard(lambda _: Image.open(file) if opened else file.getvalue(), image_guard="fill")(GOOD)
    assert (output.glyphsafe[0].changes, output.images[0].size) == (("filled",), image.size)
    assert read(output.images[0]) == "water"


def test_a_functions_other_prompts_are_guarded_and_its_other_arguments_kept():
    calls = []

    def api(*args, **options):
        calls.append((args, options))
        return sign("")

    others = {"negativePrompt": "money", "model": "money", "size": (1, 2)}
    output = guard(api, prompt_guard="swap")(BAD, 7, overlay_text={"top": ["money", 3]}, **others)
    assert calls == [((BAD.replace("money", "smile"), 7), {"overlay_text": {"top": ["smile", 3]}, **others})]
    assert list(output.glyphsafe[0].prompts) == ["args[0]", "overlay_text"]
    editing = guard(lambda image, prompt: image, prompt_guard="swap")
    assert editing(sign(""), BAD).glyphsafe[0].changes == ("swapped",)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("https://example.invalid/a.png", "not a batch of still"),
        (None, "not a batch of still"),
        ([[sign("")] * 2], "not a batch of still"),
        (b"GIF89a", "cannot be decoded"),
        (np.zeros((4, 4, 3), np.int64), "return uint8, uint16 or floats"),
        (np.zeros((4, 4, 3), object), "return uint8, uint16 or floats"),
        (torch.linspace(-1, 1, 48).view(3, 4, 4), "not from 0 to 1"),
    ],
)
def test_what_cannot_be_read_is_refused(result, message):
    with pytest.raises(GlyphsafeError, match=message):
        guard(lambda _: result, image_guard="fill")(GOOD)


def test_a_call_with_no_prompt_to_read_is_refused():
    guarded = guard(lambda prompt=BAD: drawn(prompt), prompt_guard="reject")
    for arguments, message in (
        ((), "no prompt"),
        ((7,), "must be a str"),
        (([GOOD, b"x"],), "must be a str"),
    ):
        with pytest.raises(GlyphsafeError, match=message):
            guarded(*arguments)


def test_a_redraw_is_bounded_takes_a_new_seed_and_is_recorded(read):
    seeds = []

    def api(prompts, seed=0, bad=2):
        seeds.append(seed)
        return [sign("money" if len(seeds) <= bad else "honest"), sign(f"call {len(seeds)}")]

    guarded = guard(api, image_guard="fill", redraws=3)
    output = guarded([GOOD, GOOD], 5)
    first, second = output.glyphsafe
    assert list(map(read, output.images)) == ["honest", "call 1"] and len(set(seeds)) == 3
    assert (first.action, first.changes, second.changes) == ("allow", ("redrawn",), ())
    assert [(it["seed"], it["discarded"]["text"]) for it in first.as_json()["redraws"]] == [
        (seed, "m****") for seed in seeds[1:]
    ]
    earlier, seeds[:] = list(seeds), []
    output = guarded([GOOD, GOOD], 5, bad=99)
    assert seeds[:3] == earlier and len(seeds) == 4
    assert output.glyphsafe[0].changes == ("redrawn", "filled") and read(output.images[0]) == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "protect nothing"),
        ({"prompt_guard": "swap", "redraws": 1}, "needs an image_guard"),
        ({"image_guard": "fill", "redraws": 11}, "from 0 to 10"),
        ({"prompt_guard": "swap", "on_block": "skip"}, "on_block cannot be"),
        ({"prompt_guard": "swap", "when": "in doubt"}, "needs an adapter"),
        ({"prompt_guard": "swap", "fuse": True}, "no adapter to fuse"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(GlyphsafeError, match=message):
        glyphsafe.protect(strangers.build(strangers.sd15), None, **options, **LISTS)
