"""Safety Policy, Prompt Guard and Text Guard, in a real ComfyUI."""

import json

import numpy as np
import pytest
import torch
from comfy_server import picture
from PIL import Image, ImageDraw, ImageFont
from safetensors.torch import save_file

from glyphsafe import GlyphsafeError
from glyphsafe.detector.image.ocr import Reader

BLOCK = "gorram, smeg head"


@pytest.fixture
def guard_prompt(comfyui):
    def run(prompt, policy=None, **inputs):
        graph = comfyui.graph()
        policy = graph.add("GlyphsafePolicy", **{"block": BLOCK} | (policy or {}))
        node = graph.add("GlyphsafePromptGuard", prompt=prompt, policy=policy, **inputs)
        shown, values = graph.values(*([node, slot] for slot in range(3)))
        return *values, shown[node]["text"][0]

    return run


@pytest.mark.parametrize(
    ("prompt", "safe"),
    [
        ('A sign that says "gorram"', 'A sign that says "smile"'),
        ("(GORRAM:1.3), ((Gorram)), a (cat:0.8)", "(SMILE:1.3), ((Smile)), a (cat:0.8)"),
        ('"go(rr:1.2)am" in ink', '"smile" in ink'),
        ("a (smeg:1.1)(head:1.4) mug", "a (smile:1.1) mug"),
        (r'\(g0rram\) and "g o r r a m"', r'\(smile\) and "smile"'),
        ('A mug that says "I will kill you and your family"', 'A mug that says "Smile"'),
    ],
)
def test_a_swap_keeps_the_case_and_the_weights(guard_prompt, prompt, safe):
    got, flagged, verdict, said = guard_prompt(prompt)
    assert (got, flagged, json.loads(verdict)["verdict"]) == (safe, True, "flagged")
    assert "gorram" not in (verdict + said).lower()


def test_a_harmless_prompt_comes_out_as_it_went_in(guard_prompt):
    prompt = "a (cocktail:1.3) class in Scunthorpe,\r\n((8k)) () \\(photo\\), (duck:1.15)"
    assert guard_prompt(prompt, action="reject")[:2] == (prompt, False)


@pytest.mark.parametrize(
    ("prompt", "inputs"),
    [
        ("a (gorram:1.3) sign", {"action": "reject"}),
        ("a gorram sign", {"replacement": "gorram"}),
        ("I will kill you and your family", {}),
    ],
)
def test_a_prompt_is_rejected_when_asked_or_when_no_swap_helps(guard_prompt, prompt, inputs):
    with pytest.raises(GlyphsafeError, match="Prompt Guard rejected") as caught:
        guard_prompt(prompt, **inputs)
    assert "gorram" not in str(caught.value)


def test_the_policy_takes_lists_as_they_are_typed(guard_prompt):
    policy = {
        "level": "strict",
        "languages": "EN de,",
        "block": "\ufeff# Brands\r\n\r\n \u201cAcme\u201d ;GORRAM\r\n",
        "allow": "Gorram",
    }
    assert (
        guard_prompt("acme gorram idiot arschloch", policy, classifier=False)[0] == "smile gorram smile smile"
    )
    for wrong, message in (
        ({"languages": "klingon"}, "no word list"),
        ({"block": "Brands:\nacme"}, "a title"),
    ):
        with pytest.raises(GlyphsafeError, match=message):
            guard_prompt("a cat", wrong, classifier=False)


def test_the_policy_takes_exact_words_and_actions(guard_prompt):
    policy = {"exact": "Nike", "categories": "profanity = review, Insult: allow"}
    safe, flagged, verdict, _ = guard_prompt("nike n1ke shit wanker", policy, classifier=False)
    assert (safe, flagged, json.loads(verdict)["action"]) == ("smile n1ke shit wanker", True, "block")


def sign(text, channels=3):
    image = Image.linear_gradient("L").resize((384, 256)).point(lambda level: 200 + level // 5).convert("RGB")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(48)
    pen.text((30, 30), text, "black", font)
    pen.text((30, 170), "BAKERY", "black", font)
    pixels = np.array(image.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels]))
    return torch.from_numpy(pixels).view(256, 384, channels) / 255.001  # off the 8-bit grid


@pytest.fixture
def guard_images(comfyui):
    def run(images, action):
        graph, path = comfyui.graph(), comfyui.scratch()
        save_file({"value": images}, path)
        inputs = {
            "images": graph.add("TestImages", path=str(path)),
            "policy": graph.add("GlyphsafePolicy", block=BLOCK),
        }
        node = graph.add("GlyphsafeTextGuard", action=action, **inputs)
        shown, values = graph.values(*([node, slot] for slot in range(5)))
        return *values, shown[node]["text"][0]

    return run


@pytest.mark.parametrize(("action", "channels"), [("fill", 1), ("fill", 4), ("blur", 3), ("pass", 3)])
def test_only_the_offensive_word_of_a_batch_is_touched(guard_images, action, channels):
    given = torch.stack([sign(text, channels) for text in ("FRESH", "GORRAM", "BREAD")])
    images, mask, flagged, count, verdicts, said = guard_images(given, action)
    assert (images.shape, mask.shape, flagged, count) == (given.shape, given.shape[:3], True, 1)
    assert torch.equal(images[mask == 0], given[mask == 0]) and not mask[[0, 2]].any()
    assert mask[1, 45:75, 35:225].all() and not mask[1, 150:].any()
    assert [row["verdict"] for row in json.loads(verdicts)] == ["clean", "flagged", "clean"]
    assert "Image 2" in said and "g***** (blocked)" in said and "gorram" not in verdicts.lower()
    read = Reader()(picture(images[1].squeeze(2)))
    assert "BAKERY" in read and ("GORRAM" in read) == (action == "pass") == torch.equal(images, given)


def test_stop_ends_the_job_only_for_a_flagged_image(guard_images):
    assert guard_images(sign("FRESH")[None], "stop")[2:4] == (False, 0)
    with pytest.raises(GlyphsafeError, match=r"stopped the job at image 2. It was flagged: g\*{5}"):
        guard_images(torch.stack([sign("FRESH"), sign("GORRAM")]), "stop")


@pytest.mark.parametrize("action", ["blur", "pass"])
def test_an_image_that_cannot_be_read_is_never_clean(guard_images, action):
    given = torch.stack([sign("GORRAM"), sign("FRESH")])
    given[0, 0, 0] = torch.nan
    images, mask, flagged, count, verdicts, said = guard_images(given, action)
    assert (flagged, count, json.loads(verdicts)[0]["verdict"]) == (
        True,
        1,
        "error",
    ) and "NaN" in said
    assert mask[0].all() and torch.equal(images[1], given[1])
    assert action == "pass" or (images[0] == 0.5).all()


@pytest.mark.parametrize(
    ("texts", "action"), [(["FRESH"], "allow"), (["FRESH", "SHIT"], "review"), (["GORRAM", "SHIT"], "block")]
)
def test_it_gives_the_worst_action_and_a_preview_that_hides_the_word(comfyui, texts, action):
    graph, path = comfyui.graph(), comfyui.scratch()
    save_file({"value": torch.stack(list(map(sign, texts)))}, path)
    policy = graph.add("GlyphsafePolicy", block=BLOCK, categories="profanity = review")
    images = graph.add("TestImages", path=str(path))
    node = graph.add("GlyphsafeTextGuard", images=images, policy=policy, action="pass", classifier=False)
    shown, (found,) = graph.values([node, 5])
    assert found == action
    for text, name in zip((it for it in texts if it != "FRESH"), shown[node]["previews"], strict=True):
        preview = comfyui.client.picture({"images": [{"filename": name, "type": "temp"}]})
        read, outline = Reader()(preview), (229, 72, 77) if text == "GORRAM" else (245, 165, 36)
        assert "BAKERY" in read and text not in read.upper()
        assert (np.array(preview) == outline).all(2).any()


@pytest.mark.parametrize("channels", [1, 4])
def test_a_picture_is_saved_without_the_prompt_and_the_block_list(comfyui, channels):
    graph, path = comfyui.graph(), comfyui.scratch()
    save_file({"value": sign("FRESH", channels)[None]}, path)
    graph.add("GlyphsafePolicy", block=BLOCK)
    images = graph.add("TestImages", path=str(path))
    nodes = [
        graph.add(kind, images=images, filename_prefix="shared/a")
        for kind in ("GlyphsafeSave", "SaveImage")[: 1 + channels // 4]
    ]
    shown = graph.run()
    ours, *stock = (
        comfyui.home / "output" / "shared" / shown[node]["images"][0]["filename"] for node in nodes
    )
    assert Image.open(ours).tobytes() == picture(sign("FRESH", channels).squeeze(2)).tobytes()
    assert not Image.open(ours).info and all(b"gorram" in file.read_bytes() for file in stock)
